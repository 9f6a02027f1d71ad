//! Publishing and unpublishing: holders, paths, and teardowns that go wrong.

use std::{fs, path::PathBuf, time::Duration};

use diskward_tests::harness::*;
use fake_plugin::{Capability, Code, Fault, Quirk, Rpc, Step};

use crate::using::*;

/// Kills the sidecar before each call, after its answer, and after that is committed.
fn survives_a_kill_at_every_step(options: &str) {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create(format!("data {options}"));
    write(&publish(&sidecar, "data", "web")).unwrap();
    unpublish(&sidecar, "data", "web");
    let points = |calls: [Rpc; 3]| {
        let around = |rpc| ["before", "after", "committed"].map(|when| format!("{when}:{rpc:?}"));
        ["accepted".to_owned()]
            .into_iter()
            .chain(calls.into_iter().flat_map(around))
    };
    let crash = |sidecar: &mut Sidecar, verb: &str, point: &str| {
        let id = format!("{verb}-{point}");
        sidecar.kill();
        sidecar.start_crashing_at(point);
        let caller = sidecar.spawn(format!("disk {verb} data --holder web --id {id}"));
        sidecar.wait_crashed();
        drop(caller);
        sidecar.start();
        sidecar.run(format!("op wait {id}")).ok()
    };
    for (up, down) in points(UP).zip(points(DOWN)) {
        let path = PathBuf::from(crash(&mut sidecar, "publish", &up).text("path"));
        assert!(holds_data(&path), "after {up}");
        assert_eq!(plugin.state().publications.len(), 1, "after {up}");
        crash(&mut sidecar, "unpublish", &down);
        assert_down(&sidecar, &plugin);
        assert!(holds_data(&backing(&plugin, &volume)), "after {down}");
    }
    sidecar.run("disk destroy data").ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_mount_volume_survives_a_kill_at_every_step_up_and_down() {
    survives_a_kill_at_every_step("");
}

#[test]
fn a_block_volume_survives_a_kill_at_every_step_up_and_down() {
    survives_a_kill_at_every_step("--block");
}

#[test]
fn holders_share_a_path_and_the_last_one_out_tears_down() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    for (first, last) in [("a", "b"), ("b", "a")] {
        let path = publish(&sidecar, "data", "a");
        let plain = sidecar.run_plain("disk publish data --holder b");
        assert_eq!(plain.stdout, format!("{}\n", path.display()));
        write(&path).unwrap();
        sidecar.restart();
        let disk = sidecar.run("disk show data").ok();
        assert_eq!(disk["holds"].column("holder"), ["a", "b"]);
        assert_contains(sidecar.run("disk destroy data").refused("held"), &["a, b"]);

        unpublish(&sidecar, "data", first);
        unpublish(&sidecar, "data", first);
        assert!(holds_data(&path));
        unpublish(&sidecar, "data", last);
        assert_down(&sidecar, &plugin);
    }
    assert_eq!(plugin.calls(Rpc::NodeStageVolume).len(), 2);
}

#[test]
fn only_advertised_steps_are_called() {
    let (mut plugin, mut sidecar) = prepared();
    (plugin.flags("--disable PUBLISH_UNPUBLISH_VOLUME,STAGE_UNSTAGE_VOLUME")).restart();
    sidecar.start();
    let volume = sidecar.create("data");
    write(&publish(&sidecar, "data", "web")).unwrap();
    unpublish(&sidecar, "data", "web");
    assert_down(&sidecar, &plugin);
    assert!(holds_data(&backing(&plugin, &volume)));
    for rpc in UP[..2].iter().chain(&DOWN[1..]) {
        assert!(plugin.calls(*rpc).is_empty(), "{rpc:?}");
    }
}

