//! `plugin check`: what it finds, and that it leaves nothing.

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Quirk, Rpc, Step};

use crate::using::*;

const CHECK: &str = "plugin check fake --size 1MiB";

/// The rows with this word for their result or their replay, as `clone block`.
fn rows(report: &Value, word: &str) -> Vec<String> {
    let all = report["checks"].items().iter();
    let name = |row: &Value| {
        let access = row.field("access").as_str().unwrap_or("plugin");
        format!("{} {access}", row.text("check"))
    };
    let wanted = all.filter(|row| row["result"] == word || row["replay"] == word);
    wanted.map(name).collect()
}

#[track_caller]
fn assert_clean(sidecar: &Sidecar, plugin: &Plugin) {
    assert_down(sidecar, plugin);
    eventually("the plugin to be empty", || {
        plugin.volumes().is_empty() && plugin.snapshots().is_empty()
    });
}

#[test]
fn a_sound_plugin_passes_with_every_call_replayed_and_other_disks_untouched() {
    let (plugin, sidecar) = started();
    let bystander = sidecar.create("plugin-check-mine");
    let report = sidecar.run(format!("{CHECK} --modify iops=1")).ok();
    assert_eq!(report["works"], true);
    assert_eq!(rows(&report, "skipped"), [] as [&str; 0], "{report:#}");
    for row in report["checks"].items() {
        if ["restore", "clone"].contains(&row.text("check").as_str()) {
            assert_eq!(row["detail"], "data read back");
        }
    }
    assert_down(&sidecar, &plugin);
    assert_eq!(plugin.volumes(), [bystander]);
    assert_eq!(plugin.state().deleted_volumes.len(), 8);

    let changing = [
        Rpc::CreateVolume,
        Rpc::DeleteVolume,
        Rpc::CreateSnapshot,
        Rpc::DeleteSnapshot,
        Rpc::ControllerExpandVolume,
        Rpc::NodeExpandVolume,
        Rpc::ControllerModifyVolume,
    ];
    for rpc in changing.into_iter().chain(UP).chain(DOWN) {
        let calls = plugin.calls(rpc);
        let pairs = calls[usize::from(rpc == Rpc::CreateVolume)..].chunks(2);
        assert!(pairs.len() >= 2, "{rpc:?}");
        for pair in pairs {
            assert_eq!(pair[0].request_digest, pair[1].request_digest, "{rpc:?}");
        }
    }
}

#[test]
fn a_refused_replay_is_reported_and_the_check_goes_on() {
    let (plugin, sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::RefuseCloneReplay));
    plugin.inject(Fault::on(Rpc::DeleteSnapshot).quirk(Quirk::MissingIsNotFound));
    let plain = sidecar.run_plain(CHECK);
    assert_eq!(plain.code(), Some(1));
    assert_contains(
        plain.stdout,
        &[
            "replay of CreateVolume: ALREADY_EXISTS",
            "replay of DeleteSnapshot: NOT_FOUND",
            "clone mount, destroy snapshot mount, clone block, destroy snapshot block\n",
        ],
    );
    assert_clean(&sidecar, &plugin);
}

#[test]
fn a_replay_that_makes_a_second_volume_leaks_neither() {
    let (mut plugin, mut sidecar) = prepared();
    let flags = "--quirk duplicate --disable LIST_VOLUMES,LIST_SNAPSHOTS";
    plugin.flags(flags).restart();
    sidecar.start();
    let report = sidecar.run(CHECK).exits(1);
    let mount = [
        "create mount",
        "apart mount",
        "snapshot mount",
        "restore mount",
        "clone mount",
    ];
    assert_eq!(rows(&report, "broken")[..5], mount);
    assert_clean(&sidecar, &plugin);
    let state = plugin.state();
    assert_eq!(
        (state.deleted_volumes.len(), state.deleted_snapshots.len()),
        (16, 4)
    );
}

#[test]
fn a_replay_that_is_turned_away_does_not_lose_the_first_volume() {
    for code in [Code::Aborted, Code::Unavailable] {
        let (mut plugin, mut sidecar) = prepared();
        plugin
            .flags("--quirk duplicate --disable LIST_VOLUMES")
            .restart();
        sidecar.start();
        let replay = Fault::on(Rpc::CreateVolume).skip(1).times(1);
        plugin.inject(replay.before(Step::Fail(code)));
        let report = sidecar.run(CHECK).exits(1);
        assert_eq!(rows(&report, "broken")[0], "create mount");
        assert_clean(&sidecar, &plugin);
    }
}

