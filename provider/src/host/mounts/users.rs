//! Who uses a disk, according to the kernel: a mount of it in any namespace, an open or mapped
//! file, a working directory, or whatever holds its device. Nothing here touches a volume.

use std::{
    collections::{BTreeSet, HashMap},
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, Weak},
    time::Instant,
};

use rustix::fs::{AtFlags, major};
use tokio::time::sleep;

use super::{
    dirs,
    index::{Directory, Location, Mount},
    path,
    records::{MountRecord, MountRecords},
    scan::{OpenFile, Scan},
};
use crate::{
    host::{
        blocking, devices,
        process::{self, Process, name},
    },
    model::Part,
    support::{shared::Shared, sync::lock},
};

/// Teardowns that come together share one reading of `/proc`.
static SCAN: LazyLock<Shared<Result<Arc<Scan>, String>>> = LazyLock::new(Shared::default);

/// The last reading, for nine times as long as it took.
static RECENT: Mutex<Weak<Scan>> = Mutex::new(Weak::new());

async fn take_scan() -> Result<Arc<Scan>, String> {
    let began = Instant::now();
    let scan = Arc::new(blocking(Scan::take).await.map_err(|it| it.to_string())?);
    *lock(&RECENT) = Arc::downgrade(&scan);
    let (kept, span) = (scan.clone(), began.elapsed() * 9);
    tokio::spawn(async move {
        sleep(span).await;
        let mut recent = lock(&RECENT);
        if recent.ptr_eq(&Arc::downgrade(&kept)) {
            *recent = Weak::new();
        }
    });
    Ok(scan)
}

#[derive(Debug, PartialEq, Eq)]
pub enum Use {
    Unused,
    /// One process or mount that has it.
    By(String),
    Unknown(String),
}

/// The machine at one moment.
#[derive(Clone)]
pub struct Users {
    scan: Arc<Scan>,
    /// The plugins' processes, whose own mounts and files do not count as uses.
    drivers: Vec<u32>,
    /// What our own bind mounts of the disk cover.
    bound: Vec<Directory>,
}

impl Users {
    fn new(scan: Arc<Scan>, drivers: Vec<u32>) -> Self {
        Self {
            scan,
            drivers,
            bound: Vec::new(),
        }
    }

