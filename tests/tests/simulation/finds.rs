//! Each fault that was once found in the rules, as the shortest story that shows it.

use std::{sync::Arc, time::Duration};

use diskward::model::{
    AdoptDisk, AssetKind, BackendId, Caller, Capability, Choice, Code, CreateDisk, Intent, Leader,
    Map, Operation, OperationState, Record, Release, Request, Submission, Untracked,
};
use diskward_tests::sim::{
    Fate, Ids, Interference, Options, POLICY, Scenario, World, create_disk, gibibytes, name,
    publish, unpublish,
};

const A_WHILE: Duration = Duration::from_secs(2);
/// Lands near the end of the settle window.
const STALLED: Fate = Fate::Stalled(Duration::from_secs(17));

fn world(scenario: Scenario) -> World {
    let options = Options {
        trace: true,
        through_json: true,
        mutant: None,
    };
    World::new(1, scenario, options)
}

/// Asks, lets the next calls meet these fates, and waits a while.
#[track_caller]
fn play(world: &mut World, request: Request, fates: &[Fate]) -> Arc<Operation> {
    world.script.extend(fates);
    let Some(operation) = world.ask(0, request) else {
        panic!("{}", world.report.trace);
    };
    world.run_for(A_WHILE);
    operation
}

fn create(disk: &str) -> Request {
    Request::CreateDisk(create_disk(disk))
}

fn clone(from: &str, disk: &str) -> Request {
    Request::CreateDisk(CreateDisk {
        source: Some((AssetKind::Disk, name(from))),
        ..create_disk(disk)
    })
}

fn destroy(disk: &str) -> Request {
    Request::DestroyDisk {
        now: false,
        name: name(disk),
        if_volume_id: None,
    }
}

#[track_caller]
fn assert_state(world: &World, operation: &Operation, state: OperationState) {
    let stored = world.store.row::<Operation>(&operation.key());
    let trace = &world.report.trace;
    assert_eq!(stored.map(|stored| stored.state), Some(state), "{trace}");
}

#[track_caller]
fn run_until(world: &mut World, traced: &str) {
    let is_reached = (0..20_000).any(|_| {
        world.run_for(Duration::from_micros(100));
        world.report.trace.contains(traced)
    });
    assert!(is_reached, "{}", world.report.trace);
}

/// Ends the story with every check passed, no operator needed, and so many volumes in the plugin.
#[track_caller]
fn assert_ends_with(mut world: World, volumes: usize) {
    world.run_for(3 * POLICY.settle_window);
    let unfinished = world.store.rows::<Intent>().count();
    world.calm_down();
    let trace = &world.report.trace;
    assert_eq!(world.report.violation, None, "{trace}");
    assert_eq!(unfinished, 0, "{trace}");
    assert_eq!(world.backend.objects.len(), volumes, "{trace}");
}

#[test]
fn a_clock_set_forward_during_a_reboot_cuts_no_settle_window_short() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[STALLED]);
    play(&mut world, destroy("a"), &[]);
    world.reboot(0);
    world.set_clock(0, 86_400);
    world.start(0);
    assert_ends_with(world, 0);
}

#[test]
fn a_retry_just_after_a_restart_cuts_no_settle_window_short() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[STALLED]);
    play(&mut world, destroy("a"), &[]);
    let id = world.store.rows::<Intent>().next().unwrap().id;
    world.set_clock(0, 86_400);
    world.start(0);
    assert!(world.ask(0, Request::RetryLeftover { id }).is_none());
    assert_ends_with(world, 0);
}

#[test]
fn an_adoption_that_is_cancelled_and_then_refused_comes_to_an_end() {
    let mut world = world(Scenario::still());
    world.make_behind_our_back();
    let adopt = Request::AdoptDisk(AdoptDisk {
        name: name("a"),
        volume_id: world.backend.objects.keys().next().unwrap().clone(),
        choice: Choice::default(),
        context: Map::new(),
    });
    world.script.push_back(Fate::Refused(Code::NotFound));
    let operation = world.ask(0, adopt).unwrap();
    world
        .cancel(0, &Caller::Operator, &operation.key.id)
        .unwrap();
    assert_ends_with(world, 1);
}

