//! Which volumes there are when the ledger cannot say: the inventory's, and those that we
//! have recently reported, which it may not have yet.

use std::{
    collections::{BTreeMap, VecDeque},
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{task::spawn_blocking, time::timeout};

use super::volumes::is_visible;
use crate::{
    config::Config,
    ledger::inventory::{self, Inventory},
    model::{Asset, AssetKind, AssetName, AssetState, InventoryEntry, MemberName},
    support::sync::lock,
};

const MAX_RECENTLY_SEEN: usize = 1024;
const PAGE: u32 = 250;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

pub enum Known {
    /// With its record, unless only its name is known.
    Volume(Option<Box<Asset>>),
    Absent,
    /// There is no whole inventory to go by.
    Unknown,
}

pub struct LastKnown {
    dirs: Arc<[PathBuf]>,
    me: MemberName,
    /// Oldest first.
    recently_seen: Mutex<VecDeque<AssetName>>,
    /// So that a hung file system costs one thread.
    reading: Arc<tokio::sync::Mutex<()>>,
}

impl LastKnown {
    pub fn new(config: &Config) -> Self {
        let cluster = config.cluster.as_ref();
        Self {
            dirs: config.inventory_dirs.as_slice().into(),
            me: cluster.map_or_else(MemberName::standalone, |it| it.member.clone()),
            recently_seen: Mutex::default(),
            reading: Arc::default(),
        }
    }

    pub fn note(&self, name: &AssetName) {
        let mut recently_seen = lock(&self.recently_seen);
        recently_seen.retain(|it| it != name);
        if recently_seen.len() == MAX_RECENTLY_SEEN {
            recently_seen.pop_front();
        }
        recently_seen.push_back(name.clone());
    }

    pub fn forget(&self, name: &AssetName) {
        lock(&self.recently_seen).retain(|it| it != name);
    }

    pub async fn one(&self, name: &AssetName) -> Known {
        let (wanted, me) = (name.clone(), self.me.clone());
        let read = self.read(move |inventory| {
            let entry = inventory.named(AssetKind::Disk, &wanted)?;
            Ok((entry.and_then(|it| volume(it, &me)), inventory.is_whole()?))
        });
        match read.await {
            Some((Some(disk), _)) => Known::Volume(Some(disk.into())),
            _ if lock(&self.recently_seen).contains(name) => Known::Volume(None),
            Some((None, true)) => Known::Absent,
            Some((None, false)) | None => Known::Unknown,
        }
    }

    /// `None` if nothing is known. A part is better than none, since Podman forgets
    /// every volume after a List that fails.
    pub async fn all(
        &self,
        show: fn(&AssetName, Option<&Asset>) -> String,
    ) -> Option<BTreeMap<AssetName, String>> {
        let read = self.each(false, show).await;
        let (mut all, is_whole) = read.unwrap_or_default();
        for name in lock(&self.recently_seen).iter() {
            all.entry(name.clone()).or_insert_with(|| show(name, None));
        }
        (is_whole || !all.is_empty()).then_some(all)
    }

    pub async fn lost(&self, name: &AssetName) -> Option<Asset> {
        let name = name.clone();
        let read = self.read(move |it| it.lost_named(AssetKind::Disk, &name));
        volume(read.await??, &self.me)
    }

    pub async fn all_lost(
        &self,
        show: fn(&AssetName, Option<&Asset>) -> String,
    ) -> BTreeMap<AssetName, String> {
        self.each(true, show).await.unwrap_or_default().0
    }

    /// With whether the inventory is whole.
    async fn each(
        &self,
        only_lost: bool,
        show: fn(&AssetName, Option<&Asset>) -> String,
    ) -> Option<(BTreeMap<AssetName, String>, bool)> {
        let me = self.me.clone();
        self.read(move |inventory| {
            let (mut shown, mut before) = (BTreeMap::new(), None);
            loop {
                let page = inventory.page(only_lost, before.as_deref(), PAGE)?;
                for disk in page.items.into_iter().filter_map(|it| volume(it, &me)) {
                    let name = &disk.at.name;
                    (shown.entry(name.clone())).or_insert_with(|| show(name, Some(&disk)));
                }
                before = page.next;
                if before.is_none() {
                    return Ok((shown, inventory.is_whole()?));
                }
            }
        })
        .await
    }

    /// Uses a connection of its own, since there may be no engine. Only the engine reports damage.
    async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Inventory) -> inventory::Result<T> + Send + 'static,
    ) -> Option<T> {
        let dirs = self.dirs.clone();
        let read = async {
            let alone = self.reading.clone().lock_owned().await;
            spawn_blocking(move || {
                let _alone = alone;
                query(&Inventory::peek(&dirs).ok()??).ok()
            })
            .await
        };
        timeout(READ_TIMEOUT, read).await.ok()?.ok()?
    }
}

fn volume(entry: InventoryEntry, me: &MemberName) -> Option<Asset> {
    Some(entry.asset).filter(|it| {
        it.at.kind == AssetKind::Disk && it.state != AssetState::Destroying && is_visible(it, me)
    })
}
