//! Restoring, renaming, and the trash.

use fake_plugin::{Code, Fault, Rpc, Step};

use super::*;

const TRASH: &str = "trash_for = '1h'";

#[test]
fn a_restore_puts_the_snapshots_data_under_the_same_name_labels_and_path() {
    let (plugin, sidecar) = started();
    let old = disk_with(&sidecar, "a --label team=db", "good");
    sidecar.run("snapshot create s --disk a").ok();
    sidecar.run("disk expand a --size 2GiB").ok();
    let path = publish(&sidecar, "a");
    fs::write(path.join("file"), "bad").unwrap();
    sidecar
        .run("disk restore a --snapshot s --yes")
        .refused("held");
    sidecar.run("disk unpublish a --holder test").ok();
    sidecar
        .run("disk restore a --snapshot s")
        .refused("not_confirmed");

    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .before(Step::hold("create")),
    );
    let id = sidecar.begin("disk restore a --snapshot s --yes");
    plugin.wait_held("create");
    assert_eq!(plugin.volumes(), [old]);
    sidecar
        .run("disk publish a --holder test")
        .refused("in_use");
    plugin.release("create");
    assert_eq!(ended(&sidecar, &id), "finished");

    assert_tidy(&sidecar, &plugin);
    assert_eq!(contents(&plugin), ["good"]);
    assert_eq!(plugin.state().volumes[0].capacity_bytes, 2 << 30);
    assert_eq!(sidecar.run("disk show a").ok()["labels"]["team"], "db");
    assert_eq!(publish(&sidecar, "a"), path);
}

#[test]
fn a_restore_that_fails_leaves_the_disk_as_it_was() {
    let (plugin, sidecar) = started();
    disk_with(&sidecar, "a", "old");
    sidecar.run("snapshot create s --disk a").ok();
    write(&sidecar, "a", "new");
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Fail(Code::ResourceExhausted)));
    assert_contains(
        failure(&sidecar, "disk restore a --snapshot s --yes"),
        &["RESOURCE_EXHAUSTED"],
    );
    assert_tidy(&sidecar, &plugin);
    assert_eq!(read(&sidecar, "a"), "new");
}

#[test]
fn the_old_volume_stays_for_as_long_as_its_snapshots_may_need_it() {
    for quirk in ["snapshots-go-with-source", "snapshots-hold-source"] {
        let (plugin, sidecar) = hosting(&format!("--driver-name tied.example --quirk {quirk}"), "");
        disk_with(&sidecar, "a", "first");
        sidecar.run("snapshot create s --disk a").ok();
        write(&sidecar, "a", "second");
        sidecar.run("disk restore a --snapshot s --yes").ok();
        sidecar.run("trash purge a --yes").refused("in_use");
        let id = sidecar.run("trash list").ok()[0].text("id");
        sidecar.run(format!("disk destroy {id}")).refused("in_use");
        sidecar.run("reconcile").ok();
        assert_eq!(contents(&plugin), ["first", "second"]);
        assert_contains(
            sidecar.run("trash list").ok()[0].text("waiting_on"),
            &["snapshots (s)"],
        );

        sidecar.run("disk restore a --snapshot s --yes").ok();
        assert_eq!(contents(&plugin), ["first", "second"]);
        // The tie follows the volume from record to record.
        sidecar.run("trash restore a --as b").ok();
        sidecar.run("disk restore b --snapshot s --yes").ok();
        assert_eq!(contents(&plugin), ["first", "first", "second"]);
        sidecar.run("disk destroy b --yes").ok();
        sidecar.run("snapshot destroy s --yes").ok();
        assert_tidy(&sidecar, &plugin);
        assert_eq!(contents(&plugin), ["first"]);
    }
}

#[test]
fn a_rename_keeps_the_data_the_mount_and_the_snapshots() {
    let (plugin, sidecar) = started();
    disk_with(&sidecar, "a", "one");
    sidecar.create("taken");
    sidecar.run("snapshot create s --disk a").ok();
    let path = publish(&sidecar, "a");
    sidecar.run("disk rename a taken").refused("name_taken");
    sidecar.run("disk rename a b").ok();
    sidecar.run("snapshot rename s t").ok();
    assert_eq!(publish(&sidecar, "b"), path);
    assert_eq!(sidecar.run("snapshot show t").ok()["disk"], "b");
    assert_eq!(read(&sidecar, "b"), "one");
    disk_with(&sidecar, "a", "two");
    assert_tidy(&sidecar, &plugin);
    assert_eq!(contents(&plugin), ["", "one", "two"]);
}

#[test]
fn a_new_disk_never_shares_the_directory_of_one_that_had_its_name() {
    let profile = "profiles.p.parameters = { server = 'nas', share = '/export', subDir = '${pvc.metadata.name}' }";
    for frees_the_name in ["disk rename a b", "disk destroy a --yes"] {
        let (plugin, sidecar) = hosting("--imitate nfs", &format!("{TRASH}\n{profile}"));
        disk_with(&sidecar, "a --profile p", "precious");
        sidecar.run(frees_the_name).ok();
        sidecar.create("a --profile p");
        assert_eq!(read(&sidecar, "a"), "");
        sidecar.run("disk destroy a --now --yes").ok();
        assert_eq!(contents(&plugin), ["precious"]);
    }
}

