//! Every mount and open file on the machine, as `/proc` has them. Every call blocks.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, FileType, makedev},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{
    mount_table::{self, Entry},
    path::cached,
    probe::sysfs,
};

/// A directory, whatever path leads to it: a device, and a path from that file system's root.
pub type Spot = (u64, PathBuf);

/// Where a volume's files are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    pub files: Spot,
    pub source: String,
    /// Where they were mounted already when the plugin mounted them for us. Those mounts are
    /// the driver's own, or the host's.
    pub prior: BTreeSet<Spot>,
}

pub struct Mount {
    pub entry: Entry,
    /// The directory that it covers. A copy in another namespace covers the same one.
    pub covers: Option<Spot>,
    /// A process that has it, unless we do.
    pub seen_by: Option<u32>,
}

#[derive(Default)]
pub struct Mounts {
    /// Ours first, in the order that they were made.
    all: Vec<Mount>,
    by_id: HashMap<u64, usize>,
    by_files: BTreeMap<Spot, Vec<usize>>,
    ours_by_point: HashMap<PathBuf, usize>,
}

impl Mounts {
    pub fn ours() -> io::Result<Self> {
        let mut mounts = Self::default();
        mounts.add(mount_table::ours()?, None);
        Ok(mounts)
    }

    pub fn add(&mut self, table: Vec<Entry>, seen_by: Option<u32>) {
        let parents: HashMap<_, _> = table.iter().map(|it| (it.id, it)).collect();
        for entry in &table {
            if self.by_id.contains_key(&entry.id) {
                continue;
            }
            let covers = parents.get(&entry.parent).and_then(|parent| {
                let (device, root) = parent.files();
                Some((
                    device,
                    root.join(entry.point.strip_prefix(&parent.point).ok()?),
                ))
            });
            let nth = self.all.len();
            self.by_id.insert(entry.id, nth);
            self.by_files.entry(entry.files()).or_default().push(nth);
            if seen_by.is_none() {
                self.ours_by_point.insert(entry.point.clone(), nth);
            }
            self.all.push(Mount {
                entry: entry.clone(),
                covers,
                seen_by,
            });
        }
    }

    pub fn with_id(&self, id: u64) -> Option<&Mount> {
        self.all.get(*self.by_id.get(&id)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.all.iter()
    }

    fn within(&self, files: &Spot) -> impl Iterator<Item = usize> + use<'_> {
        let (device, root) = files.clone();
        (self.by_files.range(files.clone()..))
            .take_while(move |((other, path), _)| *other == device && path.starts_with(&root))
            .flat_map(|(_, nths)| nths.iter().copied())
    }

    /// The mounts of a directory, and of those below it.
    pub fn of(&self, files: &Spot) -> impl Iterator<Item = &Mount> {
        self.within(files).filter_map(|nth| self.all.get(nth))
    }

