//! Snapshots, restores and clones.

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Quirk, Rpc, Step};

use crate::using::*;

fn never_ready(plugin: &Plugin) {
    let control = plugin.control();
    control.configure(|it| it.snapshot_polls = 1 << 30).unwrap();
}

#[test]
fn a_restore_and_a_clone_hold_the_data_and_take_after_their_source() {
    for options in ["", "--block"] {
        let (plugin, sidecar) = started();
        sidecar.create(format!("data --param tier=hot {options}"));
        write(&publish(&sidecar, "data", "web")).unwrap();
        let taken = sidecar.run("snapshot create nightly --disk data").ok();
        assert_eq!(plugin.snapshots(), [taken.text("snapshot_id")]);
        let listed = sidecar.run("snapshot list").ok();
        assert_eq!(listed[0]["disk"], "data");
        assert_eq!(listed[0]["state"], "ready");

        for (copy, source) in [("a", "--from-snapshot nightly"), ("b", "--from-disk data")] {
            let create = format!("disk create {copy} {source}");
            (sidecar.run(format!("{create} --size 1MiB"))).error(2, "invalid_argument");
            let volume = sidecar.run(create).ok().text("volume_id");
            let state = plugin.state();
            let made = state.volume(&volume).unwrap();
            assert_eq!(made.capacity_bytes, 1 << 30);
            assert_eq!(made.parameters["tier"], "hot");
            assert!(holds_data(&publish(&sidecar, copy, "web")));
            unpublish(&sidecar, copy, "web");
        }
        unpublish(&sidecar, "data", "web");
        sidecar.run("disk destroy data").ok();
        sidecar.run("snapshot destroy nightly").ok();
        assert_down(&sidecar, &plugin);
        assert_eq!((plugin.volumes().len(), plugin.snapshots().len()), (2, 0));
    }
}

#[test]
fn a_copy_of_a_block_device_is_never_made_for_mounting() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure("profiles.xfs.fs_type = 'xfs'").start();
    sidecar.create("raw --block");
    let clone = sidecar.run("disk create copy --from-disk raw --profile xfs");
    assert_contains(clone.error(2, "invalid_argument"), &["--block"]);
    assert_eq!(plugin.volumes().len(), 1);
}

#[test]
fn a_copy_that_the_plugin_left_empty_fails_and_is_deleted() {
    let (plugin, sidecar) = started();
    let source = sidecar.create("data");
    plugin.inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::IgnoreSource));
    let failed = sidecar.run("disk create copy --from-disk data").exits(1);
    assert_contains(failed.text("message"), &["filled from disk data"]);
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [source]);
}

#[test]
fn a_snapshot_is_pending_and_unusable_until_it_is_ready() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    plugin
        .control()
        .configure(|it| it.snapshot_polls = 3)
        .unwrap();
    plugin.inject(
        Fault::on(Rpc::CreateSnapshot)
            .attempt(2)
            .before(Step::hold("poll")),
    );
    let id = sidecar.begin("snapshot create nightly --disk data");
    plugin.wait_held("poll");
    sidecar.restart();
    let listed = sidecar.run("snapshot list").ok();
    assert_eq!(listed[0]["state"], "creating");
    assert_eq!(listed.column("snapshot_id"), plugin.snapshots());
    (sidecar.run("disk create copy --from-snapshot nightly")).refused("wrong_state");
    assert_contains(sidecar.run("disk destroy data").refused("in_use"), &[&id]);

    plugin.release("poll");
    sidecar.run(format!("op wait {id}")).ok();
    assert_eq!(plugin.state().snapshots[0].polls_until_ready, 0);
    sidecar.run("disk create copy --from-snapshot nightly").ok();
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_snapshot_that_never_becomes_ready_is_deleted_however_it_ends() {
    let (plugin, sidecar) = started_with("give_up_after = '1ms'");
    sidecar.create("data");
    never_ready(&plugin);
    let endings: [&dyn Fn(&str); 3] = [
        &|id| drop(sidecar.run(format!("op cancel {id}")).ok()),
        &|_| drop(sidecar.run("snapshot destroy nightly").ok()),
        &|_| plugin.inject(refuse(Rpc::CreateSnapshot, Code::Internal).times(3)),
    ];
    for end in endings {
        let id = sidecar.begin("snapshot create nightly --disk data");
        sidecar.wait_for(format!("op show {id}"), |operation| {
            operation["waiting_on"].to_string().contains("ready to use")
        });
        end(&id);
        sidecar.run(format!("op wait {id}")).exits(1);
        sidecar.assert_settled(&plugin);
        eventually_eq(|| plugin.snapshots().len(), 0);
    }
}

