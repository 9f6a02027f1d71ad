//! Every mount and open file on the machine, in every namespace. Every call blocks.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::{fs::AtFlags, io::Errno};

use super::{
    index::{Mount, MountIndex},
    path, table,
};
use crate::host::{children, devices, process};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct OpenFile {
    pub pid: u32,
    pub how: &'static str,
    pub mount: u64,
    pub device: u64,
    /// The block device that it is.
    pub node: Option<u64>,
}

#[derive(Default)]
pub struct Scan {
    pub mounts: MountIndex,
    pub opens: HashSet<OpenFile>,
    /// The paths that the kernel itself holds, each with its user in words.
    pub held: Vec<(PathBuf, String)>,
}

impl Scan {
    /// What we may not read is left out.
    pub fn take() -> io::Result<Self> {
        let opens = process::pids()?.flat_map(open_files).collect();
        let (mounts, mut held) = (every_mount()?, devices::backing_files());
        for Mount { entry, .. } in mounts.iter() {
            let overlay = || format!("the overlay at {}", entry.point.display());
            held.extend(entry.layers.iter().map(|layer| (layer.clone(), overlay())));
        }
        Ok(Self {
            mounts,
            opens,
            held,
        })
    }
}

fn open_files(pid: u32) -> impl Iterator<Item = OpenFile> {
    let dir = process::dir(pid);
    let files = children(dir.join("fd")).map(|it| ("has a file open", it));
    let mapped = mapped_files(&dir).map(|it| ("has a file mapped", it));
    let own = [("works there", "cwd"), ("has its root there", "root")];
    let own = own.map(|(how, name)| (how, dir.join(name)));
    files
        .chain(mapped)
        .chain(own)
        .filter_map(move |(how, link)| {
            let found = path::cached(&link, AtFlags::empty()).ok()?;
            Some(OpenFile {
                pid,
                how,
                mount: found.stx_mnt_id,
                device: path::device(&found),
                node: path::block_node(&found),
            })
        })
}

/// A link to each file that a process has mapped, its program among them. `procfs` refuses a
/// process if one such path is not UTF-8, and panics on one such as `/SYSV`.
fn mapped_files(process: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let maps = fs::read(process.join("maps")).unwrap_or_default();
    let mut files = HashMap::new();
    for line in String::from_utf8_lossy(&maps).lines() {
        if let [range, _, _, device, inode, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && let (Some((from, to)), true) = (range.split_once('-'), inode != "0")
        {
            let name = [from, to].map(|it| it.trim_start_matches('0')).join("-");
            let file = (device.to_owned(), inode.to_owned());
            files.insert(file, process.join("map_files").join(name));
        }
    }
    files.into_values()
}

fn every_mount() -> io::Result<MountIndex> {
    let mut mounts = MountIndex::ours()?;
    let ours = Path::new("/proc/self");
    let mut views = HashSet::from([View::of(ours)?, View::by_first_line(ours)?]);
    for pid in process::pids()? {
        // `docker cp` mounts a volume in the namespace of a single thread.
        for thread in children(process::dir(pid).join("task")) {
            match new_table(&thread, &mut views) {
                Ok(table) => mounts.add(table::parse(&table).collect(), Some(pid)),
                Err(error) if is_out_of_reach(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(mounts)
}

/// What threads with the same mount table have in common.
#[derive(PartialEq, Eq, Hash)]
enum View {
    NamespaceAndRoot(PathBuf, PathBuf),
    /// For a thread whose links are closed to us. It has the id of a mount, which is in one
    /// namespace, and that mount's path from the thread's root.
    FirstLine(Vec<u8>),
}

impl View {
    fn of(thread: &Path) -> io::Result<Self> {
        match ["ns/mnt", "root"].map(|name| fs::read_link(thread.join(name))) {
            [Ok(namespace), Ok(root)] => Ok(Self::NamespaceAndRoot(namespace, root)),
            _ => Self::by_first_line(thread),
        }
    }

    fn by_first_line(thread: &Path) -> io::Result<Self> {
        // The kernel writes only as many lines as are asked for.
        let mut table = BufReader::with_capacity(128, File::open(thread.join("mountinfo"))?);
        let mut line = Vec::new();
        table.read_until(b'\n', &mut line)?;
        Ok(Self::FirstLine(line))
    }
}

/// A thread's mount table, or nothing if it is that of one of `views`.
fn new_table(thread: &Path, views: &mut HashSet<View>) -> io::Result<Vec<u8>> {
    let view = View::of(thread)?;
    if views.contains(&view) {
        return Ok(Vec::new());
    }
    let table = fs::read(thread.join("mountinfo"))?;
    views.insert(view);
    Ok(table)
}

/// The thread has ended, or is another user's.
fn is_out_of_reach(error: &io::Error) -> bool {
    use ErrorKind::{InvalidInput, NotFound, PermissionDenied};
    matches!(error.kind(), NotFound | InvalidInput | PermissionDenied)
        || Errno::from_io_error(error) == Some(Errno::SRCH)
}

/// A path into each file system that is mounted from a block device, in any namespace.
pub fn mounts_of_device(device: u64) -> Vec<PathBuf> {
    let mounts = every_mount().unwrap_or_default();
    let path = |device: u64| {
        let mount = mounts.iter().find(|it| it.entry.device == device)?;
        let root = (mount.seen_by).map_or("/".into(), |pid| process::dir(pid).join("root"));
        Some(root.join(mount.entry.point.strip_prefix("/").ok()?))
    };
    let devices = devices::with_partitions(device);
    devices.into_iter().filter_map(path).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_read_once_for_all_who_share_it_though_their_links_are_closed() {
        let (dir, mut views) = (tempfile::tempdir().unwrap(), HashSet::new());
        let mut read = |first: &str| {
            let table = format!("{first} rw - ext4 /dev/a rw\n{}\n", "x".repeat(1000));
            fs::write(dir.path().join("mountinfo"), &table).unwrap();
            let found = new_table(dir.path(), &mut views).unwrap();
            assert!(found.is_empty() || found == table.as_bytes());
            !found.is_empty()
        };
        let (ours, other_root, other_namespace) =
            ("7 1 8:1 / /a/b", "7 1 8:1 / /b", "9 8 8:1 / /a/b");
        let threads = [ours, ours, other_root, other_namespace, ours];
        assert_eq!(threads.map(&mut read), [true, false, true, true, false]);
    }
}
