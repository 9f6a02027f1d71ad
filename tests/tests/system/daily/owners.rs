//! `--owner` and `--mode`.

use super::*;

fn owner(path: &Path) -> (u32, u32, u32) {
    let found = path.metadata().unwrap();
    (found.uid(), found.gid(), found.mode() & 0o7777)
}

#[test]
fn a_new_disks_root_gets_its_owner_by_name_or_number() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let cases = [
        ("--owner nobody:root --mode 0750", (65534, 0, 0o750)),
        ("--owner 4000:4001 --mode 2770", (4000, 4001, 0o2770)),
        ("--owner nobody: --mode 700 --at srv", (65534, 65534, 0o700)),
    ];
    for (nth, (options, expected)) in cases.into_iter().enumerate() {
        let volume = sidecar.create(format!("d{nth}"));
        fs::create_dir(backing(&plugin, &volume).join("lost+found")).unwrap();
        let path = publish(&sidecar, &format!("d{nth}"), &format!("web {options}"));
        assert_eq!(owner(&backing(&plugin, &volume)), expected);
        assert_eq!(owner(&path.join("lost+found")).0, 0);
    }
    for (options, why) in [
        ("--owner nosuch", "no user"),
        ("--owner 0:nosuch", "no group"),
        ("--mode 999", "octal"),
    ] {
        let refused = sidecar.run(format!("disk publish d0 --holder web {options}"));
        assert_contains(refused.error(2, "invalid_argument"), &[why]);
    }
}

#[test]
fn a_disk_with_files_keeps_its_owner_and_the_publish_says_so() {
    let Some((_plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    sidecar.create("data");
    let path = publish(&sidecar, "data", "web --owner 4000");
    write(&path).unwrap();
    let before = (owner(&path), owner(&path.join("file")));

    let same = sidecar.run_plain("disk publish data --holder web --owner 4000");
    assert!(
        same.status.success() && !same.stderr.contains("warning"),
        "{same}"
    );
    let other = sidecar.run_plain("disk publish data --holder web --owner 5000");
    assert_eq!(other.stdout.trim(), path.to_str().unwrap());
    assert_contains(
        other.stderr,
        &["warning", "owner 4000, not owner 5000", "it has files"],
    );
    assert_eq!((owner(&path), owner(&path.join("file"))), before);
}

#[test]
fn only_a_driver_that_takes_a_mount_group_is_given_it_and_again_at_a_repair() {
    for (flags, group) in [("--quirk mount-group", "4001"), ("", "")] {
        let Some((plugin, sidecar)) = started_as_root(flags, "") else {
            return;
        };
        let volume = sidecar.create("data");
        publish(&sidecar, "data", "web --owner 4000:4001");
        plugin.control().lose_mounts(&volume, None).unwrap();
        publish(&sidecar, "data", "web");
        for rpc in [Rpc::NodeStageVolume, Rpc::NodePublishVolume] {
            let calls = plugin.calls(rpc);
            assert!(calls.len() > 1);
            for call in calls {
                assert_contains(call.request, &[&format!("volume_mount_group: {group:?}")]);
            }
        }
    }
}
