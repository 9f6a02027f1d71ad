//! The storage system's records.
//!
//! Each change is one line of a journal, so `kill -9` leaves it done or not
//! done. Data is made before its record and removed after it; a mount is made
//! after its record and removed before it. A crash in between leaves stray data,
//! which the next start sweeps up, or a record that a replay completes.

mod catalog;
mod data;
mod fuse;
mod loop_device;
mod mounts;
mod shares;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::{Path, PathBuf},
    time::Instant,
};

use serde::{Deserialize, Serialize};

pub(crate) use self::{
    catalog::{Catalog, Record},
    data::Data,
    mounts::Mounter,
    shares::{Directory, SHARES, confined},
};
use crate::{
    Attachment, Deleter, Error, Publication, Snapshot, Staging, State, Volume,
    json_lines::{self, Appender},
};

/// Where one volume is in use.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Usage {
    pub attachments: Vec<Attachment>,
    pub stagings: Vec<Staging>,
    pub publications: Vec<Publication>,
    /// Stagings that a reboot took away, and that the host may still believe in.
    pub lost_stagings: Vec<Staging>,
}

impl Usage {
    /// Each staging and target path, with its node.
    pub fn paths(&self) -> impl Iterator<Item = (&PathBuf, &String)> {
        let stagings = self.stagings.iter().map(|it| (&it.path, &it.node));
        stagings.chain(self.publications.iter().map(|it| (&it.path, &it.node)))
    }

    pub fn describe(&self) -> Option<String> {
        let attached = self.attachments.first();
        (self.describe_mounts(|_| true))
            .or_else(|| attached.map(|it| format!("attached to {}", it.node)))
    }

    pub fn describe_mounts(&self, on: impl Fn(&str) -> bool) -> Option<String> {
        let published = self.publications.iter().find(|it| on(&it.node));
        let staged = self.stagings.iter().find(|it| on(&it.node));
        (published.map(|it| format!("published at {}", it.path.display())))
            .or_else(|| staged.map(|it| format!("staged at {}", it.path.display())))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    Volume(Volume),
    VolumeDeleted(String, Deleter),
    Snapshot(Snapshot),
    SnapshotDeleted(String, Deleter),
    /// All of these, or none.
    Together(Vec<Change>),
    Usage(String, Usage),
    NodeRenamed(String, String),
}

/// The volume ids that quirks keep in the process's memory, and lose with it.
#[derive(Default)]
pub(crate) struct Memory {
    pub created: HashSet<String>,
    pub deleted: HashMap<String, Instant>,
}

#[derive(Default)]
pub(crate) struct Backend {
    pub volumes: Catalog<Volume>,
    pub snapshots: Catalog<Snapshot>,
    pub usages: BTreeMap<String, Usage>,
    /// The volume that is staged or published at each path.
    owners: HashMap<PathBuf, String>,
    pub memory: Memory,
    /// Old and new node ids, oldest first.
    renames: Vec<(String, String)>,
    journal: Option<Appender>,
    /// Random for each process, so that no id is ever given twice.
    id_prefix: u32,
    ids_given: u64,
}

impl Backend {
    /// Without a directory, nothing is stored.
    pub fn open(dir: Option<&Path>) -> Result<Self, Error> {
        let mut backend = Self {
            id_prefix: fastrand::u32(..),
            ..Self::default()
        };
        if let Some(path) = dir.map(|dir| dir.join("state.jsonl")) {
            json_lines::read(&path, |_, change| backend.apply(change))?;
            backend.journal = Some(Appender::open(path)?);
        }
        Ok(backend)
    }

