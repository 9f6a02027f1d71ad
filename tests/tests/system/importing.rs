//! `config import`.

use diskward_tests::harness::*;
use fake_plugin::{Rpc, digest};
use toml::{Table, toml};

const CLASSES: &str = r#"---
# The Secret comes first, as in most drivers' examples.
apiVersion: v1
kind: Secret
metadata: { name: admin, namespace: storage }
stringData: { key: hunter2 }
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: fast.eu
  annotations: { storageclass.kubernetes.io/is-default-class: "true" }
provisioner: fake.csi.diskward
parameters:
  mode: 0755
  version: 1.10
  thin: yes
  note: "a \"b\"\n[c]\u202e"
  csi.storage.k8s.io/fstype: xfs
  csi.storage.k8s.io/provisioner-secret-name: admin
  csi.storage.k8s.io/provisioner-secret-namespace: storage
  csiNodeStageSecretName: ${pvc.name}
  csiNodeStageSecretNamespace: storage
  csi.storage.k8s.io/novelty: x
reclaimPolicy: Retain
volumeBindingMode: WaitForFirstConsumer
mountOption: [typo]
mountOptions:
  - noatime
allowedTopologies:
  - matchLabelExpressions:
      - { key: example.com/zone, values: [a, b] }
      - { key: rack, values: [1] }
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata: { name: nightly }
driver: fake.csi.diskward
deletionPolicy: Retain
parameters:
  level: 9
  csi.storage.k8s.io/snapshotter-secret-name: admin
  csi.storage.k8s.io/snapshotter-secret-namespace: storage
---
"#;

fn import(sidecar: &Sidecar, name: &str, text: impl AsRef<[u8]>) -> Output {
    sidecar.world().write(name, text);
    sidecar.run_plain(format!("config import {name}"))
}

#[track_caller]
fn profiles(import: &Output) -> Table {
    assert!(import.status.success(), "{import}");
    import.stdout.parse::<Table>().unwrap()["profiles"]
        .as_table()
        .unwrap()
        .clone()
}

#[test]
fn classes_become_profiles_that_work_and_retain_their_volumes() {
    let (mut plugin, mut sidecar) = prepared();
    plugin
        .flags("--topology example.com/zone=b --topology rack=1")
        .restart();
    let imported = import(&sidecar, "classes.yaml", CLASSES);
    let omitted = [
        "novelty",
        "volumeBindingMode",
        "mountOption",
        "deletionPolicy",
        "${pvc.name}",
        "default class",
        "Secret admin",
    ];
    assert_contains(&imported.stderr, &omitted);
    assert_contains(&imported.stdout, &omitted);
    assert!(
        !imported.to_string().contains(['\u{202e}']) && !imported.to_string().contains("hunter2")
    );
    let expected = toml! {
        plugin = "fake"
        fs_type = "xfs"
        mount_flags = ["noatime"]
        protect = true
        topology = [{ "example.com/zone" = "a", rack = "1" }, { "example.com/zone" = "b", rack = "1" }]
        parameters = { mode = "0755", version = "1.10", thin = "yes", note = "a \"b\"\n[c]\u{202e}" }
        snapshot_parameters = { level = "9" }
        [secrets_files]
        provisioner = "secrets/storage.admin.env"
        node-stage = "secrets/fast.eu.node-stage.env"
        snapshotter = "secrets/storage.admin.env"
    };
    for name in ["fast.eu", "nightly"] {
        assert_eq!(profiles(&imported)[name].as_table(), Some(&expected));
    }

    std::fs::create_dir(sidecar.world().path("sidecar/secrets")).unwrap();
    sidecar
        .world()
        .write("sidecar/secrets/storage.admin.env", "key=hunter2");
    sidecar.configure(&imported.stdout).start();
    let volume = sidecar.create("data --profile fast.eu");
    assert_eq!(
        plugin.calls(Rpc::CreateVolume)[0].secrets["key"],
        digest("hunter2")
    );
    sidecar.run("snapshot create s --disk data").ok();
    assert_eq!(plugin.state().snapshots[0].parameters["level"], "9");
    sidecar.run("disk destroy data").refused("protected");
    sidecar.run("disk forget data --yes").ok();
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_manifest_gives_the_same_however_it_was_saved() {
    let sidecar = World::new().sidecar("sidecar");
    let clean = import(&sidecar, "clean.yaml", CLASSES).stdout;
    let windows = format!("\u{feff}{}", CLASSES.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
    for saved in [windows.into_bytes(), utf16] {
        assert_eq!(import(&sidecar, "saved.txt", saved).stdout, clean);
    }

    let listed = r#"{"apiVersion": "v1", "kind": "List", "metadata": {}, "items": [
        {"kind": "StorageClass", "metadata": {"name": "old"}, "provisioner": "kubernetes.io/aws-ebs"},
        {"kind": "StorageClass", "metadata": {"name": "gp3", "uid": "1"}, "parameters": null,
         "provisioner": "ebs.csi.aws.com", "reclaimPolicy": "Delete"}]}"#;
    sidecar.world().write("list", listed);
    let piped = r#""$1" config import - --plugin aws < list"#;
    let piped = sidecar.world().try_shell(piped, &[binary("diskward")]);
    assert_eq!(profiles(&piped), toml! { gp3 = { plugin = "aws" } });
    assert_contains(piped.stderr, &["kubernetes.io/aws-ebs is not a CSI driver"]);
}