#[test]
fn an_offline_expansion_is_not_sent_when_a_new_holder_keeps_the_disk_mounted() {
    let mut scenario = Scenario::still();
    scenario.capabilities.remove(&Capability::OnlineExpansion);
    let mut world = world(scenario);
    play(&mut world, create("a"), &[]);
    play(&mut world, Request::PublishDisk(publish("a", "x")), &[]);
    world.script.push_back(Fate::RequestLost);
    world.ask(0, unpublish("a", "x", Release::All)).unwrap();
    let expand = Request::ExpandDisk {
        is_relative: false,
        name: name("a"),
        size: gibibytes(2),
    };
    let expand = world.ask(0, expand).unwrap();
    world.run_for(A_WHILE / 10);
    let second = play(&mut world, Request::PublishDisk(publish("a", "y")), &[]);
    assert_state(&world, &expand, OperationState::Failed);
    assert_state(&world, &second, OperationState::Finished);
    assert_ends_with(world, 1);
}

#[test]
fn an_override_does_not_wait_behind_the_destroy_that_it_unblocks() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[Fate::RequestLost]);
    play(&mut world, Request::PublishDisk(publish("a", "x")), &[]);
    world.ask(0, unpublish("a", "x", Release::All)).unwrap();
    play(
        &mut world,
        destroy("a"),
        &[Fate::Refused(Code::Unimplemented)],
    );
    let force = play(&mut world, unpublish("a", "x", Release::Force), &[]);
    assert_state(&world, &force, OperationState::Finished);
    assert_ends_with(world, 0);
}

#[test]
fn destroying_a_copy_after_its_source_leaves_no_leftover_that_can_never_settle() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[]);
    play(&mut world, clone("a", "b"), &[STALLED]);
    play(&mut world, destroy("a"), &[]);
    play(&mut world, destroy("b"), &[]);
    assert_ends_with(world, 0);
}

#[test]
fn nor_does_destroying_it_while_its_source_could_yet_come_back() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[STALLED]);
    play(&mut world, clone("a", "b"), &[STALLED]);
    play(&mut world, destroy("a"), &[]);
    play(&mut world, destroy("b"), &[]);
    assert_ends_with(world, 0);
}

#[test]
fn the_destroy_of_an_outgrown_clone_outwaits_its_stalled_create_whatever_the_clock_says() {
    for days in [-1, 0, 1] {
        let mut world = world(Scenario::still());
        play(&mut world, create("a"), &[]);
        play(&mut world, clone("a", "b"), &[STALLED]);
        let expand = Request::ExpandDisk {
            is_relative: false,
            name: name("a"),
            size: gibibytes(2),
        };
        play(&mut world, expand, &[]);
        let operation = play(&mut world, destroy("b"), &[]);
        world.set_clock(0, days * 86_400);
        world.start(0);
        world.retry_now(0, &operation.key);
        world.run_for(A_WHILE);
        assert_state(&world, &operation, OperationState::Pending);
        assert_ends_with(world, 1);
    }
}

#[test]
fn the_parked_destroy_of_a_retired_framework_can_be_retried() {
    let mut world = world(Scenario::still());
    let leader = Leader {
        framework: name("old"),
        epoch: 1,
    };
    let submit = |world: &mut World, id, request| {
        let submission = Submission {
            requested_by: diskward::model::Text::new("a test"),
            caller: Caller::Framework(leader.clone()),
            id: name(id),
            request,
        };
        let operation = world.submit(0, &submission).unwrap();
        world.run_for(A_WHILE);
        operation
    };
    submit(&mut world, "create", create("a"));
    let invalid = Fate::Refused(Code::InvalidArgument);
    world.script.extend([Fate::RequestLost, invalid]);
    let operation = submit(&mut world, "destroy", destroy("a"));
    play(
        &mut world,
        Request::RetireFramework { name: name("old") },
        &[],
    );
    assert_state(&world, &operation, OperationState::Pending);
    world.retry_now(0, &operation.key);
    assert_ends_with(world, 0);
}

