//! Moving a disk to another plugin.

use fake_plugin::{Fault, Rpc, Step};

use super::*;

#[test]
fn a_disk_moves_to_the_built_in_driver_and_back_with_all_that_its_files_have() {
    if !Pool::is_possible() {
        return;
    }
    let (plugin, mut sidecar) = prepared();
    let (pool, world) = (
        Pool::configure(&mut sidecar, "local"),
        sidecar.world().clone(),
    );
    sidecar
        .configure("profiles.big = { plugin = 'local', fs_type = 'xfs' }")
        .start();
    sidecar
        .run("disk create a --size 320MiB --plugin fake --label k=v")
        .ok();
    let look = |path: &Path| (path.to_owned(), everything_in(&world, path));
    let Some(wanted) = using(&sidecar, "a", |it| {
        plant_everything(&world, it).map(|()| look(it))
    }) else {
        return;
    };
    for (to, volumes) in [
        ("--plugin local", 0),
        ("--profile big", 0),
        ("--plugin fake", 1),
    ] {
        sidecar.run(format!("disk move a {to}")).ok();
        assert_eq!(
            (plugin.volumes().len(), pool.files().len()),
            (volumes, 2 - 2 * volumes)
        );
        assert_eq!(using(&sidecar, "a", look), wanted, "{to}");
    }
    assert_eq!(sidecar.run("disk show a").ok()["labels"]["k"], "v");
    assert_tidy(&sidecar, &plugin);
}

#[test]
fn a_move_can_be_cancelled_until_the_switch_and_not_after() {
    if !need_root() {
        return;
    }
    let (plugin, other, sidecar) = two_plugins();
    disk_with(&sidecar, "a --plugin fake", "data");
    for (at, rpc) in [
        (&other, Rpc::CreateVolume),
        (&other, Rpc::NodePublishVolume),
        (&plugin, Rpc::NodeStageVolume),
        (&plugin, Rpc::NodeUnpublishVolume),
        (&other, Rpc::ControllerUnpublishVolume),
        (&plugin, Rpc::DeleteVolume),
    ] {
        let (gate, is_switched) = (format!("{rpc:?}"), rpc == Rpc::DeleteVolume);
        at.inject(Fault::on(rpc).times(1).after(Step::hold(&gate)));
        let id = sidecar.begin("disk move a --plugin other");
        at.wait_held(&gate);
        assert_eq!(
            sidecar.run(format!("op cancel {id}")).code(),
            Some(is_switched.into())
        );
        at.release(&gate);
        assert_eq!(
            ended(&sidecar, &id),
            if is_switched { "finished" } else { "cancelled" }
        );
        assert_tidy(&sidecar, &plugin);
        assert_tidy(&sidecar, &other);
        let (has, lacks) = if is_switched {
            (&other, &plugin)
        } else {
            (&plugin, &other)
        };
        assert_eq!(
            (contents(has), lacks.volumes().len()),
            (vec!["data".into()], 0),
            "{gate}"
        );
    }
}

#[test]
fn a_copy_that_differs_from_its_source_is_not_switched_to() {
    if !need_root() {
        return;
    }
    let (plugin, other, mut sidecar) = two_plugins();
    disk_with(&sidecar, "a --plugin fake", "data");
    // Its target keeps the size and the time, and changes a byte.
    let tar = "#!/bin/sh\n/usr/bin/tar \"$@\" || exit\ncase \"$*\" in *--extract*) t=$(stat -c %y file); printf D 1<> file; touch -d \"$t\" file; esac";
    let bin = sidecar.world().path("bin");
    sidecar.world().shell(
        "mkdir $1; printf %s \"$2\" > $1/tar; chmod +x $1/tar",
        &[bin.to_str().unwrap(), tar],
    );
    sidecar
        .env("PATH", &format!("{}:/usr/bin:/usr/sbin", bin.display()))
        .restart();
    assert_contains(
        failure(&sidecar, "disk move a --plugin other"),
        &["verification", "file", "contents"],
    );
    assert_tidy(&sidecar, &other);
    assert_eq!(
        (contents(&plugin), other.volumes().len()),
        (vec!["data".into()], 0)
    );
}

#[test]
fn a_disk_that_is_held_or_protected_does_not_move_and_the_trash_keeps_a_source() {
    if !need_root() {
        return;
    }
    let (plugin, other, mut sidecar) = two_plugins();
    sidecar.configure("trash_for = '1h'").run("reload").ok();
    disk_with(&sidecar, "a --plugin fake", "data");
    using(&sidecar, "a", |_| {
        sidecar.run("disk move a --plugin other").refused("held")
    });
    sidecar.run("disk protect a").ok();
    sidecar
        .run("disk move a --plugin other")
        .refused("protected");
    sidecar.run("disk unprotect a").ok();
    sidecar.run("disk move a --plugin other").ok();
    sidecar.run("reconcile").ok();
    sidecar.run("trash restore a --as before").ok();
    assert_eq!(
        (contents(&plugin), contents(&other)),
        (vec!["data".into()], vec!["data".into()])
    );
}

#[test]
fn a_move_keeps_the_disks_settings_within_its_plugin_and_drops_no_encryption_unasked() {
    if !need_root() {
        return;
    }
    let (plugin, _other, mut sidecar) = two_plugins();
    sidecar
        .configure("profiles.safe = { plugin = 'fake', parameters = { encrypted = 'true' } }")
        .run("reload")
        .ok();
    sidecar.create("a --profile safe --param tier=gold");
    let before = plugin.state().volumes.remove(0);
    sidecar.run("disk move a --plugin fake --size 2GiB").ok();
    let after = plugin.state().volumes.remove(0);
    assert_eq!(
        (after.parameters, after.capacity_bytes),
        (before.parameters, 2 << 30)
    );
    assert_contains(
        sidecar
            .run("disk move a --plugin other")
            .error(2, "invalid_argument"),
        &["encrypted"],
    );
    assert_contains(
        sidecar
            .run("disk move a --plugin other --param encrypted=false")
            .ok()
            .text("message"),
        &["profile safe"],
    );

    sidecar.create("b --plugin fake");
    sidecar.run("disk move b --plugin other").ok();
    sidecar.create("b --plugin other");
    sidecar
        .run("disk create b --size 1GiB --plugin fake")
        .refused("name_taken");
}

#[test]
fn a_disk_whose_file_system_has_no_xattrs_can_be_exported_and_moved() {
    if !need_root() {
        return;
    }
    if !Path::new("/dev/fuse").exists() {
        return not_run_even_under_ci("it needs /dev/fuse");
    }
    let (plugin, other, sidecar) = two_plugins();
    plugin
        .control()
        .configure(|it| it.quirks.push(fake_plugin::Quirk::Fuse))
        .unwrap();
    disk_with(&sidecar, "a --plugin fake", "data");
    let file = sidecar.world().path("a.tar");
    sidecar
        .run(format!("disk export a --output {}", file.display()))
        .ok();
    assert_eq!(sidecar.world().shell("tar -xOf $1 ./file", &[file]), "data");
    sidecar.run("disk move a --plugin other").ok();
    assert_eq!(contents(&other), ["data"]);
}
