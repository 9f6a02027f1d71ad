//! Getting mounts back after the machine has lost them.

use std::path::{Path, PathBuf};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

use crate::using::*;

/// Leaves the sidecar stopped, with a new boot id for its next start.
fn power_off(sidecar: &mut Sidecar, plugin: &Plugin, boot: &str) {
    sidecar.kill();
    plugin.control().reboot_node(None, true).unwrap();
    sidecar.env("DISKWARD_BOOT_ID", boot);
}

fn paths(disk: &Value) -> Vec<String> {
    disk["holds"].column("path")
}

#[track_caller]
fn wait_published(sidecar: &Sidecar, disk: &str, holders: usize) -> PathBuf {
    let disk = sidecar.wait_for(format!("disk show {disk}"), |it| paths(it).len() == holders);
    paths(&disk).remove(0).into()
}

#[test]
fn every_holder_gets_its_path_back_with_the_data() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure("profiles.many.access_mode = 'single-node-multi-writer'");
    sidecar.start();
    let disks = [("fs", ""), ("raw", "--block"), ("many", "--profile many")];
    let mut all = Vec::new();
    for (disk, options) in disks {
        sidecar.create(format!("{disk} {options}"));
        all.extend(["a", "b"].map(|holder| publish(&sidecar, disk, holder)));
    }
    all.iter().for_each(|path| write(path).unwrap());

    power_off(&mut sidecar, &plugin, "second");
    assert!(!all.iter().any(|path| holds_data(path)));
    sidecar.start();
    for (disk, _) in disks {
        wait_published(&sidecar, disk, 2);
    }
    assert!(all.iter().all(|path| holds_data(path)));
    for (disk, _) in disks {
        unpublish(&sidecar, disk, "a");
        unpublish(&sidecar, disk, "b");
    }
    assert_down(&sidecar, &plugin);
}

#[test]
fn no_path_is_handed_out_until_it_is_seen_published_again() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    write(&publish(&sidecar, "data", "web --id first")).unwrap();
    power_off(&mut sidecar, &plugin, "second");
    plugin.inject(Fault::on(Rpc::NodePublishVolume).before(Step::hold("asked")));
    sidecar.start();
    plugin.wait_held("asked");

    let disk = sidecar.run("disk show data").ok();
    assert_eq!(disk["holds"][0]["state"], "publishing");
    assert!(paths(&disk).is_empty());
    assert!(sidecar.run("op show first").ok().field("path").is_null());
    (sidecar.run("disk publish data --holder web --id first")).refused("not_published");
    let again = sidecar.run("disk publish data --holder web --timeout 100ms");
    let again = again.exits(3);
    assert!(again.field("path").is_null());

    plugin.release("asked");
    let again = sidecar.run(format!("op wait {}", again.text("id"))).ok();
    assert!(holds_data(Path::new(&again.text("path"))));
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_disk_that_fails_or_hangs_delays_no_other() {
    let (plugin, mut sidecar) = started();
    let [failing, hanging, _] = ["failing", "hanging", "sound"].map(|disk| {
        let volume = sidecar.create(disk);
        write(&publish(&sidecar, disk, "web")).unwrap();
        volume
    });
    publish(&sidecar, "failing", "guest");
    power_off(&mut sidecar, &plugin, "second");
    plugin.inject(refuse(Rpc::NodeStageVolume, Code::NotFound).id(failing));
    plugin.inject(Fault::on(UP[0]).id(hanging).before(Step::Hang));
    sidecar.start();
    assert!(holds_data(&wait_published(&sidecar, "sound", 1)));
    sidecar.wait_for("status", |status| {
        let stuck = status["plugins"][0]["stuck"].to_string();
        stuck.contains("failing") && stuck.contains("NOT_FOUND")
    });
    // Nor does one holder's remount keep another from leaving.
    unpublish(&sidecar, "failing", "web");

    plugin.heal();
    for disk in ["failing", "hanging"] {
        assert!(holds_data(&wait_published(&sidecar, disk, 1)));
    }
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_reboot_in_the_middle_of_a_publish_or_teardown_starts_from_nothing() {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    write(&backing(&plugin, &volume)).unwrap();
    let mut interrupt = |verb: &str, rpc: Rpc| {
        let id = format!("{rpc:?}");
        plugin.inject(Fault::on(rpc).times(1).after(Step::hold(&id)));
        sidecar.begin(format!("disk {verb} data --holder web --id {id}"));
        plugin.wait_held(&id);
        power_off(&mut sidecar, &plugin, &id);
        plugin.release(&id);
        sidecar.start();
        let ended = sidecar.run(format!("op wait {id}")).ok();
        match verb {
            "publish" => assert!(holds_data(Path::new(&ended.text("path"))), "{id}"),
            _ => assert_down(&sidecar, &plugin),
        }
    };
    for (up, down) in UP.into_iter().zip(DOWN) {
        interrupt("publish", up);
        interrupt("unpublish", down);
    }
}

#[test]
fn a_restart_without_a_reboot_touches_no_mount() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    let path = publish(&sidecar, "data", "web");
    sidecar.restart();
    sidecar.assert_settled(&plugin);
    assert_eq!(wait_published(&sidecar, "data", 1), path);
    assert!(UP.iter().all(|rpc| plugin.calls(*rpc).len() == 1));
}

#[test]
fn mounts_lost_without_a_reboot_are_staged_again_by_the_next_publish() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    write(&publish(&sidecar, "data", "a")).unwrap();
    plugin.control().reboot().unwrap();
    assert!(holds_data(&publish(&sidecar, "data", "b")));
    sidecar.assert_settled(&plugin);
}

#[test]
fn an_unstage_that_is_refused_is_preceded_by_another_unpublish() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    publish(&sidecar, "data", "web");
    plugin.inject(refuse(Rpc::NodeUnstageVolume, Code::Internal).times(1));
    unpublish(&sidecar, "data", "web");
    let calls = plugin.control().calls().unwrap().calls;
    let teardown = calls.iter().map(|call| call.rpc);
    let teardown: Vec<_> = teardown.filter(|rpc| DOWN.contains(rpc)).collect();
    assert_eq!(teardown, [&DOWN[..2], &DOWN].concat());
    assert_down(&sidecar, &plugin);
}
