//! Keeps a process whose lease may have run out from acting.

use std::future::pending;

use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use crate::model::{Error, Incarnation, Result, Text};

/// What this process knows of its lease.
pub struct LeaseGuard(watch::Sender<Held>);

struct Held {
    incarnation: u64,
    /// A standalone sidecar holds the state directory's lock instead, for good.
    until: Option<Instant>,
    /// Why the last renewal failed.
    trouble: Option<Text>,
}

impl LeaseGuard {
    pub fn new(me: &Incarnation, until: Option<Instant>) -> Self {
        Self(watch::Sender::new(Held {
            incarnation: me.number,
            until,
            trouble: None,
        }))
    }

    pub fn extend(&self, me: &Incarnation, until: Option<Instant>) {
        self.0.send_replace(Held {
            incarnation: me.number,
            until,
            trouble: None,
        });
    }

    pub fn fail(&self, error: &Error) {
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
