//! What real drivers do with mounts, and what happens to mounts behind a host's back.

use std::{
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
    thread,
};

use csi_proto::NodeGetInfoRequest;
use fake_plugin::{Access, Capability, Code};
use rustix::{
    fs::{IFlags, ioctl_getflags, ioctl_setflags},
    process::{Pid, Signal, WaitOptions, kill_process, waitpid},
    thread::{CapabilitySet, capabilities},
};

use crate::{
    harness::{Plugin, code},
    host::{Host, MODES, assert_nothing_mounted},
};

const FUSE: &[&str] = &["--quirk", "fuse"];

fn can_mount() -> bool {
    let can = (capabilities(None).unwrap().effective).contains(CapabilitySet::SYS_ADMIN)
        && Path::new("/dev/fuse").exists()
        && Path::new("/dev/loop-control").exists();
    if !can {
        eprintln!("not run: it needs the right to mount, FUSE and loop devices");
    }
    can
}

#[tokio::test]
async fn a_fuse_mount_shows_the_volume_and_dies_with_the_plugin() {
    for stages in [true, false].into_iter().filter(|_| can_mount()) {
        let mut plugin = Plugin::start(FUSE);
        let mut host = Host::new(&plugin, Access::Mount);
        let staged = if stages {
            Code::Ok
        } else {
            (plugin.control.disable(Capability::StageUnstageVolume)).unwrap();
            Code::Unimplemented
        };
        host.attach().await;
        assert_eq!(
            [host.stage().await, host.publish(false).await],
            [staged, Code::Ok]
        );
        host.write().unwrap();

        let root = PathBuf::from(&host.target);
        fs::create_dir(root.join("a")).unwrap();
        fs::write(root.join("a/long"), "0123456789").unwrap();
        fs::write(root.join("a/gone"), "").unwrap();
        fs::rename(root.join("a"), root.join("b")).unwrap();
        fs::remove_file(root.join("b/gone")).unwrap();
        let long = File::options().write(true).open(root.join("b/long"));
        long.unwrap().set_len(4).unwrap();
        assert_eq!(fs::read_dir(root.join("b")).unwrap().count(), 1);
        assert!(rustix::fs::statvfs(&root).unwrap().f_blocks > 0);
        let data = plugin.control.state().unwrap().volumes.remove(0).data_path;
        assert_eq!(fs::read(data.unwrap().join("b/long")).unwrap(), b"0123");

        plugin.restart();
        let mut host = host.reconnected(&plugin);
        assert_eq!(
            [host.stage().await, host.publish(false).await],
            [staged, Code::Ok]
        );
        assert_eq!(host.write().unwrap_err().kind(), ErrorKind::NotConnected);
        assert_eq!(
            [host.unpublish().await, host.unstage().await],
            [Code::Ok, staged]
        );
        assert_nothing_mounted(&plugin);

        assert_eq!(
            [host.stage().await, host.publish(true).await],
            [staged, Code::Ok]
        );
        assert!(host.has_data());
        assert_eq!(
            host.write().unwrap_err().kind(),
            ErrorKind::ReadOnlyFilesystem
        );
    }
}

#[tokio::test]
async fn a_fuse_mount_hangs_while_the_plugin_is_stopped() {
    if !can_mount() {
        return;
    }
    let plugin = Plugin::start(FUSE);
    let mut host = Host::new(&plugin, Access::Mount);
    host.up(false).await;
    let pid = Pid::from_child(&plugin.child);
    kill_process(pid, Signal::STOP).unwrap();
    waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    let (target, (tell, told)) = (host.target.clone(), std::sync::mpsc::channel());
    let reader = thread::spawn(move || {
        tell.send(rustix::thread::gettid().as_raw_nonzero())
            .unwrap();
        fs::metadata(target)
    });
    let stat = format!("/proc/self/task/{}/stat", told.recv().unwrap());
    // The file is gone if the look-up has returned.
    while fs::read_to_string(&stat).unwrap().contains(") R ") {
        thread::yield_now();
    }
    assert!(!reader.is_finished());
    kill_process(pid, Signal::CONT).unwrap();
    reader.join().unwrap().unwrap();
}

#[tokio::test]
async fn lost_mounts_stay_on_record_and_come_back_when_asked_for_again() {
    for mode in MODES.into_iter().chain([FUSE]) {
        for access in [Access::Mount, Access::Block] {
            let plugin = Plugin::start(mode);
            let mut host = Host::new(&plugin, access);
            host.up(false).await;
            host.write().unwrap();
            let before = plugin.control.state().unwrap();
            plugin.control.lose_mounts(&host.id, None).unwrap();
            assert_nothing_mounted(&plugin);
            assert!(!host.has_data());
            assert_eq!(plugin.control.state().unwrap(), before);
            host.up(false).await;
            assert!(host.has_data(), "{mode:?} {access:?}");
            plugin.control.lose_mounts("other", None).unwrap_err();
        }
    }
}

