//! Holding this member's lease, and watching a few of the others'.

use std::{future::pending, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::{Clock, Engine, crash, transact};
use crate::{
    config::{Cluster, Config},
    ledger::{Express, Ledger, Tx},
    model::{Error, Incarnation, MemberName, Reason, Result, Text},
    rules::{
        leases,
        members::{self, Joined},
    },
};

/// What this process knows of its lease.
pub struct Standing(watch::Sender<Held>);

struct Held {
    incarnation: u64,
    /// A standalone sidecar holds the state directory's lock instead, for good.
    until: Option<Instant>,
    /// Why the last renewal failed.
    trouble: Option<Text>,
}

impl Standing {
    pub fn new(me: &Incarnation, until: Option<Instant>) -> Self {
        Self(watch::Sender::new(Held {
            incarnation: me.number,
            until,
            trouble: None,
        }))
    }

    fn extend(&self, me: &Incarnation, until: Option<Instant>) {
        self.0.send_replace(Held {
            incarnation: me.number,
            until,
            trouble: None,
        });
    }

    fn fail(&self, error: &Error) {
        let trouble = Some(Text::new(error.to_string()));
        self.0.send_modify(|held| {
            if held.trouble != trouble {
                tracing::warn!("cannot renew the lease: {error}");
            }
            if matches!(error, Error::Fenced) {
                held.until = Some(Instant::now());
            }
            held.trouble = trouble;
        });
    }

    /// Says at once what a request would otherwise wait for the database to show.
    pub fn check(&self) -> Result<()> {
        let held = self.0.borrow();
        if held.until.is_none_or(|until| Instant::now() < until) {
            return Ok(());
        }
        let why = (held.trouble.as_ref()).map_or("the database has not answered", Text::as_str);
        Err(Error::Store(Text::new(format!(
            "this member could not renew its lease, and keeps trying: {why}"
        ))))
    }

    pub async fn held(&self) {
        let is_held = |held: &Held| held.until.is_none_or(|until| Instant::now() < until);
        let _ = self.0.subscribe().wait_for(is_held).await;
    }

    /// Runs calls to a plugin, and drops them before the incarnation's lease can have ended.
    pub async fn within<T>(&self, me: &Incarnation, calls: impl Future<Output = T>) -> Option<T> {
        let lapse = async {
            let mut changes = self.0.subscribe();
            loop {
                let until = match &*changes.borrow_and_update() {
                    held if held.incarnation != me.number => return,
                    held => held.until,
                };
                match until {
                    Some(until) if until <= Instant::now() => return,
                    Some(until) => drop(timeout_at(until, changes.changed()).await),
                    None => pending().await,
                }
            }
        };
        tokio::select! {
            biased;
            () = lapse => None,
            done = calls => Some(done),
        }
    }
}

/// Starts this process's incarnation, and says until when it may call plugins. After a
/// reboot, no path is on record as published by the time that anybody can ask for one.
async fn join(
    ledger: &Ledger,
    clock: &Clock,
    config: &Arc<Config>,
) -> Result<(Joined, Option<Instant>)> {
    let asked = Instant::now();
    let directory = config.state_dir.metadata().map_err(|error| {
        Error::Store(Text::new(format!(
            "{}: {error}",
            config.state_dir.display()
        )))
    })?;
    let until = config
        .cluster
        .as_ref()
        .map(|it| asked + leases::usable(it.lease));
    let (clock, config) = (clock.clone(), config.clone());
    let join = move |tx: &mut Tx<'_>| {
        let now = clock.set(tx)?;
        let boot = clock.boot()?;
        let joined = match &config.cluster {
            Some(Cluster { member, lease, .. }) => {
                let seat = Text::new(format!(
                    "{}/{}/{}",
                    boot.id,
                    directory.dev(),
                    directory.ino()
                ));
                leases::join(tx, member, &boot, &seat, *lease, now)?
            }
            None => members::join(tx, &MemberName::standalone(), &boot, now)?,
        };
        if joined.rebooted {
            transact::before_start(&joined, &config, &clock, |env| members::remount(tx, env))?;
        }
        Ok(joined)
    };
    let joined = ledger.write(join).await?;
    if joined.rebooted {
        tracing::info!("the machine has rebooted; every held disk will be published again");
    }
    Ok((joined, until))
}

