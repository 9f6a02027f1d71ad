//! Listing what is on record. A filter applies to one page, so every call is bounded.

use super::{LeftoverView, OperationView};
use crate::{
    engine::Engine,
    model::{
        Asset, AssetKind, AssetName, AssetRef, Framework, FrameworkName, Intent, KEY, KeyPart,
        Operation, Page, Paging, Publication, Read, Result,
    },
    rules,
};

pub struct DiskView {
    pub disk: Asset,
    pub source: Option<AssetRef>,
    pub publications: Vec<Publication>,
}

pub struct SnapshotView {
    pub snapshot: Asset,
    pub source: Option<AssetRef>,
    /// The disk that now has the name of the snapshot's source.
    pub namesake: Option<AssetRef>,
}

impl Engine {
    /// Newest first, or by id within one framework.
    pub async fn operations(
        &self,
        framework: Option<FrameworkName>,
        paging: Paging,
        wanted: impl Fn(&Operation) -> bool + Send + 'static,
    ) -> Result<Page<OperationView>> {
        let viewer = self.viewer();
        self.read(move |tx| {
            let (index, prefix) = match framework {
                Some(name) => (KEY, name.prefix()),
                None => (Operation::BY_RECENCY, String::new()),
            };
            let page = tx.page::<Operation>(paging.range(index, &prefix))?;
            page.filter_map(|operation| {
                wanted(&operation)
                    .then(|| viewer.operation(tx, operation.into()))
                    .transpose()
            })
        })
        .await
    }

    pub async fn disks(
        &self,
        paging: Paging,
        wanted: impl Fn(&Asset) -> bool + Send + 'static,
    ) -> Result<Page<DiskView>> {
        self.read(move |tx| {
            assets(tx, AssetKind::Disk, &paging)?
                .filter_map(|disk| wanted(&disk).then(|| disk_view(tx, disk)).transpose())
        })
        .await
    }

    pub async fn snapshots(
        &self,
        paging: Paging,
        wanted: impl Fn(&Asset) -> bool + Send + 'static,
    ) -> Result<Page<SnapshotView>> {
        self.read(move |tx| {
            assets(tx, AssetKind::Snapshot, &paging)?
                .filter_map(|asset| wanted(&asset).then(|| snapshot_view(tx, asset)).transpose())
        })
        .await
    }

    /// From the ledger alone.
    pub async fn disk(&self, name: AssetName) -> Result<DiskView> {
        self.read(move |tx| disk_view(tx, rules::named(tx, AssetKind::Disk, &name)?))
            .await
    }

    pub async fn leftovers(&self, paging: Paging) -> Result<Page<LeftoverView>> {
        let viewer = self.viewer();
        self.read(move |tx| {
            tx.page::<Intent>(paging.range(KEY, ""))?
                .filter_map(|intent| viewer.leftover(tx, intent))
        })
        .await
    }

    /// Each with whether it has a subscription here.
    pub async fn frameworks(&self, paging: Paging) -> Result<Page<(Framework, bool)>> {
        let page = self
            .read(move |tx| tx.page::<Framework>(paging.range(KEY, "")))
            .await?;
        page.filter_map(|framework| {
            let subscribed = self.frameworks.is_watched(&framework.name);
            Ok(Some((framework, subscribed)))
        })
    }
}

fn assets(tx: &impl Read, kind: AssetKind, paging: &Paging) -> Result<Page<Asset>> {
    tx.page(paging.range(Asset::BY_NAME, &kind.prefix()))
}

fn snapshot_view(tx: &impl Read, snapshot: Asset) -> Result<SnapshotView> {
    let source = rules::source(tx, &snapshot);
    let named = (source.as_ref())
        .map(|disk| rules::by_name(tx, disk.kind, &disk.name))
        .transpose()?;
    Ok(SnapshotView {
        namesake: named.flatten().map(|disk| disk.at),
        source,
        snapshot,
    })
}

fn disk_view(tx: &impl Read, disk: Asset) -> Result<DiskView> {
    Ok(DiskView {
        source: rules::source(tx, &disk),
        publications: rules::publications(tx, disk.at.id)?,
        disk,
    })
}
