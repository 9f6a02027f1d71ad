//! What each of a disk's paths showed when the plugin had just mounted it.
//!
//! That tells a later look whether it is still the same, and finds its users once the mount has
//! gone. It means nothing after a reboot, so it is kept beside the mounts and is not synced.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io, mem,
    path::{Path, PathBuf},
    sync::{LazyLock, Mutex},
};

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::{
    blocking,
    census::{Mounts, Place},
    mount_dirs,
    path::{self, At},
    probe::Face,
};
use crate::{model::Part, support::sync::lock};

/// The file, and its draft.
pub const FILES: [&str; 2] = ["mounts.json", "mounts.json.partial"];
const MAX_EARLIER: usize = 8;

static BOOT: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
/// The directories whose prints lack a place. `None` while no task sees to them.
static UNPLACED: Mutex<Option<BTreeSet<PathBuf>>> = Mutex::new(None);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Print {
    pub face: Face,
    /// The part's path, or the mount beneath it.
    pub path: PathBuf,
    pub is_link: bool,
    /// Only the mount table has this, so it is added a moment later, for many at once.
    pub place: Option<Place>,
    /// Something else that was seen at the path. It is never taken for the disk's new mount.
    pub intruder: Option<Face>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Prints {
    boot: String,
    /// By file name.
    parts: BTreeMap<String, Print>,
    /// Of mounts that were lost and have been made anew. A container may still have the old one.
    pub earlier: Vec<Print>,
    #[serde(skip)]
    pub is_from_earlier_boot: bool,
}

impl Prints {
    pub fn read(dir: &Path) -> Self {
        let text = fs::read(dir.join(FILES[0])).unwrap_or_default();
        match serde_json::from_slice::<Self>(&text) {
            Ok(prints) if prints.boot == *BOOT => prints,
            found => Self {
                is_from_earlier_boot: found.is_ok(),
                ..Self::default()
            },
        }
    }

    pub fn of(&self, part: Part) -> Option<&Print> {
        self.parts.get(&part.file_name())
    }

    pub fn all(&self) -> impl Iterator<Item = (Part, &Print)> {
        (self.parts.iter()).filter_map(|(name, print)| Some((Part::named(name)?, print)))
    }

    /// Makes no directory. No prints are better than old ones, so a failure removes them.
    fn change(dir: &Path, change: impl FnOnce(&mut Self)) {
        let _alone = mount_dirs::turn_to_write();
        let [file, draft] = FILES.map(|name| dir.join(name));
        let mut prints = Self::read(dir);
        change(&mut prints);
        prints.boot.clone_from(&BOOT);
        let write = || mount_dirs::replace(&file, &draft, &prints);
        if (prints.parts.is_empty() && prints.earlier.is_empty()) || write().is_err() {
            [&file, &draft]
                .map(fs::remove_file)
                .into_iter()
                .for_each(drop);
        }
    }

    /// Gives each print whose mount stands its place.
    pub fn locate(&mut self, mounts: &Mounts) {
        let parts: Vec<_> = self.all().map(|(part, _)| part).collect();
        for part in parts {
            // What was there before the first target is the driver's own, for the later ones too.
            let place = self
                .of(part)
                .filter(|it| it.place.is_none())
                .and_then(|print| {
                    let found =
                        mounts.place_of(&path::real(&print.path).ok()?, print.face.mount)?;
                    Some(self.known_place(part, &print.face).unwrap_or(found))
                });
            if let (Some(print), Some(place)) = (self.parts.get_mut(&part.file_name()), place) {
                print.place = Some(place);
            }
        }
    }

    fn known_place(&self, part: Part, face: &Face) -> Option<Place> {
        let is_alike = |other: &Part| (*other == Part::Staging) == (part == Part::Staging);
        let mut alike = self.all().filter(|(other, _)| is_alike(other));
        alike.find_map(|(_, it)| it.place.clone().filter(|_| it.is_of(face)))
    }
}

impl Print {
    pub fn new(face: Face, path: PathBuf, at: At) -> Self {
        Self {
            face,
            path,
            is_link: at == At::Link,
            place: None,
            intruder: None,
        }
    }

    /// Whether they are the same files, through the same file system.
    pub fn is_of(&self, face: &Face) -> bool {
        self.face.is_of_same_volume(face) && self.face.device == face.device
    }
}

pub async fn record(dir: &Path, part: Part, mut print: Print) {
    let owned = dir.to_owned();
    let record = move || {
        Prints::change(&owned, |prints| {
            let face = print.face.clone();
            print.place = prints.known_place(part, &face);
            let old = prints.parts.insert(part.file_name(), print);
            prints.earlier.extend(old.filter(|it| !it.is_of(&face)));
            let excess = prints.earlier.len().saturating_sub(MAX_EARLIER);
            prints.earlier.drain(..excess);
        });
        Ok(())
    };
    let _ = blocking(record).await;
    let mut unplaced = lock(&UNPLACED);
    if unplaced.is_none() {
        tokio::spawn(place_all());
    }
    unplaced.get_or_insert_default().insert(dir.to_owned());
}

/// Whether the part has been seen mounted for its disk since the last boot.
pub async fn was_mounted(dir: &Path, part: Part) -> bool {
    let dir = dir.to_owned();
    (blocking(move || Ok(Prints::read(&dir).of(part).is_some())).await).unwrap_or(false)
}

/// Blocks.
pub fn note_intruder(dir: &Path, part: Part, face: Face) {
    Prints::change(dir, |prints| {
        if let Some(print) = prints.parts.get_mut(&part.file_name()) {
            print.intruder = Some(face);
        }
    });
}

/// For a mount that has been undone with no user, or that is dead. Blocks.
pub fn forget(dir: &Path, part: Part) {
    Prints::change(dir, |prints| drop(prints.parts.remove(&part.file_name())));
}

/// Takes a tenth of the time at most, however large the table is.
async fn place_all() {
    loop {
        let dirs = {
            let mut unplaced = lock(&UNPLACED);
            match unplaced.as_mut().map(mem::take).filter(|it| !it.is_empty()) {
                Some(dirs) => dirs,
                None => return *unplaced = None,
            }
        };
        let began = Instant::now();
        let place = move || -> io::Result<()> {
            let mounts = Mounts::ours()?;
            for dir in dirs {
                Prints::change(&dir, |prints| prints.locate(&mounts));
            }
            Ok(())
        };
        // One that stays without a place gets it when its users are looked for.
        let _ = blocking(place).await;
        sleep(began.elapsed() * 9).await;
    }
}
