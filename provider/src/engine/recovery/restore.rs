//! `diskward recover`, a page at a time: the lost records, what else the plugins have, the mounts.

use std::{
    collections::BTreeSet,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::{
    engine::{Engine, Mode},
    inventory::Change,
    ledger::Tx,
    model::{
        Asset, AssetKind, AssetName, BackendId, Caller, Difference, Error, Finding, Hold,
        HolderName, InventoryEntry, KEY, KeyPart, Object, OperationId, OperationState, Page, Pause,
        PluginName, ProfileName, PublishDisk, Range, Read, Reason, Request, Result, Signs, Size,
        Stray, Submission, Tenure, refuse,
    },
    plugin::{Coverage, Presence, Unlisted},
    rules::{self, Env, recovery},
    sync::lock,
};

const PAGE: u32 = 100;
/// After this many that fail, the rest of a page is left for reconciliation to check.
const LOOK_UP_FAILURES: usize = 3;
/// How long the mounts get to be taken over, and the other members to notice that all is back.
const SETTLING: Duration = Duration::from_secs(10);

const LOST: &str = "lost/";
const LISTED: &str = "listed/";
const MOUNTS: &str = "mounts";

#[derive(Clone, Copy)]
pub struct Recovery {
    pub dry_run: bool,
    /// Gives up what is lost, instead of bringing it back.
    pub afresh: bool,
}

/// What became of one thing, or would.
pub struct Recovered {
    pub result: &'static str,
    pub kind: AssetKind,
    pub plugin: Option<PluginName>,
    pub name: Option<AssetName>,
    pub id: Option<BackendId>,
    pub profile: Option<ProfileName>,
    pub size: Option<Size>,
    /// For a mount.
    pub dir: Option<PathBuf>,
    pub detail: Option<String>,
}

impl Recovered {
    fn record(asset: &Asset, result: &'static str, detail: Option<String>) -> Self {
        Self {
            result,
            kind: asset.at.kind,
            plugin: Some(asset.site.plugin.clone()),
            name: Some(asset.at.name.clone()),
            id: asset.backend_id.clone(),
            profile: asset.spec.profile.clone(),
            size: asset.size,
            dir: None,
            detail,
        }
    }

    fn other(object: Option<&Object>, result: &'static str, detail: String) -> Self {
        Self {
            result,
            kind: object.map_or(AssetKind::Disk, |it| it.kind),
            plugin: object.map(|it| it.site.plugin.clone()),
            name: None,
            id: object.map(|it| it.id.clone()),
            profile: None,
            size: None,
            dir: None,
            detail: Some(detail),
        }
    }
}

impl Engine {
    /// Safe to repeat, and to leave off after any page. Also says why the ledger still waits.
    pub async fn recover_records(
        self: &Arc<Self>,
        how: Recovery,
        token: &str,
    ) -> Result<(Page<Recovered>, Option<String>)> {
        let page = if token.is_empty() {
            self.reconcile(None).await?;
            self.look_at_listings().await?;
            // Starting afresh must work even if the inventory does not.
            match self.sort_all(true).await {
                Err(Error::Refused(_)) if how.afresh => page_of(Vec::new(), MOUNTS.into()),
                sorted => sorted.map(|()| page_of(Vec::new(), LOST.into()))?,
            }
        } else if let Some(before) = token.strip_prefix(LOST) {
            self.recover_lost(how, Some(before.to_owned()).filter(|it| !it.is_empty()))
                .await?
        } else if let Some(after) = token.strip_prefix(LISTED) {
            self.unknown_objects(after.to_owned()).await?
        } else if token == MOUNTS {
            let items = self.recover_mounts(how).await?;
            if !how.dry_run {
                self.conclude_recovery(how).await?;
            }
            Page { items, next: None }
        } else {
            refuse!(
                Reason::InvalidArgument,
                "the page token is not one of ours; pass next_page_token back unchanged"
            );
        };
        Ok((page, self.why_waiting()))
    }

    async fn recover_lost(&self, how: Recovery, before: Option<String>) -> Result<Page<Recovered>> {
        let page = self
            .keeper
            .with(move |it| it.page(true, before.as_deref(), PAGE));
        let page = page.await?;
        let next = page
            .next
            .map_or(LISTED.to_owned(), |id| format!("{LOST}{id}"));
        if how.afresh {
            let row = |it: &InventoryEntry| Recovered::record(&it.asset, "given_up", None);
            let items = page.items.iter().map(row).collect();
            if !how.dry_run {
                let _turn = self.keeper.turn.lock().await;
                self.keeper
                    .apply(page.items.into_iter().map(Change::GivenUp).collect())
                    .await?;
            }
            return Ok(page_of(items, next));
        }
        let (mut checked, mut failures) = (Vec::new(), 0);
        for entry in &page.items {
            let presence = match failures < LOOK_UP_FAILURES {
                true => self.check_lost(entry).await?,
                false => Presence::Unsupported,
            };
            failures += usize::from(matches!(presence, Presence::Unknown(_)));
            checked.push((entry.clone(), presence));
        }
        let restore = move |tx: &mut Tx<'_>, env: &Env<'_>| {
            let restore = |(entry, presence): &(InventoryEntry, Presence)| {
                let restored = recovery::restore(tx, env, entry, *presence == Presence::Absent);
                let (result, detail) = match restored {
                    Ok(()) => verdict(presence),
                    Err(Error::Refused(refusal)) => ("unplaced", Some(refusal.to_string())),
                    Err(error) => return Err(error),
                };
                Ok(Recovered::record(&entry.asset, result, detail))
            };
            checked.iter().map(restore).collect()
        };
        if how.dry_run {
            let rehearsal = self.context(Uuid::now_v7(), None).bind(restore);
            return Ok(page_of(self.ledger.rehearse(rehearsal).await?, next));
        }
        let items = self.transact(restore).await?;
        let _turn = self.keeper.turn.lock().await;
        self.sort(page.items).await?;
        Ok(page_of(items, next))
    }

    /// What the plugin says of a lost volume: in the round just made, or else when asked by id.
    async fn check_lost(&self, entry: &InventoryEntry) -> Result<Presence> {
        let (config, me, entry) = (self.config(), self.member(), entry.clone());
        let read = self.read(move |tx| {
            let Some(object) = recovery::object_now(&config.catalog, &me, &entry.asset) else {
                return Ok(None);
            };
            let is_listed = tx.get::<Finding>(&object.key())?.is_some();
            let asset = recovery::as_restored(&config.catalog, &entry, object).ok();
            Ok(asset.map(|asset| (asset, is_listed)))
        });
        Ok(match read.await? {
            Some((_, true)) => Presence::Present(None),
            Some((asset, false)) => self.presence(&asset).await,
            None => Presence::Unsupported,
        })
    }

    /// For something that the latest listing did not show.
    async fn presence(&self, asset: &Asset) -> Presence {
        let setup = self.setup();
        let Some(hosted) = setup.plugins.values().find(|it| it.site == asset.site) else {
            return Presence::Unsupported;
        };
        let (catalog, spec) = (&setup.config.catalog, &asset.spec);
        let secrets = catalog.secrets_for(&spec.secrets, &asset.site.plugin, spec.profile.as_ref());
        let is_complete = lock(&hosted.last_round).as_ref().is_some_and(|round| {
            let extent = match asset.at.kind {
                AssetKind::Disk => &round.volumes,
                AssetKind::Snapshot => &round.snapshots,
            };
            extent.coverage == Coverage::Complete
        });
        let unlisted = is_complete.then_some(Unlisted { witness: None });
        hosted
            .plugin
            .look_up(asset, secrets.as_deref(), unlisted)
            .await
    }

    /// Refuses to adopt a snapshot that its plugin denies having, or cannot be asked about now.
    pub(in crate::engine) async fn check_snapshot_exists(
        &self,
        submission: &Submission,
    ) -> Result<()> {
        if !matches!(&submission.request, Request::AdoptDisk(it) if it.snapshot.is_some()) {
            return Ok(());
        }
        let submission = submission.clone();
        let rehearsal = self.context(Uuid::now_v7(), None).bind(move |tx, env| {
            let operation = rules::accept(tx, env, &submission)?.operation;
            let new = operation.asset.as_ref().filter(|at| at.id.0 == env.nonce);
            Ok(new.map(|at| rules::asset(tx, at)).transpose()?.flatten())
        });
        let Some(snapshot) = self.ledger.rehearse(rehearsal).await? else {
            return Ok(());
        };
        let site = &snapshot.site;
        match self.presence(&snapshot).await {
            Presence::Present(_) | Presence::Unsupported | Presence::Meaningless => Ok(()),
            Presence::Absent | Presence::Doubted => refuse!(
                Reason::NotFound,
                "plugin {site} has no snapshot with that id; `diskward reconcile` shows those that it has"
            ),
            Presence::Unknown(why) => refuse!(
                Reason::WrongState,
                "plugin {site} could not be asked about the snapshot ({why}); try again when it answers"
            ),
        }
    }

    /// What a plugin lists, and neither the ledger nor the inventory has.
    async fn unknown_objects(&self, after: String) -> Result<Page<Recovered>> {
        let read = self.read(move |tx| tx.page::<Finding>(Range::of(KEY, "").after(Some(&after))));
        let (page, mut items) = (read.await?, Vec::new());
        for Finding {
            object, difference, ..
        } in page.items
        {
            let (Object { site, kind, id }, Difference::Untracked { size }) = (&object, difference)
            else {
                continue;
            };
            if self
                .keeper
                .lost_with(Some(&site.plugin), *kind, id)
                .await?
                .is_none()
            {
                let detail = format!(
                    "nothing says what it was; `diskward {kind} adopt` gives it a name, and `diskward untracked ignore` leaves it to its owner"
                );
                items.push(Recovered {
                    size,
                    ..Recovered::other(Some(&object), "unknown", detail)
                });
            }
        }
        Ok(page_of(
            items,
            page.next
                .map_or(MOUNTS.to_owned(), |key| format!("{LISTED}{key}")),
        ))
    }

    /// Publishes each stray mount's disk again for the holders that it had, which takes it over.
    async fn recover_mounts(self: &Arc<Self>, how: Recovery) -> Result<Vec<Recovered>> {
        let (mut items, deadline) = (Vec::new(), Instant::now() + SETTLING);
        for (stray, disk) in self.strays_and_disks().await? {
            let lost = match &stray.at.volume {
                Some(it) => {
                    self.keeper
                        .lost_with(Some(&it.site.plugin), it.kind, &it.id)
                        .await?
                }
                None => None,
            };
            let known = disk.clone().or(lost.filter(|_| how.dry_run));
            let row = |result, detail| Recovered {
                name: known.as_ref().map(|at| at.name.clone()),
                dir: Some(stray.at.dir.clone()),
                ..Recovered::other(stray.at.volume.as_ref(), result, detail)
            };
            let holds = holds_to_publish(&stray);
            let Some(at) = known.as_ref().filter(|_| !how.afresh && !holds.is_empty()) else {
                let (detail, repair) = self.stray_advice(&stray, known.as_ref());
                items.push(row("stray", format!("{detail}; `{repair}`")));
                continue;
            };
            for (holder, hold) in holds {
                let request = PublishDisk {
                    name: at.name.clone(),
                    holder: holder.clone(),
                    read_only: stray.targets.get(&hold.slot) == Some(&true),
                    tenure: hold.tenure,
                    dir: None,
                };
                let (result, detail) = match how.dry_run {
                    true => ("taken_over", format!("held by {holder}")),
                    false => self.take_over(request, &stray, deadline).await?,
                };
                items.push(row(result, detail));
            }
        }
        Ok(items)
    }

    async fn take_over(
        self: &Arc<Self>,
        request: PublishDisk,
        stray: &Stray,
        deadline: Instant,
    ) -> Result<(&'static str, String)> {
        let holder = request.holder.clone();
        let site = stray
            .at
            .volume
            .as_ref()
            .map(|it| it.site.key())
            .unwrap_or_default();
        let patience = match self.read(move |tx| tx.get::<Pause>(&site)).await? {
            Some(_) => Duration::ZERO,
            None => deadline.saturating_duration_since(Instant::now()),
        };
        let submission = Submission {
            caller: Caller::Operator,
            id: OperationId::generated(Uuid::now_v7()),
            request: Request::PublishDisk(request),
        };
        let view = match self.submit(submission, Mode::Wait(patience)).await {
            Err(Error::Refused(refusal)) => return Ok(("unplaced", refusal.to_string())),
            view => view?,
        };
        let operation = &view.operation;
        Ok(match (operation.state, view.wait) {
            (OperationState::Finished, _) => ("taken_over", format!("held by {holder}")),
            (_, Some(wait)) => (
                "pending",
                format!(
                    "operation {} publishes it for {holder}, and waits for {}",
                    operation.key, wait.on
                ),
            ),
            (state, None) => {
                let why = operation
                    .message
                    .as_ref()
                    .map_or(state.to_string(), ToString::to_string);
                (
                    "unplaced",
                    format!("it stays mounted, but could not be published for {holder}: {why}"),
                )
            }
        })
    }

    /// Ends the wait if nothing is unaccounted for, or if the operator says so.
    async fn conclude_recovery(&self, how: Recovery) -> Result<()> {
        let is_all_back = !self.keeper.has_lost.load(Relaxed);
        if how.afresh {
            let give_up = self.transact(|tx, env| {
                recovery::stop_waiting(tx, |_, _| true)?;
                recovery::change_remains(tx, &env.me.member, |it| it.afresh_at = Some(env.now))
            });
            give_up.await?;
        } else if is_all_back && self.keeper.waiting().is_some() && self.is_all_listed().await? {
            (self.transact(|tx, _| recovery::stop_waiting(tx, |_, signs| !signs.is_itemised)))
                .await?;
        }
        let deadline = Instant::now() + SETTLING;
        loop {
            self.review_remains().await?;
            let is_anothers =
                |(member, signs): (_, Signs)| member != self.member() && signs.is_itemised;
            if !(is_all_back && self.keeper.waiting().is_some_and(is_anothers))
                || Instant::now() > deadline
            {
                return Ok(());
            }
            sleep(SETTLING / 100).await;
        }
    }

    /// Whether every plugin has listed all that it has, and all of that is on record or ignored.
    async fn is_all_listed(&self) -> Result<bool> {
        let is_listed = self.setup().plugins.values().all(|hosted| {
            lock(&hosted.last_round).as_ref().is_some_and(|round| {
                round.volumes.coverage == Coverage::Complete
                    && !matches!(round.snapshots.coverage, Coverage::Incomplete(_))
            })
        });
        let untracked = self.read(|tx| {
            let mut any = false;
            tx.each(KEY, "", |finding: Finding| {
                any |= matches!(finding.difference, Difference::Untracked { .. });
                Ok(())
            })?;
            Ok(any)
        });
        Ok(is_listed && !untracked.await?)
    }
}

fn page_of(items: Vec<Recovered>, next: String) -> Page<Recovered> {
    Page {
        items,
        next: Some(next),
    }
}

fn verdict(presence: &Presence) -> (&'static str, Option<String>) {
    let (result, detail) = match presence {
        Presence::Present(_) => return ("recovered", None),
        Presence::Absent => ("missing", "the plugin no longer has it".to_owned()),
        Presence::Doubted => (
            "unchecked",
            "the plugin denies having it, but that is no proof".to_owned(),
        ),
        Presence::Unsupported | Presence::Meaningless => (
            "unchecked",
            "the plugin cannot say here whether it has it".to_owned(),
        ),
        Presence::Unknown(why) => ("unchecked", format!("the plugin could not be asked: {why}")),
    };
    (result, Some(detail))
}

/// One publish brings back all the containers on its path, and a second would count one twice.
fn holds_to_publish(stray: &Stray) -> Vec<(&HolderName, &Hold)> {
    let (mut holds, containers): (Vec<_>, Vec<_>) =
        (stray.holds.iter()).partition(|(_, hold)| hold.tenure == Tenure::Lasting);
    let mut slots: BTreeSet<_> = holds.iter().map(|(_, hold)| hold.slot).collect();
    holds.extend(
        containers
            .into_iter()
            .filter(|(_, hold)| slots.insert(hold.slot)),
    );
    holds
}
