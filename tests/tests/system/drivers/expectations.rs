//! Drivers that count on Kubernetes' ways, where the specification says less or something else.

use std::{collections::BTreeMap, fs};

use diskward_tests::harness::*;
use fake_plugin::{Access, Quirk, Rpc};

use super::{hosting, publish};

const GIB: i64 = 1 << 30;
const STAGES: [(&str, &[Rpc]); 9] = [
    ("provisioner", &[Rpc::CreateVolume, Rpc::DeleteVolume]),
    (
        "controller-publish",
        &[Rpc::ControllerPublishVolume, Rpc::ControllerUnpublishVolume],
    ),
    ("controller-expand", &[Rpc::ControllerExpandVolume]),
    ("controller-modify", &[Rpc::ControllerModifyVolume]),
    ("node-stage", &[Rpc::NodeStageVolume]),
    ("node-publish", &[Rpc::NodePublishVolume]),
    ("node-expand", &[Rpc::NodeExpandVolume]),
    ("snapshotter", &[Rpc::CreateSnapshot, Rpc::DeleteSnapshot]),
    ("snapshotter-list", &[Rpc::GetSnapshot]),
];

fn demand(plugin: &Plugin, methods: &[Rpc], user: Option<&str>) {
    let secrets = BTreeMap::from_iter(user.map(|it| ("user".to_owned(), it.to_owned())));
    let each = methods.iter().map(|it| (*it, secrets.clone()));
    (plugin
        .control()
        .configure(|it| it.method_secrets.extend(each)))
    .unwrap();
}

fn give(sidecar: &mut Sidecar, key: &str, user: &str) {
    sidecar
        .world()
        .write(&format!("sidecar/{user}.env"), format!("user={user}"));
    sidecar
        .configure(format!("profiles.p.{key} = '{user}.env'"))
        .run("config reload")
        .ok();
}

#[test]
fn each_call_gets_the_secrets_of_its_stage_even_once_the_profile_has_gone() {
    let (plugin, mut sidecar) = hosting("", "");
    for (stage, methods) in STAGES {
        demand(&plugin, methods, Some(stage));
        give(&mut sidecar, &format!("secrets_files.{stage}"), stage);
    }
    let volume = sidecar.create("a --profile p");
    let outside = plugin
        .control()
        .create_snapshot("outside", &volume)
        .unwrap()
        .id;
    sidecar
        .run(format!(
            "snapshot adopt old --snapshot-id {outside} --disk a"
        ))
        .ok();
    sidecar.unset("profiles.p").restart();
    publish(&sidecar, "a");
    for line in [
        "disk expand a --size 2GiB",
        "disk modify a --param iops=5",
        "snapshot create s --disk a",
        "snapshot destroy s",
        "disk unpublish a --holder test",
        "disk destroy a",
    ] {
        sidecar.run(line).ok();
    }
    assert!(plugin.volumes().is_empty());
    for method in STAGES.iter().flat_map(|it| it.1) {
        let calls = plugin.calls(*method);
        let is_refused =
            |it: &fake_plugin::Call| format!("{:?}", it.outcome).contains("other secrets");
        assert!(
            !calls.is_empty() && !calls.iter().any(is_refused),
            "{method:?}"
        );
    }
}

#[test]
fn a_stage_that_is_not_named_gets_the_general_file_or_nothing() {
    for general in [None, Some("general")] {
        let (plugin, mut sidecar) = hosting("", "");
        demand(
            &plugin,
            &[Rpc::CreateVolume, Rpc::DeleteVolume],
            Some("admin"),
        );
        demand(
            &plugin,
            &[Rpc::ControllerPublishVolume, Rpc::NodePublishVolume],
            general,
        );
        demand(&plugin, &[Rpc::NodeStageVolume], Some("reader"));
        give(&mut sidecar, "secrets_files.provisioner", "admin");
        general.inspect(|it| give(&mut sidecar, "secrets_file", it));
        sidecar.create("a --profile p");
        sidecar.run("disk publish a --holder test").exits(1);

        // A node's stage that was overlooked reaches the disk, and another account does not.
        give(&mut sidecar, "secrets_files.node-stage", "reader");
        give(&mut sidecar, "secrets_files.provisioner", "stranger");
        publish(&sidecar, "a");
        sidecar.run("disk unpublish a --holder test").ok();
        sidecar.run("disk destroy a").ok();
        assert!(plugin.volumes().is_empty());
    }
}