#[tokio::test]
async fn a_path_on_record_can_be_refused_until_it_is_torn_down() {
    let plugin = Plugin::start(&["--quirk", "refuse-republish"]);
    let mut host = Host::new(&plugin, Access::Mount);
    host.up(false).await;
    plugin.control.lose_mounts(&host.id, None).unwrap();
    let again = [host.stage().await, host.publish(false).await];
    assert_eq!(again, [Code::FailedPrecondition; 2]);
    host.down().await;
    host.up(false).await;
}

#[tokio::test]
async fn a_detach_takes_one_volumes_mounts_with_it() {
    let plugin = Plugin::start(&[]);
    let mut host = Host::new(&plugin, Access::Mount);
    host.up(false).await;
    host.write().unwrap();
    let other = plugin.create("other").await.unwrap();
    plugin.control.detach(&other, None).unwrap();
    assert!(host.has_data());
    plugin.control.detach(&host.id, Some("fake-node")).unwrap();
    assert_nothing_mounted(&plugin);
    assert_eq!(plugin.control.state().unwrap().attachments, []);
    assert_eq!(host.stage().await, Code::FailedPrecondition);
    host.up(false).await;
    assert!(host.has_data());
}

#[tokio::test]
async fn a_renamed_node_keeps_its_mounts_but_not_its_attachments() {
    let mut plugin = Plugin::start(&[]);
    let mut host = Host::new(&plugin, Access::Mount);
    host.up(false).await;
    plugin.control.rename_node("fake-node", "new").unwrap();
    plugin.restart();
    let mut host = host.reconnected(&plugin);
    let info = host.client.node_get_info(NodeGetInfoRequest {}).await;
    assert_eq!(info.unwrap().into_inner().node_id, "new");
    assert_eq!(host.stage().await, Code::FailedPrecondition);
    assert_eq!(host.detach().await, Code::FailedPrecondition);
    host.down().await;
    assert_nothing_mounted(&plugin);
    host.node = "new".into();
    host.up(false).await;
}

#[tokio::test]
async fn a_flag_and_node_info_can_be_refused() {
    let plugin = Plugin::start(&["--quirk", "refuse-flag=noatme,no-node-info"]);
    let mut host = Host::new(&plugin, Access::Mount);
    let info = host.client.node_get_info(NodeGetInfoRequest {}).await;
    assert_eq!(code(info), Code::Unimplemented);
    host.flags = vec!["noatime".into()];
    host.up(false).await;
    host.flags.push("noatme".into());
    let refused = [host.stage().await, host.publish(false).await];
    assert_eq!(refused, [Code::InvalidArgument; 2]);
}

#[tokio::test]
async fn a_read_only_device_can_come_out_writable() {
    let plugin = Plugin::start(&["--quirk", "writable-device"]);
    let mut host = Host::new(&plugin, Access::Block);
    host.up(true).await;
    host.write().unwrap();
}

#[tokio::test]
async fn a_lazy_unmount_succeeds_under_an_open_file() {
    let plugin = Plugin::start(&["--quirk", "lazy-unmount"]);
    let mut host = Host::new(&plugin, Access::Mount);
    host.up(false).await;
    let _open = [&host.target, &host.staging].map(|it| File::open(it).unwrap());
    assert_eq!(
        [host.unpublish().await, host.unstage().await],
        [Code::Ok; 2]
    );
    assert_nothing_mounted(&plugin);
}

/// Keeps a path immutable until it is dropped.
struct Immutable(File);

impl Immutable {
    fn new(path: &str) -> Option<Self> {
        let file = File::open(path).unwrap();
        ioctl_setflags(&file, ioctl_getflags(&file).ok()? | IFlags::IMMUTABLE).ok()?;
        Some(Self(file))
    }
}

impl Drop for Immutable {
    fn drop(&mut self) {
        let flags = ioctl_getflags(&self.0).unwrap();
        ioctl_setflags(&self.0, flags - IFlags::IMMUTABLE).unwrap();
    }
}

#[tokio::test]
async fn immutable_paths_can_be_mounted_on_and_rebooted() {
    for mode in MODES.into_iter().chain([FUSE]) {
        for access in [Access::Mount, Access::Block] {
            let plugin = Plugin::start(mode);
            let mut host = Host::new(&plugin, access);
            match access {
                Access::Mount => fs::create_dir(&host.target).unwrap(),
                Access::Block => fs::write(&host.target, "").unwrap(),
            }
            let [Some(_target), Some(_staging)] =
                [&host.target, &host.staging].map(|it| Immutable::new(it))
            else {
                return eprintln!("not run: nothing can be made immutable here");
            };
            host.up(false).await;
            host.write().unwrap();
            plugin.control.reboot().unwrap();
            host.up(false).await;
            assert!(host.has_data(), "{mode:?} {access:?}");
            host.down().await;
        }
    }
}