#[test]
fn repeating_a_destroy_that_joined_another_spares_a_later_disk_of_that_name() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[]);
    let first = world.ask(0, destroy("a")).unwrap();
    let second = Submission {
        requested_by: diskward::model::Text::new("a test"),
        caller: Caller::Operator,
        id: name("second"),
        request: destroy("a"),
    };
    assert_eq!(world.submit(0, &second).unwrap().key, first.key);
    world.run_for(A_WHILE);
    play(&mut world, create("a"), &[]);
    assert_eq!(world.submit(0, &second).unwrap().key, first.key);
    assert_ends_with(world, 1);
}

#[test]
fn a_publish_does_not_wait_behind_a_parked_teardown_that_it_makes_needless() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[]);
    play(&mut world, Request::PublishDisk(publish("a", "x")), &[]);
    let invalid = Fate::Refused(Code::InvalidArgument);
    play(&mut world, unpublish("a", "x", Release::All), &[invalid]);
    let again = play(&mut world, Request::PublishDisk(publish("a", "x")), &[]);
    assert_state(&world, &again, OperationState::Finished);
    assert_ends_with(world, 1);
}

#[test]
fn an_override_covers_a_publish_ahead_of_it_that_turns_into_a_teardown() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[]);
    play(&mut world, Request::PublishDisk(publish("a", "x")), &[]);
    world.script.extend([Fate::Refused(Code::NotFound); 2]);
    world
        .ask(0, Request::PublishDisk(publish("a", "y")))
        .unwrap();
    let force = play(
        &mut world,
        unpublish("a", "x", Release::Force),
        &[Fate::Refused(Code::Unimplemented)],
    );
    assert_state(&world, &force, OperationState::Finished);
    assert_ends_with(world, 1);
}

/// The member returns one settle window later.
fn with_a_disk_on_an_absent_member() -> World {
    let mut scenario = Scenario::still();
    scenario.members = 2;
    let mut world = world(scenario);
    play(&mut world, create("a"), &[]);
    let published = world.ask(1, Request::PublishDisk(publish("a", "x")));
    assert!(published.is_some());
    world.run_for(A_WHILE);
    world.cut_off(1, 2 * POLICY.settle_window);
    world.run_for(POLICY.settle_window);
    world
}

#[test]
fn a_member_that_returns_to_a_destroyed_disk_does_not_try_to_unmount_it_for_ever() {
    let mut world = with_a_disk_on_an_absent_member();
    let detach = Request::DetachDisk {
        name: name("a"),
        member: name("node-1"),
        force: false,
    };
    play(&mut world, detach, &[]);
    play(&mut world, destroy("a"), &[]);
    assert_ends_with(world, 0);
}

#[test]
fn a_stuck_detach_can_be_forced_after_its_member_has_returned() {
    let mut world = with_a_disk_on_an_absent_member();
    let detach = |force| Request::DetachDisk {
        name: name("a"),
        member: name("node-1"),
        force,
    };
    play(
        &mut world,
        detach(false),
        &[Fate::Refused(Code::InvalidArgument)],
    );
    world.run_for(2 * POLICY.settle_window);
    let again = world
        .ask(1, Request::PublishDisk(publish("a", "y")))
        .unwrap();
    let forced = play(&mut world, detach(true), &[]);
    assert_state(&world, &forced, OperationState::Finished);
    assert_state(&world, &again, OperationState::Finished);
    assert_ends_with(world, 1);
}

#[test]
fn a_test_of_the_plugin_trusts_no_answer_from_before_a_reboot() {
    let mut world = world(Scenario::still());
    play(
        &mut world,
        Request::CreateScratchDisk(create_disk("a")),
        &[],
    );
    // The attach, its replay and the stage are answered, and the stage's replay is not.
    world.script.extend([Fate::Answered; 3]);
    world.script.extend([Fate::RequestLost]);
    world
        .ask(0, Request::PublishDisk(publish("a", "x")))
        .unwrap();
    world.run_for(A_WHILE / 4);
    world.reboot(0);
    world.script.extend([Fate::Answered; 2]);
    world.script.extend([Fate::Refused(Code::Unimplemented)]);
    world.start(0);
    assert_ends_with(world, 1);
}

