//! Following the cluster's members, and listing them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use crate::{
    config::secrets::Secrets,
    engine::Engine,
    model::{
        Catalog, Intent, KEY, Lease, Map, Member, MemberName, ProfileName, Read, Result, SecretsRef,
    },
    rules::{Ring, members, scope::settings},
};

/// Everything is read again after this many leases, in case a commit's signals were
/// lost together with its answer.
const REVIEW_EVERY: u32 = 12;

pub struct MemberView {
    pub member: Member,
    /// Since its lease was last renewed, or since it left.
    pub lease_age: Option<Duration>,
    pub share: f64,
    pub workload: Workload,
}

/// The intents that a member owns, or that wait for it.
#[derive(Clone, Copy, Default)]
pub struct Workload {
    pub intents: u64,
    pub evictions: u64,
}

impl Engine {
    pub(in crate::engine) async fn follow_members(self: Arc<Self>, lease: Duration) {
        // Side by side, so that a secrets file that hangs cannot hold up the ring.
        let changed = Notify::new();
        tokio::join!(
            self.follow_ring(lease, &changed),
            self.share_settings(lease, &changed)
        );
    }

    /// Work is looked at again after every change, since it may have lost or found an owner.
    async fn follow_ring(self: &Arc<Self>, lease: Duration, changed: &Notify) {
        loop {
            self.guard.held().await;
            changed.notify_one();
            if self.review_members().await.is_err() {
                sleep(lease / 10).await;
                continue;
            }
            self.clone().wake_all(None).await;
            let _ = timeout(lease * REVIEW_EVERY, self.members_changed.notified()).await;
        }
    }

    /// Keeps this member's row true to its configuration, and to secrets files that change.
    async fn share_settings(&self, lease: Duration, changed: &Notify) {
        loop {
            changed.notified().await;
            while self.record_settings().await.is_err() {
                sleep(lease / 10).await;
            }
        }
    }

    async fn record_settings(&self) -> Result<()> {
        let config = self.config();
        let theirs = config.clone();
        let secrets = tokio::task::spawn_blocking(move || secrets(&theirs.catalog)).await;
        let secrets = secrets.unwrap_or_default();
        let settings = settings::of(&config.catalog, &secrets, config.mesos.is_some());
        self.transact(move |tx, env| settings::record(tx, env, &settings))
            .await
    }

    async fn review_members(&self) -> Result<()> {
        let setup = self.setup();
        let offered = (setup.plugins.iter())
            .filter(|(_, hosted)| hosted.site.member.is_none() && hosted.plugin.facts().is_some());
        let offered: BTreeSet<_> = offered.map(|(name, _)| name.clone()).collect();
        self.transact(move |tx, env| members::offer(tx, env, &offered))
            .await?;

        let ring = self
            .read(|tx| Ok(Ring::of(&tx.all::<Member>(KEY, "")?)))
            .await?;
        if ring != *setup.ring {
            self.metrics.ring_changed();
            self.change_setup(|setup| setup.ring = Arc::new(ring));
            self.ring_changed.notify_waiters();
        }
        Ok(())
    }

    pub async fn members(&self) -> Result<Vec<MemberView>> {
        let is_alone = self.config().cluster.is_none();
        self.read(move |tx| {
            let mut work = BTreeMap::<MemberName, Workload>::new();
            tx.each(KEY, "", |intent: Intent| {
                let is_eviction = intent.eviction().is_some_and(|it| !it.is_loose);
                if let Some(member) = intent.pinned_to.or(intent.owner.map(|owner| owner.member)) {
                    let work = work.entry(member).or_default();
                    work.intents += 1;
                    work.evictions += u64::from(is_eviction);
                }
                Ok(())
            })?;
            let leases = tx.all::<Lease>(KEY, "")?.into_iter();
            let renewed: BTreeMap<_, _> =
                leases.map(|it| (it.holder.member, it.renewed_at)).collect();
            let (mut members, now) = (tx.all::<Member>(KEY, "")?, tx.clock()?);
            let ring = Ring::of(&members);
            let view = |member: Member| MemberView {
                lease_age: (!is_alone)
                    .then(|| now.since(*renewed.get(&member.name).unwrap_or(&member.seen_at))),
                share: match is_alone {
                    true => 1.0,
                    false => ring.share(&member.name),
                },
                workload: work.get(&member.name).copied().unwrap_or_default(),
                member,
            };
            members.retain(|it| !it.removed);
            Ok(members.into_iter().map(view).collect())
        })
        .await
    }
}

/// What each profile's calls would carry. A file that cannot be read is reported by its calls.
fn secrets(catalog: &Catalog) -> BTreeMap<ProfileName, Map> {
    let read = catalog.profiles.iter().filter_map(|(name, profile)| {
        let files = catalog.secrets_for(&SecretsRef::Unknown, &profile.plugin, Some(name));
        let read = |file| Secrets::read(file).ok().map(|it| it.expose().clone());
        let mut secrets = files.general.as_deref().map_or(Some(Map::new()), read)?;
        for (stage, file) in &files.stages {
            let pairs = read(file)?.into_iter();
            secrets.extend(pairs.map(|(key, value)| (format!("{stage}/{key}"), value)));
        }
        Some((name.clone(), secrets))
    });
    read.collect()
}
