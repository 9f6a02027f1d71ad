//! The first minute, and what the driver says when it cannot work.

use super::*;

#[test]
fn the_readmes_first_disk_is_real_and_needs_no_configuration() {
    if !Pool::is_possible() {
        return;
    }
    let readme = include_str!("../../../../README.md");
    let mut blocks = readme.split("```").filter_map(|it| it.strip_prefix("sh\n"));
    let first_disk = blocks.find(|it| it.contains("disk create")).unwrap();
    let script = format!(
        "diskward serve > log 2>&1 &
        until diskward status > /dev/null 2>&1; do kill -0 $!; done
        test -S /run/docker/plugins/diskward.sock
        {first_disk}
        findmnt -no SOURCE,FSTYPE $dir; ls /var/lib/diskward/pools/local/*
        diskward disk unpublish data --holder me; diskward disk unpublish restored --holder me"
    );
    let output = World::new().on_a_new_machine(&script);
    assert!(output.status.success(), "{output}");
    assert_contains(output.stdout, &["hello\n", "/dev/loop", "ext4", "snap-"]);
}

#[test]
fn the_driver_names_what_it_lacks() {
    if !Pool::is_possible() {
        return;
    }
    let world = World::new();
    let driver = "$1 local-driver --directory pool --endpoint ./csi.sock";
    let nobody = "setpriv --reuid 65534 --clear-groups";
    for (script, lacks) in [
        (format!("{nobody} {driver}"), "needs root"),
        (
            format!("setpriv --bounding-set -sys_admin {driver}"),
            "CAP_SYS_ADMIN",
        ),
        (
            format!("unshare --mount sh -c \"mount -t tmpfs dev /dev; {driver}\""),
            "modprobe loop",
        ),
        (
            format!("PATH=/nowhere {driver}"),
            "losetup is not on the PATH",
        ),
    ] {
        // From a descriptor, since the checkout may be closed to other users.
        let script = format!("exec 3< $1; set /proc/self/fd/3; {script}");
        let output = world.try_shell(&script, &[binary("diskward")]);
        assert_eq!(output.code(), Some(1), "{output}");
        assert_contains(output.stderr, &[lacks]);
        assert!(!world.path("pool").exists());
    }
    let script = format!("exec 3< $1; {nobody} /proc/self/fd/3 serve");
    assert_contains(
        world.on_a_new_machine(&script).stderr,
        &["need root", "--dev"],
    );
}

#[test]
fn a_create_without_mkfs_fails_at_once_and_names_the_package() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    local.wrap("losetup", "exec $real \"$@\"");
    let only = local.world.path("bin");
    local.sidecar.env("PATH", only.to_str().unwrap()).start();
    for (kind, package) in [("ext4", "e2fsprogs"), ("xfs", "xfsprogs")] {
        let refusal = local.failure(&format!("disk create a --size 1GiB --param fsType={kind}"));
        assert_contains(refusal, &[&format!("mkfs.{kind}"), package]);
    }
    assert_eq!(local.pool.files(), [""; 0]);
}

#[test]
fn a_pool_whose_file_system_is_not_mounted_is_not_taken_for_an_empty_one() {
    let Some(mut local) = Local::started(Some(("ext4", "256M"))) else {
        return;
    };
    let id = local.create("a", "ext4", 16);
    local.sidecar.stop();
    local.world.shell("umount -l $1", &[&local.pool.directory]);
    local.sidecar.start_unhealthy();
    local.sidecar.wait_for("status", |it| {
        it.to_string().contains("mount its file system")
    });
    let operation = local.sidecar.begin("disk destroy a");
    assert!(!local.pool.folder().exists());

    local
        .world
        .shell("mount -o loop $1.fs $1", &[&local.pool.directory]);
    local.sidecar.run(format!("op wait {operation}")).ok();
    assert!(local.pool.folder().exists() && !local.pool.image(&id).exists());
}

#[test]
fn each_pool_keeps_its_own_disks_and_has_one_driver() {
    let Some(mut local) = Local::prepared(None) else {
        return;
    };
    let big = Pool::on_host(&mut local.sidecar, "big", "xfs", "512M");
    fs::write(big.directory.join("theirs"), "untouched").unwrap();
    local
        .world
        .shell("install -d -o 1234 -m 777 $1", &[big.folder()]);
    local.sidecar.start();
    assert_eq!(
        local.world.shell("stat -c %u:%a $1", &[big.folder()]),
        "0:700"
    );
    let create = local.sidecar.run("disk create a --size 16MiB --plugin big");
    assert!(big.image(&create.ok().text("volume_id")).exists() && local.pool.files().is_empty());
    assert_eq!(
        fs::read(big.directory.join("theirs")).unwrap(),
        b"untouched"
    );

    let script = "$1 local-driver --directory $2 --endpoint ./second.sock";
    let second = local
        .world
        .try_shell(script, &[binary("diskward"), big.directory]);
    assert_contains(second.stderr, &["another driver is using"]);
}

#[test]
fn csi_sanity_passes_on_the_driver_alone() {
    let Some(sanity) = Need::new("csi-sanity", "").find() else {
        return not_run_even_under_ci(
            "it needs csi-sanity, from kubernetes-csi/csi-test, on the PATH",
        );
    };
    if !Pool::is_possible() {
        return;
    }
    let world = World::new();
    let mut command = world.command(binary("diskward"));
    command.args("local-driver --directory pool --endpoint ./csi.sock".split(' '));
    let _driver = world.serve("driver", &mut command);
    eventually("the driver to listen", || world.path("csi.sock").exists());
    let script = "for access in mount block; do
        $1 --csi.endpoint unix://$PWD/csi.sock --csi.mountdir $PWD/mount --csi.stagingdir $PWD/staging \\
            --csi.testvolumeaccesstype $access --csi.testvolumesize 67108864
    done; rmdir pool/*";
    assert_contains(world.shell(script, &[sanity]), &["SUCCESS"]);
}