#[test]
fn a_snapshot_that_outlives_its_deadline_is_made_once() {
    let (plugin, sidecar) = started_with("rpc_timeouts.CreateSnapshot = '200ms'");
    sidecar.create("data");
    plugin.inject(
        Fault::on(Rpc::CreateSnapshot)
            .times(1)
            .after(Step::hold("cut")),
    );
    let id = sidecar.begin("snapshot create nightly --disk data");
    plugin.wait_held("cut");
    let late = sidecar.wait_for(format!("op show {id}"), |it| !it["last_error"].is_null());
    assert_eq!(late["state"], "pending");
    plugin.release("cut");
    let taken = sidecar.run(format!("op wait {id}")).ok();
    assert_eq!(plugin.snapshots(), [taken.text("snapshot_id")]);
    assert!(plugin.state().deleted_snapshots.is_empty());
}

#[test]
fn a_kill_around_any_snapshot_call_orphans_nothing() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    for when in ["before", "after", "committed"] {
        for (rpc, line, count) in [
            ("CreateSnapshot", "create nightly --disk data", 1),
            ("DeleteSnapshot", "destroy nightly", 0),
        ] {
            let point = format!("{when}:{rpc}");
            // A final leftover's calls would reach the point first.
            sidecar.wait_for("status", |it| it["plugins"][0]["pending"] == 0);
            sidecar.kill();
            sidecar.start_crashing_at(&point);
            let caller = sidecar.spawn(format!("snapshot {line} --id {point}"));
            sidecar.wait_crashed();
            sidecar.start();
            drop(caller);
            sidecar.run(format!("snapshot {line} --id {point}")).ok();
            sidecar.assert_settled(&plugin);
            eventually_eq(|| plugin.snapshots().len(), count);
        }
    }
}

#[test]
fn a_source_outlives_the_operation_and_the_leftover_that_read_it() {
    for (rpc, create, destroy) in [
        (
            Rpc::CreateSnapshot,
            "snapshot create new --disk data",
            "disk destroy data",
        ),
        (
            Rpc::CreateVolume,
            "disk create new --from-disk data",
            "disk destroy data",
        ),
        (
            Rpc::CreateVolume,
            "disk create new --from-snapshot old",
            "snapshot destroy old",
        ),
    ] {
        let (plugin, sidecar) = started();
        sidecar.create("data");
        sidecar.run("snapshot create old --disk data").ok();
        plugin.inject(Fault::on(rpc).after(Step::Fail(Code::Unavailable)));
        let id = sidecar.begin(create);
        sidecar.wait_for(format!("op show {id}"), |it| !it["last_error"].is_null());
        assert_contains(sidecar.run(destroy).refused("in_use"), &[&id]);
        let leftover = sidecar.run(format!("op cancel {id}")).ok().text("leftover");
        assert_contains(sidecar.run(destroy).refused("in_use"), &[&leftover]);
        let held = || plugin.volumes().len() + plugin.snapshots().len();
        assert_eq!(held(), 3);

        plugin.heal();
        eventually("the source to be free", || {
            sidecar.run(destroy).code() == Some(0)
        });
        sidecar.assert_settled(&plugin);
        eventually_eq(held, 1);
    }
}

#[test]
fn the_destroy_of_a_clone_that_cannot_be_replayed_waits_out_its_doubt_and_says_so() {
    let (plugin, mut sidecar) = prepared();
    sidecar
        .configure("plugins.fake.settle_window = '1h'")
        .start();
    let source = sidecar.create("data");
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::Fail(Code::Unavailable)),
    );
    sidecar.run("disk create copy --from-disk data").ok();
    sidecar.run("disk expand data --size 2GiB").ok();

    let id = sidecar.begin("disk destroy copy");
    let waiting = sidecar.run(format!("op retry {id}")).json();
    assert_contains(waiting.text("waiting_on"), &["could land after the delete"]);
    assert!(waiting["next_attempt_at"].is_string());
    sidecar.stop();
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());

    sidecar
        .configure("plugins.fake.settle_window = '500ms'")
        .start();
    sidecar.run(format!("op wait {id}")).ok();
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [source]);
}

#[test]
fn reconciliation_reports_untracked_and_missing_snapshots_and_deletes_neither() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    let ours = sidecar.run("snapshot create nightly --disk data").ok();
    sidecar.run("reconcile").ok();
    let control = plugin.control();
    let foreign = control.create_snapshot("foreign", &volume).unwrap().id;
    control.remove(&ours.text("snapshot_id")).unwrap();

    let findings = sidecar.run("reconcile").exits(3)["findings"].clone();
    let kind_of = |id: &str| {
        let mut all = findings.items().iter();
        all.find(|it| it["snapshot_id"] == id).unwrap().text("kind")
    };
    assert_eq!(kind_of(&foreign), "untracked");
    assert_eq!(kind_of(&ours.text("snapshot_id")), "missing");
    (sidecar.run("disk create copy --from-snapshot nightly")).refused("wrong_state");
    assert_eq!(plugin.snapshots(), [foreign]);
}