#[test]
fn a_multi_node_disk_is_adopted_only_from_a_driver_that_is_known_not_to_confirm_it() {
    let profile = "profiles.p = { access_mode = 'multi-node-multi-writer', block = true }";
    for (flags, code) in [
        ("--imitate ceph-rbd", 0),
        ("--imitate seaweedfs", 0),
        ("--quirk confirm-only-single-writer", 1),
    ] {
        let (plugin, sidecar) = hosting(flags, profile);
        let volume = plugin
            .control()
            .create_volume("old", GIB, Access::Block)
            .unwrap()
            .id;
        sidecar
            .run(format!("disk adopt a --volume-id {volume} --profile p"))
            .exits(code);
        if flags.contains("seaweedfs") {
            sidecar
                .run("disk adopt b --volume-id absent --profile p")
                .exits(1);
        }
    }
}

#[test]
fn a_driver_that_names_no_mode_expands_a_published_disk() {
    let (plugin, sidecar) = hosting("--quirk no-expansion-mode", "");
    sidecar.create("a");
    publish(&sidecar, "a");
    sidecar.run("disk expand a --size 2GiB").ok();
    assert_eq!(plugin.state().volumes[0].node_capacity_bytes, 2 * GIB);
}

#[test]
fn an_expansion_holds_at_the_next_stage_of_a_driver_that_takes_the_size_from_the_context() {
    for (flags, size) in [
        ("--imitate seaweedfs", 2 * GIB),
        ("--quirk size-from-context", GIB),
    ] {
        let (plugin, sidecar) = hosting(flags, "");
        sidecar.create("a");
        publish(&sidecar, "a");
        sidecar.run("disk expand a --size 2GiB").ok();
        sidecar.run("disk unpublish a --holder test").ok();
        publish(&sidecar, "a");
        assert_eq!(
            plugin.state().volumes[0].node_capacity_bytes,
            size,
            "{flags}"
        );
    }
}

#[test]
fn a_parameter_that_gives_every_volume_one_directory_is_refused() {
    let (plugin, sidecar) = hosting("--imitate seaweedfs", "");
    let create = sidecar.run("disk create a --size 1GiB --param path=/data");
    assert_contains(create.error(2, "invalid_argument"), &["erase", "parentDir"]);
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
}

#[test]
fn a_driver_without_a_controller_publishes_what_is_adopted_and_never_loses_it() {
    for flags in ["--services node", "--imitate iscsi"] {
        let (plugin, sidecar) = hosting(flags, "");
        let context = |it: &mut fake_plugin::Settings| {
            drop(it.volume_context.insert("lun".into(), "3".into()))
        };
        plugin.control().configure(context).unwrap();
        let volume = plugin
            .control()
            .create_volume("old", GIB, Access::Mount)
            .unwrap()
            .id;
        let refusal = sidecar
            .run("disk create a --size 1GiB")
            .refused("unsupported");
        assert_contains(refusal, &["disk adopt"]);
        let adopted = sidecar
            .run(format!("disk adopt a --volume-id {volume} --context lun=3"))
            .ok();
        assert_contains(adopted.text("message"), &["cannot say"]);

        fs::write(publish(&sidecar, "a").join("file"), "kept").unwrap();
        sidecar.run("reconcile").ok();
        sidecar.run("disk unpublish a --holder test").ok();
        sidecar.run("disk unprotect a").ok();
        assert_contains(
            sidecar.run("disk destroy a").refused("unsupported"),
            &["disk forget"],
        );
        sidecar.run("disk forget a --yes").ok();
        assert_eq!(
            fs::read(plugin.data_dir().join(volume).join("file")).unwrap(),
            b"kept"
        );
    }
}

#[test]
fn a_regional_disk_gets_its_zones_with_this_nodes_first_unless_others_are_preferred() {
    let world = World::new();
    let mut plugin = world.plugin("fake");
    let other = world.path("other.sock");
    let flags = format!(
        "--extra-endpoint {},node=other,topology.zone=c",
        other.display()
    );
    plugin
        .flags("--quirk regional --topology zone=b")
        .flags(flags)
        .start();
    let mut sidecar = world.sidecar("sidecar");
    let zones = "topology = [{ zone = 'a' }, { zone = 'b' }, { zone = 'c' }]";
    sidecar.attach(&plugin).configure(format!(
        "[profiles.near]\n{zones}\n[profiles.far]\n{zones}\n\
         preferred_topology = [{{ zone = 'c' }}, {{ zone = 'b' }}]"
    ));
    sidecar.start_crashing_at("after:CreateVolume");
    let _unanswered = sidecar.spawn("disk create near --size 1GiB --profile near");
    sidecar.wait_crashed();
    sidecar.start();
    sidecar.create("far --profile far");
    sidecar.run("disk create plain --size 1GiB").exits(1);
    sidecar.assert_settled(&plugin);
    let volumes = plugin.state().volumes;
    let zones = volumes
        .iter()
        .map(|it| format!("{}{}", it.topology["zone"], it.replica["zone"]));
    assert_eq!(Vec::from_iter(zones), ["ba", "cb"]);
    publish(&sidecar, "far");

    sidecar.configure("profiles.far.preferred_topology = { zone = 'd' }");
    assert_contains(
        sidecar.run("config reload").error(2, "invalid_argument"),
        &["preferred_topology"],
    );
}

