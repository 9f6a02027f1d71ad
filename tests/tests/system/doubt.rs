//! Creates and destroys whose answers are late, lost or misleading.

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Quirk, Rpc, Step};

const CREATE: &str = "disk create data --size 1GiB --id create";
const IMPATIENT: &str = "rpc_timeouts = { CreateVolume = '300ms' }";

fn on_create() -> Fault {
    Fault::on(Rpc::CreateVolume)
}

fn wait_for_error(sidecar: &Sidecar, operation: &str, code: &str) -> Value {
    sidecar.wait_for(format!("op show {operation}"), |operation| {
        operation["last_error"]
            .as_str()
            .is_some_and(|error| error.contains(code))
    })
}

/// The create finishes with the only volume ever made, by repeating one request.
#[track_caller]
fn assert_finishes_with_one_volume(plugin: &Plugin, sidecar: &Sidecar) {
    let volume = sidecar.run("op wait create").ok().text("volume_id");
    sidecar.assert_settled(plugin);
    assert_eq!(plugin.volumes(), [volume]);
    assert!(plugin.state().deleted_volumes.is_empty());
    let calls = plugin.calls(Rpc::CreateVolume);
    assert!(calls.len() > 1, "nothing was replayed");
    assert!(
        calls
            .iter()
            .all(|call| call.request_digest == calls[0].request_digest)
    );
}

#[test]
fn a_timeout_then_aborted_then_ok_is_one_volume() {
    let (plugin, sidecar) = started_with(IMPATIENT);
    plugin.inject(on_create().times(1).after(Step::hold("made")));
    let waiter = sidecar.spawn(CREATE);
    eventually("the command to show what it waits for", || {
        let shown = waiter.stderr();
        ["attempt", "ABORTED", "next try"]
            .iter()
            .all(|part| shown.contains(part))
    });
    assert_eq!(sidecar.run("disk show data").ok()["state"], "creating");

    plugin.release("made");
    waiter.wait().ok();
    assert_finishes_with_one_volume(&plugin, &sidecar);
    let history = sidecar.run_plain("op show create").stdout;
    assert_contains(
        history,
        &["DEADLINE_EXCEEDED", "ABORTED", "CreateVolume: OK"],
    );
}

#[test]
fn aborted_without_end_stays_pending_and_shows_its_first_error() {
    let (plugin, sidecar) = started_with(&format!("{IMPATIENT}\ngive_up_after = '1ms'"));
    plugin.inject(on_create().times(1).before(Step::Hang));
    sidecar.begin(CREATE);
    plugin.wait_answered(Rpc::CreateVolume, 5);
    let operation = wait_for_error(&sidecar, "create", "ABORTED");
    assert_eq!(operation["state"], "pending");
    assert_contains(operation.text("first_error"), &["DEADLINE_EXCEEDED"]);
    let status = sidecar.run("status").ok();
    assert_eq!(status["plugins"][0]["pending"], 1);
    assert!(status["plugins"][0]["oldest_pending_at"].is_string());

    plugin.heal();
    assert_finishes_with_one_volume(&plugin, &sidecar);
}

#[test]
fn any_unclear_answer_after_the_work_is_replayed() {
    let failures = [
        Code::Internal,
        Code::Unknown,
        Code::DataLoss,
        Code::AlreadyExists,
        Code::DeadlineExceeded,
        Code::Cancelled,
        Code::Unavailable,
        Code::Aborted,
    ];
    let mishaps = failures
        .map(Step::Fail)
        .into_iter()
        .chain([Step::Disconnect]);
    // An oversized reply reads as OUT_OF_RANGE, which from the plugin itself would be final.
    let replies = [Quirk::NoId, Quirk::Garble, Quirk::Pad(17 << 20)];
    let faults = mishaps.map(|step| on_create().after(step));
    let faults = faults.chain(replies.map(|quirk| on_create().quirk(quirk)));

    let (plugin, sidecar) = started();
    for (nth, fault) in faults.enumerate() {
        plugin.inject(fault.clone().times(1));
        let created = sidecar.run(format!("disk create d{nth} --size 1GiB")).ok();
        assert_eq!(created["attempts"], 2, "{fault:?}");
        assert_eq!(plugin.volumes().len(), nth + 1, "{fault:?}");
    }
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_clean_refusal_is_tried_once_and_frees_the_name() {
    let refusals = [
        Code::ResourceExhausted,
        Code::NotFound,
        Code::FailedPrecondition,
        Code::PermissionDenied,
        Code::Unauthenticated,
        Code::InvalidArgument,
        Code::OutOfRange,
        Code::Unimplemented,
    ];
    let (plugin, sidecar) = started();
    for code in refusals {
        // The text sounds temporary, and must not matter.
        let text = "operation pending, timed out";
        plugin.inject(on_create().times(1).before(Step::Fail(code)).message(text));
        let failed = sidecar.run("disk create data --size 1GiB").exits(1);
        assert_eq!(failed["state"], "failed", "{code}");
        assert!(failed.field("leftover").is_null(), "{code}");
        assert_contains(failed.text("last_error"), &[text]);
    }
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), refusals.len());
    assert_eq!([sidecar.create("data")], *plugin.volumes());
}

