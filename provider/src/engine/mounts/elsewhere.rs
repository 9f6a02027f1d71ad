//! Reporting our stray mounts to the other members, and checking requests against theirs.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::owners::Subject;
use crate::{
    engine::Engine,
    model::{AccessMode, Asset, MemberName, Mounted, Publication, Read, Result},
    rules::{self, recovery, unreported},
};

/// How often, at most, a member looks for stray mounts to tell the others of.
const REPORT_EVERY: Duration = Duration::from_secs(2);
const REPORT_AT_LEAST_EVERY: Duration = Duration::from_secs(25);

impl Engine {
    /// Keeps this member's stray mounts in the ledger, where the others see them.
    pub(in crate::engine) async fn report_strays_regularly(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            // Whoever keeps the lease reports a ledger that is away.
            let _ = self.report_strays().await;
            // With many mounts, this keeps it to a small part of one core.
            sleep((began.elapsed() * 200).clamp(REPORT_EVERY, REPORT_AT_LEAST_EVERY)).await;
        }
    }

    async fn report_strays(&self) -> Result<()> {
        // Read first, so that only a look at the restored ledger answers for it.
        let me = self.member();
        let read = self.read(move |tx| {
            let (awaited, on_record) = (unreported::awaited(tx)?, unreported::on_record(tx)?);
            let told = (recovery::unexplained(tx)?.into_iter()).find(|it| it.member == me);
            let is_asked = awaited.contains(&me) || awaited != on_record;
            Ok((is_asked, told.map(|it| it.strays).unwrap_or_default()))
        });
        let (is_asked, told) = read.await?;
        let strays = self.strays_and_disks().await?.into_iter();
        let now: Vec<_> = strays.map(|it| it.0.at).collect();
        if told == now && !is_asked {
            return Ok(());
        }
        self.transact(move |tx, env| {
            if is_asked {
                unreported::stop_awaiting(tx, &env.me.member)?;
            }
            recovery::change_unexplained(tx, &env.me.member, |it| it.strays = now.clone())
        })
        .await
    }

    /// Why a volume must not be deleted, going by what the others have said or have yet to.
    pub(super) async fn mount_elsewhere(&self, subject: &Subject) -> Result<Option<String>> {
        let (config, me) = (self.config(), self.member());
        if config.cluster.is_none() {
            return Ok(None);
        }
        let read = self.read(|tx| Ok((recovery::unexplained(tx)?, unreported::awaited(tx)?)));
        let (all, mut awaited) = read.await?;
        for report in all.iter().filter(|it| it.member != me) {
            let is_it = |at: &&Mounted| {
                (at.volume.as_ref()).is_some_and(|it| subject.is(it, &config.catalog))
            };
            let unknown = report.strays.iter().find(|at| at.volume.is_none());
            let found = report.strays.iter().find(is_it);
            if let Some(at) = found.or(self.may_be(unknown, subject).await?) {
                return Ok(Some(is_stray(at, &report.member)));
            }
        }
        awaited.remove(&me);
        let is_shared = config.catalog.plugins.iter().any(|(name, offer)| {
            offer.site.member.is_none() && subject.plugin.as_ref().is_none_or(|it| it == name)
        });
        Ok((is_shared && !awaited.is_empty()).then(|| {
            format!(
                "the ledger was restored or lost, and volume {} may be mounted on a member that has not reported since ({}); start each, or `diskward cluster remove NAME` if it is gone for good",
                subject.id,
                rules::listed(&awaited)
            )
        }))
    }

    /// Why a disk that does not allow it must not be published on this node as well.
    pub(super) async fn conflict_elsewhere(
        &self,
        subject: &Subject,
        disk: &Asset,
        read_only: bool,
    ) -> Result<Option<String>> {
        let (config, me, mode) = (self.config(), self.member(), disk.spec.access.mode);
        let is_exclusive =
            !mode.spans_nodes() || (mode == AccessMode::MultiNodeSingleWriter && !read_only);
        if config.cluster.is_none() || !is_exclusive {
            return Ok(None);
        }
        let key = Publication::key_of(disk.at.id, &me);
        let (subject, site) = (subject.clone(), disk.site.clone());
        self.read(move |tx| {
            for report in recovery::unexplained(tx)?.iter().filter(|it| it.member != me) {
                let found = report.strays.iter().find(|at| {
                    at.volume.as_ref().is_some_and(|it| {
                        it.site.member == site.member && subject.is(it, &config.catalog)
                    })
                });
                // One that is here already gains no node.
                if let Some(at) = found
                    && tx.get::<Publication>(&key)?.is_none()
                {
                    let member = &report.member;
                    return Ok(Some(format!(
                        "the disk is {mode}, and {}, or `diskward cluster remove {member}` if that member is gone for good",
                        is_stray(at, member)
                    )));
                }
            }
            Ok(None)
        })
        .await
    }
}

fn is_stray(at: &Mounted, member: &MemberName) -> String {
    format!(
        "{at} on member {member}, and no record explains that; `diskward reconcile` there says what to do"
    )
}
