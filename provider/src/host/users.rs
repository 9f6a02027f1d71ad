//! Who uses a disk, by the kernel's word: a mount of it in any namespace, an open or mapped
//! file, a working directory, or whatever holds its device. Nothing here touches a volume.

use std::{
    collections::{BTreeSet, HashMap},
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock, Mutex, Weak},
    time::Instant,
};

use rustix::{
    fs::{AtFlags, Mode, OFlags, major, open},
    io::Errno,
    process::{Pid, getpgid},
};
use tokio::time::sleep;

use super::{
    blocking,
    census::{self, Census, Mount, Open, Place, Spot},
    mount_dirs, path,
    prints::{Print, Prints},
    probe::sysfs,
};
use crate::{
    model::Part,
    support::{shared::Shared, sync::lock},
};

/// Teardowns that come together share one reading of `/proc`.
static CENSUS: LazyLock<Shared<Result<Arc<Census>, String>>> = LazyLock::new(Shared::default);

/// The last reading, for nine times as long as it took.
static RECENT: Mutex<Weak<Census>> = Mutex::new(Weak::new());

async fn take_census() -> Result<Arc<Census>, String> {
    let began = Instant::now();
    let census = Arc::new(blocking(Census::take).await.map_err(|it| it.to_string())?);
    *lock(&RECENT) = Arc::downgrade(&census);
    let (kept, span) = (census.clone(), began.elapsed() * 9);
    tokio::spawn(async move {
        sleep(span).await;
        let mut recent = lock(&RECENT);
        if recent.ptr_eq(&Arc::downgrade(&kept)) {
            *recent = Weak::new();
        }
    });
    Ok(census)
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
    census: Arc<Census>,
    /// The plugins' processes, whose own mounts and files are no use.
    drivers: Vec<u32>,
}

impl Users {
    pub async fn now(drivers: Vec<u32>) -> io::Result<Self> {
        let census = CENSUS.get(take_census).await;
        let census = census.unwrap_or(Err("it crashed".to_owned()));
        let census = census.map_err(|why| io::Error::other(format!("cannot read /proc: {why}")))?;
        Ok(Self { census, drivers })
    }

    /// For a mount that is gone, through which no new user can come. Repairing any number of
    /// those then spends a bounded share of its time on reading `/proc`.
    pub(super) async fn lately(drivers: Vec<u32>) -> io::Result<Self> {
        let recent = lock(&RECENT).upgrade();
        match recent {
            Some(census) => Ok(Self { census, drivers }),
            None => Self::now(drivers).await,
        }
    }

    /// Who uses what is, or was, mounted in a disk's directory. Blocks.
    pub fn of_disk(&self, dir: &Path) -> Use {
        let prints = self.prints(dir);
        let all = prints.all().map(|(_, it)| it).chain(&prints.earlier);
        match all.into_iter().find_map(|print| self.of(print)) {
            Some(user) => Use::By(user),
            None if prints.all().any(|(_, it)| it.place.is_some()) => Use::Unused,
            None => Use::Unknown(format!("no mount is known under {}", dir.display())),
        }
    }

    /// Who is in the way of undoing one part. Blocks.
    pub(super) fn of_part(&self, dir: &Path, part: Part, others: &[Part]) -> Option<String> {
        let prints = self.prints(dir);
        let is_target = |part: &&Part| **part != Part::Staging;
        let mut siblings = others
            .iter()
            .filter(is_target)
            .filter_map(|it| prints.of(*it));
        let earlier = prints
            .earlier
            .iter()
            .filter(|_| siblings.clone().next().is_none());
        let earlier = earlier.into_iter().find_map(|print| self.of(print));
        let Some(print) = prints.of(part) else {
            return earlier;
        };
        // The files stay mounted for another holder, so only this way to them must be free.
        if part != Part::Staging && siblings.any(|other| other.is_of(&print.face)) {
            return self.through(print).or_else(|| self.stacked_on(print));
        }
        self.of(print).or(earlier)
    }

    /// Who has a file open through this very mount, or through another namespace's copy of it.
    fn through(&self, print: &Print) -> Option<String> {
        let covers = |id| self.census.mounts.with_id(id)?.covers.as_ref();
        let own = self.census.mounts.with_id(print.face.mount);
        let own = own.filter(|it| path::real(&print.path).is_ok_and(|real| real == it.entry.point));
        let spot = own?.covers.as_ref()?;
        self.opener(|open| covers(open.mount) == Some(spot))
    }

