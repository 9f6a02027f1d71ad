//! What a front end that mounts disks for containers needs beyond operations and views.

use crate::{
    engine::{DiskView, Engine},
    model::{
        Asset, AssetId, AssetKey, AssetKind, AssetName, AssetRef, HolderName, Intent, KeyPart,
        OperationId, OperationKey, Publication, Read, Result, Work,
    },
    rules,
};

impl Engine {
    /// The record of a disk or a snapshot, whoever owns it.
    pub async fn asset_named(&self, kind: AssetKind, name: AssetName) -> Result<Asset> {
        self.read(move |tx| rules::named(tx, kind, &name)).await
    }

    /// See [`rules::name`].
    pub async fn name_of(&self, key: AssetKey) -> AssetName {
        let name = self.read(move |tx| Ok(rules::name(tx, key).name));
        name.await.unwrap_or_else(|_| key.id.into())
    }

    /// Whether the inventory has any record that the ledger has lost.
    pub fn has_lost_records(&self) -> bool {
        self.inventory.has_lost()
    }

    /// The operation that is destroying a disk, if one is.
    pub async fn pending_destroy(&self, disk: AssetId) -> Result<Option<OperationKey>> {
        let mut queue = self.queue_of(disk).await?;
        queue.retain(|intent| matches!(intent.work, Work::Delete(_) | Work::Leftover(_)));
        Ok(queue.pop().and_then(|intent| intent.operation))
    }

    /// The publish operations of a publication that have not finished, each with its holder.
    pub async fn pending_publishes(
        &self,
        of: &Publication,
    ) -> Result<Vec<(HolderName, OperationId)>> {
        let mut queue = self.queue_of(of.disk.id).await?;
        queue.retain(|intent| intent.pinned_to.as_ref() == Some(&of.member));
        let publish = |intent: Intent| match intent.work {
            Work::Publish(publish) => Some((publish.holder, intent.operation?.id)),
            _ => None,
        };
        Ok(queue.into_iter().filter_map(publish).collect())
    }

    async fn queue_of(&self, disk: AssetId) -> Result<Vec<Intent>> {
        self.read(move |tx| rules::queue::of(tx, disk)).await
    }

    pub async fn publications_here(&self) -> Result<Vec<Publication>> {
        let prefix = self.member().prefix();
        self.read(move |tx| tx.all(Publication::BY_MEMBER, &prefix))
            .await
    }

    pub async fn remove_annotations(
        &self,
        disk: AssetRef,
        keys: &'static [&'static str],
    ) -> Result<()> {
        let record = disk.clone();
        self.transact(move |tx, env| rules::remove_annotations(tx, env, &disk, keys))
            .await?;
        self.inventory.changed(record);
        Ok(())
    }
}

impl DiskView {
    /// The disk if it is ready, or else a refusal that says what it is.
    pub fn into_ready(self) -> Result<Asset> {
        rules::ready(&self.disk)?;
        Ok(self.disk)
    }
}