    pub fn commit(&mut self, change: Change) -> Result<(), Error> {
        if let Some(journal) = &mut self.journal {
            journal.append(&change)?;
        }
        self.apply(change);
        Ok(())
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::Volume(volume) => self.volumes.put(volume),
            Change::VolumeDeleted(id, by) => self.volumes.delete(id, by),
            Change::Snapshot(snapshot) => self.snapshots.put(snapshot),
            Change::SnapshotDeleted(id, by) => self.snapshots.delete(id, by),
            Change::Together(all) => all.into_iter().for_each(|it| self.apply(it)),
            Change::Usage(id, usage) => self.put_usage(id, usage),
            Change::NodeRenamed(old, new) => self.renames.push((old, new)),
        }
    }

    fn put_usage(&mut self, id: String, usage: Usage) {
        for (path, _) in self.usages.remove(&id).unwrap_or_default().paths() {
            self.owners.remove(path);
        }
        let paths = usage.paths().map(|(path, _)| (path.clone(), id.clone()));
        self.owners.extend(paths);
        if usage != Usage::default() {
            self.usages.insert(id, usage);
        }
    }

    /// The volume and the node that have a path.
    pub fn owner(&self, path: &Path) -> Option<(&str, &str)> {
        let id = self.owners.get(path)?;
        let (_, node) = self.usages.get(id)?.paths().find(|(it, _)| *it == path)?;
        Some((id, node))
    }

    /// The id of the node that was started as `id`. Its mounts follow it, since they are the
    /// machine's. Its attachments do not.
    pub fn follow_renames(&mut self, mut id: String) -> Result<String, Error> {
        let mut former = Vec::new();
        for (old, new) in &self.renames {
            if *old == id {
                former.push(std::mem::replace(&mut id, new.clone()));
            }
        }
        if former.is_empty() {
            return Ok(id);
        }
        for (volume_id, before) in self.usages.clone() {
            let mut usage = before.clone();
            let stagings = usage.stagings.iter_mut().chain(&mut usage.lost_stagings);
            let publications = usage.publications.iter_mut().map(|it| &mut it.node);
            (stagings.map(|it| &mut it.node).chain(publications))
                .filter(|node| former.contains(node))
                .for_each(|node| node.clone_from(&id));
            if usage != before {
                self.commit(Change::Usage(volume_id, usage))?;
            }
        }
        Ok(id)
    }

    /// The id that a node has now, which may once have had this one.
    pub fn present_id<'a>(&'a self, id: &'a str) -> &'a str {
        (self.renames.iter()).fold(id, |id, (old, new)| if old == id { new } else { id })
    }

    pub fn new_id(&mut self, kind: &str) -> String {
        self.ids_given += 1;
        format!("{kind}-{:08x}-{:07}", self.id_prefix, self.ids_given)
    }

    pub fn usage(&self, volume_id: &str) -> Usage {
        self.usages.get(volume_id).cloned().unwrap_or_default()
    }

    /// The data that some record still needs.
    pub fn data_paths(&self) -> HashSet<&PathBuf> {
        fn kept<T>(catalog: &Catalog<T>) -> impl Iterator<Item = &T> {
            let hidden = (catalog.deleted.values()).filter(|it| it.deleted_by == Deleter::Control);
            (catalog.live.values().map(Box::as_ref)).chain(hidden.map(|it| &it.record))
        }
        let volumes = kept(&self.volumes).flat_map(|it| &it.data_path);
        let snapshots = kept(&self.snapshots).flat_map(|it| &it.data_path);
        volumes.chain(snapshots).collect()
    }

    pub fn state(&self) -> State {
        let usages = || self.usages.values();
        State {
            volumes: self
                .volumes
                .live
                .values()
                .map(|it| (**it).clone())
                .collect(),
            snapshots: self
                .snapshots
                .live
                .values()
                .map(|it| (**it).clone())
                .collect(),
            attachments: usages().flat_map(|it| it.attachments.clone()).collect(),
            stagings: usages().flat_map(|it| it.stagings.clone()).collect(),
            publications: usages().flat_map(|it| it.publications.clone()).collect(),
            deleted_volumes: self.volumes.deleted.values().cloned().collect(),
            deleted_snapshots: self.snapshots.deleted.values().cloned().collect(),
        }
    }
}
