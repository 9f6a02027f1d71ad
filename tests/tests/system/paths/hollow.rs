//! A staging that is lost under a publish, which then binds the host's own directory or file.

use super::*;

/// Each way in which a driver mounts at the staging path: its flags, and the disk's options.
const LAYOUTS: [(&str, &str); 3] = [
    ("", ""),
    ("--imitate ceph-rbd", ""),
    ("--imitate ceph-rbd", "--block"),
];

/// Holds a publish once its disk is staged: before the sidecar has seen that mount, and after.
fn moments() -> [Fault; 2] {
    [
        Fault::on(Rpc::NodeStageVolume).after(Step::hold("staged")),
        Fault::on(Rpc::NodePublishVolume)
            .before(Step::hold("staged"))
            .after(Step::hold("bound")),
    ]
}

/// Publishes `data`, and returns while the plugin holds back its OK for a hollow path.
fn publish_hollow(plugin: &Plugin, sidecar: &Sidecar, volume: &str, moment: Fault) -> Process {
    plugin.inject(moment.times(1));
    let binding = Fault::on(Rpc::NodePublishVolume).times(1);
    plugin.inject(binding.after(Step::hold("bound")));
    let asking = sidecar.spawn("disk publish data --holder web");
    plugin.wait_held("staged");
    plugin.control().lose_mounts(volume, None).unwrap();
    plugin.release("staged");
    plugin.wait_held("bound");
    assert!(plugin.state().publications[0].hollow);
    asking
}

#[test]
fn a_path_that_shows_what_is_under_the_staging_takes_no_write() {
    for (flags, options) in LAYOUTS {
        for moment in moments() {
            let Some((plugin, sidecar)) = started_as_root(flags, "") else {
                return;
            };
            let (volume, path) = in_service(&sidecar, options);
            plugin.control().lose_mounts(&volume, None).unwrap();
            let asking = publish_hollow(&plugin, &sidecar, &volume, moment);
            assert!(write(&path).is_err(), "{flags} {options}");

            plugin.release("bound");
            asking.wait().ok();
            assert!(holds_data(&path), "{flags} {options}");
            unpublish(&sidecar, "data", "web");
            assert!(!path.parent().unwrap().exists());
        }
    }
}

#[test]
fn such_a_path_is_never_given_out() {
    for (flags, options) in LAYOUTS {
        for moment in moments() {
            let Some((plugin, sidecar)) = started_as_root(flags, "") else {
                return;
            };
            let volume = sidecar.create(format!("data {options}"));
            let asking = publish_hollow(&plugin, &sidecar, &volume, moment);
            plugin.release("bound");
            let path = PathBuf::from(asking.wait().ok().text("path"));
            write(&path).unwrap();
            assert!(holds_data(&backing(&plugin, &volume)), "{flags} {options}");
            unpublish(&sidecar, "data", "web");
            assert!(!path.parent().unwrap().exists());
        }
    }
}

#[test]
fn a_driver_that_writes_in_its_staging_path_is_let_in_for_a_repair() {
    let Some((plugin, sidecar)) = started_as_root("--quirk stage-scratch", "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    // A reboot, with `mount_root` on a file system that had not yet written the driver's file.
    plugin.control().lose_mounts(&volume, None).unwrap();
    let staging = path.with_file_name("staging");
    sidecar.world().shell(r#"rm "$1"/*"#, &[&staging]);
    publish(&sidecar, "data", "web");
    assert!(holds_data(&path));
    let calls = plugin.calls(Rpc::NodePublishVolume);
    let answers = Vec::from_iter(calls.iter().map(|it| it.code()));
    assert_eq!(answers, [Code::Ok, Code::Internal, Code::Ok].map(Some));
    unpublish(&sidecar, "data", "web");
    assert_down(&sidecar, &plugin);
}
