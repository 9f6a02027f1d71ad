//! Withdrawing a create.

use diskward_tests::harness::*;
use fake_plugin::{Access, Code, Fault, Rpc, Step};

const CREATE: &str = "disk create data --size 1GiB --id create";

fn hold_a_create(plugin: &Plugin, sidecar: &Sidecar) {
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    sidecar.begin(CREATE);
    plugin.wait_held("made");
}

#[test]
fn a_cancel_in_flight_frees_the_name_and_deletes_only_its_own_volume() {
    let (plugin, sidecar) = started();
    hold_a_create(&plugin, &sidecar);
    // Neither of these may start a second call for the volume.
    sidecar.run("op retry create").ok();
    let cancelled = sidecar.run("op cancel create").ok();
    assert_eq!(cancelled["state"], "cancelled");
    assert_eq!(
        sidecar.run("leftover list").ok().column("id"),
        [cancelled.text("leftover")]
    );
    let successor = sidecar.create("data");
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 2);

    plugin.release("made");
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [successor]);
    assert_eq!(sidecar.run("op wait create").exits(1)["state"], "cancelled");
}

#[test]
fn a_create_withdrawn_around_a_kill_is_cleaned_up() {
    for cancel_first in [true, false] {
        let (plugin, mut sidecar) = started();
        hold_a_create(&plugin, &sidecar);
        if !cancel_first {
            sidecar.restart();
        }
        sidecar.run("op cancel create").ok();
        sidecar.restart();
        plugin.release("made");
        sidecar.assert_settled(&plugin);
        assert!(sidecar.run("disk list").ok().items().is_empty());
    }
}

#[test]
fn a_cancel_before_any_call_sends_nothing() {
    let (plugin, sidecar) = started();
    sidecar.run("plugin pause fake").ok();
    sidecar.begin(CREATE);
    assert!(
        sidecar
            .run("op cancel create")
            .ok()
            .field("leftover")
            .is_null()
    );
    sidecar.run("plugin resume fake").ok();
    sidecar.assert_settled(&plugin);
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
}

#[test]
fn a_late_cancel_is_refused() {
    let (plugin, sidecar) = started();
    let volume = sidecar.run(CREATE).ok().text("volume_id");
    sidecar.run("op cancel create").refused("too_late");
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn destroying_a_disk_being_created_waits_for_its_volume_and_deletes_it() {
    let (plugin, sidecar) = started();
    hold_a_create(&plugin, &sidecar);
    sidecar.begin("disk destroy data --id destroy");
    assert_eq!(sidecar.run("disk show data").ok()["state"], "destroying");
    assert_eq!(sidecar.run("op show create").ok()["state"], "cancelled");

    plugin.release("made");
    sidecar.run("op wait destroy").ok();
    assert!(plugin.volumes().is_empty());
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_queued_retry_is_not_sent_after_the_delete() {
    let (plugin, sidecar) = started_with("settle_window = '1h'");
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::Fail(Code::Unavailable)));
    sidecar.begin(CREATE);
    plugin.wait_answered(Rpc::CreateVolume, 3);
    sidecar.begin("disk destroy data --id destroy");
    plugin.heal();
    sidecar.run("op wait destroy").ok();
    sidecar.run("op retry create").refused("too_late");
    sidecar.assert_settled(&plugin);

    let deleted = plugin.calls(Rpc::DeleteVolume)[0].seq;
    assert!(
        plugin
            .calls(Rpc::CreateVolume)
            .iter()
            .all(|call| call.seq < deleted)
    );
}

#[test]
fn an_untracked_delete_that_is_cancelled_or_refused_leaves_the_volume_ignored() {
    let (plugin, sidecar) = started();
    let made = plugin.control().create_volume("theirs", 1 << 30, Access::Mount);
    let id = made.unwrap().id;
    let delete = format!("untracked delete {id} --yes");
    sidecar.run(format!("untracked ignore {id}")).ok();
    sidecar.run("plugin pause fake").ok();
    sidecar.run(format!("op cancel {}", sidecar.begin(&delete))).ok();
    sidecar.run("plugin resume fake").ok();
    sidecar.run("reconcile").ok();
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::Fail(Code::FailedPrecondition)));
    sidecar.run(&delete).exits(1);
    sidecar.run("reconcile").ok();
    assert_eq!(plugin.volumes(), [id]);
}

#[test]
fn a_retired_frameworks_pending_create_can_be_cancelled() {
    let (plugin, sidecar) = started();
    let framework = "--framework old --epoch 3";
    plugin.inject(Fault::on(Rpc::CreateVolume).times(1).after(Step::hold("made")));
    sidecar.begin(format!("{CREATE} {framework}"));
    plugin.wait_held("made");
    sidecar.run("framework retire old --yes").ok();
    assert_eq!(sidecar.run(format!("op cancel create {framework}")).ok()["state"], "cancelled");
    plugin.release("made");
    sidecar.assert_settled(&plugin);
    assert!(plugin.volumes().is_empty());
}