    /// The place of our topmost mount at a real path, if it is the one with this id.
    pub fn place_of(&self, point: &Path, id: u64) -> Option<Place> {
        let nth = *self.ours_by_point.get(point)?;
        // A kernel before 5.8 gives no id.
        let entry = &self
            .all
            .get(nth)
            .filter(|it| [0, it.entry.id].contains(&id))?
            .entry;
        let prior = self.within(&entry.files()).filter(|other| *other < nth);
        Some(Place {
            files: entry.files(),
            source: entry.source.clone(),
            prior: (prior.filter_map(|other| self.all.get(other)?.covers.clone())).collect(),
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Open {
    pub pid: u32,
    pub how: &'static str,
    pub mount: u64,
    pub device: u64,
    /// The block device that it is.
    pub node: Option<u64>,
}

pub struct Census {
    pub mounts: Mounts,
    pub opens: HashSet<Open>,
    /// The paths that the kernel itself holds, each with what for.
    pub held: Vec<(PathBuf, String)>,
}

impl Census {
    /// What we may not read is left out.
    pub fn take() -> io::Result<Self> {
        let mut opens = HashSet::new();
        for (pid, dir) in processes()? {
            let files = children(&dir.join("fd")).map(|it| ("has a file open", it));
            let mapped = mapped_files(&dir).map(|it| ("has a file mapped", it));
            let own = [("works there", "cwd"), ("has its root there", "root")];
            let own = own.map(|(how, name)| (how, dir.join(name)));
            opens.extend(files.chain(mapped).chain(own).filter_map(|(how, link)| {
                let found = cached(&link, AtFlags::empty()).ok()?;
                let kind = FileType::from_raw_mode(found.stx_mode.into());
                Some(Open {
                    pid,
                    how,
                    mount: found.stx_mnt_id,
                    device: makedev(found.stx_dev_major, found.stx_dev_minor),
                    node: (kind == FileType::BlockDevice)
                        .then(|| makedev(found.stx_rdev_major, found.stx_rdev_minor)),
                })
            }));
        }
        let mounts = every_mount()?;
        let held = held_by_kernel(&mounts);
        Ok(Self {
            mounts,
            opens,
            held,
        })
    }
}

/// The files of loop devices and swap areas, and the layers of overlays.
fn held_by_kernel(mounts: &Mounts) -> Vec<(PathBuf, String)> {
    let loops = children(Path::new("/sys/block")).filter_map(|device| {
        let file = fs::read_to_string(device.join("loop/backing_file")).ok()?;
        let name = device.file_name()?.display();
        Some((file.trim_end().into(), format!("device {name}")))
    });
    let swaps = fs::read_to_string("/proc/swaps").unwrap_or_default();
    let swaps = swaps
        .lines()
        .skip(1)
        .filter_map(|line| line.split_whitespace().next());
    let swaps = swaps.map(|file| (file.into(), format!("the swap area {file}")));
    let layers = mounts.iter().flat_map(|Mount { entry, .. }| {
        let overlay = |layer: &PathBuf| {
            (
                layer.clone(),
                format!("the overlay at {}", entry.point.display()),
            )
        };
        entry.layers.iter().map(overlay)
    });
    loops.chain(swaps).chain(layers).collect()
}

fn processes() -> io::Result<impl Iterator<Item = (u32, PathBuf)>> {
    let dirs = fs::read_dir("/proc")?.flatten();
    Ok(dirs.filter_map(|dir| Some((dir.file_name().to_str()?.parse().ok()?, dir.path()))))
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    (fs::read_dir(dir).into_iter().flatten().flatten()).map(|it| it.path())
}

/// A link to each file that a process has mapped, its program among them.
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

fn every_mount() -> io::Result<Mounts> {
    // Threads with the same namespace and root have the same table.
    let view = |thread: &Path| {
        let link = |name| fs::read_link(thread.join(name)).ok();
        link("ns/mnt").zip(link("root"))
    };
    let mut mounts = Mounts::ours()?;
    let mut views: HashSet<_> = view(Path::new("/proc/self")).into_iter().collect();
    for (pid, dir) in processes()? {
        // `docker cp` mounts a volume in the namespace of a single thread.
        for thread in children(&dir.join("task")) {
            let view = view(&thread);
            if view.as_ref().is_some_and(|view| views.contains(view)) {
                continue;
            }
            match fs::read(thread.join("mountinfo")) {
                Ok(table) => {
                    mounts.add(mount_table::parse(&table).collect(), Some(pid));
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

/// A block device's number, and those of its partitions.
pub fn with_partitions(device: u64) -> Vec<u64> {
    let number = |partition: PathBuf| {
        let text = fs::read_to_string(partition.join("dev")).ok()?;
        let (major, minor) = text.trim().split_once(':')?;
        Some(makedev(major.parse().ok()?, minor.parse().ok()?))
    };
    let partitions = children(&sysfs(device)).filter(|it| it.join("partition").exists());
    partitions.filter_map(number).chain([device]).collect()
}

/// A way into each file system that is mounted from a block device, in any namespace.
pub fn mounts_of_device(device: u64) -> Vec<PathBuf> {
    let (mounts, devices) = (every_mount().unwrap_or_default(), with_partitions(device));
    let way_in = |device: u64| {
        let mount = mounts.iter().find(|it| it.entry.device == device)?;
        let root = mount
            .seen_by
            .map_or("/".into(), |pid| format!("/proc/{pid}/root"));
        Some(Path::new(&root).join(mount.entry.point.strip_prefix("/").ok()?))
    };
    devices.into_iter().filter_map(way_in).collect()
}
