//! Holding back whatever would make a loss worse, until an operator has recovered from it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{LiveInventory, copying::PAGE};
use crate::{
    engine::{Engine, Notice, Problem, is_lost},
    model::{
        Asset, AssetKind, AssetRef, BackendId, Difference, Finding, MemberName, Naming, Object,
        PluginName, Read, Reason, Request, Result, Signs, Submission, Unexplained, refuse,
    },
    rules::{
        self,
        recovery::{self, RecordState},
        spellings::Holders,
    },
    support::sync::lock,
};

/// Why an untracked volume is a matter for `diskward recover`.
pub enum Advice {
    /// The inventory has its record.
    Lost(AssetRef),
    /// The ledger is new, so it may be anything.
    Waiting,
}

impl LiveInventory {
    pub(super) fn waiting(&self) -> Option<(MemberName, Signs)> {
        let reports = lock(&self.unexplained);
        (reports.iter()).find_map(|it| Some((it.member.clone(), it.signs.clone()?)))
    }

    /// A lost entry whose data a delete of this id would take.
    pub async fn lost_under(
        &self,
        plugin: Option<&PluginName>,
        kind: AssetKind,
        id: &BackendId,
        naming: Naming,
    ) -> Result<Option<AssetRef>> {
        let exact = self.lost_with(plugin, kind, id).await?;
        if exact.is_some() || naming.0.is_none() || !self.has_lost() {
            return Ok(exact);
        }
        let id = id.clone();
        let lost = self.with(move |it| it.lost_where(|other| naming.erases(&id, other)));
        Ok(lost.await?.pop().map(|it| it.asset.at))
    }

    /// The lost entry that has this volume or snapshot.
    pub(super) async fn lost_object(&self, it: &Object) -> Result<Option<AssetRef>> {
        self.lost_with(Some(&it.site.plugin), it.kind, &it.id).await
    }

    async fn lost_with(
        &self,
        plugin: Option<&PluginName>,
        kind: AssetKind,
        id: &BackendId,
    ) -> Result<Option<AssetRef>> {
        if !self.has_lost() {
            return Ok(None);
        }
        let id = id.clone();
        let lost = self.with(move |it| it.lost_with(&id)).await?;
        let is_it =
            |it: &Asset| it.at.kind == kind && plugin.is_none_or(|name| *name == it.site.plugin);
        let mut assets = lost.into_iter().map(|it| it.asset);
        Ok(assets.find(is_it).map(|it| it.at))
    }
}

impl Engine {
    /// Why nothing is created, and what to do about it.
    pub(super) fn why_waiting(&self) -> Option<String> {
        let (member, Signs { what, .. }) = self.inventory.waiting()?;
        let there = match member == self.member() {
            true => String::new(),
            false => format!(" on member {member}"),
        };
        Some(format!(
            "the ledger is new, but{there} {what}; `diskward recover`{there} brings the earlier records back, and `diskward recover --afresh` goes on without them"
        ))
    }

    /// Refuses to put an empty disk under a lost one's name, or to delete what may be a lost one.
    pub(in crate::engine) async fn check_recovered(&self, submission: &Submission) -> Result<()> {
        let (kind, name) = match &submission.request {
            Request::CreateDisk(it)
            | Request::CreateScratchDisk(it)
            | Request::ImportDisk { disk: it, .. } => (AssetKind::Disk, Some(&it.name)),
            Request::RenameDisk { new_name, .. } => (AssetKind::Disk, Some(new_name)),
            Request::CreateSnapshot { name, .. }
            | Request::CreateGroupSnapshot { name, .. }
            | Request::RenameSnapshot { new_name: name, .. } => (AssetKind::Snapshot, Some(name)),
            Request::DeleteUntracked(untracked) => (untracked.kind, None),
            _ => return Ok(()),
        };
        self.look_at_listings().await?;
        let inventory = &self.inventory;
        if inventory.waiting().is_none() && !inventory.has_lost() {
            return Ok(());
        }
        let (key, taken) = (submission.key(), name.cloned());
        let is_repeat = self.read(move |tx| {
            let exists = taken.map(|name| rules::by_name(tx, kind, &name));
            let exists = exists.transpose()?.flatten();
            Ok(exists.is_some() || rules::by_id(tx, &key)?.is_some())
        });
        if is_repeat.await? {
            return Ok(());
        }
        // What has just been adopted or ignored may have been the last thing to wait for.
        let _ = self.copy_queued().await;
        self.review_unexplained().await?;
        if let Some(why) = self.why_waiting() {
            refuse!(Reason::WrongState, "{why}");
        }
        if !inventory.is_compared.load(Relaxed) {
            refuse!(
                Reason::Busy,
                "the ledger lacks some records, and the inventory is still being compared with it"
            );
        }
        let lost = match (&submission.request, name.cloned()) {
            (Request::DeleteUntracked(it), _) => {
                let plugin = it.plugin.as_ref();
                let naming = self.naming(plugin);
                inventory.lost_under(plugin, kind, &it.id, naming).await?
            }
            (_, Some(name)) => {
                let found = inventory.with(move |it| it.lost_named(kind, &name)).await?;
                found.map(|entry| entry.asset.at)
            }
            (_, None) => None,
        };
        match lost {
            Some(lost) => refuse!(Reason::WrongState, "{}", is_lost(&lost)),
            None => Ok(()),
        }
    }