#[test]
fn a_final_leftover_whose_own_replay_stalls_leaves_no_orphan() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[STALLED]);
    play(&mut world, destroy("a"), &[]);
    world.script.push_back(STALLED);
    assert_ends_with(world, 0);
}

#[test]
fn cleaning_up_a_twin_does_not_let_the_create_of_its_disk_be_pruned() {
    let mut world = world(Scenario::still());
    // With the first volume gone, the replay makes a second.
    let scratch = Request::CreateScratchDisk(create_disk("a"));
    let operation = world.ask(0, scratch).unwrap();
    while world.backend.objects.is_empty() {
        world.run_for(Duration::from_micros(1));
    }
    world.remove_behind_our_back();
    world.run_for(3 * POLICY.settle_window);
    let stored = world.store.row::<Operation>(&operation.key()).unwrap();
    let trace = &world.report.trace;
    assert!(stored.replays[0].problem.is_some(), "{trace}");
    assert!(stored.kept, "{trace}");
    assert_ends_with(world, 0);
}

#[test]
fn a_teardown_whose_hold_has_gone_is_not_parked_beyond_an_override() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[]);
    play(&mut world, Request::PublishDisk(publish("a", "x")), &[]);
    let modify = Request::ModifyDisk {
        name: name("a"),
        parameters: [("tier".into(), "gold".into())].into(),
    };
    let release = |holder| unpublish("a", holder, Release::All);
    // The first teardown takes x's hold away, and leaves the path to y.
    (world.script).extend([Fate::RequestLost; 2]);
    for request in [
        release("x"),
        Request::PublishDisk(publish("a", "y")),
        modify,
    ] {
        world.ask(0, request).unwrap();
    }
    // The second has no hold left, and must not get stuck on y's path.
    let second = play(&mut world, release("x"), &[]);
    let invalid = Fate::Refused(Code::InvalidArgument);
    let last = play(&mut world, release("y"), &[Fate::Answered, invalid]);
    assert_state(&world, &second, OperationState::Finished);
    assert_state(&world, &last, OperationState::Pending);
    play(&mut world, unpublish("a", "y", Release::Force), &[invalid]);
    assert_state(&world, &last, OperationState::Finished);
    assert_ends_with(world, 1);
}

#[test]
fn a_driver_that_remembers_deletes_is_left_with_nothing_however_late_the_destroy_comes() {
    for ids in [Ids::Hashed, Ids::Directories] {
        for seconds in (0..24).step_by(2) {
            let mut scenario = Scenario::still();
            scenario.ids = ids;
            let mut world = world(scenario);
            play(&mut world, create("a"), &[STALLED]);
            world.run_for(Duration::from_secs(seconds));
            play(&mut world, destroy("a"), &[]);
            world.run_for(3 * POLICY.settle_window);
            assert_ends_with(world, 0);
        }
    }
}

#[test]
fn the_leftover_of_a_copy_settles_although_its_source_has_grown_unseen() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[]);
    let expand = Request::ExpandDisk {
        is_relative: false,
        name: name("a"),
        size: gibibytes(2),
    };
    let invalid = Fate::Refused(Code::InvalidArgument);
    let expand = play(
        &mut world,
        expand,
        &[Fate::ReplyLost(Code::Unknown), invalid],
    );
    assert_state(&world, &expand, OperationState::Failed);
    let copy = play(&mut world, clone("a", "b"), &[Fate::RequestLost]);
    assert_state(&world, &copy, OperationState::Failed);
    let unsized_copy = Request::CreateDisk(CreateDisk {
        size: None,
        source: Some((AssetKind::Disk, name("a"))),
        ..create_disk("c")
    });
    let copy = play(&mut world, unsized_copy, &[]);
    assert_state(&world, &copy, OperationState::Finished);
    assert_ends_with(world, 2);
}

