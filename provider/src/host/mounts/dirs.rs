//! The directories under `mount_root`: whose each is, and what is mounted in it.
//!
//! Each has a note that names its disk, written before anything is mounted there, so that
//! a mount can be told from the others when the ledger has lost it. Every call blocks.

use std::{
    cell::OnceCell,
    collections::BTreeMap,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use percent_encoding::percent_decode_str;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::{Deserialize, Serialize};

use super::{
    path::{self, PathKind},
    table,
};
use crate::{
    model::{
        AssetId, BackendId, CsiName, Hold, HolderName, InventoryEntry, MountPoint, Noted, Part,
        Slot,
    },
    support::sync::{lock, stripe},
};

/// A workload of another user can reach its own volume, but cannot list the others.
pub const MODE: u32 = 0o711;
const NOTE: &str = "disk.json";
const DRAFT: &str = "disk.json.partial";
/// The mount records, and their draft.
pub const RECORD_FILES: [&str; 2] = ["mounts.json", "mounts.json.partial"];
/// A shorter name in the mount table could be a volume's id by chance.
const MIN_HINT_BYTES: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub entry: InventoryEntry,
    pub holds: BTreeMap<HolderName, Hold>,
    /// Whether each target is read-only, which the mount table does not say of a device.
    pub targets: BTreeMap<Slot, bool>,
    #[serde(default)]
    pub binds: BTreeMap<MountPoint, Slot>,
}

impl Note {
    /// The holders of targets that nobody has taken over yet are only in the `earlier` note.
    pub fn new(Noted { entry, publication }: Noted, earlier: Option<Self>) -> Self {
        let (mut holds, mut targets, mut binds) = earlier
            .map(|it| (it.holds, it.targets, it.binds))
            .unwrap_or_default();
        if let Some(now) = publication {
            binds = now.query(None).binds;
            holds.retain(|_, hold| now.targets.get(&hold.slot).is_some_and(|it| it.inherited));
            holds.extend(
                now.active()
                    .map(|(name, hold)| (name.clone(), hold.clone())),
            );
            targets = now
                .targets
                .iter()
                .map(|(slot, it)| (*slot, it.read_only))
                .collect();
        }
        Self {
            entry,
            holds,
            targets,
            binds,
        }
    }

    pub fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(NOTE)).ok()?).ok()
    }

    /// Whether writing it would change nothing.
    pub fn says(dir: &Path, noted: Noted) -> bool {
        let text = fs::read(dir.join(NOTE)).unwrap_or_default();
        let now = Self::new(noted, serde_json::from_slice(&text).ok());
        serde_json::to_vec(&now).is_ok_and(|it| it == text)
    }

    pub fn drop_holders(dir: &Path) -> io::Result<()> {
        let Some(mut note) = Self::read(dir).filter(|it| !it.holds.is_empty()) else {
            return Ok(());
        };
        note.holds.clear();
        note.write(dir, false).map(drop)
    }

    /// Says whether it had to make the directory. No mount outlives a power cut, so it is not synced.
    pub fn write(&self, dir: &Path, may_make: bool) -> io::Result<bool> {
        let _writing = write_lock(dir);
        if !may_make && !dir.exists() {
            return Ok(false);
        }
        let is_new = !make(dir)?.is_empty();
        replace(&dir.join(NOTE), &dir.join(DRAFT), self, Outlives::Crash)?;
        Ok(is_new)
    }
}

/// What a file that is being replaced comes through whole.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outlives {
    Crash,
    PowerCut,
}

/// Writes a private JSON file by way of a draft, so that no reader sees half of it.
pub fn replace(
    file: &Path,
    draft: &Path,
    value: &impl Serialize,
    outlives: Outlives,
) -> io::Result<()> {
    let text = serde_json::to_vec(value)?;
    if fs::read(file).is_ok_and(|it| it == text) {
        return Ok(());
    }
    let write = || {
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut written = options.open(draft)?;
        written.write_all(&text)?;
        if outlives == Outlives::PowerCut {
            written.sync_all()?;
        }
        // ext4 writes out a file that is renamed over another, which costs more than all the rest.
        match renameat_with(CWD, draft, CWD, file, RenameFlags::EXCHANGE) {
            Ok(()) => fs::remove_file(draft),
            Err(_) => fs::rename(draft, file),
        }
    };
    write().inspect_err(|_| drop(fs::remove_file(draft)))
}

/// Keeps the writers of the files in a disk's directory, and its removal, apart. It goes by the
/// last name, since one directory may have several paths.
pub fn write_lock(dir: &Path) -> MutexGuard<'static, ()> {
    static WRITING: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];
    lock(stripe(&WRITING, dir.file_name()))
}

/// Returns the directories that it made, outermost first.
pub fn make(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let create = || DirBuilder::new().mode(MODE).create(dir);
    let (mut made, created) = match (create(), dir.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            (make(parent)?, create())
        }
        (created, _) => (Vec::new(), created),
    };
    match created {
        Ok(()) => {
            // Whatever the umask.
            fs::set_permissions(dir, Permissions::from_mode(MODE))?;
            made.push(dir.to_owned());
        }
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
    }
    Ok(made)
}

