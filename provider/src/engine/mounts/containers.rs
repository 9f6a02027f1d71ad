//! What a front end that mounts disks for containers needs beyond operations and views.

use crate::{
    engine::{DiskView, Engine},
    model::{
        Asset, AssetId, AssetKey, AssetKind, AssetName, AssetRef, Intent, KeyPart, Publication,
        Read, Result,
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
        self.keeper.has_lost()
    }

    /// A disk's unfinished work.
    pub async fn lane_of(&self, disk: AssetId) -> Result<Vec<Intent>> {
        self.read(move |tx| tx.all(Intent::BY_QUEUE, &Intent::prefix(disk)))
            .await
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
        self.keeper.changed(record);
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
