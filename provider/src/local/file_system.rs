//! Making, checking and growing ext4 and xfs. Every call blocks.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::has_capability;
use crate::host::{
    loops::Loop,
    tools::{Finished, Tool},
};

const E2FSCK: Tool = Tool("e2fsck", "e2fsprogs");
const RESIZE2FS: Tool = Tool("resize2fs", "e2fsprogs");

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum FileSystem {
    #[default]
    Ext4,
    Xfs,
}

impl FileSystem {
    /// ext4 would have no journal below this, and `mkfs.xfs` refuses.
    pub fn least_bytes(self) -> u64 {
        match self {
            Self::Ext4 => 16 << 20,
            Self::Xfs => 300 << 20,
        }
    }

    /// For a new file. It reads as zeros, so nothing in it is discarded or cleared.
    pub fn make(self, path: &Path, lock: &File) -> io::Result<()> {
        let (tool, flags) = match self {
            Self::Ext4 => (
                Tool("mkfs.ext4", "e2fsprogs"),
                "-q -F -b 4096 -m 0 -e remount-ro -E nodiscard,lazy_itable_init=1,lazy_journal_init=1",
            ),
            Self::Xfs => (Tool("mkfs.xfs", "xfsprogs"), "-q -K -s size=4096"),
        };
        let flags = Vec::from_iter(flags.split(' '));
        let args = Vec::from_iter(flags.iter().map(|it| it as _).chain([&path as _]));
        tool.succeed(&args, lock).map(drop)
    }

    /// The one that every mount needs.
    pub fn mount_flag(self) -> &'static str {
        match self {
            // The tables are zeros already, and a loop device may write zeros by punching a hole.
            Self::Ext4 => "noinit_itable",
            // A copy has its source's UUID.
            Self::Xfs => "nouuid",
        }
    }

    /// After a mount.
    pub fn tune(self, device: &Loop, root: &Path) {
        if let (Self::Ext4, Some(name)) = (self, device.path.file_name()) {
            // Its other writes of zeros.
            let settings = Path::new("/sys/fs/ext4").join(name);
            let _ = fs::write(settings.join("extent_max_zeroout_kb"), "0");
            // `initdb` and others want an empty directory. It stays if a repair has filled it.
            let _ = fs::remove_dir(root.join("lost+found"));
        }
    }

    /// Makes the repairs that lose nothing, and describes any other damage. Unless `thoroughly`,
    /// it trusts a file system that says it is clean. xfs repairs what it safely can as it mounts.
    pub fn check(self, device: &Loop, thoroughly: bool, lock: &File) -> io::Result<Option<String>> {
        if self == Self::Xfs {
            return Ok(None);
        }
        let flags = if thoroughly { "-pf" } else { "-p" };
        let Finished { status, output } = E2FSCK.run(&[&flags, &device.path], lock)?;
        match status.code() {
            Some(0) => Ok(None),
            Some(1..=3) => {
                tracing::info!("e2fsck made changes: {output}");
                Ok(None)
            }
            Some(4..=15) => Ok(Some(output)),
            _ => Err(io::Error::other(format!(
                "e2fsck failed ({status}): {output}"
            ))),
        }
    }

    /// What an operator runs on the image's path.
    pub fn repair_command(self) -> &'static str {
        match self {
            Self::Ext4 => "e2fsck -f",
            Self::Xfs => "xfs_repair -f",
        }
    }

    /// That is journalled, so it is the way to prefer.
    pub fn can_grow_mounted(self) -> bool {
        self == Self::Xfs || has_capability(CapabilitySet::SYS_RESOURCE)
    }

    pub fn grow_mounted(self, device: &Loop, root: &Path, lock: &File) -> io::Result<()> {
        match self {
            Self::Ext4 => RESIZE2FS.succeed(&[&device.path], lock),
            Self::Xfs => Tool("xfs_growfs", "xfsprogs").succeed(&[&"-d", &root], lock),
        }
        .map(drop)
    }

    /// Only ext4 can, and only after a thorough check.
    pub fn grow_unmounted(self, device: &Loop, lock: &File) -> io::Result<()> {
        RESIZE2FS.succeed(&[&device.path], lock).map(drop)
    }
}
