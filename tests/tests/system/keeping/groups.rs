//! Snapshots of several disks at once.

use fake_plugin::{Capability, Code, Fault, Rpc, Step};

use super::*;

#[test]
fn a_group_is_made_restored_from_and_destroyed_as_a_whole() {
    let (plugin, sidecar) = started();
    plugin
        .control()
        .configure(|it| it.snapshot_polls = 2)
        .unwrap();
    disk_with(&sidecar, "a", "one");
    disk_with(&sidecar, "b", "two");
    plugin.inject(
        Fault::on(Rpc::CreateVolumeGroupSnapshot)
            .times(1)
            .after(Step::Fail(Code::DeadlineExceeded)),
    );
    sidecar.run("snapshot create g --disk a --disk b").ok();
    assert_eq!(
        (
            plugin.snapshots().len(),
            plugin.calls(Rpc::CreateSnapshot).len()
        ),
        (2, 0)
    );
    sidecar.run("reconcile").ok();

    write(&sidecar, "b", "spoilt");
    sidecar.run("disk restore b --snapshot g --yes").ok();
    sidecar.run("disk create c --from-snapshot g.a").ok();
    assert_eq!(contents(&plugin), ["one", "one", "two"]);
    sidecar.run("snapshot destroy g.a --yes").refused("in_use");
    sidecar.run("snapshot destroy g --yes").ok();
    assert_eq!(plugin.snapshots().len(), 0);
    assert_tidy(&sidecar, &plugin);
}

#[test]
fn a_group_is_refused_where_no_driver_can_make_it_consistent() {
    let (plugin, other, mut sidecar) = two_plugins();
    for disk in ["a --plugin fake", "b --plugin fake", "c --plugin other"] {
        sidecar.create(disk);
    }
    assert_contains(
        failure(&sidecar, "snapshot create g --disk a --disk c"),
        &["fake", "other"],
    );
    plugin
        .control()
        .configure(|it| it.disabled.extend([Capability::GroupSnapshots]))
        .unwrap();
    sidecar.restart();
    sidecar
        .run("snapshot create g --disk a --disk b")
        .refused("unsupported");
    assert_eq!(plugin.snapshots().len() + other.snapshots().len(), 0);
}

#[test]
fn a_group_that_is_cancelled_in_doubt_leaves_no_snapshot() {
    let (plugin, mut sidecar) = started();
    sidecar.create("a");
    sidecar.create("b");
    plugin.inject(
        Fault::on(Rpc::CreateVolumeGroupSnapshot)
            .times(1)
            .after(Step::hold("made")),
    );
    let id = sidecar.begin("snapshot create g --disk a --disk b");
    plugin.wait_held("made");
    sidecar.run(format!("op cancel {id}")).ok();
    sidecar.kill();
    plugin.release("made");
    sidecar.start();
    assert_tidy(&sidecar, &plugin);
    eventually("them to be gone", || plugin.snapshots().is_empty());
}
