//! Listing what is on record. A filter applies to one page, so every call is bounded.

use super::LeftoverView;
use crate::{
    engine::Engine,
    model::{
        Asset, AssetKind, AssetName, AssetRef, Framework, Intent, KEY, KeyPart, Member, MemberName,
        MemberState, Page, Paging, Publication, Read, Result,
    },
    rules,
};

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
    /// The group that it is part of.
    pub group: Option<AssetName>,
    /// If it is a group.
    pub members: Vec<AssetName>,
}

impl Engine {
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
    let group = snapshot
        .group
        .map(|id| rules::asset(tx, id))
        .transpose()?
        .flatten();
    Ok(SnapshotView {
        group: group.map(|it| it.at.name),
        members: rules::group_members(tx, &snapshot)?
            .into_iter()
            .map(|it| it.at.name)
            .collect(),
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
