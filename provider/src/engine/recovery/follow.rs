//! Keeping the inventory in step with the ledger, without ever holding up a caller.
//!
//! What an operation has changed is copied as soon as it ends. A slow sweep of everything, at the
//! start and whenever news may have been missed, finds the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};

use super::Keeper;
use crate::{
    engine::Engine,
    ledger::{News, Witness, inventory::Change},
    model::{
        Asset, AssetRef, InventoryEntry, KEY, Operation, OperationKey, OperationState, Range, Read,
        Request, Result, Signal,
    },
    rules::{
        self,
        recovery::{self, Fate},
        spellings::{self, Holders},
    },
    support::{backoff::doubling, sync::lock},
};

pub const PAGE: u32 = 250;
/// Past this, news is dropped and a sweep makes up for it.
const MAX_HEARD: usize = 20_000;
/// While there is more to do, it rests this many times as long as it works.
const REST: u32 = 8;
const LONGEST_REST: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_hours(6);
/// How long a stop waits for the last changes to be copied.
const LAST_COPY: Duration = Duration::from_secs(1);

/// A hint that a record may have changed.
#[derive(Clone)]
pub enum Heard {
    Ended(Arc<Operation>),
    /// Another member's.
    Operation(OperationKey),
    Record(AssetRef),
}

impl Keeper {
    fn hear(&self, heard: Heard) {
        let mut queue = lock(&self.heard);
        match queue.len() < MAX_HEARD {
            true => queue.push(heard),
            false => self.sweep_due.notify_one(),
        }
        self.has_heard.notify_one();
    }

    /// For a change that no operation made.
    pub fn changed(&self, record: AssetRef) {
        self.hear(Heard::Record(record));
    }

    pub(in crate::engine) fn listen(&self, news: &News) {
        let (News::Ours(signals) | News::Theirs(signals)) = news else {
            self.sweep_due.notify_one();
            return self.remains_changed.notify_one();
        };
        for signal in signals {
            match signal {
                Signal::Ended(operation) => self.hear(Heard::Ended(operation.clone())),
                Signal::Operation(key) if matches!(news, News::Theirs(_)) => {
                    self.hear(Heard::Operation(key.clone()))
                }
                Signal::Plugin(_) => self.sweep_due.notify_one(),
                Signal::Members => self.remains_changed.notify_one(),
                _ => {}
            }
        }
    }

    pub(super) async fn apply(&self, changes: Vec<Change>) -> Result<()> {
        let (state_dir, member) = (self.state_dir.clone(), self.member.clone());
        let has_lost = self.with(move |inventory| {
            Witness::copy_mark(&state_dir, member.as_ref(), inventory.dir());
            inventory.apply(&changes)?;
            inventory.has_lost()
        });
        let has_lost = has_lost.await?;
        if self.has_lost.swap(has_lost, Relaxed) != has_lost {
            self.remains_changed.notify_one();
        }
        Ok(())
    }
}

impl Engine {
    /// Starts copying whatever [`Keeper::listen`] hears of.
    pub(in crate::engine) async fn keep_inventory(self: &Arc<Self>) {
        if let Err(error) = self.import_notes().await {
            tracing::warn!("cannot read the notes beside stray mounts: {error}");
        }
        // What an old ledger lacks is the newest, so a create meets it even before the sweep.
        match self.sort_page(None).await {
            Ok(next) => self.keeper.is_sorted.store(next.is_none(), Relaxed),
            Err(error) => tracing::warn!("{error}"),
        }
        self.spawn(self.clone().sweep_regularly());
        self.spawn(self.clone().follow_remains());
        let engine = self.clone();
        self.tasks.spawn(async move {
            engine
                .stopping
                .run_until_cancelled(engine.copy_as_heard())
                .await;
            let _ = timeout(LAST_COPY, engine.copy_heard()).await;
        });
    }

    async fn copy_as_heard(&self) {
        loop {
            self.keeper.has_heard.notified().await;
            let began = Instant::now();
            if self.copy_heard().await.is_err() {
                let turn = self.keeper.turn.lock().await;
                lock(&self.keeper.heard).clear();
                drop(turn);
                self.keeper.sweep_due.notify_one();
                sleep(LONGEST_REST).await;
            } else if !lock(&self.keeper.heard).is_empty() {
                rest(began).await;
            }
        }
    }