#[test]
fn a_final_leftover_outwaits_the_drivers_memory_although_history_was_pruned() {
    let mut scenario = Scenario::still();
    scenario.ids = Ids::Hashed;
    let mut world = world(scenario);
    play(
        &mut world,
        create("a"),
        &[Fate::Stalled(Duration::from_secs(4))],
    );
    // The first delete lands last, on what the stalled create has made again.
    play(&mut world, destroy("a"), &[STALLED]);
    world.set_clock(0, 86_400);
    world.start(0);
    world.run_for(A_WHILE);
    world.prune();
    world.run_for(3 * POLICY.settle_window);
    assert_ends_with(world, 0);
}

#[test]
fn a_delete_outwaits_a_create_that_stalls_after_its_id_was_known() {
    let mut scenario = Scenario::still();
    scenario.ids = Ids::Directories;
    let mut world = world(scenario);
    // A scratch disk's create is sent twice, and the cancel comes during the second.
    world.script.extend([Fate::Answered, STALLED]);
    let scratch = Request::CreateScratchDisk(create_disk("a"));
    let operation = world.ask(0, scratch).unwrap();
    world.run_for(A_WHILE / 4);
    world
        .cancel(0, &Caller::Operator, &operation.key.id)
        .unwrap();
    assert_ends_with(world, 0);
}

#[test]
fn a_retired_frameworks_leader_is_deposed_by_a_later_one_that_cancels() {
    let mut world = world(Scenario::still());
    let leader = |epoch| {
        let framework = name("old");
        Caller::Framework(Leader { framework, epoch })
    };
    let submission = Submission {
        requested_by: diskward::model::Text::new("a test"),
        caller: leader(1),
        id: name("create"),
        request: create("a"),
    };
    world.script.push_back(Fate::RequestLost);
    world.submit(0, &submission).unwrap();
    let retire = Request::RetireFramework { name: name("old") };
    world.ask(0, retire).unwrap();
    world.cancel(0, &leader(2), &submission.id).unwrap();
    assert!(world.cancel(0, &leader(1), &submission.id).is_err());
    assert_ends_with(world, 0);
}

#[test]
fn an_archiving_delete_is_not_repeated_once_a_frozen_members_create_has_landed() {
    for is_cancelled in [true, false] {
        let mut scenario = Scenario::still();
        (scenario.ids, scenario.members) = (Ids::Directories, 2);
        let mut world = world(scenario);
        world.scripted_freeze = Some(4 * POLICY.settle_window);
        let operation = play(&mut world, create("a"), &[]);
        let intent = world.store.rows::<Intent>().next().unwrap();
        let awake = usize::from(intent.owner.as_ref().unwrap().member == name("node-0"));
        if is_cancelled {
            (world.cancel(awake, &Caller::Operator, &operation.key.id)).unwrap();
        }
        // The other member makes the volume, archives it, and parks without knowing that it has.
        let (lost, invalid) = (Code::Unknown, Code::InvalidArgument);
        let fates = [
            Fate::Answered,
            Fate::ReplyLost(lost),
            Fate::Refused(invalid),
        ];
        world.script.extend(fates);
        world.run_for(POLICY.settle_window);
        if !is_cancelled {
            world.ask(awake, destroy("a")).unwrap();
        }
        world.run_for(4 * POLICY.settle_window);
        world.calm_down();
        let trace = &world.report.trace;
        assert_eq!(world.report.violation, None, "{trace}");
        assert_eq!(world.backend.objects.len(), 1, "{trace}");
    }
}

#[test]
fn two_holders_come_back_under_a_new_node_id_with_a_plugin_that_does_not_stage() {
    let mut scenario = Scenario::still();
    scenario
        .capabilities
        .remove(&Capability::StageUnstageVolume);
    let mut world = world(scenario);
    let mut request = create_disk("a");
    request.choice.profile = Some(name("single-node-multi-writer"));
    play(&mut world, Request::CreateDisk(request), &[]);
    for holder in ["x", "y"] {
        play(&mut world, Request::PublishDisk(publish("a", holder)), &[]);
    }
    let volume = world.backend.objects.keys().next().cloned().unwrap();
    world.reboot(0);
    world.interfere_with(Interference::Rename, volume, 0, "/".into());
    assert_ends_with(world, 1);
}

