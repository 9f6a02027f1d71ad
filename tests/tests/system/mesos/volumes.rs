//! Persistent volumes: publishing them, and erasing them.

use std::{fs, os::unix::fs::symlink};

use fake_plugin::{Capability, Code, Fault, Quirk, Rpc, Step};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use super::*;

#[test]
fn a_volume_is_at_its_encoded_path_also_after_a_reboot() {
    let mut site = Site::started();
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::NewId("../a b:é".into())));
    let volume = site.create_volume();
    let root = PathBuf::from(source(&volume)["mount"].text("root"));
    let file = root.join("..%2Fa%20b%3A%C3%A9/target/file");
    fs::write(&file, "data").unwrap();
    assert!(site.data().join("file").exists());

    site.sidecar.kill();
    site.plugin.control().reboot().unwrap();
    assert!(!file.exists());
    site.sidecar.env("DISKWARD_BOOT_ID", "another");
    site.resume();
    assert!(site.agent.publish(&volume));
    assert_eq!(fs::read_to_string(file).unwrap(), "data");
}

#[test]
fn a_volume_whose_id_cannot_name_a_directory_is_deleted() {
    let site = Site::started();
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::NewId("..".into())));
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    site.agent.wait_status(&create, "FAILED");
    assert!(site.plugin.volumes().is_empty());
}

#[test]
fn a_launch_fails_if_its_disk_is_unknown_refused_or_too_slow() {
    let mut site = Site::started();
    assert!(!site.agent.publish(&site.pool(POOL_MIB)));
    let disk = site.create_disk("MOUNT");
    let refusal = Step::Fail(Code::InvalidArgument);
    (site.plugin).inject(Fault::on(Rpc::NodePublishVolume).times(1).before(refusal));
    assert!(!site.agent.publish(&disk));
    assert!(site.agent.publish(&disk));

    site.sidecar.configure("mesos.publish_timeout = '100ms'");
    site.restart();
    (site.plugin).inject(Fault::on(Rpc::NodePublishVolume).before(Step::Hang));
    site.lose_mount();
    assert!(!site.agent.publish(&disk));
}

#[test]
fn a_persistent_volume_on_a_block_disk_is_undone_and_reaches_no_task() {
    let site = Site::started();
    let payload = volumes(&site.create_disk("BLOCK"), "p1");
    let create = site.agent.apply("CREATE", payload.clone());
    assert!(!site.agent.publish(&payload["volumes"][0]));
    site.agent.wait_status(&create, "FAILED");
    let resources = site.agent.resources();
    assert!(
        resources
            .iter()
            .all(|it| it["disk"]["persistence"].is_null())
    );
}

#[test]
fn destroy_erases_every_file_and_follows_no_link() {
    let site = Site::started();
    let volume = site.create_volume();
    let (target, outside) = (target(&volume), site.sidecar.world().path("outside"));
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("precious"), "data").unwrap();
    let deep = target.join("d/".repeat(1500));
    fs::create_dir_all(&deep).unwrap();
    for dir in [&target, &deep] {
        fs::write(dir.join(".hidden"), "data").unwrap();
        symlink(&outside, dir.join("link")).unwrap();
    }
    site.agent.run("DESTROY", volumes(&volume, "p1"));
    assert_eq!(fs::read_dir(site.data()).unwrap().count(), 0);
    assert!(outside.join("precious").exists());
}

#[test]
fn destroy_crosses_no_mount_and_then_keeps_the_volume() {
    if !need_root() {
        return;
    }
    let site = Site::started();
    let volume = site.create_volume();
    let (inside, outside) = (
        target(&volume).join("m"),
        site.sidecar.world().path("outside"),
    );
    [&inside, &outside]
        .map(fs::create_dir)
        .into_iter()
        .for_each(Result::unwrap);
    fs::write(outside.join("precious"), "data").unwrap();
    mount_bind(&outside, &inside).unwrap();
    let destroy = site.agent.apply("DESTROY", volumes(&volume, "p1"));
    assert_contains(
        site.agent.wait_status(&destroy, "FAILED").text("message"),
        &["mounted"],
    );
    assert!(outside.join("precious").exists());

    site.agent.wait_offer(|it| it["disk"] == volume["disk"]);
    unmount(&inside, UnmountFlags::empty()).unwrap();
    site.agent.run("DESTROY", volumes(&volume, "p1"));
    assert!(!inside.exists());
}

