//! Writing the note beside each mount, and reading what one knows that the ledger does not.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::sync::{Mutex, MutexGuard};

use super::{on_disk, strays::Counting};
use crate::{
    engine::{Engine, crash},
    host::mount_dirs::Note,
    model::{
        AssetId, AssetKey, AssetKind, AssetName, Claim, ClaimState, Hold, HolderName, Intent,
        InventoryEntry, Noted, Publication, Read, Reason, Result, Stray, refuse,
    },
    rules::{self, recovery},
    support::sync::stripe,
};

/// Keeps a note's writers in the order in which they have read the ledger.
async fn turn(disk: AssetId) -> MutexGuard<'static, ()> {
    static TURNS: [Mutex<()>; 64] = [const { Mutex::const_new(()) }; 64];
    stripe(&TURNS, disk).lock().await
}

impl Engine {
    /// Sees that a directory has its note before a mount. Says whether it had to make the directory.
    ///
    /// The ledger may have moved on since `planned`, so that is compared, and never written.
    pub(super) async fn leave_note(
        &self,
        dir: &Path,
        disk: AssetId,
        planned: Option<&Noted>,
    ) -> Result<bool> {
        if let Some(noted) = planned.filter(|_| self.owners.knows(dir)) {
            let (dir, noted) = (dir.to_owned(), noted.clone());
            if on_disk(move || Ok(Note::says(&dir, noted))).await? {
                return Ok(false);
            }
        }
        let _turn = turn(disk).await;
        match self.noted(disk).await? {
            Some(noted) => self.write_note(dir, noted, true).await,
            None => Ok(false),
        }
    }

    /// Keeps the holders in a directory's note current, for [`crate::host::held_path`].
    /// `planned` is as for [`Self::leave_note`].
    pub(in crate::engine) async fn refresh_note(&self, disk: AssetId, planned: Option<&Noted>) {
        let refresh = async {
            if let Some(noted) = planned
                && outdated_dir(noted).await?.is_none()
            {
                return Ok(());
            }
            let _turn = turn(disk).await;
            if let Some(noted) = self.noted(disk).await?
                && let Some(dir) = outdated_dir(&noted).await?
            {
                self.write_note(&dir, noted, false).await?;
            }
            Ok(())
        };
        let refreshed: Result<()> = refresh.await;
        if let Err(error) = refreshed {
            let disk = self.name_of(AssetKey::disk(disk)).await;
            tracing::warn!(%disk, "cannot write the note beside its mount: {error}");
        }
    }

    async fn write_note(&self, dir: &Path, noted: Noted, may_make: bool) -> Result<bool> {
        // Nothing else knows of those holders.
        if noted.entry.restored_at.is_some() && !self.later_holders(dir).await?.is_empty() {
            return Ok(false);
        }
        self.set_owner(dir, &noted.entry.asset);
        let dir = dir.to_owned();
        on_disk(move || Note::new(noted, Note::read(&dir)).write(&dir, may_make)).await
    }

    async fn noted(&self, disk: AssetId) -> Result<Option<Noted>> {
        let me = self.member();
        self.read(move |tx| rules::noted(tx, disk, &me)).await
    }

    /// Earlier releases wrote none.
    pub(in crate::engine) async fn write_missing_notes(self: Arc<Self>) {
        let lacks_note = |dir: &Path| dir.is_dir() && Note::read(dir).is_none();
        let write = async {
            for Publication { disk, dir, .. } in self.publications_here().await? {
                let looked_at = dir.clone();
                if on_disk(move || Ok(lacks_note(&looked_at))).await?
                    && let Some(noted) = self.noted(disk.id).await?
                    && noted.publication.is_some()
                {
                    // A publish may have written it meanwhile, or a teardown have ended.
                    let write = move || {
                        if lacks_note(&dir) {
                            Note::new(noted, None).write(&dir, false)?;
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

    /// A holder that an unpublish from an old copy of the ledger must spare: one that only the note
    /// knows, or one that `needs` what is to go, and was put on record after that was planned.
    pub(super) async fn later_holder(
        &self,
        intent: &Intent,
        dir: &Path,
        needs: impl Fn(&Publication, &Hold) -> bool + Send + 'static,
    ) -> Result<Option<HolderName>> {
        crash::hold("unpublishing").await;
        if self.read(|tx| rules::restored_at(tx)).await?.is_none() {
            return Ok(None);
        }
        // In this order, since `recover` moves a holder from the first to the second.
        if let Some(holder) = self.later_holders(dir).await?.pop_first() {
            return Ok(Some(holder));
        }
        let Some(disk) = &intent.asset else {
            return Ok(None);
        };
        let key = Publication::key_of(disk.id, &self.member());
        self.read(move |tx| {
            Ok(tx.get::<Publication>(&key)?.and_then(|it| {
                let (holder, _) = it.active().find(|(_, hold)| needs(&it, hold))?;
                Some(holder.clone())
            }))
        })
        .await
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
            false => self.leave_note(&at.dir, disk.at.id, None).await.map(drop),
        }
    }
}

/// The disk's directory, if it has a note with other holders than these.
async fn outdated_dir(noted: &Noted) -> Result<Option<PathBuf>> {
    let Some(here) = &noted.publication else {
        return Ok(None);
    };
    let dir = here.dir.clone();
    let note = on_disk(move || Ok(Note::read(&dir))).await?;
    let differs = |note: &Note| {
        !note.holds.iter().eq(here.active()) || !note.binds.keys().eq(here.binds.keys())
    };
    Ok(note.filter(differs).map(|_| here.dir.clone()))
}