/// Two members, of which the first has disk `a` for holder `x`.
fn published_with_a_stalled_attach() -> World {
    let mut scenario = Scenario::still();
    scenario.members = 2;
    let mut world = world(scenario);
    play(&mut world, create("a"), &[]);
    play(
        &mut world,
        Request::PublishDisk(publish("a", "x")),
        &[STALLED],
    );
    world
}

#[test]
fn no_call_overlaps_that_of_a_cancelled_snapshot_which_an_operator_has_ignored() {
    let mut world = world(Scenario::still());
    play(&mut world, create("a"), &[]);
    let lost = Fate::ReplyLost(Code::Unavailable);
    world.script.extend([lost, Fate::Answered, STALLED]);
    let snapshot = Request::CreateSnapshot {
        name: name("s"),
        disk: name("a"),
        parameters: Map::new(),
    };
    let operation = world.ask(0, snapshot).unwrap();
    run_until(&mut world, "UNAVAILABLE");
    let ignore = Request::IgnoreUntracked(Untracked {
        plugin: None,
        kind: AssetKind::Snapshot,
        id: BackendId::new("v1").unwrap(),
    });
    world.ask(0, ignore).unwrap();
    run_until(&mut world, "Stalled");
    world
        .cancel(0, &Caller::Operator, &operation.key.id)
        .unwrap();
    world
        .ask(0, Request::PublishDisk(publish("a", "x")))
        .unwrap();
    assert_ends_with(world, 2);
}

#[test]
fn a_late_attach_is_undone_although_its_member_was_removed() {
    let mut world = published_with_a_stalled_attach();
    play(&mut world, unpublish("a", "x", Release::All), &[]);
    world.cut_off(0, 4 * POLICY.settle_window);
    world.run_for(POLICY.settle_window / 2);
    world
        .ask(
            1,
            Request::RemoveMember {
                name: name("node-0"),
            },
        )
        .unwrap();
    world.run_for(2 * POLICY.settle_window);
    let volume = world.backend.objects.values().next().unwrap();
    assert!(volume.loose.is_empty(), "{}", world.report.trace);
    assert_ends_with(world, 1);
}

#[test]
fn a_late_create_is_still_looked_for_after_the_clock_was_set_back_during_a_slow_delete() {
    let mut world = world(Scenario::still());
    let (busy, lost) = (
        Fate::Refused(Code::Unavailable),
        Fate::ReplyLost(Code::Unknown),
    );
    play(&mut world, create("a"), &[]);
    // The snapshot is not ready at once, so its id is known when the next attempt stalls.
    world.script.extend([Fate::Answered, STALLED]);
    let snapshot = Request::CreateSnapshot {
        name: name("s"),
        disk: name("a"),
        parameters: Map::new(),
    };
    let operation = world.ask(0, snapshot).unwrap();
    run_until(&mut world, "Stalled");
    world
        .cancel(0, &Caller::Operator, &operation.key.id)
        .unwrap();
    world.crash(0);
    world.set_clock(0, -86_400);
    // The delete takes effect, but goes unconfirmed for a whole window.
    world.script.push_back(lost);
    world.script.extend([busy; 6]);
    assert_ends_with(world, 1);
}

#[test]
fn a_late_attach_is_undone_although_its_detach_was_recorded_after_the_window() {
    let mut world = published_with_a_stalled_attach();
    world.ask(0, unpublish("a", "x", Release::All)).unwrap();
    run_until(&mut world, "sends ControllerUnpublishVolume");
    (0..2).for_each(|node| world.cut_off(node, 2 * POLICY.settle_window));
    world.run_for(2 * POLICY.settle_window);
    assert_ends_with(world, 1);
}
