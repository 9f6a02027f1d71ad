//! Listing what is on record. A filter applies to one page, so every call is bounded.

use uuid::Uuid;

use super::{LeftoverView, OperationView};
use crate::{
    engine::Engine,
    model::{
        Asset, AssetKind, AssetName, AssetRef, Framework, FrameworkName, Intent, KEY, KeyPart,
        Member, MemberName, MemberState, Operation, OperationKey, Page, Paging, Publication, Range,
        Read, Reason, Result, refuse,
    },
    rules,
};

/// No operation's place in the index starts with this.
const BACKGROUND_PAGES: &str = "/";
const SHORTEST_ID: usize = 6;

pub struct DiskView {
    pub disk: Asset,
    pub source: Option<AssetRef>,
    pub publications: Vec<Publication>,
    /// Those of their members that are not active, so that nobody knows how the mounts are.
    pub absent: Vec<MemberName>,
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

    /// The pending operations, newest first, and then the pending work that nobody asked for.
    pub async fn pending(
        &self,
        paging: Paging,
        wanted: impl Fn(&Operation) -> bool + Send + 'static,
    ) -> Result<Page<OperationView>> {
        let Some(after) = paging
            .after
            .as_deref()
            .and_then(|it| it.strip_prefix(BACKGROUND_PAGES))
        else {
            let page = self.operations(None, paging, wanted).await?;
            return Ok(Page {
                next: page.next.or(Some(BACKGROUND_PAGES.into())),
                ..page
            });
        };
        let (viewer, paging) = (
            self.viewer(),
            Paging {
                after: Some(after.to_owned()),
                ..paging
            },
        );
        let page = self.read(move |tx| {
            tx.page::<Intent>(paging.range(KEY, ""))?
                .filter_map(|intent| {
                    let is_background = intent.operation.is_none() && intent.is_pending();
                    let view = is_background
                        .then(|| viewer.background(tx, &intent))
                        .transpose()?;
                    Ok(view.filter(|it| wanted(&it.operation)))
                })
        });
        let page = page.await?;
        Ok(Page {
            next: page.next.map(|next| format!("{BACKGROUND_PAGES}{next}")),
            ..page
        })
    }

    /// The operation whose generated id starts like this, unless one has just this id.
    /// An id that a caller chose is never guessed at: `create-1` is not short for `create-10`.
    pub async fn complete_id(&self, key: OperationKey) -> Result<OperationKey> {
        self.read(move |tx| {
            if key.id.as_str().len() < SHORTEST_ID || rules::by_id(tx, &key)?.is_some() {
                return Ok(key);
            }
            let found = tx
                .page::<Operation>(Range::of(KEY, &key.key()).limit(SHORTEST_ID))?
                .items;
            let keys = found.into_iter().map(|it| it.key);
            let mut keys = Vec::from_iter(keys.filter(|it| it.id.as_str().parse::<Uuid>().is_ok()));
            if keys.len() > 1 {
                refuse!(
                    Reason::InvalidArgument,
                    "several ids start with {}; give more of the one that you mean: {}",
                    key.id,
                    rules::listed(&keys)
                );
            }
            Ok(keys.pop().unwrap_or(key))
        })
        .await
    }

    pub async fn snapshot(&self, name: AssetName) -> Result<SnapshotView> {
        self.read(move |tx| snapshot_view(tx, rules::named(tx, AssetKind::Snapshot, &name)?))
            .await
    }

    /// Oldest first. This reads every snapshot.
    pub async fn snapshots_of(&self, disk: &Asset) -> Result<Vec<AssetName>> {
        let disk = disk.at.key();
        self.read(move |tx| {
            let mut found = Vec::new();
            tx.each(
                Asset::BY_NAME,
                &AssetKind::Snapshot.prefix(),
                |it: Asset| {
                    found.extend((it.source == Some(disk)).then_some((it.created_at, it.at.name)));
                    Ok(())
                },
            )?;
            found.sort();
            Ok(found.into_iter().map(|it| it.1).collect())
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
    let (publications, mut absent) = (rules::publications(tx, disk.at.id)?, Vec::new());
    for it in &publications {
        let member = tx.get::<Member>(it.member.as_str())?;
        absent.extend(
            member
                .filter(|it| it.state != MemberState::Active)
                .map(|it| it.name),
        );
    }
    Ok(DiskView {
        source: rules::source(tx, &disk),
        publications,
        absent,
        disk,
    })
}
