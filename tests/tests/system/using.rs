//! What the tests of published disks share.

use std::{
    fs::{self, OpenOptions},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

pub const UP: [Rpc; 3] = [
    Rpc::ControllerPublishVolume,
    Rpc::NodeStageVolume,
    Rpc::NodePublishVolume,
];
pub const DOWN: [Rpc; 3] = [
    Rpc::NodeUnpublishVolume,
    Rpc::NodeUnstageVolume,
    Rpc::ControllerUnpublishVolume,
];
const DATA: &[u8] = b"precious";

/// Publishes a disk, and returns its path. Options may follow the holder.
#[track_caller]
pub fn publish(sidecar: &Sidecar, disk: &str, holder: &str) -> PathBuf {
    let line = format!("disk publish {disk} --holder {holder}");
    sidecar.run(line).ok().text("path").into()
}

#[track_caller]
pub fn unpublish(sidecar: &Sidecar, disk: &str, holder: &str) -> Value {
    let line = format!("disk unpublish {disk} --holder {holder}");
    sidecar.run(line).ok()
}

/// A file in a mount volume, or a block volume itself.
fn place(path: &Path) -> PathBuf {
    match path.is_dir() {
        true => path.join("file"),
        false => path.to_owned(),
    }
}

pub fn write(path: &Path) -> io::Result<()> {
    let mut options = OpenOptions::new();
    options.write(true).create(path.is_dir()).truncate(false);
    let mut file = options.open(place(path))?;
    file.write_all(DATA)?;
    file.sync_all()
}

/// Whether what [`write`] writes is there.
pub fn holds_data(path: &Path) -> bool {
    let mut found = [0; DATA.len()];
    let read = fs::File::open(place(path)).and_then(|mut file| file.read_exact(&mut found));
    read.is_ok() && found == DATA
}

/// Where the plugin really keeps a volume.
#[track_caller]
pub fn backing(plugin: &Plugin, volume: &str) -> PathBuf {
    let state = plugin.state();
    state.volume(volume).unwrap().data_path.clone().unwrap()
}

/// The call fails with this code, and changes nothing.
pub fn refuse(rpc: Rpc, code: Code) -> Fault {
    Fault::on(rpc).before(Step::Fail(code))
}

/// Asserts that nothing comes to be attached, staged, published or mounted, or left in
/// `mount_root`.
#[track_caller]
pub fn assert_down(sidecar: &Sidecar, plugin: &Plugin) {
    sidecar.wait_for("disk list", |disks| {
        (disks.items().iter()).all(|disk| disk["holders"].items().is_empty())
    });
    sidecar.assert_settled(plugin);
    let state = plugin.state();
    assert_eq!(state.publications, []);
    assert_eq!(state.stagings, []);
    assert_eq!(state.attachments, []);
    assert_eq!(sidecar.world().mounts(), [] as [PathBuf; 0]);
    let root = fs::read_dir(sidecar.state_dir().join("mounts"));
    let left: Vec<_> = root.into_iter().flatten().collect();
    assert!(left.is_empty(), "{left:?}");
}