/// Only time tells whether the process that last had this name is dead, or a twin.
pub async fn first_join(
    ledger: &Ledger,
    clock: &Clock,
    config: &Arc<Config>,
) -> Result<(Joined, Option<Instant>)> {
    let lease = config
        .cluster
        .as_ref()
        .map_or(Duration::ZERO, |it| it.lease);
    let deadline = Instant::now() + lease * 3 / 2;
    loop {
        match join(ledger, clock, config).await {
            Err(Error::Refused(refusal)) if refusal.reason != Reason::NameTaken => {
                return Err(refusal.into());
            }
            Err(_) if Instant::now() < deadline => sleep(lease / 20).await,
            joined => return joined,
        }
    }
}

impl Engine {
    pub(super) async fn keep_lease(self: Arc<Self>, express: Arc<Express>, length: Duration) {
        loop {
            let asked = Instant::now();
            let kept = match self.renew(&express, asked + leases::usable(length)).await {
                Err(Error::Fenced) => self.rejoin().await,
                renewed => renewed,
            };
            let pause = match kept {
                Ok(()) => length / leases::RENEWALS,
                Err(error) => {
                    self.standing.fail(&error);
                    length / 20
                }
            };
            sleep_until(asked + pause).await;
        }
    }

    async fn renew(&self, express: &Express, until: Instant) -> Result<()> {
        let (me, clock) = (self.me(), self.clock.clone());
        let renew = move |tx: &mut Tx<'_>| {
            let now = clock.follow(tx)?;
            leases::renew(tx, &me, now)
        };
        self.count_fenced(express.write(renew).await)?;
        self.standing.extend(&self.me(), Some(until));
        Ok(())
    }

    async fn rejoin(&self) -> Result<()> {
        if self.standing.check().is_ok() {
            self.standing.fail(&Error::Fenced);
        }
        let (joined, until) = join(&self.ledger, &self.clock, &self.config()).await?;
        let me = joined.me.clone();
        tracing::warn!(
            incarnation = me.number,
            "this member had lost its lease, and has joined again"
        );
        self.change_setup(|setup| setup.joined = joined);
        self.standing.extend(&me, until);
        self.roster_changed.notify_one();
        Ok(())
    }

    pub(super) async fn watch_leases(self: Arc<Self>, express: Arc<Express>, length: Duration) {
        loop {
            // A failure here is the ledger's, which the renewals report.
            let pause = self.judge_leases(&express, length / 2).await;
            let _ = timeout(pause.unwrap_or(length / 10), self.ring_changed.notified()).await;
        }
    }

    /// Marks those that are overdue, and says how soon another may be.
    async fn judge_leases(&self, express: &Express, mut pause: Duration) -> Result<Duration> {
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
            let mark = move |tx: &mut Tx<'_>| {
                let now = tx.clock()?;
                leases::mark_unreachable(tx, &me, &lease, now)
            };
            match express.write(mark).await? {
                true => tracing::warn!(%member, "its lease ran out; marked it unreachable"),
                false => tracing::info!(%member, "its lease was overdue, but has changed since"),
            }
        }
        Ok(pause)
    }

    /// Without this, the others take over when the lease runs out.
    pub(super) async fn leave(&self) {
        let me = self.me();
        let leave = async {
            self.standing.check()?;
            let leave = move |tx: &mut Tx<'_>| {
                let now = tx.clock()?;
                leases::leave(tx, &me, now)
            };
            self.ledger.write(leave).await
        };
        if let Err(error) = leave.await {
            tracing::warn!("cannot hand over: {error}");
        }
    }
}
