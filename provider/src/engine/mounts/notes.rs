//! Writing the note beside each mount, and reading what one knows that the ledger does not.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{on_disk, strays::Counting};
use crate::{
    engine::Engine,
    host::mount_dirs::Note,
    model::{
        AssetId, AssetKey, AssetKind, AssetName, Claim, ClaimState, HolderName, InventoryEntry,
        Publication, Read, Reason, Result, Stray, refuse,
    },
    rules::{self, recovery},
};

impl Engine {
    /// Says whether it had to make the directory.
    pub(super) async fn renew_note(
        &self,
        dir: &Path,
        disk: AssetId,
        may_make: bool,
    ) -> Result<bool> {
        let Some((entry, publication)) = self.to_note(disk).await? else {
            return Ok(false);
        };
        // Nothing else knows of those holders.
        if entry.restored_at.is_some() && !self.later_holders(dir).await?.is_empty() {
            return Ok(false);
        }
        self.set_owner(dir, &entry.asset);
        let dir = dir.to_owned();
        on_disk(move || Note::new(entry, publication, Note::read(&dir)).write(&dir, may_make)).await
    }

    /// Keeps the holders in a directory's note current, for [`crate::host::held_path`].
    pub(in crate::engine) async fn refresh_note(&self, disk: AssetId) {
        let refresh = async {
            let Some((_, here)) = self.here(disk).await? else {
                return Ok(());
            };
            let dir = here.dir.clone();
            let noted = on_disk(move || Ok(Note::read(&dir))).await?;
            if noted.is_some_and(|note| {
                !note.holds.iter().eq(here.active()) || !note.binds.keys().eq(here.binds.keys())
            }) {
                self.renew_note(&here.dir, disk, false).await?;
            }
            Ok(())
        };
        let refreshed: Result<()> = refresh.await;
        if let Err(error) = refreshed {
            let disk = self.name_of(AssetKey::disk(disk)).await;
            tracing::warn!(%disk, "cannot write the note beside its mount: {error}");
        }
    }

    async fn to_note(
        &self,
        disk: AssetId,
    ) -> Result<Option<(InventoryEntry, Option<Publication>)>> {
        let me = self.member();
        self.read(move |tx| {
            let publication = tx.get::<Publication>(&Publication::key_of(disk, &me))?;
            let entry = rules::asset(tx, disk)?.map(|it| recovery::entry(tx, it));
            Ok(entry.transpose()?.flatten().map(|it| (it, publication)))
        })
        .await
    }

    /// Earlier releases wrote none.
    pub(in crate::engine) async fn write_missing_notes(self: Arc<Self>) {
        let lacks_note = |dir: &Path| dir.is_dir() && Note::read(dir).is_none();
        let write = async {
            for Publication { disk, dir, .. } in self.publications_here().await? {
                let looked_at = dir.clone();
                if on_disk(move || Ok(lacks_note(&looked_at))).await?
                    && let Some((entry, publication @ Some(_))) = self.to_note(disk.id).await?
                {
                    // A publish may have written it meanwhile, or a teardown have ended.
                    let write = move || {
                        if lacks_note(&dir) {
                            Note::new(entry, publication, None).write(&dir, false)?;
                        }
                        Ok(())
                    };
                    on_disk(write).await?;
                }
            }
            Result::<()>::Ok(())
        };
        if let Err(error) = write.await {
            tracing::warn!("cannot write the notes that mounts lack: {error}");
        }
    }

    /// See [`Stray::later`].
    pub(super) async fn later_holders(&self, dir: &Path) -> Result<BTreeSet<HolderName>> {
        if self.read(|tx| rules::restored_at(tx)).await?.is_none() {
            return Ok(BTreeSet::new());
        }
        let strays = self.strays(vec![dir.to_owned()], None, Counting::Unexplained);
        Ok(strays.await?.pop().map(|it| it.later).unwrap_or_default())
    }

    /// The records in the notes of stray mounts, less those that an operator has given up.
    pub(in crate::engine) async fn entries_of_strays(&self) -> Result<Vec<InventoryEntry>> {
        let strays = self.strays_and_disks().await?;
        if strays.is_empty() {
            return Ok(Vec::new());
        }
        let noted = on_disk(move || {
            let noted = |Stray { at, .. }| Some((Note::read(&at.dir)?.entry, at.volume?));
            let strays = strays.into_iter();
            Ok(Vec::from_iter(strays.filter_map(|it| noted(it.0))))
        });
        let noted = noted.await?;
        self.read(move |tx| {
            let (afresh_at, mut entries) = (recovery::afresh_at(tx)?, Vec::new());
            for (entry, volume) in noted {
                let state = tx.get::<Claim>(&volume.key())?.map(|it| it.state);
                if state != Some(ClaimState::Ignored) && Some(entry.asset.created_at) > afresh_at {
                    entries.push(entry);
                }
            }
            Ok(entries)
        })
        .await
    }

    /// Takes an operator's word for which disk an unknown mount is.
    pub async fn identify_mount(&self, dir: PathBuf, name: AssetName, dry_run: bool) -> Result<()> {
        let disk = self.asset_named(AssetKind::Disk, name).await?;
        let mut strays = self.strays_and_disks().await?.into_iter();
        let Some((Stray { at, .. }, _)) = strays.find(|(stray, _)| dir.starts_with(&stray.at.dir))
        else {
            refuse!(
                Reason::NotFound,
                "there is no stray mount under {}; `diskward reconcile` shows those that there are",
                dir.display()
            );
        };
        let id = rules::ready(&disk)?;
        let naming = self.naming(Some(&disk.site.plugin));
        if let Some(volume) = &at.volume
            && !naming.is_same(&volume.id, id)
        {
            refuse!(
                Reason::VolumeMismatch,
                "{at}, and {} holds volume {id}",
                disk.at
            );
        }
        match dry_run {
            true => Ok(()),
            false => self.renew_note(&at.dir, disk.at.id, true).await.map(drop),
        }
    }
}
