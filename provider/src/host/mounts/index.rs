//! Mount tables, indexed by mount id, by mount point and by the files that each mount shows.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::table::{self, Entry};

/// A directory, whatever path leads to it: a device, and a path from that file system's root.
pub type Directory = (u64, PathBuf);

/// Where a volume's files are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    pub files: Directory,
    pub source: String,
    /// Where they were mounted already when the plugin mounted them for us. Those mounts are
    /// the driver's own, or the host's.
    pub prior: BTreeSet<Directory>,
}

pub struct Mount {
    pub entry: Entry,
    /// The directory that it covers. A copy in another namespace covers the same one.
    pub covers: Option<Directory>,
    /// A process that has it, unless we do.
    pub seen_by: Option<u32>,
}

#[derive(Default)]
pub struct MountIndex {
    /// Ours first, in the order that they were made.
    all: Vec<Mount>,
    by_id: HashMap<u64, usize>,
    by_files: BTreeMap<Directory, Vec<usize>>,
    ours_by_point: HashMap<PathBuf, usize>,
}

impl MountIndex {
    pub fn ours() -> io::Result<Self> {
        let mut mounts = Self::default();
        mounts.add(table::ours()?, None);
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
                let below = entry.point.strip_prefix(&parent.point).ok()?;
                Some((device, root.join(below)))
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

    /// The directory that a mount at this real path covers, or would.
    pub fn directory_at(&self, point: &Path) -> Option<Directory> {
        let mut above = point.ancestors().skip(1);
        let (parent, nth) = above.find_map(|it| self.ours_by_point.get_key_value(it))?;
        let (device, root) = self.all.get(*nth)?.entry.files();
        Some((device, root.join(point.strip_prefix(parent).ok()?)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mount> {
        self.all.iter()
    }

    fn within(&self, files: &Directory) -> impl Iterator<Item = usize> + use<'_> {
        let (device, root) = files.clone();
        (self.by_files.range(files.clone()..))
            .take_while(move |((other, path), _)| *other == device && path.starts_with(&root))
            .flat_map(|(_, nths)| nths.iter().copied())
    }

    /// The mounts of a directory, and of those below it.
    pub fn of(&self, files: &Directory) -> impl Iterator<Item = &Mount> {
        self.within(files).filter_map(|nth| self.all.get(nth))
    }

    /// The location of our topmost mount at a real path, if it is the one with this id.
    pub fn location_of(&self, point: &Path, id: u64) -> Option<Location> {
        let nth = *self.ours_by_point.get(point)?;
        // A kernel before 5.8 gives no id.
        let entry = Some(&self.all.get(nth)?.entry).filter(|it| [0, it.id].contains(&id))?;
        let prior = self.within(&entry.files()).filter(|other| *other < nth);
        Some(Location {
            files: entry.files(),
            source: entry.source.clone(),
            prior: (prior.filter_map(|other| self.all.get(other)?.covers.clone())).collect(),
        })
    }
}