#[test]
fn a_copy_without_the_data_is_broken() {
    let (plugin, sidecar) = started();
    plugin.inject(
        Fault::on(Rpc::CreateSnapshot)
            .times(1)
            .before(Step::hold("asked")),
    );
    let check = sidecar.spawn(CHECK);
    plugin.wait_held("asked");
    let data = backing(&plugin, &plugin.volumes()[0]).join("plugin-check");
    std::fs::write(data, "not what the check wrote, and longer").unwrap();
    plugin.release("asked");
    let report = check.wait().exits(1);
    assert_eq!(rows(&report, "broken"), ["restore mount", "clone mount"]);
    assert_clean(&sidecar, &plugin);
}

#[test]
fn what_is_not_advertised_is_skipped_and_what_fails_is_broken() {
    let (mut plugin, mut sidecar) = prepared();
    let off = "CLONE_VOLUME,CREATE_DELETE_SNAPSHOT,ONLINE_EXPANSION,GET_CAPACITY";
    plugin.flags(format!("--disable {off}")).restart();
    sidecar.start();
    plugin.inject(
        refuse(Rpc::CreateVolume, Code::InvalidArgument)
            .skip(4)
            .times(1),
    );
    let report = sidecar.run(CHECK).ok();
    assert_eq!(
        rows(&report, "skipped"),
        [
            "capacity plugin",
            "modify mount",
            "snapshot mount",
            "clone mount",
            "create block"
        ]
    );

    plugin.inject(refuse(Rpc::ControllerExpandVolume, Code::Unimplemented));
    let report = sidecar.run(CHECK).exits(1);
    assert_eq!(
        rows(&report, "broken"),
        ["expand offline mount", "expand offline block"]
    );
    assert_clean(&sidecar, &plugin);
    sidecar
        .run("plugin check absent")
        .error(2, "invalid_argument");
    (sidecar.run(format!("{CHECK} --profile absent"))).error(2, "invalid_argument");
}

#[test]
fn the_next_check_removes_what_a_killed_one_left() {
    for (rpc, nth) in [(Rpc::CreateVolume, 0), (Rpc::CreateVolume, 7), (UP[2], 1)] {
        let (plugin, mut sidecar) = started();
        plugin.inject(Fault::on(rpc).skip(nth).times(1).after(Step::hold("done")));
        let check = sidecar.spawn(CHECK);
        plugin.wait_held("done");
        drop(check);
        sidecar.kill();
        plugin.release("done");
        sidecar.start();
        sidecar.assert_settled(&plugin);
        assert!(!plugin.volumes().is_empty());

        let report = sidecar.run(CHECK).ok();
        assert_eq!(report["checks"][0]["check"], "earlier check");
        assert_clean(&sidecar, &plugin);
    }
}

#[test]
fn cancelling_during_a_replay_that_makes_a_second_volume_leaks_neither() {
    let (plugin, sidecar) = started();
    let replay = Fault::on(Rpc::CreateVolume).skip(1).times(1);
    plugin.inject(replay.quirk(Quirk::Duplicate).after(Step::hold("twin")));
    let check = sidecar.spawn(CHECK);
    plugin.wait_held("twin");
    drop(check);
    let id = sidecar.run("op list").ok()[0].text("id");
    sidecar.run(format!("op cancel {id}")).ok();
    assert_eq!(plugin.volumes().len(), 2);
    plugin.release("twin");
    assert_clean(&sidecar, &plugin);
}

#[test]
fn ctrl_c_says_that_scratch_disks_may_stay_and_how_to_remove_them() {
    let (plugin, sidecar) = started();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    let mut check = sidecar.spawn(CHECK);
    plugin.wait_held("made");
    check.signal(Signal::INT);
    assert_contains(
        check.wait().error(3, "interrupted"),
        &["may stay", "diskward plugin check fake", "disk destroy"],
    );
    plugin.release("made");
    sidecar.wait_for("disk list", |disks| disks.column("state") == ["ready"]);
    sidecar.run(CHECK).ok();
    assert_clean(&sidecar, &plugin);
}
