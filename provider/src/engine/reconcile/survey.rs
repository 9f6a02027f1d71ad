//! One round of reconciliation: ask a plugin what it has, and have the rules judge each answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::shared_directories;
use crate::{
    engine::{Clock, Engine, Notice, Problem, views::Viewer},
    ledger::Ledger,
    model::{
        Asset, AssetKey, AssetKind, AssetState, BackendId, Catalog, Claim, ClaimState, Difference,
        Finding, Intent, KEY, KeyPart, Object, PluginName, Range, Read, Record, Result, Site, Size,
        Text, Time,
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
/// A create that merely raced the listing settles within this, and is not reported.
const GRACE: Duration = Duration::from_secs(3);

/// The claim that each kind's look-ups last reached.
pub type Cursors = BTreeMap<AssetKind, String>;

pub struct Survey<'a> {
    pub ledger: &'a Ledger,
    pub clock: &'a Clock,
    pub catalog: Arc<Catalog>,
    pub site: &'a Site,
    pub plugin: &'a Plugin,
}

/// How much of a plugin one round saw.
#[derive(Clone, Debug)]
pub struct Report {
    pub plugin: PluginName,
    pub at: Time,
    pub volumes: Extent,
    pub snapshots: Extent,
    /// Disks that share a directory.
    pub notices: Vec<Notice>,
}

#[derive(Clone, Debug)]
pub struct Extent {
    pub coverage: Coverage,
    pub listed: u64,
    pub checked_by_id: u64,
    pub unchecked: u64,
    /// The plugin's answers by id say nothing.
    pub is_blind: bool,
}

impl Extent {
    fn of(coverage: Coverage, listed: usize) -> Self {
        Self {
            coverage,
            listed: listed as u64,
            checked_by_id: 0,
            unchecked: 0,
            is_blind: false,
        }
    }

    pub fn word(&self) -> &'static str {
        match self.coverage {
            Coverage::Complete => "complete",
            Coverage::Incomplete(_) => "incomplete",
            Coverage::Unsupported => "unsupported",
        }
    }

    fn fall_short(&mut self, why: String) {
        if !matches!(self.coverage, Coverage::Incomplete(_)) {
            self.coverage = Coverage::Incomplete(Text::new(why));
        }
    }
}

type Listed = Arc<BTreeMap<BackendId, Option<Size>>>;

