//! Keeps a process whose lease may have run out from acting.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    task::Poll,
};

use tokio::sync::{Notify, watch};

use crate::{
    host::boot::Uptime,
    model::{Error, Incarnation, Result, Text},
};

/// What this process knows of its lease.
pub struct LeaseGuard {
    held: watch::Sender<Held>,
    lapsed: Notify,
}

struct Held {
    incarnation: u64,
    /// A standalone sidecar holds the state directory's lock instead, for good.
    until: Option<Uptime>,
    /// Why the last renewal failed.
    trouble: Option<Text>,
}

impl Held {
    fn lasts(&self) -> bool {
        self.until.is_none_or(|until| Uptime::now() < until)
    }
}

impl LeaseGuard {
    pub fn new(me: &Incarnation, until: Option<Uptime>) -> Self {
        let held = watch::Sender::new(Held {
            incarnation: me.number,
            until,
            trouble: None,
        });
        Self {
            held,
            lapsed: Notify::new(),
        }
    }

    pub fn extend(&self, me: &Incarnation, until: Option<Uptime>) {
        self.held.send_replace(Held {
            incarnation: me.number,
            until,
            trouble: None,
        });
    }

    pub fn fail(&self, error: &Error) {
        let trouble = Some(Text::new(error.to_string()));
        self.held.send_modify(|held| {
            if held.trouble != trouble {
                tracing::warn!("cannot renew the lease: {error}");
            }
            if matches!(error, Error::Fenced) {
                held.until = Some(Uptime::now());
            }
            held.trouble = trouble;
        });
    }

    /// Says at once what a request would otherwise wait for the database to show.
    pub fn check(&self) -> Result<()> {
        let held = self.held.borrow();
        if held.lasts() {
            return Ok(());
        }
        let why = (held.trouble.as_ref()).map_or("the database has not answered", Text::as_str);
        Err(Error::Store(Text::new(format!(
            "this member could not renew its lease, and keeps trying: {why}"
        ))))
    }

    pub async fn held(&self) {
        let _ = self.held.subscribe().wait_for(Held::lasts).await;
    }

    /// Wakes the calls under way whenever the lease runs out. One timer serves them all.
    pub async fn watch_expiry(&self) {
        let mut changes = self.held.subscribe();
        loop {
            let until = changes.borrow_and_update().until;
            let expire = async {
                if let Some(until) = until {
                    until.reached().await;
                    self.lapsed.notify_waiters();
                }
                pending().await
            };
            tokio::select! { () = expire => {}, _ = changes.changed() => {} }
        }
    }

    /// Runs calls to a plugin, and drops them before the incarnation's lease can have ended.
    pub async fn within<T>(&self, me: &Incarnation, calls: impl Future<Output = T>) -> Option<T> {
        let is_mine = || {
            let held = self.held.borrow();
            held.incarnation == me.number && held.lasts()
        };
        let lapse = async {
            let mut changes = self.held.subscribe();
            loop {
                let lapsed = self.lapsed.notified();
                if !is_mine() {
                    return;
                }
                tokio::select! { () = lapsed => {}, _ = changes.changed() => {} }
            }
        };
        // After a suspension, a call may be woken before the timer is.
        let mut calls = pin!(calls);
        let checked = poll_fn(|cx| match is_mine() {
            true => calls.as_mut().poll(cx).map(Some),
            false => Poll::Ready(None),
        });
        tokio::select! {
            biased;
            done = checked => done,
            () = lapse => None,
        }
    }
}
