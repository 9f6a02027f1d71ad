//! Holding back whatever would make a loss worse, until an operator has recovered from it.

use std::{
    fs,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{Keeper, PATIENCE, follow::PAGE};
use crate::{
    config::Config,
    engine::{Engine, Notice, Problem, shutting_down},
    host::mount_dirs::{self, Note},
    ledger::{
        Ledger,
        inventory::{self, Change},
    },
    model::{
        Asset, AssetKind, AssetRef, BackendId, Difference, Finding, KEY, Member, MemberName,
        Naming, Object, PluginName, Read, Reason, Request, Result, Signs, Submission, Text, Time,
        Unexplained, refuse,
    },
    rules::{
        self,
        recovery::{self, Fate},
        spellings::Holders,
    },
    support::sync::lock,
};

/// How long a new ledger's first create waits for the plugins' first listings.
const FIRST_LISTING: Duration = Duration::from_secs(2);
/// Less than this is no copy of a ledger, or of its log.
const LEAST_LEDGER_BYTES: u64 = 4096;

/// Why an untracked volume is a matter for `diskward recover`.
pub enum Advice {
    /// The inventory has its record.
    Lost(AssetRef),
    /// The ledger is new, so it may be anything.
    Waiting,
}

impl Keeper {
    /// Looks for signs of an earlier ledger. That is recorded before this member first joins,
    /// so that no crash can pass it over.
    pub async fn look_back(&self, ledger: &Ledger, config: &Arc<Config>, now: Time) -> Result<()> {
        let me =
            (config.cluster.as_ref()).map_or_else(MemberName::standalone, |it| it.member.clone());
        let name = me.clone();
        if ledger
            .read(move |tx| tx.get::<Member>(name.as_str()))
            .await?
            .is_none_or(|it| it.is_only_a_name())
            && let Some((what, is_itemised)) = self.signs(ledger, config, &me).await?
        {
            let signs = Signs {
                what: Text::new(what),
                since: now,
                is_itemised,
            };
            let wait = move |it: &mut Unexplained| it.signs = Some(signs.clone());
            (ledger.write(move |tx| recovery::change_remains(tx, &me, wait.clone()))).await?;
        }
        let read = ledger.read(|tx| Ok((recovery::remains(tx)?, recovery::is_unused(tx)?)));
        let (remains, is_unused) = read.await?;
        *lock(&self.remains) = remains.into();
        self.is_young.store(is_unused, Relaxed);
        if let Some((_, signs)) = self.waiting() {
            tracing::error!(
                "the ledger is new, but {}; nothing is created until `diskward recover` has been run",
                signs.what
            );
        }
        Ok(())
    }

    async fn signs(
        &self,
        ledger: &Ledger,
        config: &Arc<Config>,
        me: &MemberName,
    ) -> Result<Option<(String, bool)>> {
        let looking = config.clone();
        let look = spawn_blocking(move || {
            let dirs = mount_dirs::list(&looking.catalog.mount_root).unwrap_or_default();
            let notes: Vec<_> = dirs.iter().filter_map(|dir| Note::read(dir)).collect();
            let trace = trace_in(&looking.state_dir, looking.cluster.is_some());
            (dirs.len(), notes, trace)
        });
        let looked = timeout(PATIENCE, look)
            .await
            .unwrap_or(Ok(Default::default()));
        let (dirs, notes, trace) = looked.map_err(|_| shutting_down())?;
        let opened = self.with(move |inventory| {
            for Note { entry, .. } in notes {
                if !inventory.has(entry.asset.at.id)? {
                    inventory.apply(&[Change::Lost(entry)])?;
                }
            }
            Ok((inventory.is_whole()?, inventory.path().to_owned()))
        });
        let is_whole = match opened.await {
            Ok((is_whole, path)) => match self.first_lost(ledger, config, me).await? {
                Some(lost) => {
                    let what = format!(
                        "the inventory {} has {lost}, which it lacks",
                        path.display()
                    );
                    return Ok(Some((what, is_whole)));
                }
                None => is_whole,
            },
            Err(_)
                if self
                    .dirs
                    .iter()
                    .any(|dir| dir.join(inventory::FILE_NAME).exists()) =>
            {
                return Ok(Some((
                    "there is an inventory, which cannot be read".into(),
                    false,
                )));
            }
            Err(_) => false,
        };
        if dirs > 0 {
            let root = config.catalog.mount_root.display();
            return Ok(Some((
                format!("disks have been mounted under {root}"),
                false,
            )));
        }
        // A whole inventory says that the earlier ledger had nothing to lose.
        let has_disks = ledger
            .read(|tx| tx.first::<Asset>(KEY, ""))
            .await?
            .is_some();
        Ok(trace
            .filter(|_| !is_whole && !has_disks)
            .map(|trace| (trace, false)))
    }

    async fn first_lost(
        &self,
        ledger: &Ledger,
        config: &Arc<Config>,
        me: &MemberName,
    ) -> Result<Option<AssetRef>> {
        let mut before = None::<String>;
        loop {
            let page = self
                .with(move |it| it.page(false, before.as_deref(), PAGE))
                .await?;
            let (config, me) = (config.clone(), me.clone());
            let lost = ledger.read(move |tx| {
                let mut holders = Holders::default();
                for entry in page.items {
                    if matches!(
                        recovery::fate(tx, &config.catalog, &me, &mut holders, &entry)?,
                        Fate::Lost
                    ) {
                        return Ok(Some(entry.asset.at));
                    }
                }
                Ok(None)
            });
            let lost = lost.await?;
            before = page.next;
            if lost.is_some() || before.is_none() {
                return Ok(lost);
            }
        }
    }

    pub(super) fn waiting(&self) -> Option<(MemberName, Signs)> {
        let remains = lock(&self.remains);
        (remains.iter()).find_map(|it| Some((it.member.clone(), it.signs.clone()?)))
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
        if exact.is_some() || naming.0.is_none() || !self.has_lost.load(Relaxed) {
            return Ok(exact);
        }
        let id = id.clone();
        let lost = self.with(move |it| it.lost_where(|other| naming.erases(&id, other)));
        Ok(lost.await?.pop().map(|it| it.asset.at))
    }

    /// The lost entry that has this volume or snapshot.
    pub async fn lost_with(
        &self,
        plugin: Option<&PluginName>,
        kind: AssetKind,
        id: &BackendId,
    ) -> Result<Option<AssetRef>> {
        if !self.has_lost.load(Relaxed) {
            return Ok(None);
        }
        let id = id.clone();
        let lost = self.with(move |it| it.lost_with(&id)).await?;
        let is_it =
            |it: &Asset| it.at.kind == kind && plugin.is_none_or(|name| *name == it.site.plugin);
        Ok(lost
            .into_iter()
            .map(|it| it.asset)
            .find(is_it)
            .map(|it| it.at))
    }
}

/// Something that only a sidecar with a ledger leaves in its state directory.
fn trace_in(state_dir: &Path, is_member: bool) -> Option<String> {
    let is_trace = |entry: &fs::DirEntry| match &*entry.file_name().to_string_lossy() {
        "plugins" => true,
        // It was imported into a cluster that knew this member.
        "ledger.db" => is_member,
        "ledger.db-wal" | "ledger.db-shm" => false,
        name => {
            name.starts_with("ledger")
                && !name.contains(".partial")
                && entry
                    .metadata()
                    .is_ok_and(|it| it.len() >= LEAST_LEDGER_BYTES)
        }
    };
    let found = fs::read_dir(state_dir).ok()?.flatten().find(is_trace)?;
    Some(format!(
        "an earlier one has left {}",
        found.path().display()
    ))
}

impl Engine {
    /// Why nothing is created, and what to do about it.
    pub(super) fn why_waiting(&self) -> Option<String> {
        let (member, Signs { what, .. }) = self.keeper.waiting()?;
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
            Request::CreateDisk(it) | Request::CreateScratchDisk(it) => {
                (AssetKind::Disk, Some(&it.name))
            }
            Request::CreateSnapshot { name, .. } => (AssetKind::Snapshot, Some(name)),
            Request::DeleteUntracked(untracked) => (untracked.kind, None),
            _ => return Ok(()),
        };
        self.look_at_listings().await?;
        let keeper = &self.keeper;
        if keeper.waiting().is_none() && !keeper.has_lost.load(Relaxed) {
            return Ok(());
        }
        let (key, taken) = (submission.key(), name.cloned());
        let is_repeat = self.read(move |tx| {
            let exists = taken
                .map(|name| rules::by_name(tx, kind, &name))
                .transpose()?
                .flatten();
            Ok(exists.is_some() || rules::by_id(tx, &key)?.is_some())
        });
        if is_repeat.await? {
            return Ok(());
        }
        // What has just been adopted or ignored may have been the last thing to wait for.
        let _ = self.copy_heard().await;
        self.review_remains().await?;
        if let Some(why) = self.why_waiting() {
            refuse!(Reason::WrongState, "{why}");
        }
        if !keeper.is_sorted.load(Relaxed) {
            refuse!(
                Reason::Busy,
                "the ledger lacks some records, and the inventory is still being compared with it"
            );
        }
        let lost = match (&submission.request, name.cloned()) {
            (Request::DeleteUntracked(it), _) => {
                let plugin = it.plugin.as_ref();
                keeper
                    .lost_under(plugin, kind, &it.id, self.naming(plugin))
                    .await?
            }
            (_, Some(name)) => {
                let found = keeper.with(move |it| it.lost_named(kind, &name)).await?;
                found.map(|entry| entry.asset.at)
            }
            (_, None) => None,
        };
        match lost {
            Some(lost) => refuse!(Reason::WrongState, "{}", is_lost(&lost)),
            None => Ok(()),
        }
    }

    /// The one sign that survives the loss of the whole machine.
    pub(super) async fn look_at_listings(&self) -> Result<()> {
        if !self.keeper.is_young.load(Relaxed) {
            return Ok(());
        }
        let setup = self.setup();
        let listed = async {
            for hosted in setup.plugins.values() {
                hosted.plugin.wait_for_start().await;
                // Another member may be the one that lists a shared plugin.
                let is_mine = setup.config.cluster.is_none() || hosted.site.member.is_some();
                while is_mine
                    && hosted.plugin.facts().is_some()
                    && lock(&hosted.last_round).is_none()
                {
                    sleep(Duration::from_millis(5)).await;
                }
            }
        };
        let deadline = self
            .keeper
            .listings_due
            .get_or_init(|| Instant::now() + FIRST_LISTING);
        let _ = timeout_at(*deadline, listed).await;
        let sites: Vec<_> = setup.plugins.values().map(|it| it.site.clone()).collect();
        let now = self.clock.now();
        let read = self.read(move |tx| {
            let is_unused = recovery::is_unused(tx)?;
            for site in sites.iter().filter(|_| is_unused) {
                if let Some(signs) = recovery::sign_in_listing(tx, site, now)? {
                    return Ok((false, Some(signs)));
                }
            }
            Ok((is_unused, None))
        });
        let (is_young, signs) = read.await?;
        if let Some(signs) = signs {
            let wait = move |it: &mut Unexplained| it.signs = Some(signs.clone());
            (self.transact(move |tx, env| {
                recovery::change_remains(tx, &env.me.member, wait.clone())
            }))
            .await?;
            self.review_remains().await?;
        }
        self.keeper.is_young.fetch_and(is_young, Relaxed);
        Ok(())
    }

    pub(super) async fn follow_remains(self: Arc<Self>) {
        loop {
            self.keeper.remains_changed.notified().await;
            while self.review_remains().await.is_err() {
                self.wait_out_ledger(Duration::from_secs(1)).await;
            }
            // The next sweep comes here again.
            let _ = self.copy_members().await;
        }
    }

    /// Reads what the members have found, and ends the wait if all that the inventory has is back.
    pub(super) async fn review_remains(&self) -> Result<()> {
        let (keeper, me) = (&self.keeper, self.member());
        let _turn = keeper.reviewing.lock().await;
        let mut remains = self.read(|tx| recovery::remains(tx)).await?;
        let mine = remains.iter().find(|it| it.member == me);
        if mine.is_some_and(|it| it.signs.as_ref().is_some_and(|signs| signs.is_itemised))
            && keeper.is_sorted.load(Relaxed)
            && !keeper.has_lost.load(Relaxed)
        {
            let stop = self.transact(|tx, env| {
                recovery::stop_waiting(tx, |of, signs| *of == env.me.member || !signs.is_itemised)?;
                recovery::remains(tx)
            });
            remains = stop.await?;
        }
        let afresh = |all: &[Unexplained]| all.iter().filter_map(|it| it.afresh_at).max();
        let mut known = lock(&keeper.remains);
        if afresh(&known) != afresh(&remains) {
            keeper.sweep_due.notify_one();
        }
        *known = remains.into();
        Ok(())
    }

    /// For each problem, whether recovery is its repair.
    pub async fn advice_on(&self, problems: &[Problem]) -> Result<Vec<Option<Advice>>> {
        let mut advice = Vec::with_capacity(problems.len());
        for problem in problems {
            advice.push(match problem {
                Problem::Finding(
                    _,
                    Finding {
                        object: Object { site, kind, id },
                        difference: Difference::Untracked { .. },
                        ..
                    },
                ) => match self.keeper.lost_with(Some(&site.plugin), *kind, id).await? {
                    Some(lost) => Some(Advice::Lost(lost)),
                    None => self.keeper.waiting().map(|_| Advice::Waiting),
                },
                _ => None,
            });
        }
        Ok(advice)
    }

    /// That the ledger waits, or lacks records that no listing has shown to be untracked.
    pub(in crate::engine) async fn unrecovered(&self) -> Result<Vec<Notice>> {
        let notice = |plugin, since, detail| Notice {
            kind: "unrecovered",
            plugin,
            disk: None,
            volume_id: None,
            since,
            detail,
            repair: "diskward recover".to_owned(),
        };
        if let (Some((_, signs)), Some(why)) = (self.keeper.waiting(), self.why_waiting()) {
            let plugins = self.setup().plugins.keys().cloned().collect::<Vec<_>>();
            return Ok((plugins.into_iter())
                .map(|it| notice(it, signs.since, why.clone()))
                .collect());
        }
        if !self.keeper.has_lost.load(Relaxed) {
            return Ok(Vec::new());
        }
        let lost = self.keeper.with(|it| it.page(true, None, PAGE)).await;
        let lost = lost.map(|page| page.items).unwrap_or_default();
        let (config, me) = (self.config(), self.member());
        self.read(move |tx| {
            let mut holders = Holders::default();
            for entry in lost {
                let object = recovery::object_now(&config.catalog, &me, &entry.asset);
                let listed = object.map(|it| tx.get::<Finding>(&it.key())).transpose()?;
                if listed.flatten().is_none()
                    && matches!(
                        recovery::fate(tx, &config.catalog, &me, &mut holders, &entry)?,
                        Fate::Lost | Fate::Behind
                    )
                {
                    let asset = entry.asset;
                    let detail = is_lost(&asset.at);
                    return Ok(vec![notice(asset.site.plugin, asset.created_at, detail)]);
                }
            }
            Ok(Vec::new())
        })
        .await
    }
}

pub fn is_lost(record: &AssetRef) -> String {
    format!(
        "the inventory has {record}, which the ledger lacks or has only as it was earlier; `diskward recover` brings it back, and `diskward recover --afresh` gives up what the ledger lacks"
    )
}