#[test]
fn destroy_erases_nothing_where_the_disk_is_not_published() {
    if !need_root() {
        return;
    }
    let site = Site::started();
    let volume = site.create_volume();
    unmount(target(&volume), UnmountFlags::empty()).unwrap();
    unseal(&target(&volume));
    fs::write(target(&volume).join("hosts"), "data").unwrap();
    let refusal = Step::Fail(Code::InvalidArgument);
    (site.plugin).inject(Fault::on(Rpc::NodePublishVolume).before(refusal));
    let destroy = site.agent.apply("DESTROY", volumes(&volume, "p1"));
    site.agent.wait_status(&destroy, "FAILED");
    assert!(target(&volume).join("hosts").exists());
}

#[test]
fn what_follows_a_destroy_waits_for_the_files_to_go() {
    let site = Site::started();
    let volume = site.create_volume();
    fs::write(target(&volume).join("secret"), "old").unwrap();
    site.lose_mount();
    (site.plugin).inject(
        Fault::on(Rpc::NodePublishVolume)
            .times(1)
            .before(Step::hold("asked")),
    );
    let destroy = site.agent.apply("DESTROY", volumes(&volume, "p1"));
    site.plugin.wait_held("asked");
    assert!(site.agent.statuses(&destroy).is_empty());
    let next = site.agent.run("CREATE", volumes(&volume, "p2"));
    let publish = site.agent.begin_publish(&next);
    site.plugin.release("asked");
    assert!(site.agent.wait_published(&publish));
    assert!(!site.data().join("secret").exists());

    let destroy = site.agent.apply("DESTROY", volumes(&next, "p2"));
    let disk = site.agent.wait_offer(|it| source(it)["id"].is_string());
    site.agent.run("DESTROY_DISK", json!({ "source": disk }));
    site.agent.wait_status(&destroy, "FINISHED");
    site.assert_settled();
    assert!(site.plugin.volumes().is_empty());
}

/// Destroys `p1`, which gets a `secret` first. Erasing it waits at the gate `asked`, and
/// fails until the plugin is healed. Returns the DESTROY.
fn begin_failing_erase(site: &Site, volume: &Value) -> String {
    fs::write(target(volume).join("secret"), "old").unwrap();
    site.lose_mount();
    let refusal = Fault::on(Rpc::NodePublishVolume)
        .before(Step::hold("asked"))
        .before(Step::Fail(Code::InvalidArgument));
    site.plugin.inject(refusal);
    let destroy = site.agent.apply("DESTROY", volumes(volume, "p1"));
    site.plugin.wait_held("asked");
    destroy
}

#[test]
fn a_failure_does_not_call_off_an_erase_that_was_reported_done() {
    let site = Site::started();
    let volume = site.create_volume();
    begin_failing_erase(&site, &volume);
    // Building on the disk has the first DESTROY reported, so the second may not fail.
    let second = site.agent.run("CREATE", volumes(&volume, "p2"));
    let disk = site.agent.run("DESTROY", volumes(&second, "p2"));
    let third = site.agent.run("CREATE", volumes(&disk, "p3"));
    site.plugin.release("asked");
    assert!(!site.agent.publish(&third));
    assert!(site.data().join("secret").exists());

    site.plugin.heal();
    eventually("a task to get the disk", || site.agent.publish(&third));
    assert!(!site.data().join("secret").exists());
}

#[test]
fn a_disk_that_can_be_neither_erased_nor_deleted_is_not_given_away() {
    let mut site = Site::started_with("mesos.preprovisioned = true");
    let volume = site.create_volume();
    let control = site.plugin.control();
    control.disable(Capability::CreateDeleteVolume).unwrap();
    site.restart();
    let erase = begin_failing_erase(&site, &volume);
    let disk = site.agent.wait_offer(|it| source(it)["id"].is_string());
    let destroy = site.agent.apply("DESTROY_DISK", json!({ "source": disk }));
    site.agent.wait_status(&erase, "FINISHED");
    site.plugin.release("asked");
    assert_contains(
        site.agent.wait_status(&destroy, "FAILED").text("message"),
        &["still being erased"],
    );
}
