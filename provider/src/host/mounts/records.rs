//! What each of a disk's paths showed when the plugin had just mounted it.
//!
//! That tells a later inspection whether it is still the same, and finds its users once the mount has
//! gone. It means nothing after a reboot, so it is kept beside the mounts and is not synced.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    dirs::{self, Outlives, RECORD_FILES},
    index::{Location, MountIndex},
    path::{self, PathKind},
    probe::Fingerprint,
};
use crate::{
    host::{blocking, boot, with_path},
    model::Part,
    support::sync::lock,
};

const MAX_EARLIER: usize = 8;

/// With the kernel's newline, as every release has stored it.
static BOOT: LazyLock<String> =
    LazyLock::new(|| boot::id().map(|id| id + "\n").unwrap_or_default());
/// The directories whose records lack a location. `None` while no task sees to them.
static UNLOCATED: Mutex<Option<BTreeSet<PathBuf>>> = Mutex::new(None);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountRecord {
    #[serde(rename = "face")]
    pub fingerprint: Fingerprint,
    /// The part's path, or the mount beneath it.
    pub path: PathBuf,
    pub is_link: bool,
    /// Only the mount table has this, so it is added a moment later, for many at once.
    #[serde(rename = "place")]
    pub location: Option<Location>,
    /// Something else that was seen at the path. It is never taken for the disk's new mount.
    #[serde(rename = "intruder")]
    pub foreign: Option<Fingerprint>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MountRecords {
    boot: String,
    /// By file name.
    parts: BTreeMap<String, MountRecord>,
    /// Of mounts that were lost and have been made anew. A container may still have the old one.
    pub earlier: Vec<MountRecord>,
    #[serde(skip)]
    pub is_from_earlier_boot: bool,
}

impl MountRecords {
    pub fn read(dir: &Path) -> Self {
        let Ok(text) = fs::read(dir.join(RECORD_FILES[0])) else {
            return Self::default();
        };
        match serde_json::from_slice::<Self>(&text) {
            Ok(records) if records.boot == *BOOT => records,
            Err(error) if error.is_data() => Self::default(),
            // Only a power cut leaves less than JSON.
            Ok(_) | Err(_) => Self {
                is_from_earlier_boot: true,
                ..Self::default()
            },
        }
    }

    pub fn of(&self, part: Part) -> Option<&MountRecord> {
        self.parts.get(&part.file_name())
    }

    pub fn all(&self) -> impl Iterator<Item = (Part, &MountRecord)> {
        (self.parts.iter()).filter_map(|(name, record)| Some((Part::named(name)?, record)))
    }

    /// Makes no directory. No records are better than old ones, so a failure removes them.
    fn change(dir: &Path, change: impl FnOnce(&mut Self)) {
        let _writing = dirs::write_lock(dir);
        let [file, draft] = RECORD_FILES.map(|name| dir.join(name));
        let mut records = Self::read(dir);
        change(&mut records);
        records.boot.clone_from(&BOOT);
        let write = || dirs::replace(&file, &draft, &records, Outlives::Crash);
        if (records.parts.is_empty() && records.earlier.is_empty()) || write().is_err() {
            let _ = [&file, &draft].map(fs::remove_file);
        }
    }

    /// Fills in the location of each record whose mount is still there.
    pub fn locate(&mut self, mounts: &MountIndex) {
        let parts: Vec<_> = self.all().map(|(part, _)| part).collect();
        for part in parts {
            // What was there before the first target is the driver's own, for the later ones too.
            let unlocated = self.of(part).filter(|it| it.location.is_none());
            let location = unlocated.and_then(|it| {
                let found =
                    mounts.location_of(&path::real(&it.path).ok()?, it.fingerprint.mount)?;
                Some(self.known_location(part, &it.fingerprint).unwrap_or(found))
            });
            if let (Some(record), Some(location)) =
                (self.parts.get_mut(&part.file_name()), location)
            {
                record.location = Some(location);
            }
        }
    }

    fn known_location(&self, part: Part, fingerprint: &Fingerprint) -> Option<Location> {
        let is_alike = |other: &Part| (*other == Part::Staging) == (part == Part::Staging);
        let mut alike = self.all().filter(|(other, _)| is_alike(other));
        alike.find_map(|(_, it)| it.location.clone().filter(|_| it.is_of(fingerprint)))
    }
}

impl MountRecord {
    pub fn new(fingerprint: Fingerprint, path: PathBuf, at: PathKind) -> Self {
        Self {
            fingerprint,
            path,
            is_link: at == PathKind::Link,
            location: None,
            foreign: None,
        }
    }

    /// Whether they are the same files, through the same file system.
    pub fn is_of(&self, fingerprint: &Fingerprint) -> bool {
        self.fingerprint.is_of_same_volume(fingerprint)
            && self.fingerprint.device == fingerprint.device
    }
}

/// Blocks. [`locate_soon`] must follow.
pub fn save(dir: &Path, part: Part, mut record: MountRecord) {
    let insert = move |records: &mut MountRecords| {
        let fingerprint = record.fingerprint.clone();
        record.location = records.known_location(part, &fingerprint);
        let old = records.parts.insert(part.file_name(), record);
        records
            .earlier
            .extend(old.filter(|it| !it.is_of(&fingerprint)));
        let excess = records.earlier.len().saturating_sub(MAX_EARLIER);
        records.earlier.drain(..excess);
    };
    MountRecords::change(dir, insert);
}

/// Has the locations of a directory's mounts filled in.
pub fn locate_soon(dir: &Path) {
    let mut unlocated = lock(&UNLOCATED);
    if unlocated.is_none() {
        tokio::spawn(locate_all());
    }
    unlocated.get_or_insert_default().insert(dir.to_owned());
}

/// Whether the part has been seen mounted for its disk since the last boot.
pub async fn was_mounted(dir: &Path, part: Part) -> bool {
    (with_path(dir, MountRecords::read).await).is_ok_and(|it| it.of(part).is_some())
}

/// Blocks.
pub fn note_foreign(dir: &Path, part: Part, fingerprint: Fingerprint) {
    MountRecords::change(dir, |records| {
        if let Some(record) = records.parts.get_mut(&part.file_name()) {
            record.foreign = Some(fingerprint);
        }
    });
}

/// For a mount that has been undone with no user, or that is dead. Blocks.
pub fn forget(dir: &Path, part: Part) {
    MountRecords::change(dir, |records| drop(records.parts.remove(&part.file_name())));
}

/// Takes a tenth of the time at most, however large the table is.
async fn locate_all() {
    loop {
        let dirs = {
            let mut unlocated = lock(&UNLOCATED);
            match unlocated.take() {
                Some(dirs) if !dirs.is_empty() => {
                    *unlocated = Some(BTreeSet::new());
                    dirs
                }
                _ => return,
            }
        };
        let began = Instant::now();
        let locate = move || -> io::Result<()> {
            let mounts = MountIndex::ours()?;
            for dir in dirs {
                MountRecords::change(&dir, |records| records.locate(&mounts));
            }
            Ok(())
        };
        // One that stays without a location gets it when its users are looked for.
        let _ = blocking(locate).await;
        sleep(began.elapsed() * 9).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_that_a_power_cut_has_emptied_are_from_an_earlier_boot() {
        let dir = tempfile::tempdir().unwrap();
        let [file, draft] = RECORD_FILES.map(|name| dir.path().join(name));
        assert!(!MountRecords::read(dir.path()).is_from_earlier_boot);
        fs::write(&file, "[\"another shape\"]").unwrap();
        assert!(!MountRecords::read(dir.path()).is_from_earlier_boot);
        fs::write(&file, "").unwrap();
        assert!(MountRecords::read(dir.path()).is_from_earlier_boot);

        let records = MountRecords {
            boot: BOOT.clone(),
            ..MountRecords::default()
        };
        dirs::replace(&file, &draft, &records, Outlives::Crash).unwrap();
        assert!(!MountRecords::read(dir.path()).is_from_earlier_boot && !draft.exists());
    }
}
