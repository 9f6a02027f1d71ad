//! What the users were told. Nothing here comes from the ledger afterwards.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use diskward::proto::OperationState;

use super::{Breach, Breaches, occupant::Stay, strikes::Reach};

/// The contents of a volume, by file name.
pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct Notes {
    pub disks: Vec<Asset>,
    pub snapshots: Vec<Asset>,
    /// By operation id.
    pub results: BTreeMap<String, Outcome>,
    /// No subscriber hears of these.
    pub operators_results: Vec<Outcome>,
    /// When each id's destroy was first asked for.
    pub condemned: BTreeMap<String, SystemTime>,
    /// Those noticed on the way.
    pub breaches: Breaches,
    pub refused: u64,
    pub files_read: u64,
    pub writes: u64,
    pub failed_writes: u64,
    pub stays: Vec<Stay>,
}

/// A disk or snapshot that was created, and has not been destroyed.
#[derive(Clone)]
pub struct Asset {
    pub name: String,
    /// The plugin's.
    pub id: String,
    /// Which of the rig's stores has it.
    pub store: usize,
    pub data: Data,
    pub size_bytes: u64,
    pub files: Files,
    pub mount: Option<Mount>,
}

/// Where a store keeps a volume's files.
#[derive(Clone)]
pub enum Data {
    Directory(PathBuf),
    Image(PathBuf),
}

impl Data {
    /// The same for another id in its store.
    pub fn of(&self, id: &str) -> Self {
        match self {
            Self::Directory(dir) => Self::Directory(dir.with_file_name(id)),
            Self::Image(image) => Self::Image(image.with_file_name(format!("{id}.img"))),
        }
    }
}

#[derive(Clone)]
pub struct Mount {
    pub sidecar: usize,
    pub path: PathBuf,
    /// When the publish that gave the path was asked for, while the path is bound to work.
    pub sound_since: Option<SystemTime>,
    /// Its holder has asked to unpublish it, and has not been given it again.
    pub is_given_up: bool,
}

pub struct Outcome {
    pub what: &'static str,
    pub state: OperationState,
}

impl Notes {
    pub fn merge(&mut self, other: Self) {
        self.disks.extend(other.disks);
        self.snapshots.extend(other.snapshots);
        self.results.extend(other.results);
        self.operators_results.extend(other.operators_results);
        self.condemned.extend(other.condemned);
        self.breaches.0.extend(other.breaches.0);
        self.refused += other.refused;
        self.files_read += other.files_read;
        self.writes += other.writes;
        self.failed_writes += other.failed_writes;
        self.stays.extend(other.stays);
    }
}

impl Asset {
    /// The strikes that take away its mount on a sidecar.
    pub fn reaches(&self, sidecar: usize) -> [Reach; 3] {
        [
            Reach::Volume(self.id.clone()),
            Reach::Store(self.store),
            Reach::Sidecar(sidecar),
        ]
    }

    /// Checks that `dir` holds exactly its files.
    pub fn verify(&self, dir: &Path, breaches: &mut Breaches) {
        let mut found = Files::new();
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            found.insert(name, fs::read(entry.path()).unwrap_or_default());
        }
        // An ext4 has it until it is first mounted.
        if fs::read_dir(dir.join("lost+found")).is_ok_and(|it| it.count() == 0) {
            found.remove("lost+found");
        }
        let wrong = self
            .files
            .iter()
            .filter(|(name, data)| found.get(*name) != Some(data));
        let extra = found
            .iter()
            .filter(|(name, _)| !self.files.contains_key(*name));
        for (file, _) in wrong.chain(extra) {
            let (name, dir) = (&self.name, dir.display());
            breaches.add(Breach::DamagedFile, format!("{file} of {name}, in {dir}"));
        }
    }
}
