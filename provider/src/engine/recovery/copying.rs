//! Keeping the inventory in step with the ledger, without ever holding up a caller.
//!
//! What an operation has changed is copied as soon as it ends. A slow sweep of everything, at the
//! start and whenever signals may have been missed, finds the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep, timeout};

use super::LiveInventory;
use crate::{
    engine::Engine,
    ledger::{Lookup, RestoreCheck, SignalBatch, inventory::Change},
    model::{
        Asset, AssetRef, InventoryEntry, KEY, KeyPart, Operation, OperationKey, OperationState,
        Range, Read, Request, Result, Signal,
    },
    rules::{
        self,
        recovery::{self, RecordState},
        spellings::{self, Holders},
    },
    support::{backoff::doubling, sync::lock},
};

pub const PAGE: u32 = 250;
/// Past this, hints are dropped and a sweep makes up for them.
const MAX_HINTS: usize = 20_000;
/// It rests this many times as long as it works, so that changes which follow closely share a copy.
const REST: u32 = 8;
const LONGEST_REST: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_hours(6);
/// How long a stop waits for the last changes to be copied.
const LAST_COPY: Duration = Duration::from_secs(1);

/// A hint that a record may have changed.
#[derive(Clone)]
pub enum Hint {
    Ended(Arc<Operation>),
    /// Another member's.
    Operation(OperationKey),
    Record(AssetRef),
}

impl LiveInventory {
    fn queue(&self, hint: Hint) {
        let mut queue = lock(&self.hints);
        match queue.len() < MAX_HINTS {
            true => queue.push(hint),
            false => self.sweep_due.notify_one(),
        }
        self.has_hints.notify_one();
    }

    /// For a change that no operation made.
    pub fn changed(&self, record: AssetRef) {
        self.queue(Hint::Record(record));
    }

    /// Queues the records that a commit may have changed.
    pub fn listen(&self, batch: &SignalBatch) {
        let (SignalBatch::Ours(signals) | SignalBatch::Theirs(signals)) = batch else {
            self.sweep_due.notify_one();
            return self.unexplained_changed.notify_one();
        };
        for signal in signals {
            match signal {
                Signal::Ended(operation) => self.queue(Hint::Ended(operation.clone())),
                Signal::Operation(key) if matches!(batch, SignalBatch::Theirs(_)) => {
                    self.queue(Hint::Operation(key.clone()))
                }
                Signal::Plugin(_) => self.sweep_due.notify_one(),
                Signal::Members => self.unexplained_changed.notify_one(),
                _ => {}
            }
        }
    }

    pub(super) async fn give_up(&self, lost: Vec<InventoryEntry>) -> Result<()> {
        self.apply(lost.into_iter().map(Change::GivenUp).collect())
            .await
    }

    async fn apply(&self, changes: Vec<Change>) -> Result<()> {
        let (state_dir, member) = (self.state_dir.clone(), self.member.clone());
        let has_lost = self.with(move |inventory| {
            RestoreCheck::copy_mark(&state_dir, member.as_ref(), inventory.dir());
            inventory.apply(&changes)?;
            inventory.has_lost()
        });
        let has_lost = has_lost.await?;
        if self.has_lost.swap(has_lost, Relaxed) != has_lost {
            self.unexplained_changed.notify_one();
        }
        Ok(())
    }
}

impl Engine {
    /// Starts copying the records that [`LiveInventory::listen`] queues.
    pub(in crate::engine) async fn keep_inventory(self: &Arc<Self>) {
        self.import_notes().await;
        // What an old ledger lacks is the newest, so a create meets it even before the sweep.
        match self.compare_page(None).await {
            Ok(next) => self.inventory.is_compared.store(next.is_none(), Relaxed),
            Err(error) => tracing::warn!("{error}"),
        }
        self.spawn(self.clone().sweep_regularly());
        self.spawn(self.clone().follow_unexplained());
        let engine = self.clone();
        self.tasks.spawn(async move {
            let copying = engine.copy_continually();
            engine.stopping.run_until_cancelled(copying).await;
            let _ = timeout(LAST_COPY, engine.copy_queued()).await;
        });
    }

    async fn copy_continually(&self) {
        loop {
            self.inventory.has_hints.notified().await;
            let began = Instant::now();
            if self.copy_queued().await.is_err() {
                let turn = self.inventory.turn.lock().await;
                lock(&self.inventory.hints).clear();
                drop(turn);
                self.inventory.sweep_due.notify_one();
                sleep(LONGEST_REST).await;
            } else {
                rest(began).await;
            }
        }
    }

