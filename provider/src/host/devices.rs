//! Block devices, as sysfs has them. Every call blocks.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use procfs::{FromRead, process::Status};
use rustix::{
    fs::{Mode, OFlags, major, makedev, minor, open},
    io::Errno,
};

use super::{children, process, unescape};

pub const BY_NAME: &str = "/sys/block";
const BY_NUMBER: &str = "/sys/dev/block";

pub fn sysfs(device: u64) -> PathBuf {
    format!("{BY_NUMBER}/{}:{}", major(device), minor(device)).into()
}

pub fn attribute<T: FromStr>(dir: &Path, name: &str) -> Option<T> {
    fs::read_to_string(dir.join(name)).ok()?.trim().parse().ok()
}

pub fn has_sysfs() -> bool {
    Path::new(BY_NUMBER).exists()
}

/// Its node in `/dev`.
pub fn path(device: u64) -> Option<PathBuf> {
    Some(Path::new("/dev").join(fs::read_link(sysfs(device)).ok()?.file_name()?))
}

/// Tells apart the devices that have had one number. `None` unless it exists and has a medium.
pub fn generation(device: u64) -> Option<u64> {
    let number = |name| attribute::<u64>(&sysfs(device), name);
    number("size").filter(|sectors| *sectors > 0)?;
    number("diskseq")
        .or_else(|| number("../diskseq"))
        .or(Some(0))
}

pub fn is_read_only(device: u64) -> Option<bool> {
    attribute::<u8>(&sysfs(device), "ro").map(|flag| flag != 0)
}

/// Since Linux 6.15, an ext4 that refuses writes after an error still calls itself writable.
pub fn has_stopped_ext4(device: u64) -> bool {
    let options = || {
        let dir = Path::new("/proc/fs/ext4").join(path(device)?.file_name()?);
        fs::read_to_string(dir.join("options")).ok()
    };
    options().is_some_and(|it| it.lines().any(|it| it == "emergency_ro"))
}

/// The device and its partitions.
pub fn with_partitions(device: u64) -> Vec<u64> {
    let number = |partition: PathBuf| {
        let text: String = attribute(&partition, "dev")?;
        let (major, minor) = text.split_once(':')?;
        Some(makedev(major.parse().ok()?, minor.parse().ok()?))
    };
    let partitions = children(sysfs(device)).filter(|it| it.join("partition").exists());
    partitions.filter_map(number).chain([device]).collect()
}

/// A device that is built on this one, in words.
pub fn holder(device: u64) -> Option<String> {
    describe(&children(sysfs(device).join("holders")).next()?)
}

fn describe(dir: &Path) -> Option<String> {
    Some(format!("device {}", dir.file_name()?.display()))
}

/// The thread that connected an nbd device.
pub fn nbd_thread(device: u64) -> Option<u32> {
    attribute(&sysfs(device), "pid")
}

/// The processes that connected the nbd devices which are in use.
pub fn nbd_servers() -> HashSet<u32> {
    let server = |device: PathBuf| {
        let status = fs::read(process::dir(attribute(&device, "pid")?).join("status")).ok()?;
        // The library refuses a thread whose name is not UTF-8.
        let status = Status::from_read(String::from_utf8_lossy(&status).as_bytes()).ok()?;
        status.tgid.try_into().ok()
    };
    children(BY_NAME).filter_map(server).collect()
}

/// Whether a file system, a swap area or another device has it for itself.
pub fn is_claimed(node: &Path) -> bool {
    let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
    open(node, flags, Mode::empty()).err() == Some(Errno::BUSY)
}

/// The file of the loop device that has this directory in sysfs.
pub fn backing_file(dir: &Path) -> Option<PathBuf> {
    let file = fs::read(dir.join("loop/backing_file")).ok()?;
    Some(OsStr::from_bytes(file.trim_ascii_end()).into())
}

/// The files behind loop devices and swap areas, each with its user in words.
pub fn backing_files() -> Vec<(PathBuf, String)> {
    let loops = children(BY_NAME).filter_map(|it| Some((backing_file(&it)?, describe(&it)?)));
    let swaps = swap_files(&fs::read("/proc/swaps").unwrap_or_default());
    let swaps =
        (swaps.into_iter()).map(|it| (it.clone(), format!("the swap area {}", it.display())));
    loops.chain(swaps).collect()
}

/// `procfs` does not read this table.
fn swap_files(table: &[u8]) -> Vec<PathBuf> {
    let rows = table.trim_ascii_end().split(|byte| *byte == b'\n').skip(1);
    let names = rows.filter_map(|row| row.split(|byte| *byte == b' ').next());
    names.map(unescape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_swap_file_is_found_whatever_its_name() {
        let table = b"Filename\tType\n/my\\040disks/swap   file\t1\n/caf\xe9 file\t1\n";
        let names = [&b"/my disks/swap"[..], b"/caf\xe9"].map(OsStr::from_bytes);
        assert_eq!(swap_files(table), names.map(Path::new));
    }
}
