//! What a new disk gets that its request does not say: a size, a file system, a name.

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

use super::{hosting, publish, rename_driver};

const GIB: i64 = 1 << 30;

fn volume(plugin: &Plugin, made: &Value) -> fake_plugin::Volume {
    plugin
        .state()
        .volume(&made.text("volume_id"))
        .unwrap()
        .clone()
}

#[test]
fn a_restore_has_its_disks_size_and_not_the_bytes_that_were_used() {
    let (plugin, sidecar) = hosting("--quirk snapshot-size-used", "");
    sidecar.run("disk create a --size 10GiB").ok();
    sidecar.run("snapshot create s --disk a").ok();
    sidecar.run("disk destroy a").ok();
    sidecar
        .run("disk create b --from-snapshot s --size 1GiB")
        .error(2, "invalid_argument");
    let made = sidecar.run("disk create b --from-snapshot s").ok();
    assert_eq!(volume(&plugin, &made).capacity_bytes, 10 * GIB);
}

#[test]
fn a_copy_is_read_as_its_source_was_whatever_its_profile_says() {
    let profiles = "profiles.xfs = { fs_type = 'xfs', parameters = { encrypted = true } }
        profiles.ext4.fs_type = 'ext4'
        profiles.plain.parameters.tier = 'cold'";
    let (plugin, sidecar) = hosting("", profiles);
    sidecar.create("a --profile xfs");
    sidecar.run("snapshot create s --disk a").ok();
    for (name, source) in [("b", "--from-snapshot s"), ("c", "--from-disk a")] {
        let copy = |more| sidecar.run(format!("disk create {name} {source} {more}"));
        assert_contains(
            copy("--profile ext4").error(2, "invalid_argument"),
            &["xfs"],
        );
        copy("--param encrypted=false").error(2, "invalid_argument");
        let made = volume(&plugin, &copy("--profile plain").ok());
        assert_eq!(made.parameters["encrypted"], "true");
        assert_eq!(made.parameters["tier"], "cold");
        assert_eq!(
            sidecar.run(format!("disk show {name}")).ok()["fs_type"],
            "xfs"
        );
    }
}

#[test]
fn ceph_rbd_is_asked_for_ext4_unless_the_profile_chooses() {
    let (plugin, sidecar) = hosting("--imitate ceph-rbd", "profiles.xfs.fs_type = 'xfs'");
    for (name, options, expected) in [("a", "", "ext4"), ("b", "--profile xfs", "xfs")] {
        let made = sidecar
            .run(format!("disk create {name} --size 1GiB {options}"))
            .ok();
        publish(&sidecar, name);
        assert_eq!(volume(&plugin, &made).fs_type.unwrap(), expected);
    }
}

#[test]
fn a_driver_that_deletes_only_names_like_kubernetes_gets_such_names() {
    let picky = "--quirk name-as-id,delete-only-pvc-ids";
    let format = "plugins.fake.name_format = 'pvc-{uuid}'";
    for (flags, toml) in [("--imitate juicefs", ""), (picky, format)] {
        let (plugin, mut sidecar) = hosting(flags, toml);
        let file = sidecar.world().write("secrets.env", "name=fs");
        sidecar
            .configure(format!("plugins.fake.secrets_file = {file:?}"))
            .restart();
        sidecar.create("a");
        sidecar.run("disk destroy a").ok();
        assert!(plugin.volumes().is_empty(), "{flags}");
    }
}

#[test]
fn a_destroy_that_such_a_driver_would_only_pretend_to_do_is_refused() {
    let (mut plugin, mut sidecar) = hosting("--quirk name-as-id,delete-only-pvc-ids", "");
    let id = sidecar.create("a");
    rename_driver(&mut plugin, &mut sidecar, "csi.juicefs.com");
    assert_contains(
        sidecar.run("disk destroy a").refused("unsupported"),
        &["disk forget a"],
    );
    assert_eq!(plugin.volumes(), [id]);

    sidecar.create("b");
    let destroy = sidecar.begin("disk destroy b");
    let shown = sidecar.wait_for(format!("op show {destroy}"), |it| {
        it["last_error"].is_string()
    });
    assert_contains(shown.text("last_error"), &["secrets_file"]);
}

#[test]
fn a_second_snapshot_of_one_name_is_refused_unless_it_is_the_same_operation() {
    let (plugin, sidecar) = started();
    sidecar.create("a");
    let take = "snapshot create nightly --disk a";
    let first = sidecar.run(format!("{take} --id monday")).ok();
    let day = &first.text("submitted_at")[..10];
    for again in ["", "--id tuesday"] {
        assert_contains(
            sidecar.run(format!("{take} {again}")).refused("name_taken"),
            &[day],
        );
    }
    assert_eq!(
        sidecar.run(format!("{take} --id monday")).ok()["id"],
        "monday"
    );
    assert_eq!(plugin.snapshots(), [first.text("snapshot_id")]);

    // Nor is yesterday's restore passed off as one of today's snapshot.
    let restore = "disk create b --from-snapshot nightly";
    sidecar.run(restore).ok();
    sidecar.run(restore).ok();
    sidecar.run("snapshot destroy nightly").ok();
    sidecar.run(take).ok();
    sidecar.run(restore).refused("name_taken");
}

#[test]
fn a_destroyed_disks_snapshots_are_not_listed_under_its_successor() {
    let (_plugin, sidecar) = started();
    sidecar.create("a");
    sidecar.run("snapshot create old --disk a").ok();
    sidecar.run("disk destroy a").ok();
    sidecar.create("a");
    sidecar.run("snapshot create new --disk a").ok();
    let listed = sidecar.run("snapshot list").ok();
    let of = |n: usize| {
        (
            listed[n].text("name"),
            listed[n].text("disk"),
            listed[n]["former_disk"].as_str(),
        )
    };
    assert_eq!(of(0), ("new".into(), "a".into(), None));
    assert_eq!(of(1), ("old".into(), String::new(), Some("a")));
}

#[test]
fn a_disk_under_a_mount_flag_that_hides_it_from_deletes_is_neither_made_nor_destroyed() {
    let toml = "profiles.p.mount_flags = ['subdir=x']";
    let (plugin, sidecar) = hosting("--imitate juicefs", toml);
    sidecar
        .run("disk create a --size 1GiB --profile p")
        .error(2, "invalid_argument");
    let id = sidecar.create("a");
    sidecar.run("disk forget a --yes").ok();
    sidecar
        .run(format!("disk adopt a --profile p --volume-id {id}"))
        .ok();
    sidecar.run("disk unprotect a").ok();
    let refusal = sidecar.run("disk destroy a").error(2, "invalid_argument");
    assert_contains(refusal, &["subdir=", "disk forget a"]);
    assert_eq!(plugin.volumes(), [id]);
}

#[test]
fn an_expansion_that_was_given_up_sizes_copies_only_until_the_plugin_has_told_the_truth() {
    for (learn, size) in [("reconcile", GIB), ("disk expand a --size 2GiB", 2 * GIB)] {
        let (plugin, sidecar) = started();
        sidecar.run("disk create a --size 1GiB").ok();
        for code in [Code::Unavailable, Code::OutOfRange] {
            let fault = Fault::on(Rpc::ControllerExpandVolume).times(1);
            plugin.inject(fault.before(Step::Fail(code)));
        }
        let failed = sidecar.run("disk expand a --size 100GiB").exits(1);
        assert_contains(failed.text("message"), &["may have taken effect"]);
        sidecar.run(learn).ok();
        let made = sidecar.run("disk create b --from-disk a").ok();
        assert_eq!(volume(&plugin, &made).capacity_bytes, size);
    }
}
