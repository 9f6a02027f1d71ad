//! One round of reconciliation: ask a plugin what it has, and have the rules judge each answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{abnormal, shared_directories};
use crate::{
    engine::{
        Clock, Engine, Problem, Report,
        plugins::Cursors,
        views::{Summary, Viewer},
    },
    ledger::Ledger,
    model::{
        Asset, AssetKey, AssetKind, AssetState, BackendId, Catalog, Claim, ClaimState, Difference,
        Finding, Intent, KEY, KeyPart, Object, Range, Read, Record, Result, Site, Size, Text, Time,
    },
    plugin::{Coverage, Plugin, Presence, Unlisted},
    rules::{
        self,
        findings::{self, Evidence, Observation},
    },
};

/// Observations judged in one transaction.
const CHUNK: usize = 500;
/// Records that a listing does not show are looked up one at a time, this many a
/// round, and the next round goes on from there.
const LOOK_UPS_PER_ROUND: usize = 500;
const LOOK_UP_PAUSE: Duration = Duration::from_millis(10);
const LOOK_UP_FAILURES: usize = 3;
/// A create that merely raced the listing ends within this, and is not reported.
const GRACE: Duration = Duration::from_secs(3);

/// Compares one site's records with one plugin.
pub struct Comparison<'a> {
    pub ledger: &'a Ledger,
    pub clock: &'a Clock,
    pub catalog: Arc<Catalog>,
    pub site: &'a Site,
    pub plugin: &'a Plugin,
}

type Listed = Arc<BTreeMap<BackendId, Option<Size>>>;

impl Engine {
    pub(super) fn comparison<'a>(&'a self, site: &'a Site, plugin: &'a Plugin) -> Comparison<'a> {
        Comparison {
            ledger: &self.ledger,
            clock: &self.clock,
            catalog: Arc::new(self.config().catalog.clone()),
            site,
            plugin,
        }
    }
}