#[test]
fn no_class_goes_to_another_drivers_plugin_or_another_backends_snapshots() {
    let class = |name: &str, driver: &str, cluster: &str| {
        format!(
            "---\nmetadata: {{ name: {name} }}\n{driver}\nparameters: {{ cluster: {cluster} }}\n"
        )
    };
    let classes = [
        class("lvm", "provisioner: local.csi.openebs.io", "none"),
        class("fs", "provisioner: rook.cephfs.csi.ceph.com", "two"),
        class("rbd", "provisioner: rook.rbd.csi.ceph.com", "two"),
        class("first", "driver: rook.rbd.csi.ceph.com", "one"),
        class("second", "snapshotter: rook.rbd.csi.ceph.com", "two"),
    ];
    let sidecar = World::new().sidecar("sidecar");
    let all = profiles(&import(&sidecar, "all.yaml", classes.concat()));
    assert_eq!(all["lvm"]["plugin"].as_str(), Some("local.csi.openebs.io"));
    assert_ne!(all["fs"]["plugin"], all["rbd"]["plugin"]);
    assert_eq!(
        all["rbd"]["snapshot_parameters"]["cluster"].as_str(),
        Some("two")
    );
    let merged = sidecar.run("config import all.yaml --plugin one");
    assert_contains(merged.error(2, "invalid_argument"), &["several drivers"]);
}

#[test]
fn a_nomad_volume_becomes_a_profile_and_a_command_in_either_syntax() {
    let hcl = r#"
        id = "db[0]" # one for each allocation
        type = "csi"
        plugin_id = "ceph"
        namespace = "prod"
        snapshot_id = "snap-1"
        capacity_min = "10G"
        /* what jobs may ask for */
        capability { access_mode = "single-node-reader-only", attachment_mode = "file-system" }
        capability { access_mode = "single-node-writer", attachment_mode = "file-system" }
        mount_options { fs_type = "ext4", mount_flags = ["noatime",] }
        topology_request {
          required {
            topology { segments { "example.com/zone" = "a" } }
            topology { segments { "example.com/zone" = "b" } }
          }
          preferred { topology { segments = { "example.com/zone" = "b" } } }
        }
        secrets {
          userKey = <<-END
            hunter2
            END
        }
        parameters { dir = "${.PV.name}", copies = 3 }"#;
    let json = r#"{"id": "db[0]", "type": "csi", "plugin_id": "ceph", "namespace": "prod", "snapshot_id": "snap-1",
        "capacity_min": "10 G", "secrets": [{"userKey": "hunter2"}],
        "capability": [{"access_mode": "single-node-reader-only"}, {"access_mode": "single-node-writer"}],
        "mount_options": [{"fs_type": "ext4", "mount_flags": ["noatime"]}],
        "parameters": [{"dir": "${.PV.name}", "copies": "3"}],
        "topology_request": {"preferred": [{"topology": {"segments": {"example.com/zone": "b"}}}],
          "required": [{"topology": {"segments": {"example.com/zone": "a"}}},
                       {"topology": {"segments": {"example.com/zone": "b"}}}]}}"#;
    let expected = toml! {
        [db-0]
        plugin = "ceph"
        access_mode = "single-node-writer"
        fs_type = "ext4"
        mount_flags = ["noatime"]
        secrets_file = "secrets/db-0.env"
        parameters = { dir = "${.PV.name}", copies = "3" }
        topology = [{ "example.com/zone" = "a" }, { "example.com/zone" = "b" }]
        preferred_topology = [{ "example.com/zone" = "b" }]
    };
    let sidecar = World::new().sidecar("sidecar");
    for (name, text) in [("volume.hcl", hcl), ("volume.json", json)] {
        let imported = import(&sidecar, name, text);
        assert_eq!(profiles(&imported), expected);
        assert_contains(
            &imported.stdout,
            &[
                "snapshot adopt db-0-source --snapshot-id snap-1",
                "disk create db-0 --size 10G --from-snapshot db-0-source --profile db-0",
                "userKey",
            ],
        );
        assert_contains(&imported.stderr, &["namespace", "single-node-reader-only"]);
        assert!(!imported.to_string().contains("hunter2"));
    }

    let registered = "id = \"old\"\nplugin_id = \"nfs\"\nexternal_id = \"nas#it's\"\ncontext { share = \"/a b\" }";
    let command = r"adopt old --volume-id 'nas#it'\''s' --context 'share=/a b' --profile old";
    assert_contains(import(&sidecar, "old.nomad", registered).stdout, &[command]);
}

#[test]
fn a_file_that_cannot_be_imported_gives_its_cause_and_shows_no_secret() {
    let sidecar = World::new().sidecar("sidecar");
    for (name, text, cause) in [
        ("a.yaml", "", "no StorageClass"),
        ("a.yaml", "kind: Pod\nmetadata: { name: web }", "Pod web"),
        (
            "a.yaml",
            "kind: StorageClass\nmetadata: { name: a }",
            "no driver",
        ),
        (
            "a.yaml",
            "kind: Secret\nstringData:\n  key: hunter2\n oops: [",
            "line 4",
        ),
        (
            "a.yaml",
            "kind: StorageClass\nprovisioner: {{ .Values.name }}",
            "helm template",
        ),
        ("a.hcl", "id = \"a\"\nsecrets { key = hunter2 }", "line 2"),
        (
            "a.yaml",
            "provisioner: a\nparameters: { reclaimPolicy: Retain }",
            "misplaced",
        ),
        ("a.hcl", "id = \"a\"\ntype = \"host\"", "no CSI driver"),
    ] {
        let refused = import(&sidecar, name, text);
        assert_eq!(
            (refused.code(), refused.stdout.as_str()),
            (Some(2), ""),
            "{refused}"
        );
        assert_contains(&refused.stderr, &[name, cause]);
        assert!(!refused.stderr.contains("hunter2"), "{refused}");
    }
}