/// Removes a disk's directory if there is nothing in it but our own files.
pub fn remove_if_unused(dir: &Path) {
    let _writing = write_lock(dir);
    let names = [NOTE, DRAFT].into_iter().chain(RECORD_FILES);
    let ours: Vec<_> = names.map(|name| dir.join(name)).collect();
    if children(dir).is_ok_and(|found| found.iter().all(|path| ours.contains(path))) {
        ours.iter().for_each(|path| drop(fs::remove_file(path)));
        let _ = fs::remove_dir(dir);
    }
}

/// The disks' directories: `ID`, and for Mesos `mesos/PLUGIN/VOLUME`.
pub fn list(mount_root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut dirs = Vec::new();
    for dir in children(mount_root)? {
        if disk_id(&dir).is_some() {
            dirs.push(dir);
        } else if dir.ends_with("mesos") {
            for plugin in children(&dir)? {
                dirs.extend(children(&plugin)?);
            }
        }
    }
    Ok(dirs)
}

fn children(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}

/// The id of the record that the directory was made for.
pub fn disk_id(dir: &Path) -> Option<AssetId> {
    dir.file_name()?.to_str()?.parse().ok().map(AssetId)
}

/// Whether the path has the shape of a disk's directory.
pub fn is_disk_dir(dir: &Path) -> bool {
    disk_id(dir).is_some()
        || dir
            .ancestors()
            .nth(2)
            .is_some_and(|it| it.ends_with("mesos"))
}

/// What is mounted in one directory.
#[derive(Default)]
pub struct Mounts {
    pub is_staged: bool,
    /// Each with whether it is read-only.
    pub targets: BTreeMap<Slot, bool>,
    /// What the volume may be called, going by the directory and by what is mounted.
    pub hints: Vec<BackendId>,
}

/// At most one reading of the kernel's table, for what nothing else can tell.
#[derive(Default)]
pub struct Table(OnceCell<BTreeMap<PathBuf, table::Entry>>);

impl Table {
    fn entries(&self) -> io::Result<&BTreeMap<PathBuf, table::Entry>> {
        if let Some(entries) = self.0.get() {
            return Ok(entries);
        }
        let entries = table::ours()?.into_iter();
        Ok((self.0).get_or_init(|| entries.map(|it| (it.point.clone(), it)).collect()))
    }

    /// The directories that look like a disk's and have a mount, but are not in `mount_root`.
    /// One that shows there as well, through a bind mount above it, does not count.
    pub fn disk_dirs_outside(&self, mount_root: &Path) -> io::Result<Vec<PathBuf>> {
        let points = self.entries()?.keys().filter(|it| part_at(it).is_some());
        let dirs = points.filter_map(|point| point.parent());
        let is_outside =
            |dir: &&Path| disk_id(dir).is_some_and(|id| !mount_root.join(id.to_string()).exists());
        let dirs: BTreeMap<_, _> = dirs
            .filter(is_outside)
            .map(|dir| (dir.file_name(), dir.to_owned()))
            .collect();
        Ok(dirs.into_values().collect())
    }

    /// A directory's `note` spares the table, and with it the hints.
    pub fn mounts_in(&self, dir: &Path, note: Option<&Note>) -> io::Result<Mounts> {
        let mut mounts = Mounts::default();
        // The table has real paths, and mount_root may lead through a link.
        let real = match fs::canonicalize(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(mounts),
            real => real?,
        };
        let mut sources = Vec::new();
        for path in children(&real)? {
            let Some(part) = part_at(&path) else { continue };
            let Some(shown) = path::mount_in(&path)? else {
                continue;
            };
            let mut read_only = match part {
                Part::Staging => note.map(|_| false),
                Part::Target(slot) => note.and_then(|it| it.targets.get(&slot).copied()),
            };
            if read_only.is_none() && path::kind(&shown)? == PathKind::Mount {
                let entry = self.entries()?.get(&shown);
                sources.extend(entry.map(|it| it.root.clone()));
                read_only = entry.map(|it| it.read_only);
            }
            sources.extend(fs::read_link(&path));
            match part {
                Part::Target(slot) => drop(mounts.targets.insert(slot, read_only == Some(true))),
                Part::Staging => mounts.is_staged = true,
            }
        }
        let sources = sources
            .iter()
            .filter_map(|source| source.file_name()?.to_str());
        let sources = sources.filter(|name| name.len() >= MIN_HINT_BYTES);
        mounts.hints = (name_from(dir)
            .into_iter()
            .chain(sources.filter_map(BackendId::new)))
        .collect();
        Ok(mounts)
    }
}

/// A disk's CSI name comes from its id, and Mesos names a directory after the volume.
fn name_from(dir: &Path) -> Option<BackendId> {
    if let Some(id) = disk_id(dir) {
        return BackendId::new(CsiName::generated(id.0).as_str());
    }
    let name = percent_decode_str(dir.file_name()?.to_str()?);
    BackendId::new(&name.decode_utf8().ok()?)
}

pub fn part_at(path: &Path) -> Option<Part> {
    Part::named(path.file_name()?.to_str()?)
}
