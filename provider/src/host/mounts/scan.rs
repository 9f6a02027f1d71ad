//! Every mount and open file on the machine, in every namespace. Every call blocks.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, ErrorKind},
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
    // Threads with the same namespace and root have the same table.
    let view = |thread: &Path| {
        let link = |name| fs::read_link(thread.join(name)).ok();
        link("ns/mnt").zip(link("root"))
    };
    let mut mounts = MountIndex::ours()?;
    let mut views: HashSet<_> = view(Path::new("/proc/self")).into_iter().collect();
    for pid in process::pids()? {
        // `docker cp` mounts a volume in the namespace of a single thread.
        for thread in children(process::dir(pid).join("task")) {
            let view = view(&thread);
            if view.as_ref().is_some_and(|view| views.contains(view)) {
                continue;
            }
            match fs::read(thread.join("mountinfo")) {
                Ok(table) => {
                    mounts.add(table::parse(&table).collect(), Some(pid));
                    views.extend(view);
                }
                Err(error) if is_out_of_reach(&error) => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(mounts)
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
