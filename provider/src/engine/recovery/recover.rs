//! `diskward recover`, a page at a time: the lost records, what else the plugins have, the mounts.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use crate::{
    engine::Engine,
    ledger::Tx,
    model::{
        Asset, AssetKind, AssetName, BackendId, Difference, Error, Finding, InventoryEntry, KEY,
        Object, Page, PluginName, ProfileName, Range, Read, Reason, Result, Signs, Size, refuse,
    },
    plugin::{Coverage, Presence},
    rules::{self, Env, recovery, spellings::Holders},
    support::sync::lock,
};

const PAGE: u32 = 100;
/// After this many that fail, the rest of a page is left for reconciliation to check.
const LOOK_UP_FAILURES: usize = 3;
/// How long the mounts get to be taken over, and the other members to notice that all is back.
pub(super) const WAIT_FOR_WORK: Duration = Duration::from_secs(10);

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

    pub(super) fn other(object: Option<&Object>, result: &'static str, detail: String) -> Self {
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
            self.import_notes().await;
            // Starting afresh must work even if the inventory does not.
            match self.compare_all(true).await {
                Err(Error::Refused(_)) if how.afresh => page_of(Vec::new(), MOUNTS.into()),
                compared => compared.map(|()| page_of(Vec::new(), LOST.into()))?,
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
        let page = self.inventory.page(true, before, PAGE).await?;
        let next = (page.next).map_or(LISTED.to_owned(), |id| format!("{LOST}{id}"));
        let (mut items, entries) = match how.afresh {
            true => self.give_up(how, page.items).await?,
            false => (Vec::new(), page.items),
        };
        let (mut checked, mut failures) = (Vec::new(), 0);
        for entry in &entries {
            let presence = match failures < LOOK_UP_FAILURES {
                true => self.check_lost(entry).await?,
                false => Presence::Unsupported,
            };
            failures += usize::from(matches!(presence, Presence::Unknown(_)));
            checked.push((entry.clone(), presence));
        }
        // A disk gives up its old volume before the trash can have that.
        checked.sort_by_key(|(it, _)| it.asset.trash.is_some());
        let restore = move |tx: &mut Tx<'_>, env: &Env<'_>| {
            let mut holders = Holders::default();
            let restore = |(entry, presence): &(InventoryEntry, Presence)| {
                let is_missing = *presence == Presence::Absent;
                let (result, detail) =
                    match recovery::restore(tx, env, &mut holders, entry, is_missing) {
                        Ok(Some(done)) => ("recovered", Some(done.to_owned())),
                        Ok(None) => verdict(presence),
                        Err(Error::Refused(refusal)) => ("unplaced", Some(refusal.to_string())),
                        Err(error) => return Err(error),
                    };
                Ok(Recovered::record(&entry.asset, result, detail))
            };
            checked.iter().map(restore).collect::<Result<Vec<_>>>()
        };
        if how.dry_run {
            items.extend(self.rehearse(restore).await?);
        } else {
            items.extend(self.transact(restore).await?);
            let _turn = self.inventory.turn.lock().await;
            self.compare(entries).await?;
        }
        Ok(page_of(items, next))
    }

    /// Hands back the entries that have a record. Without them, its stale work would run.
    async fn give_up(
        &self,
        how: Recovery,
        entries: Vec<InventoryEntry>,
    ) -> Result<(Vec<Recovered>, Vec<InventoryEntry>)> {
        let read = self.read(move |tx| {
            let has_record =
                |it: &InventoryEntry| matches!(rules::asset(tx, it.asset.at.id), Ok(Some(_)));
            Ok(entries.into_iter().partition::<Vec<_>, _>(has_record))
        });
        let (behind, lost) = read.await?;
        let row = |it: &InventoryEntry| Recovered::record(&it.asset, "given_up", None);
        let items = lost.iter().map(row).collect();
        if !how.dry_run {
            let _turn = self.inventory.turn.lock().await;
            self.inventory.give_up(lost).await?;
        }
        Ok((items, behind))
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

    /// What a plugin lists, and neither the ledger nor the inventory has.
    async fn unknown_objects(&self, after: String) -> Result<Page<Recovered>> {
        let read = self.read(move |tx| tx.page::<Finding>(Range::of(KEY, "").after(Some(&after))));
        let (page, mut items) = (read.await?, Vec::new());
        for finding in page.items {
            let (object, kind) = (&finding.object, finding.object.kind);
            if let Difference::Untracked { size } = finding.difference
                && self.inventory.lost_object(object).await?.is_none()
            {
                let detail = format!(
                    "nothing says what it was; `diskward {kind} adopt` gives it a name, and `diskward untracked ignore` leaves it to its owner"
                );
                items.push(Recovered {
                    size,
                    ..Recovered::other(Some(object), "unknown", detail)
                });
            }
        }
        let next = page.next.map(|key| format!("{LISTED}{key}"));
        Ok(page_of(items, next.unwrap_or(MOUNTS.to_owned())))
    }

    /// Ends the wait if nothing is unaccounted for, or if the operator says so.
    async fn conclude_recovery(&self, how: Recovery) -> Result<()> {
        let is_all_back = !self.inventory.has_lost();
        if how.afresh {
            let give_up = self.transact(|tx, env| {
                recovery::stop_waiting(tx, |_, _| true)?;
                recovery::change_unexplained(tx, &env.me.member, |it| it.afresh_at = Some(env.now))
            });
            give_up.await?;
        } else if is_all_back && self.inventory.waiting().is_some() && self.is_all_listed().await? {
            (self.transact(|tx, _| recovery::stop_waiting(tx, |_, signs| !signs.is_itemised)))
                .await?;
        }
        let deadline = Instant::now() + WAIT_FOR_WORK;
        loop {
            self.review_unexplained().await?;
            let is_anothers =
                |(member, signs): (_, Signs)| member != self.member() && signs.is_itemised;
            if !(is_all_back && self.inventory.waiting().is_some_and(is_anothers))
                || Instant::now() > deadline
            {
                return Ok(());
            }
            sleep(WAIT_FOR_WORK / 100).await;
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
        Presence::ProbablyAbsent => (
            "unchecked",
            "the plugin denies having it, but that is no proof".to_owned(),
        ),
        Presence::Unsupported | Presence::Unreliable => (
            "unchecked",
            "the plugin cannot say here whether it has it".to_owned(),
        ),
        Presence::Unknown(why) => ("unchecked", format!("the plugin could not be asked: {why}")),
    };
    (result, Some(detail))
}
