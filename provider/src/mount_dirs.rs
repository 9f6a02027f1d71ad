//! The directories under `mount_root`: whose each is, and what is mounted in it.
//!
//! Each has a note that names its disk, written before anything is mounted there, so that
//! a mount can be told from the others when the ledger has lost it. Every call blocks.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::{
    model::{AssetId, BackendId, CsiName, Hold, HolderName, InventoryEntry, Publication, Slot},
    mount_table,
};

/// A workload of another user can reach its own volume, but cannot list the others.
pub const MODE: u32 = 0o711;
const NOTE: &str = "disk.json";
const DRAFT: &str = "disk.json.partial";
/// A shorter name in the mount table could be a volume's id by chance.
const MIN_HINT_BYTES: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub entry: InventoryEntry,
    pub holds: BTreeMap<HolderName, Hold>,
    /// Whether each target is read-only, which the mount table does not say of a device.
    pub targets: BTreeMap<Slot, bool>,
}

impl Note {
    /// The holders of targets that nobody has taken over yet are only in the `earlier` note.
    pub fn new(
        entry: InventoryEntry,
        publication: Option<Publication>,
        earlier: Option<Self>,
    ) -> Self {
        let (mut holds, mut targets) = earlier.map(|it| (it.holds, it.targets)).unwrap_or_default();
        if let Some(now) = publication {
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
        }
    }

    pub fn read(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(NOTE)).ok()?).ok()
    }

    /// Says whether it had to make the directory. No mount outlives a power cut, so it is not synced.
    pub fn write(&self, dir: &Path) -> io::Result<bool> {
        let is_new = !make(dir)?.is_empty();
        let (draft, mut options) = (dir.join(DRAFT), File::options());
        options.write(true).create(true).truncate(true).mode(0o600);
        let write = || {
            options
                .open(&draft)?
                .write_all(&serde_json::to_vec(self)?)?;
            fs::rename(&draft, dir.join(NOTE))
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok(is_new)
    }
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

/// Removes a disk's directory if there is nothing in it but the note.
pub fn remove_if_unused(dir: &Path) {
    let ours = [NOTE, DRAFT].map(|name| dir.join(name));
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

pub fn is_device_or_link(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| {
        path.is_symlink()
            || found.file_type().is_block_device()
            || found.file_type().is_char_device()
    })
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

/// One reading of the kernel's table. Looking at a dead mount itself can hang.
pub struct Table(BTreeMap<PathBuf, mount_table::Entry>);

impl Table {
    pub fn read() -> io::Result<Self> {
        let table = fs::read(mount_table::OURS)?;
        let entries = mount_table::parse(&table).map(|entry| (entry.point.clone(), entry));
        Ok(Self(entries.collect()))
    }

    /// The directories that look like a disk's and have a mount, but are not in `mount_root`.
    /// One that shows there as well, through a bind mount above it, does not count.
    pub fn disk_dirs_outside(&self, mount_root: &Path) -> Vec<PathBuf> {
        let is_step = |point: &&PathBuf| {
            point.ends_with("staging") || point.file_name().and_then(slot_named).is_some()
        };
        let dirs = self
            .0
            .keys()
            .filter(is_step)
            .filter_map(|point| point.parent());
        let is_outside =
            |dir: &&Path| disk_id(dir).is_some_and(|id| !mount_root.join(id.to_string()).exists());
        let dirs: BTreeMap<_, _> = dirs
            .filter(is_outside)
            .map(|dir| (dir.file_name(), dir.to_owned()))
            .collect();
        dirs.into_values().collect()
    }

    pub fn mounts_in(&self, dir: &Path) -> io::Result<Mounts> {
        let mut mounts = Mounts::default();
        // The table has real paths, and mount_root may lead through a link.
        let real = match fs::canonicalize(dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(mounts),
            real => real?,
        };
        let mut sources = Vec::new();
        for path in children(&real)? {
            let slot = path.file_name().and_then(slot_named);
            if slot.is_none() && !path.ends_with("staging") {
                continue;
            }
            let first = self.0.range(path.clone()..).next();
            let entry = first.filter(|(point, _)| point.starts_with(&path));
            match entry {
                Some((_, entry)) => sources.push(entry.root.clone()),
                None if is_device_or_link(&path) => sources.extend(fs::read_link(&path)),
                None => continue,
            }
            match slot {
                Some(slot) => drop(
                    mounts
                        .targets
                        .insert(slot, entry.is_some_and(|it| it.1.read_only)),
                ),
                None => mounts.is_staged = true,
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
    match disk_id(dir) {
        Some(id) => BackendId::new(CsiName::generated(id.0).as_str()),
        None => BackendId::new(
            &percent_decode_str(dir.file_name()?.to_str()?)
                .decode_utf8()
                .ok()?,
        ),
    }
}

fn slot_named(name: &OsStr) -> Option<Slot> {
    match name.to_str()?.strip_prefix("target")? {
        "" => Some(Slot(0)),
        rest => rest.strip_prefix('-')?.parse().ok().map(Slot),
    }
}