impl Survey<'_> {
    /// Reconciles, and records what it finds.
    pub(in crate::engine) async fn record(&self, engine: &Engine, cursors: &mut Cursors) -> Report {
        let mut news = Vec::new();
        let mut report = self.observe(cursors, &mut news).await;
        if let Err(error) = self.apply(engine, news).await {
            report
                .volumes
                .fall_short(format!("its findings could not be recorded: {error}"));
        }
        for extent in [&report.volumes, &report.snapshots] {
            if let (Coverage::Incomplete(why), Some(_)) = (&extent.coverage, self.plugin.facts()) {
                tracing::warn!(plugin = %self.site.plugin, "reconciliation was incomplete: {why}");
            }
        }
        report
    }

    /// The report of a round that was given up.
    pub(super) fn cut_short(&self, why: &str) -> Report {
        let extent = Extent::of(Coverage::Incomplete(Text::new(why)), 0);
        Report {
            plugin: self.site.plugin.clone(),
            at: self.clock.now(),
            volumes: extent.clone(),
            snapshots: extent,
            notices: Vec::new(),
        }
    }

    /// Reconciles, and returns the findings and leftovers without writing anything.
    pub async fn preview(&self) -> Result<(Report, Vec<Problem>)> {
        let mut news = Vec::new();
        let report = self.observe(&mut Cursors::new(), &mut news).await;
        let (site, now) = (self.site.clone(), self.clock.now());
        let (catalog, notices) = (self.catalog.clone(), report.notices.clone());
        let read = self.ledger.read(move |tx| {
            let stored = tx.all::<Finding>(KEY, &site.prefix())?;
            let mut found: BTreeMap<_, _> = stored
                .into_iter()
                .map(|finding| (finding.key(), Some(finding)))
                .collect();
            for seen in &news {
                found.insert(
                    seen.object.key(),
                    findings::judge(tx, &catalog, seen, now)?.finding,
                );
            }
            let mut problems: Vec<_> = found
                .into_values()
                .flatten()
                .map(|it| Problem::found(tx, it))
                .chain(notices.into_iter().map(Problem::Notice))
                .collect();
            for intent in tx
                .all::<Intent>(KEY, "")?
                .into_iter()
                .filter(|intent| intent.site == site)
            {
                problems.extend(
                    Viewer::offline(now)
                        .leftover(tx, intent)?
                        .map(Problem::Leftover),
                );
            }
            Ok(problems)
        });
        Ok((report, read.await?))
    }

    /// Collects the observations that differ from what is on record.
    async fn observe(&self, cursors: &mut Cursors, news: &mut Vec<Observation>) -> Report {
        let at = self.clock.now();
        let mut extent = async |kind| {
            let observed = self
                .observe_kind(kind, cursors.entry(kind).or_default(), news)
                .await;
            observed.unwrap_or_else(|error| {
                Extent::of(Coverage::Incomplete(Text::new(error.to_string())), 0)
            })
        };
        let mut volumes = extent(AssetKind::Disk).await;
        let snapshots = extent(AssetKind::Snapshot).await;
        let site = self.site.clone();
        let shared = self
            .ledger
            .read(move |tx| shared_directories::find(tx, &site));
        let notices = shared.await.unwrap_or_else(|error| {
            volumes.fall_short(error.to_string());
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
        news: &mut Vec<Observation>,
    ) -> Result<Extent> {
        let from = self.clock.now();
        let listing = self.plugin.list(kind).await;
        let until = self.clock.now();
        let listed: Listed = Arc::new(listing.entries);
        let mut extent = Extent::of(listing.coverage, listed.len());
        let observation = |id: &BackendId, evidence| {
            let object = Object {
                site: self.site.clone(),
                kind,
                id: id.clone(),
            };
            Observation {
                object,
                evidence,
                from,
                until,
            }
        };

        let mut entries = listed.iter();
        while entries.len() > 0 {
            let mut chunk = Vec::with_capacity(CHUNK);
            for (id, size) in entries.by_ref().take(CHUNK) {
                chunk.push(observation(id, Evidence::Present(*size)));
            }
            news.extend(self.sift(chunk, |judged| judged.is_news).await?);
        }
        let mut unlisted = self
            .look_up_unlisted(kind, &listed, from, cursor, &mut extent)
            .await?;
        if matches!(extent.coverage, Coverage::Complete) {
            let prefix = Object::prefix(self.site, kind);
            let stored = self.ledger.read(move |tx| {
                let mut gone = BTreeSet::new();
                tx.each(
                    KEY,
                    &prefix,
                    |Finding {
                         object, difference, ..
                     }| {
                        let unheld = difference.asset().is_none();
                        gone.extend(
                            (unheld && !listed.contains_key(&object.id)).then_some(object.id),
                        );
                        Ok(())
                    },
                )?;
                Ok(gone)
            });
            unlisted.extend(
                stored
                    .await?
                    .iter()
                    .map(|id| observation(id, Evidence::Absent)),
            );
        }
        news.extend(self.sift(unlisted, |judged| judged.is_news).await?);
        Ok(extent)
    }

    /// Absence from a listing proves little, so each record that it lacks is asked for by id.
    async fn look_up_unlisted(
        &self,
        kind: AssetKind,
        listed: &Listed,
        listed_from: Time,
        cursor: &mut String,
        extent: &mut Extent,
    ) -> Result<Vec<Observation>> {
        let (suspects, total) = self.suspects(kind, listed, cursor).await?;
        extent.unchecked = total;
        let was_complete = matches!(extent.coverage, Coverage::Complete);
        let (mut observations, mut failures) = (Vec::new(), 0);
        for (object, at) in suspects {
            *cursor = object.key();
            let asset = self.ledger.read(move |tx| rules::asset(tx, at.id)).await?;
            let is_stable = |asset: &Asset| {
                matches!(asset.state, AssetState::Ready | AssetState::Missing)
                    && !(listed_from..=self.clock.now()).contains(&asset.changed_at)
            };
            let Some(mut asset) = asset.filter(is_stable) else {
                extent.unchecked -= 1;
                continue;
            };
            let flags = self
                .catalog
                .flags_now(&self.site.plugin, &asset.spec)
                .cloned();
            asset.spec.access.set_flags(flags.as_ref());
            let spec = &asset.spec;
            let secrets =
                (self.catalog).secrets_for(&spec.secrets, &self.site.plugin, spec.profile.as_ref());
            let unlisted = was_complete.then(|| Unlisted {
                listed: listed.keys().next(),
            });
            let presence = self
                .plugin
                .look_up(&asset, secrets.as_deref(), unlisted)
                .await;
            let is_blind = presence == Presence::Unreliable;
            let evidence = match presence {
                Presence::Present(size) => Evidence::Present(size),
                Presence::Absent => Evidence::Absent,
                Presence::ProbablyAbsent => Evidence::Doubted,
                Presence::Unreliable if was_complete => Evidence::Doubted,
                Presence::Unreliable if extent.coverage == Coverage::Unsupported => {
                    Evidence::Unknowable
                }
                Presence::Unreliable => break,
                Presence::Unsupported if was_complete => Evidence::Absent,
                Presence::Unsupported => break,
                Presence::Unknown(why) => {
                    extent.fall_short(format!("{} could not be checked by id: {why}", asset.at));
                    failures += 1;
                    if failures < LOOK_UP_FAILURES {
                        continue;
                    } else {
                        break;
                    }
                }
            };
            if was_complete && matches!(evidence, Evidence::Present(_)) {
                extent.fall_short(format!("the listing leaves out {object}, which exists"));
            }
            observations.push(Observation {
                object,
                evidence,
                from: listed_from,
                until: self.clock.now(),
            });
            if is_blind {
                extent.is_blind = true;
                continue;
            }
            extent.unchecked -= 1;
            extent.checked_by_id += 1;
            sleep(LOOK_UP_PAUSE).await;
        }
        Ok(observations)
    }

    /// This round's share of the held ids that the listing lacks, and how many there are in all.
    async fn suspects(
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
                    let share = if object.key().as_str() > cursor {
                        &mut ahead
                    } else {
                        &mut behind
                    };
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

    async fn sift(
        &self,
        observations: Vec<Observation>,
        keep: fn(&findings::Judgement) -> bool,
    ) -> Result<Vec<Observation>> {
        let (clock, catalog) = (self.clock.clone(), self.catalog.clone());
        let sift = self.ledger.read(move |tx| {
            let mut kept = Vec::new();
            for seen in observations {
                if keep(&findings::judge(tx, &catalog, &seen, clock.now())?) {
                    kept.push(seen);
                }
            }
            Ok(kept)
        });
        sift.await
    }

    async fn apply(&self, engine: &Engine, news: Vec<Observation>) -> Result<()> {
        let grace_ends = Instant::now() + GRACE;
        let unsettled = |judged: &findings::Judgement| {
            matches!(
                judged.finding,
                Some(Finding {
                    difference: Difference::Unsettled { .. },
                    ..
                })
            )
        };
        for chunk in news.chunks(CHUNK) {
            while Instant::now() < grace_ends
                && !self.sift(chunk.to_vec(), unsettled).await?.is_empty()
            {
                sleep(GRACE / 100).await;
            }
            let chunk = chunk.to_vec();
            let applied = engine.transact(move |tx, env| {
                let mut found = Vec::new();
                for seen in &chunk {
                    let judged = findings::apply(tx, env.catalog, seen, env.now)?;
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