#[test]
fn a_refusal_after_a_timeout_fails_with_a_leftover_that_is_cleaned_up() {
    let (plugin, sidecar) = started_with(&format!("{IMPATIENT}\ngive_up_after = '200ms'"));
    plugin.inject(on_create().times(1).after(Step::hold("made")));
    plugin.inject(on_create().on_arrival(Step::Fail(Code::ResourceExhausted)));
    let failed = sidecar.run(CREATE).exits(1);
    assert_contains(
        failed.text("message"),
        &["RESOURCE_EXHAUSTED", "clean-up goes on"],
    );
    plugin.wait_held("made");
    assert_eq!(plugin.volumes().len(), 1);
    assert_eq!(
        sidecar.run("leftover list").ok().column("id"),
        [failed.text("leftover")]
    );

    plugin.heal();
    sidecar.assert_settled(&plugin);
    assert_eq!(sidecar.run("op show create").ok()["state"], "failed");
    assert!(sidecar.run("disk list").ok().items().is_empty());
}

#[test]
fn internal_without_end_fails_with_a_leftover_that_outlives_a_kill() {
    let (plugin, mut sidecar) = started_with("give_up_after = '100ms'");
    plugin.inject(on_create().after(Step::Fail(Code::Internal)));
    let leftover = sidecar.run(CREATE).exits(1).text("leftover");
    sidecar.restart();
    assert_eq!(sidecar.run("leftover list").ok().column("id"), [leftover]);
    assert_eq!(plugin.volumes().len(), 1);

    plugin.heal();
    sidecar.assert_settled(&plugin);
    assert!(sidecar.run("disk list").ok().items().is_empty());
}

#[test]
fn a_create_that_lands_after_its_delete_is_deleted_too() {
    let (plugin, mut sidecar) = started_with(&format!("{IMPATIENT}\nsettle_window = '1h'"));
    plugin.inject(on_create().times(1).on_arrival(Step::hold("stalled")));
    let first = sidecar.run(CREATE).ok().text("volume_id");
    sidecar.run("disk destroy data").ok();
    plugin.release("stalled");
    let late = eventually_some("the stalled create to land", || plugin.volumes().pop());
    assert_ne!(late, first);

    // The window ends.
    sidecar
        .configure("plugins.fake.settle_window = '200ms'")
        .restart();
    eventually("the late volume to be deleted", || {
        !plugin.volumes().contains(&late)
    });
    sidecar.assert_settled(&plugin);
    assert!(sidecar.run("disk list").ok().items().is_empty());
}

#[test]
fn a_replay_is_the_stored_request_although_its_profile_has_changed() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure("profiles.p = { fs_type = 'xfs', parameters = { tier = 'old' } }");
    sidecar.start();
    plugin.inject(on_create().after(Step::Fail(Code::Unavailable)));
    sidecar.begin(format!("{CREATE} --profile p"));
    plugin.wait_answered(Rpc::CreateVolume, 1);

    sidecar.kill();
    plugin.heal();
    sidecar.configure("profiles.p = { fs_type = 'ext4', parameters = { tier = 'new' } }");
    sidecar.start();
    assert_finishes_with_one_volume(&plugin, &sidecar);
    assert_eq!(plugin.state().volumes[0].parameters["tier"], "old");
}

