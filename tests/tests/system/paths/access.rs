//! The access that was asked for.

use rustix::mount::{MountFlags, mount};

use super::*;

#[test]
fn a_reader_is_attached_read_only_unless_a_writer_may_join_it() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(
        "profiles.many.access_mode = 'single-node-multi-writer'
         profiles.one.access_mode = 'multi-node-single-writer'",
    );
    sidecar.start();
    for (options, is_read_only) in [
        ("", true),
        ("--profile one", true),
        ("--profile many", false),
    ] {
        sidecar.create(format!("data {options}"));
        publish(&sidecar, "data", "reader --read-only");
        assert_eq!(
            plugin.state().attachments[0].read_only,
            is_read_only,
            "{options}"
        );
        if is_read_only {
            let refusal = sidecar
                .run("disk publish data --holder writer")
                .refused("held");
            assert_contains(refusal, &["read-only", "reader"]);
            unpublish(&sidecar, "data", "reader");
        }
        write(&publish(&sidecar, "data", "writer")).unwrap();
        unpublish(&sidecar, "data", "writer");
        unpublish(&sidecar, "data", "reader");
        sidecar.run("disk destroy data").ok();
    }
}

#[test]
fn a_read_only_device_that_comes_out_writable_fails_the_publish() {
    let flags = "--quirk writable-device --disable PUBLISH_READONLY";
    let Some((plugin, sidecar)) = started_as_root(flags, "") else {
        return;
    };
    sidecar.create("data --block");
    let failed = sidecar
        .run("disk publish data --holder web --read-only")
        .exits(1);
    assert_contains(failed.text("message"), &["is writable"]);
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_writer_is_not_given_a_read_only_mount_unless_its_flags_ask_for_one() {
    let config = "profiles.frozen.mount_flags = ['nodev,ro']";
    let Some((plugin, sidecar)) = started_as_root("", config) else {
        return;
    };
    for (name, options, exit) in [("plain", "", 1), ("frozen", "--profile frozen", 0)] {
        let volume = sidecar.create(format!("{name} {options}"));
        let data = backing(&plugin, &volume);
        fs::create_dir_all(&data).unwrap();
        mount("tmpfs", &data, "tmpfs", MountFlags::RDONLY, None).unwrap();
        sidecar
            .run(format!("disk publish {name} --holder web"))
            .exits(exit);
    }
}