    /// The mounts at these directories are ours, so only what is open through them counts.
    pub(super) fn apart_from<'a>(mut self, points: impl Iterator<Item = &'a Path>) -> Self {
        self.bound = points
            .filter_map(|it| self.scan.mounts.directory_at(it))
            .collect();
        self
    }

    /// Who uses our mount at a holder's directory, or another namespace's copy of it.
    pub(super) fn of_mount_point(&self, point: &Path) -> Option<String> {
        let held = || {
            self.scan
                .held
                .iter()
                .find(|(path, _)| path.starts_with(point))
        };
        let opener = self.opener_over(&self.scan.mounts.directory_at(point)?);
        opener.or_else(|| held().map(|(_, by)| by.clone()))
    }

    fn opener_over(&self, covered: &Directory) -> Option<String> {
        let covers = |id| self.scan.mounts.with_id(id)?.covers.as_ref();
        self.opener(|open| covers(open.mount) == Some(covered))
    }

    pub async fn now(drivers: Vec<u32>) -> io::Result<Self> {
        let scan = SCAN.get(take_scan).await;
        let scan = scan.unwrap_or(Err("the scan crashed".to_owned()));
        let scan = scan.map_err(|why| io::Error::other(format!("cannot read /proc: {why}")))?;
        Ok(Self::new(scan, drivers))
    }

    /// For a mount that is gone, through which no new user can come. Repairing any number of
    /// those then spends a bounded share of its time on reading `/proc`.
    pub(super) async fn recent(drivers: Vec<u32>) -> io::Result<Self> {
        let recent = lock(&RECENT).upgrade();
        match recent {
            Some(scan) => Ok(Self::new(scan, drivers)),
            None => Self::now(drivers).await,
        }
    }

    /// Who uses what is, or was, mounted in a disk's directory. Blocks.
    pub fn of_disk(&self, dir: &Path) -> Use {
        let records = self.records(dir);
        let mut all = records.all().map(|(_, it)| it).chain(&records.earlier);
        match all.find_map(|record| self.of(record)) {
            Some(user) => Use::By(user),
            None if records.all().any(|(_, it)| it.location.is_some()) => Use::Unused,
            None => Use::Unknown(format!("no mount is known under {}", dir.display())),
        }
    }

    /// Who is in the way of undoing one part. Blocks.
    pub(super) fn of_part(&self, dir: &Path, part: Part, others: &[Part]) -> Option<String> {
        let records = self.records(dir);
        let is_target = |part: &&Part| **part != Part::Staging;
        let mut siblings = others
            .iter()
            .filter(is_target)
            .filter_map(|it| records.of(*it));
        let earlier = match siblings.clone().next() {
            None => records.earlier.iter().find_map(|record| self.of(record)),
            Some(_) => None,
        };
        let Some(record) = records.of(part) else {
            return earlier;
        };
        // The files stay mounted for another holder, so only this way to them must be free.
        if part != Part::Staging && siblings.any(|other| other.is_of(&record.fingerprint)) {
            return self.through(record).or_else(|| self.stacked_on(record));
        }
        self.of(record).or(earlier)
    }

    /// Who has a file open through this very mount, or through another namespace's copy of it.
    fn through(&self, record: &MountRecord) -> Option<String> {
        self.opener_over(self.own_mount(record)?.covers.as_ref()?)
    }

    /// The mount that was recorded, if it is still at its path.
    fn own_mount(&self, record: &MountRecord) -> Option<&Mount> {
        let mount = self.scan.mounts.with_id(record.fingerprint.mount)?;
        (path::real(&record.path).ok()? == mount.entry.point).then_some(mount)
    }

    /// What the kernel has built on a target. On a staging path that is the driver's doing.
    fn stacked_on(&self, record: &MountRecord) -> Option<String> {
        dirs::part_at(&record.path).filter(|it| *it != Part::Staging)?;
        let node = record.fingerprint.node.and_then(devices::path);
        let names = [
            Some(record.path.clone()),
            path::real(&record.path).ok(),
            node,
        ];
        let is_ours = |path: &Path| names.iter().flatten().any(|name| path.starts_with(name));
        let held = self.scan.held.iter().find(|(path, _)| is_ours(path));
        held.map(|(_, by)| by.clone())
    }

    fn records(&self, dir: &Path) -> MountRecords {
        let mut records = MountRecords::read(dir);
        records.locate(&self.scan.mounts);
        records
    }

    fn of(&self, record: &MountRecord) -> Option<String> {
        if !record.fingerprint.is_current() {
            return None;
        }
        let location = record
            .location
            .as_ref()
            .filter(|it| self.is_same_file_system(record, it));
        let of_files = location.and_then(|location| self.of_files(record, location));
        (of_files.or_else(|| self.stacked_on(record)))
            .or_else(|| self.of_device(record, record.fingerprint.node?))
    }

    /// A file system without a device gives its number back when its last mount goes.
    fn is_same_file_system(&self, record: &MountRecord, location: &Location) -> bool {
        let mounts = &self.scan.mounts;
        let is_ours =
            |it: &Mount| it.entry.files() == location.files && is_managed(&it.entry.point);
        let is_named = location.source.contains(['/', ':']);
        major(location.files.0) != 0
            || self.own_mount(record).is_some_and(is_ours)
            || (record.fingerprint.mount == 0 && mounts.of(&location.files).any(is_ours))
            || (is_named
                && mounts
                    .of(&location.files)
                    .any(|it| it.entry.source == location.source))
            || self.has_detached(record)
    }

    /// Whether the mount was taken out of the table while a process had it, and lives on.
    fn has_detached(&self, record: &MountRecord) -> bool {
        let (mount, device) = (record.fingerprint.mount, record.fingerprint.device);
        self.scan.mounts.with_id(mount).is_none()
            && (self.scan.opens.iter()).any(|it| (it.mount, it.device) == (mount, device))
    }

    fn of_files(&self, record: &MountRecord, location: &Location) -> Option<String> {
        let mounts: Vec<_> = self.scan.mounts.of(&location.files).collect();
        let dir = path::real(&record.path).ok().and_then(|it| disk_dir(&it));
        // Those of this and other disks. A new namespace starts with copies of them all.
        let managed: HashMap<&Directory, Option<PathBuf>> = (mounts.iter())
            .filter(|it| it.seen_by.is_none() && is_managed(&it.entry.point))
            .filter_map(|it| Some((it.covers.as_ref()?, disk_dir(&it.entry.point))))
            .collect();
        // Our own mount may be gone while its copies stay.
        let home = dir
            .as_ref()
            .and_then(|it| path::cached(it, AtFlags::empty()).ok());
        let home = home.and_then(|it| self.scan.mounts.with_id(it.stx_mnt_id));
        let was_managed = |(device, path): &Directory| {
            home.is_some_and(|it| it.entry.device == *device) && is_managed(path)
        };
        let is_copy = |it: &Mount| {
            it.covers.as_ref().is_some_and(|covered| {
                managed.contains_key(covered)
                    || location.prior.contains(covered)
                    || self.bound.contains(covered)
                    || was_managed(covered)
            })
        };
        let is_anothers = |it: &Mount| {
            (it.covers.as_ref().and_then(|covered| managed.get(covered)))
                .is_some_and(|of| *of != dir)
        };
        let ways: BTreeSet<_> = (mounts.iter().filter(|it| !is_anothers(it)))
            .map(|it| it.entry.id)
            .collect();
        let is_whole = location.files.1 == Path::new("/");
        let opener = self.opener(|open| match self.scan.mounts.with_id(open.mount) {
            Some(_) => ways.contains(&open.mount),
            None => {
                open.device == record.fingerprint.device
                    && (is_whole || (open.mount != 0 && open.mount == record.fingerprint.mount))
            }
        });
        let mut binds = mounts.into_iter().filter(|it| !is_copy(it));
        opener.or_else(|| binds.find_map(|it| self.mounter(it)))
    }

    fn of_device(&self, record: &MountRecord, device: u64) -> Option<String> {
        let devices = devices::with_partitions(device);
        let mut mounts = self.scan.mounts.iter();
        let mounted = mounts.find(|it| devices.contains(&it.entry.device));
        let server = devices::nbd_thread(device);
        let holder = || devices.iter().copied().find_map(devices::holder);
        // Swap, btrfs and a namespace without a process show only in this way.
        let claimant = || {
            let is_claimed = devices::is_claimed(&record.path);
            is_claimed.then(|| "a file system or swap area that has claimed the device".to_owned())
        };
        (mounted.and_then(|it| self.mounter(it)))
            .or_else(|| {
                self.opener(|open| {
                    open.node.is_some_and(|it| devices.contains(&it)) && Some(open.pid) != server
                })
            })
            .or_else(holder)
            .or_else(claimant)
    }

    fn opener(&self, is_use: impl Fn(&OpenFile) -> bool) -> Option<String> {
        let opens = self.scan.opens.iter().filter(|it| is_use(it));
        let users = opens.filter(|it| !self.is_driver(it.pid));
        let OpenFile { pid, how, .. } = users.min_by_key(|it| (it.pid, it.how))?;
        Some(format!("process {pid} ({}, which {how})", name(*pid)))
    }

    fn mounter(&self, mount: &Mount) -> Option<String> {
        let point = mount.entry.point.display();
        match mount.seen_by {
            None => Some(format!("the mount at {point}")),
            Some(pid) if self.is_driver(pid) => None,
            Some(pid) => Some(format!(
                "process {pid} ({}, which has it mounted at {point})",
                name(pid)
            )),
        }
    }

    /// A plugin, or a process in its container or in the group that it leads.
    fn is_driver(&self, pid: u32) -> bool {
        let namespace = |pid| fs::read_link(process::dir(pid).join("ns/mnt")).ok();
        let group = Process::read(pid).map(|it| it.group);
        let shared = [namespace(std::process::id()), namespace(1)];
        let own = namespace(pid).filter(|it| !shared.iter().flatten().any(|shared| shared == it));
        (self.drivers.iter())
            .any(|&it| pid == it || group == Some(it) || (own.is_some() && own == namespace(it)))
    }
}