#[test]
fn a_read_only_path_is_never_shared_with_a_writer() {
    for options in ["", "--block"] {
        let (plugin, sidecar) = started();
        sidecar.create(format!("data {options}"));
        write(&publish(&sidecar, "data", "writer")).unwrap();
        let reader = sidecar.run("disk publish data --holder reader --read-only");
        assert_contains(reader.refused("held"), &["read-write", "writer"]);
        unpublish(&sidecar, "data", "writer");

        let path = publish(&sidecar, "data", "reader --read-only");
        assert!(holds_data(&path));
        assert!(plugin.state().publications[0].read_only);
        // Without the right to mount, the plugin makes a link, which enforces nothing.
        assert_eq!(write(&path).is_ok(), path.is_symlink());
        (sidecar.run("disk publish data --holder writer")).refused("held");
        unpublish(&sidecar, "data", "reader");
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn the_access_mode_decides_how_many_targets_and_holders_there_are() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(
        "profiles.many.access_mode = 'single-node-multi-writer'
         profiles.one.access_mode = 'single-node-single-writer'",
    );
    sidecar.start();
    sidecar.create("many --profile many");
    let writer = publish(&sidecar, "many", "writer");
    let reader = publish(&sidecar, "many", "reader --read-only");
    assert_ne!(writer, reader);
    write(&writer).unwrap();
    unpublish(&sidecar, "many", "writer");
    assert!(holds_data(&reader) && !writer.exists());
    assert_eq!(plugin.state().stagings.len(), 1);
    unpublish(&sidecar, "many", "reader");

    sidecar.create("one --profile one");
    publish(&sidecar, "one", "first");
    publish(&sidecar, "one", "first");
    let second = sidecar.run("disk publish one --holder second");
    assert_contains(second.refused("held"), &["first"]);
    unpublish(&sidecar, "one", "first");
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_refused_publish_undoes_the_steps_before_it() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    for rpc in UP {
        plugin.inject(refuse(rpc, Code::InvalidArgument).times(1));
        let failed = sidecar.run("disk publish data --holder web").exits(1);
        assert!(failed.field("path").is_null());
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn a_cancelled_publish_undoes_the_step_that_was_under_way() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    for rpc in UP {
        let lost = Fault::on(rpc).times(1).after(Step::hold("done"));
        plugin.inject(lost.after(Step::Fail(Code::Unavailable)));
        let id = sidecar.begin("disk publish data --holder web");
        plugin.wait_held("done");
        sidecar.run(format!("op cancel {id}")).ok();
        plugin.release("done");
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn an_ok_that_mounted_nothing_hands_out_no_path() {
    let (plugin, sidecar) = started_with("give_up_after = '100ms'");
    sidecar.create("data");
    plugin.inject(Fault::on(Rpc::NodePublishVolume).quirk(Quirk::SkipWork));
    let failed = sidecar.run("disk publish data --holder web").exits(1);
    assert_contains(failed.text("message"), &["nothing is mounted"]);
    assert!(failed.field("path").is_null());
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_failed_teardown_stays_unfinished_and_blocks_deletion() {
    let (plugin, sidecar) = started_with("give_up_after = '1ms'");
    sidecar.create("data");
    for rpc in DOWN {
        publish(&sidecar, "data", "web");
        let earlier = plugin.calls(rpc).len();
        plugin.inject(refuse(rpc, Code::Internal));
        let id = sidecar.begin("disk unpublish data --holder web");
        plugin.wait_answered(rpc, earlier + 3);
        assert_eq!(
            sidecar.run(format!("op show {id}")).ok()["state"],
            "pending"
        );
        let refusal = sidecar.run("disk destroy data").refused("held");
        assert_contains(refusal, &["web", &format!("{rpc:?}"), "--force"]);
        assert_eq!(plugin.state().attachments.len(), 1);

        plugin.heal();
        sidecar.run(format!("op wait {id}")).ok();
        assert_down(&sidecar, &plugin);
    }
}

#[test]
fn an_ok_that_unmounted_nothing_completes_no_teardown() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    let path = publish(&sidecar, "data", "web");
    write(&path).unwrap();
    let idle = Fault::on(Rpc::NodeUnpublishVolume).quirk(Quirk::SkipWork);
    plugin.inject(idle.times(2));
    let id = sidecar.begin("disk unpublish data --holder web");
    let ended = sidecar.run(format!("op wait {id}")).ok();
    assert_contains(ended.text("first_error"), &["is still"]);
    assert_down(&sidecar, &plugin);
}

#[test]
fn not_found_completes_no_teardown_but_force_does_on_the_record() {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    publish(&sidecar, "data", "web");
    plugin.inject(Fault::on(Rpc::ControllerUnpublishVolume).quirk(Quirk::MissingIsNotFound));
    plugin.control().remove(&volume).unwrap();
    let waiting = sidecar.begin("disk unpublish data --holder web");
    plugin.wait_answered(Rpc::ControllerUnpublishVolume, 2);
    sidecar.run("disk destroy data").refused("held");
    (sidecar.run("disk unpublish data --holder web --force")).refused("not_confirmed");

    let forced = unpublish(&sidecar, "data", "web --force --yes").text("id");
    sidecar.restart();
    for id in [waiting, forced] {
        let operation = sidecar.run(format!("op show {id}")).ok();
        assert_eq!(operation["state"], "finished");
        let history = operation["history"].column("text").join("\n");
        assert_contains(history, &["ControllerUnpublishVolume was skipped by force"]);
    }
    assert!(sidecar.world().mounts().is_empty());
    sidecar.run("disk destroy data").ok();
}

#[test]
fn force_works_when_the_plugin_is_gone_and_removes_no_data() {
    let (mut plugin, sidecar) = started();
    sidecar.create("data");
    let path = publish(&sidecar, "data", "web");
    write(&path).unwrap();
    plugin.kill();
    let forced = unpublish(&sidecar, "data", "web --force --yes");
    assert_contains(forced.text("message"), &["may still be mounted"]);
    assert!(
        sidecar.run("disk show data").ok()["holders"]
            .items()
            .is_empty()
    );
    assert!(holds_data(&path));
}

#[test]
fn clean_up_leaves_and_reports_files_at_the_target() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    let path = publish(&sidecar, "data", "web");
    plugin.inject(Fault::on(Rpc::NodeUnpublishVolume).quirk(Quirk::LeaveFiles));
    let message = unpublish(&sidecar, "data", "web").text("message");
    assert_contains(message, &[path.to_str().unwrap(), "left in place"]);
    sidecar.run("disk destroy data").ok();
    assert!(fs::exists(path.join("left-behind")).unwrap());
}

#[test]
fn a_limit_of_one_keeps_attaches_from_racing() {
    let (plugin, sidecar) = started_with("max_in_flight = 1");
    let disks = ["a", "b", "c", "d"];
    disks.iter().for_each(|disk| drop(sidecar.create(disk)));
    let racy = Fault::on(Rpc::ControllerPublishVolume).quirk(Quirk::LockNode);
    plugin.inject(racy.before(Step::Delay(Duration::from_millis(100))));
    let callers = disks.map(|disk| sidecar.spawn(format!("disk publish {disk} --holder web")));
    for caller in callers {
        assert!(caller.wait().ok().field("first_error").is_null());
    }
    assert_eq!(plugin.calls(Rpc::ControllerPublishVolume).len(), 4);
}

#[test]
fn equal_volume_ids_under_two_plugins_get_paths_of_their_own() {
    let (fake, mut sidecar) = prepared();
    let mut other = sidecar.world().plugin("other");
    other.start();
    sidecar.attach(&other).start();
    let id = "../same id";
    let paths = [&fake, &other].map(|plugin| {
        let name = plugin.name();
        plugin.inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::NewId(id.into())));
        assert_eq!(sidecar.create(format!("{name} --plugin {name}")), id);
        publish(&sidecar, name, "web")
    });
    write(&paths[0]).unwrap();
    assert!(holds_data(&backing(&fake, id)) && !holds_data(&paths[1]));
    let stagings = [&fake, &other].map(|plugin| plugin.state().stagings.remove(0).path);
    assert_ne!(stagings[0], stagings[1]);
    for path in paths.iter().chain(&stagings) {
        assert!(path.starts_with(sidecar.state_dir().join("mounts")));
        assert!(!path.to_str().unwrap().contains("same"), "{path:?}");
    }
}

#[test]
fn what_is_not_advertised_is_refused_at_once_by_name() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    sidecar.run("snapshot create old --disk data").ok();
    sidecar.stop();
    let control = plugin.control();
    for capability in [
        Capability::CreateDeleteSnapshot,
        Capability::CloneVolume,
        Capability::ExpandVolume,
        Capability::NodeExpandVolume,
        Capability::ModifyVolume,
        Capability::SingleNodeMultiWriter,
    ] {
        control.disable(capability).unwrap();
    }
    sidecar.configure(
        "profiles.many.access_mode = 'single-node-multi-writer'
         profiles.far.topology.zone = 'b'",
    );
    sidecar.start();
    for (line, capability) in [
        ("snapshot create new --disk data", "CREATE_DELETE_SNAPSHOT"),
        ("snapshot destroy old", "CREATE_DELETE_SNAPSHOT"),
        (
            "disk create c --from-snapshot old",
            "CREATE_DELETE_SNAPSHOT",
        ),
        ("disk create c --from-disk data", "CLONE_VOLUME"),
        ("disk expand data --size 2GiB", "EXPAND_VOLUME"),
        ("disk modify data --param iops=1", "MODIFY_VOLUME"),
        ("disk create c --size 1GiB --profile many", "MULTI_WRITER"),
        ("disk create c --size 1GiB --profile far", "ACCESSIBILITY"),
    ] {
        assert_contains(sidecar.run(line).refused("unsupported"), &[capability]);
    }
    assert_eq!(sidecar.run("op list").ok().items().len(), 2);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);
}

#[test]
fn a_plugin_without_a_node_service_refuses_a_publish() {
    let (mut plugin, mut sidecar) = prepared();
    plugin.flags("--services controller").restart();
    sidecar.start();
    sidecar.create("data");
    let publish = sidecar.run("disk publish data --holder web");
    assert_contains(
        publish.refused("unsupported"),
        &["no Node service", "node_endpoint"],
    );
    assert_down(&sidecar, &plugin);
}
