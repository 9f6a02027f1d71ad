//! Which volume each directory under `mount_root` was made for.

use std::{
    collections::HashMap,
    mem,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use super::on_disk;
use crate::{
    engine::Engine,
    host::mount_dirs::{self, Note, Table},
    model::{Asset, AssetRef, BackendId, Catalog, Naming, Object, PluginName, Result, Stray},
    support::sync::lock,
};

#[derive(Default)]
pub struct Owners {
    /// The record that each directory was made for, once that is known. Its volume never changes.
    pub(super) known: Arc<Mutex<HashMap<PathBuf, Arc<Owner>>>>,
    /// The directories that the last listing could not place, once there has been one.
    unknown: Mutex<Option<Vec<PathBuf>>>,
    /// Our directories that were outside `mount_root` at the start.
    moved: OnceLock<Vec<PathBuf>>,
}

impl Owners {
    pub(super) fn knows(&self, dir: &Path) -> bool {
        lock(&self.known).contains_key(dir)
    }
}

pub struct Owner {
    pub disk: AssetRef,
    pub volume: Option<Object>,
}

impl From<&Asset> for Owner {
    fn from(disk: &Asset) -> Self {
        Self {
            disk: disk.at.clone(),
            volume: disk.object(),
        }
    }
}

/// A volume whose mounts are looked for.
#[derive(Clone)]
pub struct Subject {
    /// `None` stands for any.
    pub plugin: Option<PluginName>,
    pub id: BackendId,
    pub disk: Option<AssetRef>,
    pub naming: Naming,
    /// Then any volume counts whose files would go with it.
    pub is_deleted: bool,
}

impl Subject {
    /// A plugin that is not configured may be this one, under its earlier name.
    pub fn is(&self, volume: &Object, catalog: &Catalog) -> bool {
        let named = &volume.site.plugin;
        let is_ours = self.plugin.as_ref().is_none_or(|plugin| plugin == named)
            || !catalog.plugins.contains_key(named);
        (is_ours && self.naming.is_same(&self.id, &volume.id))
            || (self.is_deleted && self.naming.erases(&self.id, &volume.id))
    }

    /// Whether a mount is known to be this volume's.
    pub fn has(&self, stray: &Stray, catalog: &Catalog) -> bool {
        if let Some(volume) = &stray.at.volume {
            return self.is(volume, catalog);
        }
        let made_for = mount_dirs::disk_id(&stray.at.dir);
        // Many drivers put the name that they were given into the id.
        let csi_name = stray.hints.first().filter(|_| made_for.is_some());
        (made_for.is_some() && made_for == self.disk.as_ref().map(|disk| disk.id))
            || stray.hints.contains(&self.id)
            || csi_name.is_some_and(|name| self.id.as_str().contains(name.as_str()))
    }
}

impl Engine {
    /// Lists the disks' directories, and learns from the notes and the inventory whose they are.
    pub(super) async fn mount_dirs(&self) -> Result<Vec<PathBuf>> {
        let root = self.config().catalog.mount_root.clone();
        let owners = self.owners.known.clone();
        let moved = self.owners.moved.get().cloned().unwrap_or_default();
        let listing = on_disk(move || {
            let mut dirs = mount_dirs::list(&root)?;
            dirs.extend(moved);
            let mut unknown = Vec::new();
            for dir in &dirs {
                if lock(&owners).contains_key(dir) {
                    continue;
                }
                match Note::read(dir).map(|note| Owner::from(&note.entry.asset)) {
                    Some(owner) => drop(lock(&owners).insert(dir.clone(), Arc::new(owner))),
                    None => unknown.push(dir.clone()),
                }
            }
            let mut owners = lock(&owners);
            if owners.len() > 2 * dirs.len() {
                let mut all = mem::take(&mut *owners);
                owners.extend(dirs.iter().filter_map(|dir| all.remove_entry(dir)));
            }
            Ok((dirs, unknown))
        });
        let (dirs, unknown) = listing.await?;
        *lock(&self.owners.unknown) = Some(unknown.clone());
        for dir in unknown {
            if let Some(id) = mount_dirs::disk_id(&dir)
                && let Ok(Some(entry)) = self.inventory.with(move |it| it.get(id)).await
            {
                self.set_owner(&dir, &entry.asset);
            }
        }
        Ok(dirs)
    }

    /// The directories that may be the subject's, without a listing. Those that have appeared
    /// since the last are our own.
    pub(super) async fn dirs_of(&self, subject: &Subject) -> Result<Vec<PathBuf>> {
        if lock(&self.owners.unknown).is_none() {
            self.mount_dirs().await?;
        }
        let (config, known) = (self.config(), lock(&self.owners.known));
        let mut dirs = lock(&self.owners.unknown).clone().unwrap_or_default();
        dirs.retain(|dir| !known.contains_key(dir));
        let is_its =
            |it: &Owner| (it.volume.as_ref()).is_none_or(|it| subject.is(it, &config.catalog));
        let its = known.iter().filter(|(_, owner)| is_its(owner));
        dirs.extend(its.map(|(dir, _)| dir.clone()));
        Ok(dirs)
    }

    /// Mounts go along with a state directory that is moved aside, and stay if `mount_root` changes.
    /// Only the inventory's ids count, which a cluster's members on one machine would share.
    pub(in crate::engine) async fn find_moved_mounts(&self) -> Result<()> {
        let root = self.config().catalog.mount_root.clone();
        let mut dirs = on_disk(move || Table::default().disk_dirs_outside(&root)).await?;
        let ours = self.inventory.with(move |inventory| {
            dirs.retain(|dir| {
                mount_dirs::disk_id(dir).is_some_and(|id| inventory.has(id).unwrap_or(false))
            });
            Ok(dirs)
        });
        let _ = self.owners.moved.set(ours.await?);
        Ok(())
    }

    pub(super) fn set_owner(&self, dir: &Path, disk: &Asset) {
        lock(&self.owners.known).insert(dir.to_owned(), Arc::new(disk.into()));
    }
}