#[test]
fn a_destroy_frees_the_name_at_once_and_can_be_undone() {
    let (plugin, mut sidecar) = hosting("", TRASH);
    disk_with(&sidecar, "a --label k=v", "first");
    sidecar.run("disk destroy a --yes").ok();
    disk_with(&sidecar, "a", "second");
    sidecar.restart();
    sidecar.run("reconcile").ok();
    sidecar.run("trash restore a").refused("name_taken");
    sidecar.run("disk destroy a --yes").ok();
    assert_contains(
        sidecar.run("trash restore a").refused("wrong_state"),
        &["give the id"],
    );

    let first = sidecar.run("trash list").ok()[0].text("id");
    sidecar.run(format!("trash restore {first} --as b")).ok();
    assert_eq!(read(&sidecar, "b"), "first");
    assert_eq!(sidecar.run("disk show b").ok()["labels"]["k"], "v");
    assert_eq!(contents(&plugin), ["first", "second"]);
    sidecar.run("trash purge --yes").ok();
    assert_eq!(contents(&plugin), ["first"]);
    sidecar.run("disk destroy b --now --yes").ok();
    assert_eq!(plugin.volumes().len(), 0);
}

#[test]
fn the_trash_is_purged_when_its_time_is_up_and_says_so_if_it_cannot_be() {
    let (plugin, sidecar) = hosting("", "trash_for = '300ms'");
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::Fail(Code::InvalidArgument)));
    sidecar.create("a");
    let asked = std::time::SystemTime::now();
    sidecar.run("disk destroy a --yes").ok();
    sidecar.wait_for("reconcile", |it| it.to_string().contains("unpurged"));
    plugin.heal();
    assert_tidy(&sidecar, &plugin);
    let first = arrival(&plugin.calls(Rpc::DeleteVolume)[0]);
    assert!(first.duration_since(asked).unwrap().as_millis() >= 300);
}

#[test]
fn a_create_that_finds_no_room_says_what_the_trash_holds() {
    let (plugin, sidecar) = hosting("", TRASH);
    plugin
        .control()
        .configure(|it| it.pool_bytes = 1 << 30)
        .unwrap();
    sidecar.create("a");
    sidecar.run("disk destroy a --yes").ok();
    assert_contains(
        failure(&sidecar, "disk create b --size 1GiB"),
        &["trash", "1.0 GiB", "trash purge"],
    );
    sidecar.run("trash purge a --yes").ok();
    sidecar.create("b");
}

#[test]
fn a_framework_restores_its_disk_from_an_operators_snapshot_and_keeps_the_old_volume() {
    let (plugin, sidecar) = hosting("", TRASH);
    let (web, other) = ("--framework web --epoch 1", "--framework other --epoch 1");
    sidecar.create(format!("a {web}"));
    sidecar.create(format!("b {other}"));
    sidecar.run("snapshot create s --disk a").ok();
    sidecar
        .run(format!("disk restore b --snapshot s --yes {other}"))
        .refused("forbidden");
    sidecar
        .run(format!("disk restore a --snapshot s --yes {web}"))
        .ok();
    sidecar
        .run(format!("trash restore a --as c {other}"))
        .refused("forbidden");
    sidecar.run(format!("trash purge a --yes {web}")).ok();
    assert_eq!(plugin.volumes().len(), 2);
}

#[test]
fn a_disk_that_only_seems_to_be_missing_goes_to_the_trash_too() {
    let (plugin, sidecar) = hosting("", TRASH);
    let id = disk_with(&sidecar, "a", "data");
    plugin.control().remove(&id).unwrap();
    sidecar.run("reconcile").exits(3);
    plugin.control().restore(&id).unwrap();
    sidecar.run("disk destroy a").ok();
    sidecar.run("reconcile").ok();
    sidecar.run("trash restore a").ok();
    assert_eq!(read(&sidecar, "a"), "data");
}

#[test]
fn a_ledger_from_before_a_restore_and_a_rename_is_recovered_with_nothing_deleted() {
    let (plugin, mut sidecar) = hosting(
        "--driver-name tied.example --quirk snapshots-go-with-source",
        "",
    );
    disk_with(&sidecar, "a", "good");
    sidecar
        .configure("schedules.s = { every = '1h', keep = 1, disks = ['a'] }")
        .run("reload")
        .ok();
    let taken = sidecar.wait_for("snapshot list", |it| it[0]["schedule"] == "s")[0].text("name");
    let backup = sidecar.world().path("backup");
    sidecar.run(format!("backup {}", backup.display())).ok();
    write(&sidecar, "a", "bad");
    sidecar.run(format!("snapshot rename {taken} keeper")).ok();
    sidecar.run("disk restore a --snapshot keeper --yes").ok();
    sidecar.stop();
    sidecar
        .world()
        .shell("rm -f $2-wal $2-shm; cp $1 $2", &[backup, sidecar.ledger()]);
    sidecar.start_unhealthy();
    sidecar.wait_for("plugin list", |it| it[0]["driver"] == "tied.example");
    sidecar.run("recover --yes").ok();
    sidecar.run("plugin resume fake").ok();

    assert_eq!(read(&sidecar, "a"), "good");
    assert!(sidecar.run("snapshot show keeper").ok()["schedule"].is_null());
    sidecar.run("trash purge a --yes").refused("in_use");
    assert_eq!((contents(&plugin).len(), plugin.snapshots().len()), (2, 1));
}