    /// The news stays queued until it is copied, so that a stop in the middle loses none.
    pub(super) async fn copy_heard(&self) -> Result<()> {
        let _turn = self.keeper.turn.lock().await;
        let mut left = lock(&self.keeper.heard).len();
        while left > 0 {
            let count = left.min(PAGE as usize);
            let heard = lock(&self.keeper.heard)
                .iter()
                .take(count)
                .cloned()
                .collect();
            self.copy(heard).await?;
            lock(&self.keeper.heard).drain(..count);
            left -= count;
        }
        Ok(())
    }

    async fn copy(&self, heard: Vec<Heard>) -> Result<()> {
        let read = self.read(move |tx| {
            let (mut ended, mut records) = (BTreeMap::new(), BTreeMap::new());
            for heard in heard {
                match heard {
                    Heard::Ended(operation) => drop(ended.insert(operation.key.key(), operation)),
                    Heard::Operation(key) if ended.contains_key(&key.key()) => {}
                    Heard::Operation(key) => {
                        let found = tx
                            .get::<Operation>(&key.key())?
                            .filter(|it| !it.is_pending());
                        ended.extend(found.map(|it| (key.key(), Arc::new(it))));
                    }
                    Heard::Record(at) => drop(records.insert(at.id, at)),
                }
            }
            let subjects = ended.values().filter_map(|it| it.asset.clone());
            records.extend(subjects.map(|at| (at.id, at)));
            let (mut changes, restored_at) = (Vec::new(), rules::restored_at(tx)?);
            for at in records.into_values() {
                let Some(asset) = rules::asset(tx, at.id)? else {
                    changes.push(Change::Ended(at.id));
                    continue;
                };
                let entry = match ended.get(&asset.created_by.key()) {
                    Some(origin) => InventoryEntry::new(asset, origin.request.clone(), restored_at),
                    None => recovery::entry(tx, asset)?,
                };
                changes.extend(entry.map(Change::Recorded));
            }
            Ok((changes, ended))
        });
        let (mut changes, ended) = read.await?;
        let is_unprotect =
            |it: &&Arc<Operation>| matches!(it.request, Some(Request::UnprotectDisk { .. }));
        let unprotected = ended.values().filter(is_unprotect);
        let unprotected: BTreeSet<_> = unprotected
            .filter_map(|it| Some(it.asset.as_ref()?.id))
            .collect();
        // Only an operator's word overrides an entry that is ahead of its record.
        let kept = self.keeper.with(move |inventory| {
            for change in &mut changes {
                if let Change::Recorded(now) = change
                    && now.restored_at.is_some()
                    && !unprotected.contains(&now.asset.at.id)
                    && let Some(was) = inventory.get(now.asset.at.id)?
                    && was.is_ahead_of(&now.asset, now.restored_at)
                {
                    *change = Change::Lost(was);
                }
            }
            Ok(changes)
        });
        self.keeper.apply(kept.await?).await?;
        if self.keeper.has_lost.load(Relaxed) {
            for operation in ended.values() {
                self.settle_by_hand(operation).await?;
            }
        }
        Ok(())
    }

    /// A lost volume that an operator has adopted or ignored is lost no more.
    async fn settle_by_hand(&self, operation: &Operation) -> Result<()> {
        let (Some(request), Some(site), Some(id), OperationState::Finished) = (
            &operation.request,
            operation.site.clone(),
            operation.backend_id.clone(),
            operation.state,
        ) else {
            return Ok(());
        };
        if !matches!(
            request,
            Request::AdoptDisk(_) | Request::AdoptSnapshot(_) | Request::IgnoreUntracked(_)
        ) {
            return Ok(());
        }
        let naming = self.read(move |tx| spellings::naming(tx, &site)).await?;
        let lost = self.keeper.with(move |it| match naming.0 {
            Some(_) => it.lost_where(|other| naming.is_same(&id, other)),
            None => it.lost_with(&id),
        });
        let mut lost = lost.await?;
        let Request::IgnoreUntracked(ignored) = request else {
            return self.sort(lost).await;
        };
        let plugin = operation.site.as_ref().map(|site| &site.plugin);
        lost.retain(|it| it.asset.at.kind == ignored.kind && Some(&it.asset.site.plugin) == plugin);
        self.keeper
            .apply(lost.into_iter().map(Change::GivenUp).collect())
            .await
    }