/// The disk's directory, if the path is a staging or target path in one, or is beneath that.
pub(super) fn disk_dir(path: &Path) -> Option<PathBuf> {
    let is_part = |it: &&Path| dirs::part_at(it).is_some();
    let mut dirs = path.ancestors().filter(is_part).filter_map(Path::parent);
    let dir = dirs.find(|dir| dirs::is_disk_dir(dir))?;
    // What is mounted inside a target is its user's.
    (path.parent() == Some(dir) || path.starts_with(dir.join(Part::Staging.file_name())))
        .then(|| dir.to_owned())
}

fn is_managed(path: &Path) -> bool {
    disk_dir(path).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::mounts::{index::MountIndex, probe::Fingerprint, table};

    const ID: &str = "01900000-0000-7000-8000-000000000001";

    /// The user of our mount of `volume`, when a container has these mounts too.
    fn user(volume: &str, container: &str) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        let target = root.path().canonicalize().unwrap().join(ID).join("target");
        fs::create_dir_all(&target).unwrap();
        let table = |text: &str| {
            let text = text.replace("TARGET", target.to_str().unwrap());
            table::parse(text.as_bytes()).collect()
        };
        let line = |ids: &str, point: &str| format!("{ids} {}\n", volume.replace("AT", point));
        let host = [
            "1 0 8:1 / / rw - ext4 /dev/a rw\n",
            &line("2 1", "/driver"),
            &line("3 1", "TARGET"),
        ];
        let mut mounts = MountIndex::default();
        mounts.add(table(&host.concat()), None);
        let record = MountRecord {
            location: mounts.location_of(&target, 3),
            path: target.clone(),
            is_link: false,
            foreign: None,
            fingerprint: Fingerprint {
                mount: 3,
                device: 0,
                inode: 2,
                node: None,
                generation: None,
                is_dir: true,
                is_fuse: false,
                read_only: false,
            },
        };
        let rest = "7 0 0:99 / / rw - overlay overlay rw\n8 7 8:1 / /host rw - ext4 /dev/a rw\n";
        mounts.add(table(&format!("{rest}{container}")), Some(1 << 30));
        let scan = Arc::new(Scan {
            mounts,
            ..Scan::default()
        });
        let drivers = Vec::new();
        Users {
            bound: Vec::new(),
            scan,
            drivers,
        }
        .of(&record)
    }

    #[test]
    fn only_a_new_mount_of_the_volume_or_a_part_of_it_is_a_use() {
        for (container, is_use) in [
            ("9 7 8:1 /pool/v1 /data", true),
            ("9 7 8:1 /pool/v1/sub /data", true),
            ("9 7 8:1 /pool/v1 TARGET", true),
            ("9 7 8:1 /pool/v10 /data", false),
            ("9 7 8:2 /pool/v1 /data", false),
            ("9 8 8:1 /pool/v1 /hostTARGET", false),
            ("9 8 8:1 /pool/v1 /host/driver", false),
        ] {
            let line = format!("{container} rw - ext4 /dev/a rw");
            let user = user("8:1 /pool/v1 AT rw - ext4 /dev/a rw", &line);
            assert_eq!(user.is_some(), is_use, "{container}");
        }
    }

    #[test]
    fn the_volumes_of_one_nfs_export_are_told_apart() {
        for (source, is_use) in [
            ("nas:/export/v1", true),
            ("nas:/export/v1/sub", true),
            ("nas:/export/v2", false),
            ("nas:/export", false),
        ] {
            let line = format!("9 7 0:50 / /data rw - nfs4 {source} rw");
            let user = user("0:50 / AT rw - nfs4 nas:/export/v1 rw", &line);
            assert_eq!(user.is_some(), is_use, "{source}");
        }
    }
}
