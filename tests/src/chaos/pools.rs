//! The part of a run that is on the built-in driver, and its audit. It reads the images and asks
//! the kernel, since that driver keeps no log of calls.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use fastrand::Rng;

use super::{
    Breach, Breaches, Run,
    notes::{Asset, Data},
    strikes::{Reach, Strikes},
};
use crate::harness::{Pool, Sidecar};

/// A pool, and the disks that users make in it.
pub struct LocalStore {
    pub pool: Pool,
    pub(super) name: &'static str,
    pub(super) fs_type: &'static str,
    pub(super) least_bytes: u64,
}

impl LocalStore {
    /// Each has a host of its own: one where a copy freezes its source, and one with reflinks.
    pub(super) fn both(sidecar: &mut Sidecar) -> Vec<Self> {
        let store = |(name, fs_type, mebibytes): (_, _, u64)| Self {
            pool: Pool::on_host(sidecar, name, fs_type, "100G"),
            name,
            fs_type,
            least_bytes: mebibytes << 20,
        };
        [("copying", "ext4", 16), ("linking", "xfs", 300)]
            .map(store)
            .into()
    }

    /// Takes a few disks' mounts and devices away, and says how many.
    pub(super) fn meddle(&self, most: usize, rng: &mut Rng, strikes: &Strikes) -> usize {
        let victims = rng.choose_multiple(self.pool.loops(), most);
        for (_, image) in &victims {
            let id = image.file_stem().unwrap().to_string_lossy().into_owned();
            strikes.strike(Reach::Volume(id), || self.pool.take_away(|it| it == image));
        }
        victims.len()
    }
}

impl Run {
    pub(super) fn audit_pools(&self, breaches: &mut Breaches) {
        for store in &self.rig.pools {
            let (pool, folder) = (&store.pool, store.pool.folder());
            pool.wait_unshared();
            let is_here =
                |it: &&Asset| matches!(&it.data, Data::Image(it) if it.starts_with(&folder));
            let disks = Vec::from_iter(self.notes.disks.iter().filter(is_here));
            let snapshots = self.notes.snapshots.iter().filter(is_here);
            let mut files = BTreeSet::from_iter(pool.files());
            for asset in disks.iter().copied().chain(snapshots) {
                let (name, id) = (&asset.name, &asset.id);
                files.remove(&format!("{id}.json"));
                match files.remove(&format!("{id}.img")) {
                    true => audit_image(pool, asset, breaches),
                    false => {
                        breaches.add(Breach::WrongDeletion, format!("{id}, of {name}, is gone"))
                    }
                }
            }
            for file in files {
                breaches.add(Breach::Orphan, file);
            }
            audit_devices(pool, &disks, breaches);
        }
    }

    /// Where the pools' disks may be mounted.
    pub(super) fn pool_mounts(&self, targets: &BTreeMap<String, PathBuf>) -> BTreeSet<PathBuf> {
        let hosts = self.rig.pools.iter().map(|it| it.pool.directory.clone());
        let disks = self
            .notes
            .disks
            .iter()
            .filter(|it| matches!(it.data, Data::Image(_)));
        let stagings =
            disks.filter_map(|it| Some(targets.get(&it.name)?.with_file_name("staging")));
        hosts.chain(stagings).collect()
    }
}

fn audit_image(pool: &Pool, asset: &Asset, breaches: &mut Breaches) {
    let (name, id) = (&asset.name, &asset.id);
    let size = fs::metadata(pool.image(id)).unwrap().len();
    if size < asset.size_bytes {
        breaches.add(Breach::LostResult, format!("{name} has only {size} bytes"));
    }
    if id.starts_with("vol-") && pool.allocated(id) < size {
        breaches.add(Breach::LostResult, format!("not all of {name} is reserved"));
    }
    if let Some(mount) = &asset.mount {
        let _ = fs::File::open(&mount.path).map(rustix::fs::syncfs);
    }
    if let Err(why) = pool.look_into(id, |dir: &Path| asset.verify(dir, breaches)) {
        breaches.add(
            Breach::DamagedFile,
            format!("the file system of {name}: {why}"),
        );
    }
}

/// A held disk accounts for one.
fn audit_devices(pool: &Pool, disks: &[&Asset], breaches: &mut Breaches) {
    let held = disks.iter().filter(|it| it.mount.is_some());
    let mut held = BTreeSet::from_iter(held.map(|it| pool.image(&it.id)));
    for (device, image) in pool.loops().iter().filter(|(_, it)| !held.remove(it)) {
        let what = format!("{} has {}", device.display(), image.display());
        breaches.add(Breach::StrayMount, what);
    }
}