impl Comparison<'_> {
    /// Reconciles, and records what it finds.
    pub async fn record(&self, engine: &Engine, cursors: &mut Cursors) -> Report {
        let mut changes = Vec::new();
        let mut report = self.observe(cursors, &mut changes).await;
        if let Err(error) = self.apply(engine, changes).await {
            let why = format!("its findings could not be recorded: {error}");
            report.volumes.set_incomplete(why);
        }
        for summary in [&report.volumes, &report.snapshots] {
            if let (Coverage::Incomplete(why), Some(_)) = (&summary.coverage, self.plugin.facts()) {
                tracing::warn!(plugin = %self.site.plugin, "reconciliation was incomplete: {why}");
            }
        }
        report
    }

    /// The report of a round that was given up.
    pub fn abandoned(&self, why: &str) -> Report {
        let summary = Summary::of(Coverage::Incomplete(Text::new(why)), 0);
        Report {
            plugin: self.site.plugin.clone(),
            at: self.clock.now(),
            volumes: summary.clone(),
            snapshots: summary,
            notices: Vec::new(),
        }
    }

    /// Reconciles, and returns the findings and leftovers without writing anything.
    pub async fn preview(&self) -> Result<(Report, Vec<Problem>)> {
        let mut changes = Vec::new();
        let report = self.observe(&mut Cursors::new(), &mut changes).await;
        let (site, now) = (self.site.clone(), self.clock.now());
        let (catalog, notices) = (self.catalog.clone(), report.notices.clone());
        let read = self.ledger.read(move |tx| {
            let mut found = BTreeMap::new();
            for finding in tx.all::<Finding>(KEY, &site.prefix())? {
                found.insert(finding.key(), Some(finding));
            }
            for seen in &changes {
                let judged = findings::judge(tx, &catalog, seen, now)?;
                found.insert(seen.object.key(), judged.finding);
            }
            let found = found.into_values().flatten();
            let mut problems: Vec<_> = found.map(|it| Problem::found(tx, it)).collect();
            problems.extend(notices.into_iter().map(Problem::Notice));
            for intent in tx.all::<Intent>(KEY, "")? {
                if intent.site == site {
                    let leftover = Viewer::offline(now).leftover(tx, intent)?;
                    problems.extend(leftover.map(Problem::Leftover));
                }
            }
            Ok(problems)
        });
        Ok((report, read.await?))
    }

    /// Collects the observations that differ from what is on record.
    async fn observe(&self, cursors: &mut Cursors, changes: &mut Vec<Observation>) -> Report {
        let at = self.clock.now();
        let mut abnormal = BTreeMap::new();
        let mut summary = async |kind| {
            let cursor = cursors.entry(kind).or_default();
            let observed = self
                .observe_kind(kind, cursor, changes, &mut abnormal)
                .await;
            observed.unwrap_or_else(|error| {
                Summary::of(Coverage::Incomplete(Text::new(error.to_string())), 0)
            })
        };
        let mut volumes = summary(AssetKind::Disk).await;
        let snapshots = summary(AssetKind::Snapshot).await;
        let site = self.site.clone();
        let shared = self.ledger.read(move |tx| {
            let mut notices = shared_directories::find(tx, &site)?;
            notices.extend(abnormal::find(tx, &site, abnormal, at)?);
            Ok(notices)
        });
        let notices = shared.await.unwrap_or_else(|error| {
            volumes.set_incomplete(error.to_string());
            Vec::new()
        });
        Report {
            plugin: self.site.plugin.clone(),
            at,
            volumes,
            snapshots,
            notices,
        }
    }

    async fn observe_kind(
        &self,
        kind: AssetKind,
        cursor: &mut String,
        changes: &mut Vec<Observation>,
        abnormal: &mut BTreeMap<BackendId, Text>,
    ) -> Result<Summary> {
        let from = self.clock.now();
        let listing = self.plugin.list(kind).await;
        let until = self.clock.now();
        abnormal.extend(listing.abnormal);
        let listed: Listed = Arc::new(listing.entries);
        let mut summary = Summary::of(listing.coverage, listed.len());
        let observation = |id: &BackendId, evidence| Observation {
            object: Object {
                site: self.site.clone(),
                kind,
                id: id.clone(),
            },
            evidence,
            from,
            until,
        };

        let mut entries = listed.iter();
        while entries.len() > 0 {
            let mut chunk = Vec::with_capacity(CHUNK);
            for (id, size) in entries.by_ref().take(CHUNK) {
                chunk.push(observation(id, Evidence::Present(*size)));
            }
            changes.extend(self.filter(chunk, |judged| judged.is_news).await?);
        }
        let mut unlisted = self
            .look_up_unlisted(kind, &listed, from, cursor, &mut summary)
            .await?;
        if matches!(summary.coverage, Coverage::Complete) {
            let prefix = Object::prefix(self.site, kind);
            let stored = self.ledger.read(move |tx| {
                let mut gone = BTreeSet::new();
                tx.each(KEY, &prefix, |finding: Finding| {
                    let id = finding.object.id;
                    if finding.difference.asset().is_none() && !listed.contains_key(&id) {
                        gone.insert(id);
                    }
                    Ok(())
                })?;
                Ok(gone)
            });
            let gone = stored.await?;
            unlisted.extend(gone.iter().map(|id| observation(id, Evidence::Absent)));
        }
        changes.extend(self.filter(unlisted, |judged| judged.is_news).await?);
        Ok(summary)
    }

    /// Absence from a listing proves little, so each record that it lacks is asked for by id.
    async fn look_up_unlisted(
        &self,
        kind: AssetKind,
        listed: &Listed,
        listed_from: Time,
        cursor: &mut String,
        summary: &mut Summary,
    ) -> Result<Vec<Observation>> {
        let (unlisted_ids, total) = self.unlisted_ids(kind, listed, cursor).await?;
        summary.unchecked = total;
        let was_complete = matches!(summary.coverage, Coverage::Complete);
        let (mut observations, mut failures) = (Vec::new(), 0);
        for (object, at) in unlisted_ids {
            *cursor = object.key();
            let asset = self.ledger.read(move |tx| rules::asset(tx, at.id)).await?;
            let is_stable = |asset: &Asset| {
                matches!(asset.state, AssetState::Ready | AssetState::Missing)
                    && !(listed_from..=self.clock.now()).contains(&asset.changed_at)
            };
            let Some(mut asset) = asset.filter(is_stable) else {
                summary.unchecked -= 1;
                continue;
            };
            let (catalog, plugin) = (&self.catalog, &self.site.plugin);
            let flags = catalog.flags_now(plugin, &asset.spec).cloned();
            asset.spec.access.set_flags(flags.as_ref());
            let spec = &asset.spec;
            let secrets = catalog.secrets_for(&spec.secrets, plugin, spec.profile.as_ref());
            let unlisted = was_complete.then(|| Unlisted {
                listed: listed.keys().next(),
            });
            let presence = self.plugin.look_up(&asset, &secrets, unlisted).await;
            let is_blind = presence == Presence::Unreliable;
            let evidence = match presence {
                Presence::Present(size) => Evidence::Present(size),
                Presence::Absent => Evidence::Absent,
                Presence::ProbablyAbsent => Evidence::Doubted,
                Presence::Unreliable if was_complete => Evidence::Doubted,
                Presence::Unreliable if summary.coverage == Coverage::Unsupported => {
                    Evidence::Unknowable
                }
                Presence::Unreliable => break,
                Presence::Unsupported if was_complete => Evidence::Absent,
                Presence::Unsupported => break,
                Presence::Unknown(why) => {
                    summary
                        .set_incomplete(format!("{} could not be checked by id: {why}", asset.at));
                    failures += 1;
                    if failures < LOOK_UP_FAILURES {
                        continue;
                    }
                    break;
                }
            };
            if was_complete && matches!(evidence, Evidence::Present(_)) {
                summary.set_incomplete(format!("the listing leaves out {object}, which exists"));
            }
            observations.push(Observation {
                object,
                evidence,
                from: listed_from,
                until: self.clock.now(),
            });
            if is_blind {
                summary.is_blind = true;
                continue;
            }
            summary.unchecked -= 1;
            summary.checked_by_id += 1;
            sleep(LOOK_UP_PAUSE).await;
        }
        Ok(observations)
    }

    /// This round's share of the held ids that the listing lacks, and how many there are in all.
    async fn unlisted_ids(
        &self,
        kind: AssetKind,
        listed: &Listed,
        cursor: &str,
    ) -> Result<(Vec<(Object, AssetKey)>, u64)> {
        let (mut ahead, mut behind, mut total) = (Vec::new(), Vec::new(), 0);
        let mut after = None;
        loop {
            let prefix = Object::prefix(self.site, kind);
            let page = self
                .ledger
                .read(move |tx| tx.page::<Claim>(Range::of(KEY, &prefix).after(after.as_deref())))
                .await?;
            for Claim { object, state, .. } in page.items {
                if let (ClaimState::Held(at), false) = (state, listed.contains_key(&object.id)) {
                    total += 1;
                    let is_ahead = object.key().as_str() > cursor;
                    let share = if is_ahead { &mut ahead } else { &mut behind };
                    if share.len() < LOOK_UPS_PER_ROUND {
                        share.push((object, at));
                    }
                }
            }
            after = page.next;
            if after.is_none() {
                ahead.extend(behind);
                ahead.truncate(LOOK_UPS_PER_ROUND);
                return Ok((ahead, total));
            }
        }
    }

    /// The observations whose judgement passes a test.
    async fn filter(
        &self,
        observations: Vec<Observation>,
        keep: fn(&findings::Judgement) -> bool,
    ) -> Result<Vec<Observation>> {
        let (clock, catalog) = (self.clock.clone(), self.catalog.clone());
        let read = self.ledger.read(move |tx| {
            let mut kept = Vec::new();
            for seen in observations {
                if keep(&findings::judge(tx, &catalog, &seen, clock.now())?) {
                    kept.push(seen);
                }
            }
            Ok(kept)
        });
        read.await
    }

    async fn apply(&self, engine: &Engine, changes: Vec<Observation>) -> Result<()> {
        let grace_ends = Instant::now() + GRACE;
        let unsettled = |judged: &findings::Judgement| {
            let difference = judged.finding.as_ref().map(|it| &it.difference);
            matches!(difference, Some(Difference::Unsettled { .. }))
        };
        for chunk in changes.chunks(CHUNK) {
            while Instant::now() < grace_ends
                && !self.filter(chunk.to_vec(), unsettled).await?.is_empty()
            {
                sleep(GRACE / 100).await;
            }
            let chunk = chunk.to_vec();
            let applied = engine.transact(move |tx, env| {
                let mut found = Vec::new();
                for seen in &chunk {
                    let judged = findings::apply(tx, env, seen)?;
                    let finding = judged.finding.filter(|_| judged.is_news);
                    found.extend(finding.map(|it| Problem::found(tx, it)));
                }
                Ok(found)
            });
            for problem in applied.await? {
                let Problem::Finding(asset, finding) = problem else {
                    continue;
                };
                let disk = asset.map(|at| tracing::field::display(at.name));
                let (object, kind) = (&finding.object, <&str>::from(&finding.difference));
                tracing::warn!(plugin = %self.site.plugin, disk, "{object} is {kind}");
            }
        }
        Ok(())
    }
}