    async fn sweep_regularly(self: Arc<Self>) {
        loop {
            for pause in doubling(Duration::from_millis(200), Duration::from_mins(5)) {
                self.guard.held().await;
                match self.sweep().await {
                    Ok(()) => break,
                    Err(error) => tracing::warn!("the inventory is behind the ledger: {error}"),
                }
                sleep(pause).await;
            }
            let _ = timeout(SWEEP_INTERVAL, self.keeper.sweep_due.notified()).await;
        }
    }

    async fn sweep(&self) -> Result<()> {
        let has_gone = self.keeper.with(|it| Ok(!it.path().exists()));
        if has_gone.await? {
            self.keeper.inventory.lock().await.take();
        }
        self.sort_all(false).await?;
        let mut after = None;
        loop {
            let began = Instant::now();
            after = self.copy_page(after).await?;
            if after.is_none() {
                return self.keeper.with(|it| it.set_whole()).await;
            }
            rest(began).await;
        }
    }

    /// Copies the records that the inventory lacks. A damaged one does not hide the others.
    async fn copy_page(&self, after: Option<String>) -> Result<Option<String>> {
        let _turn = self.keeper.turn.lock().await;
        let read = self.read(move |tx| {
            let range = Range::of(KEY, "")
                .after(after.as_deref())
                .limit(PAGE as usize);
            tx.scan_each::<Asset>(range)
        });
        let rows = read.await?;
        let next = rows
            .last()
            .filter(|_| rows.len() == PAGE as usize)
            .map(|row| row.0.clone());
        let lacking = self.keeper.with(move |inventory| {
            let mut lacking = Vec::new();
            for asset in rows.into_iter().filter_map(|row| row.1.ok()) {
                if !inventory.has(asset.at.id)? {
                    lacking.push(Heard::Record(asset.at));
                }
            }
            Ok(lacking)
        });
        self.copy(lacking.await?).await?;
        Ok(next)
    }

    /// Compares every entry with the ledger.
    pub(super) async fn sort_all(&self, is_awaited: bool) -> Result<()> {
        let mut before = None;
        loop {
            let began = Instant::now();
            before = self.sort_page(before).await?;
            if before.is_none() {
                self.keeper.is_sorted.store(true, Relaxed);
                self.keeper.remains_changed.notify_one();
                return Ok(());
            }
            if !is_awaited && !self.keeper.has_lost.load(Relaxed) {
                rest(began).await;
            }
        }
    }

    async fn sort_page(&self, before: Option<String>) -> Result<Option<String>> {
        let _turn = self.keeper.turn.lock().await;
        let page = self
            .keeper
            .with(move |it| it.page(false, before.as_deref(), PAGE));
        let page = page.await?;
        self.sort(page.items).await?;
        Ok(page.next)
    }

    /// Takes in what only the note beside a stray mount still knows.
    pub(super) async fn import_notes(&self) -> Result<()> {
        let mut entries = self.entries_of_strays().await?;
        if entries.is_empty() {
            return Ok(());
        }
        let _turn = self.keeper.turn.lock().await;
        let lacking = self.keeper.with(move |inventory| {
            entries.retain(|it| inventory.has(it.asset.at.id).is_ok_and(|has| !has));
            Ok(entries)
        });
        self.sort(lacking.await?).await
    }

    /// The caller has the turn.
    pub(super) async fn sort(&self, entries: Vec<InventoryEntry>) -> Result<()> {
        let (config, me) = (self.config(), self.member());
        let changes = self.read(move |tx| {
            let (afresh_at, mut holders) = (recovery::afresh_at(tx)?, Holders::default());
            let change = |entry: InventoryEntry| {
                // An entry whose record is damaged stays as it is.
                match recovery::fate(tx, &config.catalog, &me, &mut holders, &entry).ok()? {
                    Fate::Recorded(now) => Some(Change::Recorded(now.map_or(entry, |now| *now))),
                    Fate::Ended => Some(Change::Ended(entry.asset.at.id)),
                    Fate::Lost if Some(entry.asset.created_at) <= afresh_at => {
                        Some(Change::GivenUp(entry))
                    }
                    Fate::Lost | Fate::Behind => Some(Change::Lost(entry)),
                }
            };
            let changes = entries.into_iter().filter_map(change).collect();
            // A failure of the whole ledger must not pass for damage to single records.
            recovery::remains(tx).map(|_| changes)
        });
        self.keeper.apply(changes.await?).await
    }
}

async fn rest(began: Instant) {
    sleep((began.elapsed() * REST).min(LONGEST_REST)).await;
}