#[test]
fn the_back_off_survives_a_restart_and_retry_cuts_it_short() {
    let (plugin, mut sidecar) = started_with("retry_initial = '1h'\nretry_max = '1h'");
    plugin.inject(on_create().times(1).after(Step::Fail(Code::Unavailable)));
    sidecar.begin(CREATE);
    let due = wait_for_error(&sidecar, "create", "UNAVAILABLE").text("next_attempt_at");
    sidecar.restart();
    let waiting = sidecar.run("op wait create --timeout 300ms").exits(3);
    assert_eq!(waiting["next_attempt_at"], due);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);

    sidecar.run("op retry create").ok();
    assert_finishes_with_one_volume(&plugin, &sidecar);
    sidecar.run("op retry create").refused("too_late");
}

#[test]
fn a_long_deadline_for_one_method_lets_a_slow_create_finish_in_one_call() {
    let (plugin, sidecar) =
        started_with("rpc_timeout = '100ms'\nrpc_timeouts = { CreateVolume = '10m' }");
    plugin.inject(on_create().before(Step::Delay(std::time::Duration::from_millis(500))));
    assert_eq!(sidecar.run(CREATE).ok()["attempts"], 1);
}

#[test]
fn a_plugin_that_copies_again_for_each_replay_can_be_paused_and_its_extras_are_reported() {
    let (plugin, sidecar) = started();
    plugin.inject(
        on_create()
            .quirk(Quirk::Duplicate)
            .after(Step::Fail(Code::DeadlineExceeded)),
    );
    sidecar.begin(CREATE);
    plugin.wait_answered(Rpc::CreateVolume, 3);
    sidecar.run("plugin pause fake").ok();
    sidecar.wait_for("op show create", |operation| {
        operation["waiting_on"]
            .as_str()
            .is_some_and(|on| on.contains("paused"))
    });
    let mut copies = plugin.volumes();
    sidecar.run("op wait create --timeout 500ms").exits(3);
    assert_eq!(plugin.volumes(), copies);

    plugin.heal();
    sidecar.run("plugin resume fake").ok();
    let kept = sidecar.run("op wait create").ok().text("volume_id");
    copies.retain(|copy| *copy != kept);
    assert_eq!(
        sidecar.run("reconcile").exits(3)["findings"].column("volume_id"),
        copies
    );
}

#[test]
fn a_second_volume_for_one_name_is_reported_and_left_alone() {
    let (plugin, sidecar) = started_with(IMPATIENT);
    plugin.inject(
        on_create()
            .times(1)
            .quirk(Quirk::NoLock)
            .before(Step::hold("looked")),
    );
    let ours = sidecar.run(CREATE).ok().text("volume_id");
    plugin.release("looked");
    let extra = eventually_some("the second volume", || {
        plugin.volumes().into_iter().find(|id| *id != ours)
    });
    let findings = &sidecar.run("reconcile").exits(3)["findings"];
    assert_eq!(findings.column("kind"), ["untracked"]);
    assert_eq!(findings.column("volume_id"), [extra]);
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
}

#[test]
fn an_answer_with_another_disks_volume_fails_and_deletes_nothing() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("first");
    plugin.inject(on_create().quirk(Quirk::ReplyId(volume.clone())));
    assert_contains(
        sidecar.run(CREATE).exits(1).text("message"),
        &[&volume, "first"],
    );
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_volume_that_is_too_small_fails_and_is_deleted() {
    let (plugin, sidecar) = started();
    plugin.inject(on_create().quirk(Quirk::Capacity(1 << 20)));
    assert_eq!(sidecar.run(CREATE).exits(1)["state"], "failed");
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.state().deleted_volumes.len(), 1);
}

#[test]
fn a_refused_destroy_leaves_the_disk_ready() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::Fail(Code::FailedPrecondition)));
    assert_eq!(sidecar.run("disk destroy data").exits(1)["state"], "failed");
    assert_eq!(sidecar.run("disk show data").ok()["state"], "ready");
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_destroy_in_doubt_ends_only_on_ok_and_cannot_be_cancelled() {
    let (plugin, sidecar) = started_with("give_up_after = '1ms'");
    sidecar.create("data");
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::Fail(Code::Internal)));
    sidecar.begin("disk destroy data --id destroy");
    plugin.wait_answered(Rpc::DeleteVolume, 4);
    sidecar.run("op cancel destroy").refused("too_late");
    assert_eq!(sidecar.run("disk show data").ok()["state"], "destroying");

    plugin.heal();
    sidecar.run("op wait destroy").ok();
    assert!(plugin.volumes().is_empty());
}
