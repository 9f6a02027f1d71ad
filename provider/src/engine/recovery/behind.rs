//! Keeping a restored record from being acted on while the inventory knows better.

use std::sync::atomic::Ordering::Relaxed;

use crate::{
    engine::{Engine, is_lost},
    model::{
        self, Asset, AssetKind, AssetState, Intent, Operation, OperationKey, Order, Read, Reason,
        Request, Result, Submission, refuse,
    },
    rules,
};

impl Engine {
    fn may_be_behind(&self) -> bool {
        self.inventory.has_lost() || !self.inventory.is_compared.load(Relaxed)
    }

    /// Refuses to act on what has been finished, protected, renamed or given another volume since
    /// the ledger's copy was taken.
    pub(in crate::engine) async fn check_not_behind(&self, submission: &Submission) -> Result<()> {
        use Request::*;
        let (kind, name) = match &submission.request {
            DestroyDisk { name, .. }
            | RenameDisk { name, .. }
            | RestoreDisk { name, .. }
            | ExportDisk { name, .. }
            | MoveDisk(model::MoveDisk { name, .. })
            | PublishDisk(model::PublishDisk { name, .. }) => (Some(AssetKind::Disk), name),
            DestroySnapshot { name } | RenameSnapshot { name, .. } => {
                (Some(AssetKind::Snapshot), name)
            }
            PurgeTrash { name, .. } | RestoreTrash { name, .. } => (None, name),
            _ => return Ok(()),
        };
        if !self.may_be_behind() {
            return Ok(());
        }
        let (id, name) = (submission.key(), name.clone());
        let record = self.read(move |tx| match (rules::by_id(tx, &id)?, kind) {
            (Some(_repeat), _) => Ok(None),
            (None, Some(kind)) => rules::by_name(tx, kind, &name),
            (None, None) => {
                rules::trash::find(tx, &name, Some(model::TrashCause::Destroyed)).map(Some)
            }
        });
        // These harm nothing, unless they would show a volume that the disk has left.
        let only_reads = matches!(submission.request, PublishDisk(_) | ExportDisk { .. });
        let record = record
            .await?
            .filter(|it| !only_reads || it.state == AssetState::Ready);
        self.refuse_if_behind(record, only_reads).await
    }

    /// Refuses to cancel a create that has finished since, which would delete its volume.
    pub(in crate::engine) async fn check_not_finished(&self, key: OperationKey) -> Result<()> {
        if !self.may_be_behind() {
            return Ok(());
        }
        let record = self.read(move |tx| {
            let at = tx.get::<Operation>(&key.key())?.and_then(|it| it.asset);
            Ok(at.map(|at| rules::asset(tx, at.id)).transpose()?.flatten())
        });
        let record = record.await?.filter(|it| it.state == AssetState::Creating);
        self.refuse_if_behind(record, false).await
    }

    async fn refuse_if_behind(&self, record: Option<Asset>, only_for_volume: bool) -> Result<()> {
        let Some(record) = record else {
            return Ok(());
        };
        let restored_at = self.read(|tx| rules::restored_at(tx)).await?;
        if restored_at.is_none() && record.state != AssetState::Creating {
            return Ok(());
        }
        let id = record.at.id;
        match self.inventory.with(move |it| it.get(id)).await {
            Ok(Some(entry)) if only_for_volume && entry.asset.backend_id == record.backend_id => {
                Ok(())
            }
            Ok(Some(entry)) if entry.is_ahead_of(&record, restored_at) => {
                refuse!(Reason::WrongState, "{}", is_lost(&record.at))
            }
            Err(error) if self.inventory.has_lost() && !only_for_volume => Err(error),
            Ok(_) | Err(_) => Ok(()),
        }
    }

    /// Why a create must not be sent again: a driver may copy the source over a volume in use.
    pub(in crate::engine) async fn why_not_replay(
        &self,
        intent: &Intent,
        order: &Order,
    ) -> Result<Option<String>> {
        let has_lost = self.inventory.has_lost();
        let is_replay = intent.progress.doubt;
        let own = match intent.asset {
            Some(at) if intent.work.is_create() && (has_lost || is_replay) => Some(at.id),
            _ if intent.work.is_leftover() && has_lost => None,
            _ => return Ok(None),
        };
        let name = order.csi_name.clone();
        let look = self.inventory.with(move |inventory| {
            let entry = own.map(|id| inventory.get(id)).transpose()?.flatten();
            match entry.filter(|it| it.asset.state != AssetState::Creating) {
                // Its volume may have been adopted since, under another name.
                None if has_lost && is_replay => {
                    Ok((inventory.lost_where(|id| name.occurs_in(id.as_str()))?).pop())
                }
                finished => Ok(finished),
            }
        });
        match look.await {
            Err(_) if !has_lost => Ok(None),
            found => Ok(found?.map(|it| is_lost(&it.asset.at))),
        }
    }
}
