//! Listing what is on record. A filter applies to one page, so every call is bounded.

use super::{DiskView, Engine, LeftoverView, Notice, OperationView};
use crate::{
    model::{
        Asset, AssetKind, AssetName, AssetRef, Finding, Framework, FrameworkName, Intent, KEY,
        KeyPart, Operation, Page, Paging, Read, Result,
    },
    rules,
};

/// Something for an operator to look at.
#[expect(clippy::large_enum_variant, reason = "short-lived")]
pub enum Problem {
    /// With the record that it is about, if any.
    Finding(Option<AssetRef>, Finding),
    Notice(Notice),
    Leftover(LeftoverView),
}

impl Problem {
    pub(super) fn found(tx: &impl Read, finding: Finding) -> Self {
        let asset = finding.difference.asset().map(|it| rules::name(tx, it));
        Self::Finding(asset, finding)
    }
}

pub struct SnapshotView {
    pub snapshot: Asset,
    pub source: Option<AssetRef>,
    /// The disk that now has the name of the snapshot's source.
    pub namesake: Option<AssetRef>,
}

/// No finding's key starts with this, so it can mark the pages that hold leftovers.
const LEFTOVER_PAGES: &str = "/";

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
            let (index, prefix) = framework
                .map_or((Operation::BY_RECENCY, String::new()), |name| {
                    (KEY, name.prefix())
                });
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
                .filter_map(|disk| wanted(&disk).then(|| held(tx, disk)).transpose())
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
                .filter_map(|asset| wanted(&asset).then(|| taken(tx, asset)).transpose())
        })
        .await
    }

    /// From the ledger alone.
    pub async fn disk(&self, name: AssetName) -> Result<DiskView> {
        self.read(move |tx| held(tx, rules::named(tx, AssetKind::Disk, &name)?))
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

    /// The notices, the stored findings, and then the leftovers.
    pub async fn problems(&self, paging: Paging) -> Result<Page<Problem>> {
        if let Some(after) = paging
            .after
            .as_deref()
            .and_then(|after| after.strip_prefix(LEFTOVER_PAGES))
        {
            let Page { items, next } = self
                .leftovers(Paging {
                    after: Some(after.to_owned()),
                    ..paging
                })
                .await?;
            let next = next.map(|next| format!("{LEFTOVER_PAGES}{next}"));
            return Ok(Page {
                items: items.into_iter().map(Problem::Leftover).collect(),
                next,
            });
        }
        let notices = match paging.after {
            None => self.notices().await?,
            Some(_) => Vec::new(),
        };
        // A plugin that is removed, or on another node, cannot be repaired from here.
        let setup = self.setup();
        let is_here = move |finding: &Finding| {
            setup
                .plugins
                .values()
                .any(|hosted| hosted.site == finding.object.site)
        };
        let stored = self.read(move |tx| {
            tx.page::<Finding>(paging.range(KEY, ""))?
                .filter_map(|it| Ok(is_here(&it).then(|| Problem::found(tx, it))))
        });
        let Page { items, next } = stored.await?;
        Ok(Page {
            items: (notices.into_iter().map(Problem::Notice).chain(items)).collect(),
            next: next.or(Some(LEFTOVER_PAGES.into())),
        })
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

fn taken(tx: &impl Read, snapshot: Asset) -> Result<SnapshotView> {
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

fn held(tx: &impl Read, disk: Asset) -> Result<DiskView> {
    Ok(DiskView {
        source: rules::source(tx, &disk),
        publications: rules::publications(tx, disk.at.id)?,
        disk,
    })
}
