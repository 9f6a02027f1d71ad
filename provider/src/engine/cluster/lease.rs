//! Holding this member's lease, and watching a few of the others'.

use std::{os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::{
    config::{Cluster, Config},
    engine::{Clock, Engine, Setup, crash, transact::Context},
    host::boot::Uptime,
    ledger::{Fault, Ledger, RestoreCheck, Tx, Writer},
    model::{Error, Member, MemberName, Read, Reason, Result, Text},
    rules::{
        calendar, leases,
        members::{self, Joined},
        mounts, plugins, restoration, unreported,
    },
};

/// Starts this process's incarnation, and says until when it may call plugins. After a
/// reboot, no path is on record as published by the time that anybody can ask for one.
async fn join(
    ledger: &Ledger,
    clock: &Clock,
    config: &Arc<Config>,
) -> Result<(Joined, Option<Uptime>)> {
    let asked = Uptime::now();
    let failed = |error| Fault::new(format!("{}: {error}", config.state_dir.display()));
    let directory = config.state_dir.metadata().map_err(failed)?;
    let (device, inode) = (directory.dev(), directory.ino());
    let until = (config.cluster.as_ref()).map(|it| asked + leases::usable(it.lease));
    let (clock, config) = (clock.clone(), config.clone());
    let join = move |tx: &mut Tx<'_>| {
        let now = clock.set(tx)?;
        let boot = clock.boot()?;
        let joined = match &config.cluster {
            Some(Cluster { member, lease, .. }) => {
                let seat = Text::new(format!("{}/{device}/{inode}", boot.id));
                leases::join(tx, member, &boot, &seat, *lease, now)?
            }
            None => members::join(tx, &MemberName::standalone(), &boot, now)?,
        };
        calendar::note_date(tx, now)?;
        if joined.rebooted {
            let setup = Setup::new(joined.clone(), config.clone());
            Context::new(setup, &clock, Uuid::now_v7(), None)
                .run(|env| mounts::remount(tx, env))?;
        }
        Ok(joined)
    };
    let joined = ledger.write(join).await?;
    if joined.rebooted {
        tracing::info!("the machine has rebooted; every held disk will be published again");
    }
    Ok((joined, until))
}

/// A ledger that turns out to be old is paused in the very transaction that finds it so.
fn restore_check(config: &Config) -> RestoreCheck {
    let offers = config.catalog.plugins.values();
    let sites: Vec<_> = offers.map(|offer| offer.site.clone()).collect();
    let member = config.cluster.as_ref().map(|cluster| &cluster.member);
    let is_shared = member.is_some();
    RestoreCheck::new(&config.state_dir, member, move |tx, how| {
        let now = tx.clock()?;
        restoration::record(tx, now)?;
        if is_shared {
            let mut members = Vec::new();
            tx.each_intact(|member: Member| members.push(member.name))?;
            unreported::expect(tx, members, now)?;
        }
        plugins::pause_restored(tx, &sites, how, now)
    })
}

/// Only time tells whether the process that last had this name is dead, or still runs.
pub async fn first_join(
    ledger: &Ledger,
    clock: &Clock,
    config: &Arc<Config>,
) -> Result<(Joined, Option<Uptime>)> {
    let lease = (config.cluster.as_ref()).map_or(Duration::ZERO, |it| it.lease);
    ledger.check_for_restores(restore_check(config)).await;
    let deadline = Uptime::now() + lease * 3 / 2;
    loop {
        match join(ledger, clock, config).await {
            Err(Error::Refused(refusal)) if refusal.reason != Reason::NameTaken => {
                return Err(refusal.into());
            }
            Err(_) if Uptime::now() < deadline => sleep(lease / 20).await,
            joined => return joined,
        }
    }
}

impl Engine {
    pub(in crate::engine) async fn keep_leases(self: Arc<Self>, writer: Writer, length: Duration) {
        tokio::join!(
            self.renew_always(&writer, length),
            self.guard.watch_expiry(),
            self.watch_leases(&writer, length)
        );
    }

    async fn renew_always(&self, writer: &Writer, length: Duration) {
        loop {
            let asked = Uptime::now();
            let kept = match self.renew(writer, asked + leases::usable(length)).await {
                Err(Error::Fenced) => self.rejoin().await,
                renewed => renewed,
            };
            let pause = match kept {
                Ok(()) => length / leases::RENEWALS,
                Err(error) => {
                    self.guard.fail(&error);
                    length / 20
                }
            };
            (asked + pause).reached().await;
        }
    }

    async fn renew(&self, writer: &Writer, until: Uptime) -> Result<()> {
        let (me, clock) = (self.me(), self.clock.clone());
        let renew = move |tx: &mut Tx<'_>| leases::renew(tx, &me, clock.follow(tx)?);
        self.count_fenced(writer.write(renew).await)?;
        self.guard.extend(&self.me(), Some(until));
        Ok(())
    }

    async fn rejoin(&self) -> Result<()> {
        if self.guard.check().is_ok() {
            self.guard.fail(&Error::Fenced);
        }
        let (joined, until) = join(&self.ledger, &self.clock, &self.config()).await?;
        let me = joined.me.clone();
        tracing::warn!(
            incarnation = me.number,
            "this member had lost its lease, and has joined again"
        );
        self.change_setup(|setup| setup.joined = joined);
        self.guard.extend(&me, until);
        self.members_changed.notify_one();
        Ok(())
    }

    async fn watch_leases(&self, writer: &Writer, length: Duration) {
        loop {
            // A failure here is the ledger's, which the renewals report.
            let pause = self.mark_overdue(writer, length / 2).await;
            let _ = timeout(pause.unwrap_or(length / 10), self.ring_changed.notified()).await;
        }
    }

    /// Marks those that are overdue, and says how soon another may be.
    async fn mark_overdue(&self, writer: &Writer, mut pause: Duration) -> Result<Duration> {
        let setup = self.setup();
        let (now, observed) = self
            .read(move |tx| {
                let (me, now) = (&setup.joined.me, tx.clock()?);
                let watched = setup.ring.watched_by(&me.member);
                let observed =
                    watched.filter_map(|name| leases::observe(tx, me, name, now).transpose());
                Ok((now, observed.collect::<Result<Vec<_>>>()?))
            })
            .await?;
        for leases::Observed { lease, due } in observed {
            if due > now {
                pause = pause.min(due.since(now));
                continue;
            }
            crash::hold("overdue").await;
            let (me, member) = (self.me(), lease.holder.member.clone());
            let mark =
                move |tx: &mut Tx<'_>| leases::mark_unreachable(tx, &me, &lease, tx.clock()?);
            match writer.write(mark).await? {
                true => tracing::warn!(%member, "its lease ran out; marked it unreachable"),
                false => tracing::info!(%member, "its lease was overdue, but has changed since"),
            }
        }
        Ok(pause)
    }

    /// Without this, the others take over when the lease runs out.
    pub(in crate::engine) async fn leave(&self) {
        let me = self.me();
        let leave = async {
            self.guard.check()?;
            let leave = move |tx: &mut Tx<'_>| leases::leave(tx, &me, tx.clock()?);
            self.ledger.write(leave).await
        };
        if let Err(error) = leave.await {
            tracing::warn!("cannot hand over: {error}");
        }
    }
}