    /// What the kernel has built on a target. On a staging path that is the driver's doing.
    fn stacked_on(&self, print: &Print) -> Option<String> {
        mount_dirs::part_at(&print.path).filter(|it| *it != Part::Staging)?;
        let node = (print.face.node).and_then(|it| fs::read_link(sysfs(it)).ok());
        let node = node.and_then(|it| Some(Path::new("/dev").join(it.file_name()?)));
        let names = [Some(print.path.clone()), path::real(&print.path).ok(), node];
        let is_ours = |path: &Path| names.iter().flatten().any(|name| path.starts_with(name));
        let held = self.census.held.iter().find(|(path, _)| is_ours(path));
        held.map(|(_, by)| by.clone())
    }

    fn prints(&self, dir: &Path) -> Prints {
        let mut prints = Prints::read(dir);
        prints.locate(&self.census.mounts);
        prints
    }

    fn of(&self, print: &Print) -> Option<String> {
        if !print.face.is_current() {
            return None;
        }
        let place = print.place.as_ref().filter(|it| self.is_still(print, it));
        let of_files = place.and_then(|place| self.of_files(print, place));
        (of_files.or_else(|| self.stacked_on(print)))
            .or_else(|| self.of_device(print, print.face.node?))
    }

    /// A file system without a device gives its number back when its last mount goes.
    fn is_still(&self, print: &Print, place: &Place) -> bool {
        let mounts = &self.census.mounts;
        let is_ours = |it: &Mount| it.entry.files() == place.files && is_step(&it.entry.point);
        let is_named = place.source.contains(['/', ':']);
        let own = mounts.with_id(print.face.mount).filter(|it| is_ours(it));
        let own = own.filter(|it| path::real(&print.path).is_ok_and(|real| real == it.entry.point));
        major(place.files.0) != 0
            || own.is_some()
            || (print.face.mount == 0 && mounts.of(&place.files).any(is_ours))
            || (is_named
                && mounts
                    .of(&place.files)
                    .any(|it| it.entry.source == place.source))
            || self.has_detached(print)
    }

    /// Whether the mount was taken out of the table while a process had it, and lives on.
    fn has_detached(&self, print: &Print) -> bool {
        let (mount, device) = (print.face.mount, print.face.device);
        self.census.mounts.with_id(mount).is_none()
            && (self.census.opens.iter()).any(|it| (it.mount, it.device) == (mount, device))
    }

    fn of_files(&self, print: &Print, place: &Place) -> Option<String> {
        let mounts: Vec<_> = self.census.mounts.of(&place.files).collect();
        let dir = path::real(&print.path).ok().and_then(|it| disk_dir(&it));
        // Those of this and other disks. A new namespace starts with copies of them all.
        let managed: HashMap<&Spot, Option<PathBuf>> = (mounts.iter())
            .filter(|it| it.seen_by.is_none() && is_step(&it.entry.point))
            .filter_map(|it| Some((it.covers.as_ref()?, disk_dir(&it.entry.point))))
            .collect();
        // Our own mount may be gone while its copies stay.
        let home = dir
            .as_ref()
            .and_then(|it| path::cached(it, AtFlags::empty()).ok());
        let home = home.and_then(|it| self.census.mounts.with_id(it.stx_mnt_id));
        let was_managed = |(device, path): &Spot| {
            home.is_some_and(|it| it.entry.device == *device) && is_step(path)
        };
        let is_copy = |it: &Mount| {
            it.covers.as_ref().is_some_and(|spot| {
                managed.contains_key(spot) || place.prior.contains(spot) || was_managed(spot)
            })
        };
        let is_anothers = |it: &Mount| {
            (it.covers.as_ref().and_then(|spot| managed.get(spot))).is_some_and(|of| *of != dir)
        };
        let ways: BTreeSet<_> = (mounts.iter().filter(|it| !is_anothers(it)))
            .map(|it| it.entry.id)
            .collect();
        let is_whole = place.files.1 == Path::new("/");
        let opener = self.opener(|open| match self.census.mounts.with_id(open.mount) {
            Some(_) => ways.contains(&open.mount),
            None => {
                open.device == print.face.device
                    && (is_whole || (open.mount != 0 && open.mount == print.face.mount))
            }
        });
        let mut binds = mounts.into_iter().filter(|it| !is_copy(it));
        opener.or_else(|| binds.find_map(|it| self.mounter(it)))
    }