    pub(super) async fn follow_unexplained(self: Arc<Self>) {
        loop {
            self.inventory.unexplained_changed.notified().await;
            while self.review_unexplained().await.is_err() {
                self.wait_for_ledger(Duration::from_secs(1)).await;
            }
            // The next sweep comes here again.
            let _ = self.copy_members().await;
        }
    }

    /// Reads what the members have found, and ends the wait if all that the inventory has is back.
    pub(super) async fn review_unexplained(&self) -> Result<()> {
        let (inventory, me) = (&self.inventory, self.member());
        let _turn = inventory.reviewing.lock().await;
        let mut reports = self.read(|tx| recovery::unexplained(tx)).await?;
        let mine = reports.iter().find(|it| it.member == me);
        if mine.is_some_and(|it| it.signs.as_ref().is_some_and(|signs| signs.is_itemised))
            && inventory.is_compared.load(Relaxed)
            && !inventory.has_lost()
        {
            let stop = self.transact(|tx, env| {
                recovery::stop_waiting(tx, |of, signs| *of == env.me.member || !signs.is_itemised)?;
                recovery::unexplained(tx)
            });
            reports = stop.await?;
        }
        let afresh = |all: &[Unexplained]| all.iter().filter_map(|it| it.afresh_at).max();
        let mut known = lock(&inventory.unexplained);
        if afresh(&known) != afresh(&reports) {
            inventory.sweep_due.notify_one();
        }
        *known = reports.into();
        Ok(())
    }

    /// For each problem, whether recovery is its repair.
    pub async fn advice_on(&self, problems: &[Problem]) -> Result<Vec<Option<Advice>>> {
        let mut advice = Vec::with_capacity(problems.len());
        for problem in problems {
            advice.push(match problem {
                Problem::Finding(_, it)
                    if matches!(it.difference, Difference::Untracked { .. }) =>
                {
                    match self.inventory.lost_object(&it.object).await? {
                        Some(lost) => Some(Advice::Lost(lost)),
                        None => self.inventory.waiting().map(|_| Advice::Waiting),
                    }
                }
                _ => None,
            });
        }
        Ok(advice)
    }

    /// That the ledger waits, or lacks records that no listing has shown to be untracked.
    pub(in crate::engine) async fn unrecovered(&self) -> Result<Vec<Notice>> {
        let notice = |plugin: &PluginName, since, detail| {
            Notice::new("unrecovered", plugin, since, detail, "diskward recover")
        };
        if let (Some((_, signs)), Some(why)) = (self.inventory.waiting(), self.why_waiting()) {
            let waits = |plugin: &PluginName| notice(plugin, signs.since, why.clone());
            return Ok(self.setup().plugins.keys().map(waits).collect());
        }
        if !self.inventory.has_lost() {
            return Ok(Vec::new());
        }
        let lost = self.inventory.page(true, None, PAGE).await;
        let lost = lost.map(|page| page.items).unwrap_or_default();
        let (config, me) = (self.config(), self.member());
        self.read(move |tx| {
            let mut holders = Holders::default();
            for entry in lost {
                let object = recovery::object_now(&config.catalog, &me, &entry.asset);
                let listed = object.map(|it| tx.get::<Finding>(&it.key())).transpose()?;
                if listed.flatten().is_none()
                    && matches!(
                        recovery::record_state(tx, &config.catalog, &me, &mut holders, &entry)?,
                        RecordState::Lost | RecordState::Behind
                    )
                {
                    let asset = entry.asset;
                    let detail = is_lost(&asset.at);
                    return Ok(vec![notice(&asset.site.plugin, asset.created_at, detail)]);
                }
            }
            Ok(Vec::new())
        })
        .await
    }
}