#[test]
fn a_create_that_is_aborted_for_good_stays_pending_and_becomes_a_finding_with_a_way_out() {
    let (plugin, sidecar) = hosting("--imitate ebs", "plugins.fake.give_up_after = '100ms'");
    let create = sidecar.begin("disk create a --size 1GiB --param iopsPerGB=9");
    let report = sidecar.wait_for("reconcile", |it| it["findings"].column("kind") == ["stuck"]);
    let finding = &report["findings"][0];
    assert_contains(
        finding.text("detail"),
        &["ABORTED", "iopsPerGB is not allowed", "leftover dismiss"],
    );
    assert_contains(
        sidecar.run_plain("status").stdout,
        &["iopsPerGB is not allowed"],
    );
    assert_eq!(
        sidecar.run(format!("op show {create}")).json()["state"],
        "pending"
    );

    sidecar
        .run(finding.text("repair").replace("diskward", ""))
        .ok();
    sidecar.wait_for("reconcile", |it| {
        it["findings"].column("kind") == ["leftover"]
    });
    eventually("the leftover to be dismissed", || {
        let id = sidecar.run("leftover list").ok()[0].text("id");
        sidecar
            .run(format!("leftover dismiss {id} --yes"))
            .status
            .success()
    });
    sidecar.create("a");
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_volumes_health_is_shown_in_the_newest_schema_and_in_the_older_ones() {
    for flags in [
        "",
        "--quirk health-calls",
        "--quirk health-calls --disable GET_VOLUME_STATS",
    ] {
        let (plugin, sidecar) = hosting(flags, "");
        sidecar.create("a");
        publish(&sidecar, "a");
        assert!(
            sidecar
                .run("disk show a")
                .ok()
                .field("usage")
                .field("condition")
                .is_null()
        );
        let unwell = Quirk::Unhealthy("one path is down".into());
        plugin
            .control()
            .configure(|it| it.quirks.push(unwell))
            .unwrap();
        assert_contains(
            sidecar.run_plain("disk show a").stdout,
            &["one path is down"],
        );
    }
}

#[test]
fn a_driver_that_deletes_nothing_gives_each_disk_its_own_place_and_a_destroy_says_what_stays() {
    let (plugin, sidecar) = hosting("--imitate rclone", "");
    let shared = sidecar.run("disk create a --size 1GiB --param remotePath=bucket");
    assert_contains(shared.error(2, "invalid_argument"), &["each other's files"]);
    let volume = sidecar.create("a");
    assert_eq!(
        plugin.state().volumes[0].parameters["remotePath"],
        "${pv.metadata.name}"
    );
    assert_contains(
        sidecar.run_plain("disk destroy a").to_string(),
        &["deletes nothing"],
    );
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_lost_mount_is_repaired_for_a_driver_that_must_make_its_target() {
    if !need_root() {
        return;
    }
    let (_plugin, sidecar) = hosting("--quirk must-make-target", "");
    sidecar.create("a");
    let dir = publish(&sidecar, "a");
    fs::write(dir.join("file"), "kept").unwrap();
    for _ in 0..2 {
        sidecar.world().shell(r#"umount "$1""#, &[&dir]);
        assert!(fs::write(dir.join("file"), "lost").is_err());
        publish(&sidecar, "a");
        assert_eq!(fs::read(dir.join("file")).unwrap(), b"kept");
    }
}

#[test]
fn a_command_does_not_wait_for_a_probe_of_the_plugins() {
    let (plugin, sidecar) = hosting("", "");
    let probes = plugin.calls(Rpc::Probe).len();
    sidecar.create("a");
    assert_eq!(plugin.calls(Rpc::Probe).len(), probes);
    assert!(!sidecar.log().contains("refused"));
}

#[test]
fn two_disks_never_share_a_connection_that_an_unpublish_of_either_would_close() {
    let (_plugin, sidecar) = hosting("--imitate iscsi", "");
    let adopt = |name: &str, target: &str| {
        sidecar.run(format!(
            "disk adopt {name} --volume-id {name} --context iqn={target}"
        ))
    };
    adopt("a", "one").ok();
    assert_contains(adopt("b", "one").refused("in_use"), &["disk a", "same iqn"]);
    adopt("b", "two").ok();
}