    /// A hint stays queued until its record is copied, so that a stop in the middle loses none.
    pub(super) async fn copy_queued(&self) -> Result<()> {
        let _turn = self.inventory.turn.lock().await;
        let mut left = lock(&self.inventory.hints).len();
        while left > 0 {
            let count = left.min(PAGE as usize);
            let hints = Vec::from_iter(lock(&self.inventory.hints).iter().take(count).cloned());
            self.copy(hints).await?;
            lock(&self.inventory.hints).drain(..count);
            left -= count;
        }
        Ok(())
    }

    async fn copy(&self, hints: Vec<Hint>) -> Result<()> {
        let read = self.read(move |tx| {
            let (mut ended, mut records) = (BTreeMap::new(), BTreeMap::new());
            let theirs = hints.iter().filter_map(|hint| match hint {
                Hint::Operation(key) => Some(key.key()),
                Hint::Ended(_) | Hint::Record(_) => None,
            });
            tx.read_ahead(
                BTreeSet::from_iter(theirs)
                    .into_iter()
                    .map(Lookup::of::<Operation>),
            )?;
            for hint in hints {
                match hint {
                    Hint::Ended(operation) => drop(ended.insert(operation.key.key(), operation)),
                    Hint::Operation(key) if ended.contains_key(&key.key()) => {}
                    Hint::Operation(key) => {
                        let found = tx
                            .get::<Operation>(&key.key())?
                            .filter(|it| !it.is_pending());
                        ended.extend(found.map(|it| (key.key(), Arc::new(it))));
                    }
                    Hint::Record(at) => drop(records.insert(at.id, at)),
                }
            }
            let subjects = ended.values().flat_map(|it| it.records().cloned());
            records.extend(subjects.map(|at| (at.id, at)));
            tx.read_ahead(records.keys().map(|id| Lookup::of::<Asset>(id.key())))?;
            let (mut changes, restored_at) = (Vec::new(), rules::restored_at(tx)?);
            for at in records.into_values() {
                let Some(asset) = rules::asset(tx, at.id)? else {
                    changes.push(Change::Ended(at.id));
                    continue;
                };
                let entry = match ended.get(&asset.created_by.key()) {
                    Some(origin) => InventoryEntry::new(asset, origin.request.clone(), restored_at),
                    None => rules::entry(tx, asset)?,
                };
                changes.extend(entry.map(Change::Recorded));
            }
            Ok((changes, ended))
        });
        let (mut changes, ended) = read.await?;
        let is_meant = |it: &&Arc<Operation>| {
            use Request::*;
            it.state == OperationState::Finished
                && matches!(
                    it.request,
                    Some(
                        UnprotectDisk { .. }
                            | UnprotectSnapshot { .. }
                            | DestroyDisk { .. }
                            | RenameDisk { .. }
                            | RenameSnapshot { .. }
                            | CommitDraft { .. }
                    )
                )
        };
        let meant = ended.values().filter(is_meant).flat_map(|it| it.records());
        let meant: BTreeSet<_> = meant.map(|it| it.id).collect();
        // Only an operator's word overrides an entry that is ahead of its record.
        let kept = self.inventory.with(move |inventory| {
            for change in &mut changes {
                if let Change::Recorded(now) = change
                    && now.restored_at.is_some()
                    && !meant.contains(&now.asset.at.id)
                    && let Some(was) = inventory.get(now.asset.at.id)?
                    && was.is_ahead_of(&now.asset, now.restored_at)
                {
                    *change = Change::Lost(was);
                }
            }
            Ok(changes)
        });
        self.inventory.apply(kept.await?).await?;
        if self.inventory.has_lost() {
            for operation in ended.values() {
                self.resolve_lost(operation).await?;
            }
        }
        Ok(())
    }