    fn of_device(&self, print: &Print, device: u64) -> Option<String> {
        let devices = census::with_partitions(device);
        let mut mounts = self.census.mounts.iter();
        let mounted = mounts.find(|it| devices.contains(&it.entry.device));
        let server = fs::read_to_string(sysfs(device).join("pid")).ok();
        let server = server.and_then(|pid| pid.trim().parse().ok());
        let holder = || {
            let holders = devices.iter().map(|it| sysfs(*it).join("holders"));
            let holder = holders.flat_map(fs::read_dir).flatten().flatten().next()?;
            Some(format!("device {}", holder.file_name().display()))
        };
        // Swap, btrfs and a namespace without a process show only in this way.
        let claimant = || {
            let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let is_claimed = open(&print.path, flags, Mode::empty()).err() == Some(Errno::BUSY);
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

    fn opener(&self, is_use: impl Fn(&Open) -> bool) -> Option<String> {
        let opens = self.census.opens.iter().filter(|it| is_use(it));
        let open =
            (opens.filter(|it| !self.is_driver(it.pid))).min_by_key(|it| (it.pid, it.how))?;
        Some(format!(
            "process {} ({}, which {})",
            open.pid,
            name(open.pid),
            open.how
        ))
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
        let namespace =
            |pid: &dyn ToString| fs::read_link(format!("/proc/{}/ns/mnt", pid.to_string())).ok();
        let group = Pid::from_raw(pid.cast_signed()).and_then(|it| getpgid(Some(it)).ok());
        let own = namespace(&pid)
            .filter(|it| ![namespace(&"self"), namespace(&1)].contains(&Some(it.clone())));
        self.drivers.iter().any(|driver| {
            pid == *driver
                || group.is_some_and(|it| it.as_raw_pid() == driver.cast_signed())
                || (own.is_some() && own == namespace(driver))
        })
    }
}

fn name(pid: u32) -> String {
    let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    String::from_utf8_lossy(name.trim_ascii()).into_owned()
}

/// The disk's directory, if the path is a staging or target path in one, or is beneath that.
pub(super) fn disk_dir(path: &Path) -> Option<PathBuf> {
    let is_part = |it: &&Path| mount_dirs::part_at(it).is_some();
    let mut dirs = path.ancestors().filter(is_part).filter_map(Path::parent);
    let dir = dirs.find(|dir| mount_dirs::is_disks(dir))?;
    // What is mounted inside a target is its user's.
    (path.parent() == Some(dir) || path.starts_with(dir.join(Part::Staging.file_name())))
        .then(|| dir.to_owned())
}

fn is_step(path: &Path) -> bool {
    disk_dir(path).is_some()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::host::{census::Mounts, mount_table, probe::Face};

    const ID: &str = "01900000-0000-7000-8000-000000000001";

    /// The user of our mount of `volume`, when a container has these mounts too.
    fn user(volume: &str, container: &str) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        let target = root.path().canonicalize().unwrap().join(ID).join("target");
        fs::create_dir_all(&target).unwrap();
        let table = |text: &str| {
            let text = text.replace("TARGET", target.to_str().unwrap());
            mount_table::parse(text.as_bytes()).collect()
        };
        let line = |ids: &str, point: &str| format!("{ids} {}\n", volume.replace("AT", point));
        let host = [
            "1 0 8:1 / / rw - ext4 /dev/a rw\n",
            &line("2 1", "/driver"),
            &line("3 1", "TARGET"),
        ];
        let mut mounts = Mounts::default();
        mounts.add(table(&host.concat()), None);
        let print = Print {
            place: mounts.place_of(&target, 3),
            path: target.clone(),
            is_link: false,
            intruder: None,
            face: Face {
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
        let opens = HashSet::new();
        let (census, drivers) = (
            Arc::new(Census {
                mounts,
                opens,
                held: Vec::new(),
            }),
            Vec::new(),
        );
        Users { census, drivers }.of(&print)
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