    /// A lost volume that an operator has adopted or ignored is lost no more.
    async fn resolve_lost(&self, operation: &Operation) -> Result<()> {
        let (site, id) = (operation.site.clone(), operation.backend_id.clone());
        let (Some(request), Some(site), Some(id)) = (&operation.request, site, id) else {
            return Ok(());
        };
        let resolves = matches!(
            request,
            Request::AdoptDisk(_) | Request::AdoptSnapshot(_) | Request::IgnoreUntracked(_)
        );
        if !resolves || operation.state != OperationState::Finished {
            return Ok(());
        }
        let naming = self.read(move |tx| spellings::naming(tx, &site)).await?;
        let lost = self.inventory.with(move |it| match naming.0 {
            Some(_) => it.lost_where(|other| naming.is_same(&id, other)),
            None => it.lost_with(&id),
        });
        let mut lost = lost.await?;
        let Request::IgnoreUntracked(ignored) = request else {
            return self.compare(lost).await;
        };
        let plugin = operation.site.as_ref().map(|site| &site.plugin);
        lost.retain(|it| it.asset.at.kind == ignored.kind && Some(&it.asset.site.plugin) == plugin);
        self.inventory.give_up(lost).await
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
            let _ = timeout(SWEEP_INTERVAL, self.inventory.sweep_due.notified()).await;
        }
    }

    async fn sweep(&self) -> Result<()> {
        let has_gone = self.inventory.with(|it| Ok(!it.path().exists()));
        if has_gone.await? {
            self.inventory.file.lock().await.take();
        }
        self.compare_all(false).await?;
        let mut after = None;
        loop {
            let began = Instant::now();
            after = self.copy_page(after).await?;
            if after.is_none() {
                return self.inventory.with(|it| it.set_whole()).await;
            }
            rest(began).await;
        }
    }

    /// Copies the records that the inventory lacks. A damaged one does not hide the others.
    async fn copy_page(&self, after: Option<String>) -> Result<Option<String>> {
        let _turn = self.inventory.turn.lock().await;
        let limit = PAGE as usize;
        let read = self.read(move |tx| {
            tx.scan_each::<Asset>(Range::of(KEY, "").after(after.as_deref()).limit(limit))
        });
        let rows = read.await?;
        let next = rows.get(limit - 1).map(|(key, _)| key.clone());
        let lacking = self.inventory.with(move |inventory| {
            let mut lacking = Vec::new();
            for asset in rows.into_iter().filter_map(|row| row.1.ok()) {
                if !inventory.has(asset.at.id)? {
                    lacking.push(Hint::Record(asset.at));
                }
            }
            Ok(lacking)
        });
        self.copy(lacking.await?).await?;
        Ok(next)
    }

    /// Compares every entry with the ledger.
    pub(super) async fn compare_all(&self, is_awaited: bool) -> Result<()> {
        let mut before = None;
        loop {
            let began = Instant::now();
            before = self.compare_page(before).await?;
            if before.is_none() {
                self.inventory.is_compared.store(true, Relaxed);
                self.inventory.unexplained_changed.notify_one();
                return Ok(());
            }
            if !is_awaited && !self.inventory.has_lost() {
                rest(began).await;
            }
        }
    }

    async fn compare_page(&self, before: Option<String>) -> Result<Option<String>> {
        let _turn = self.inventory.turn.lock().await;
        let page = self.inventory.page(false, before, PAGE).await?;
        self.compare(page.items).await?;
        Ok(page.next)
    }

    /// Takes in what only the note beside a stray mount still knows.
    pub(super) async fn import_notes(&self) {
        if let Err(error) = self.try_import_notes().await {
            tracing::warn!("cannot read the notes beside stray mounts: {error}");
        }
    }

    async fn try_import_notes(&self) -> Result<()> {
        let mut entries = self.entries_of_strays().await?;
        if entries.is_empty() {
            return Ok(());
        }
        let _turn = self.inventory.turn.lock().await;
        let lacking = self.inventory.with(move |inventory| {
            entries.retain(|it| inventory.has(it.asset.at.id).is_ok_and(|has| !has));
            Ok(entries)
        });
        self.compare(lacking.await?).await
    }

    /// The caller has the turn.
    pub(super) async fn compare(&self, entries: Vec<InventoryEntry>) -> Result<()> {
        let (config, me) = (self.config(), self.member());
        let changes = self.read(move |tx| {
            let (afresh_at, mut holders) = (recovery::afresh_at(tx)?, Holders::default());
            let change = |entry: InventoryEntry| {
                // An entry whose record is damaged stays as it is.
                match recovery::record_state(tx, &config.catalog, &me, &mut holders, &entry).ok()? {
                    RecordState::Recorded(now) => {
                        Some(Change::Recorded(now.map_or(entry, |now| *now)))
                    }
                    RecordState::Ended => Some(Change::Ended(entry.asset.at.id)),
                    RecordState::Lost if Some(entry.asset.created_at) <= afresh_at => {
                        Some(Change::GivenUp(entry))
                    }
                    RecordState::Lost | RecordState::Behind => Some(Change::Lost(entry)),
                }
            };
            let changes = entries.into_iter().filter_map(change).collect();
            // A failure of the whole ledger must not pass for damage to single records.
            recovery::unexplained(tx).map(|_| changes)
        });
        self.inventory.apply(changes.await?).await
    }
}

async fn rest(began: Instant) {
    sleep((began.elapsed() * REST).min(LONGEST_REST)).await;
}
