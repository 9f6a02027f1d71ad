//! A listener's budget: how many connections it may have, how many bytes they
//! may hold, and for how long. Whoever takes too much is closed, and nobody else is refused.

use std::{
    os::fd::RawFd,
    sync::{Arc, Mutex, MutexGuard, atomic::Ordering},
    time::{Duration, Instant},
};

use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};

use super::{
    Gate, LocalUser,
    accounts::{Accounts, Awaiting, CloseSignals, Closed, Id, Limits},
};
use crate::{
    model::{Reason, Refusal},
    support::sync::lock,
};

/// Kept from callers, for the ledger, the plugins and secrets files.
const SPARE_DESCRIPTORS: usize = 128;
/// A listing takes ten times its size to make, and the ledger reads one at a time anyway.
const LISTINGS_AT_ONCE: usize = 2;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// For a connection that was only just accepted to make its call, or a brief call to end.
const GRACE: Duration = Duration::from_millis(20);
const ROOM_POLL: Duration = Duration::from_millis(20);

pub struct Budget {
    gate: Arc<Gate>,
    limits: Limits,
    accounts: Mutex<Accounts>,
    listings: Arc<Semaphore>,
    small_reads: Arc<Semaphore>,
}

impl Budget {
    pub fn new(gate: &Arc<Gate>, limits: Limits) -> Arc<Self> {
        (gate.connections_wanted).fetch_add(limits.connections, Ordering::Relaxed);
        Arc::new(Self {
            gate: gate.clone(),
            limits,
            accounts: Mutex::new(Accounts::new(limits)),
            listings: Arc::new(Semaphore::new(LISTINGS_AT_ONCE)),
            small_reads: Arc::new(Semaphore::new(LISTINGS_AT_ONCE)),
        })
    }

    pub fn gate(&self) -> &Arc<Gate> {
        &self.gate
    }

    /// Takes a new connection, and closes the longest idle one if need be: refusing the
    /// newest would let idle connections keep everyone else out.
    pub(super) async fn open(self: &Arc<Self>, fd: RawFd) -> Option<(Peer, CloseSignals)> {
        let allowed = getrlimit(Resource::Nofile).current;
        let allowed = allowed.map_or(usize::MAX, |it| it.try_into().unwrap_or(usize::MAX));
        let spare = SPARE_DESCRIPTORS.min(allowed / 2);
        // Where descriptors are short, every listener gives up the same part.
        let wanted = self.gate.connections_wanted.load(Ordering::Relaxed);
        let max = (self.limits.connections * wanted.min(allowed - spare) / wanted).max(2);
        // The kernel hands out the lowest free descriptor, so its number says how many are in use.
        let is_last = fd.unsigned_abs() as usize >= allowed - spare / 4;
        let is_full = || is_last || lock(&self.accounts).connections() >= max;
        if is_full() && !lock(&self.accounts).has_idle_for(GRACE) {
            sleep(GRACE).await;
        }
        if is_full() {
            let idle = lock(&self.accounts).close_longest_idle();
            let (name, which) = (self.limits.name, idle.as_ref().map_or("new", |_| "idle"));
            let why = format!(
                "closing a connection that is {which}, since {name} has no room for another of its {max}; have callers share connections, or raise `ulimit -n` if it is below {}",
                wanted + SPARE_DESCRIPTORS
            );
            (self.gate).refused("connect", &Reason::Overloaded.because(why));
            let _ = timeout(SWEEP_INTERVAL, idle?.gone.cancelled()).await;
        }
        let signals = CloseSignals::default();
        let mut accounts = lock(&self.accounts);
        accounts.max_busy = max - self.limits.reserved.min(max / 2);
        let id = accounts.open(signals.clone(), Instant::now());
        if !std::mem::replace(&mut accounts.is_swept, true) {
            tokio::spawn(self.clone().sweep());
        }
        let budget = self.clone();
        Some((
            Peer {
                budget,
                id,
                user: None,
            },
            signals,
        ))
    }

    /// Runs for as long as there are connections.
    async fn sweep(self: Arc<Self>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            let mut accounts = lock(&self.accounts);
            let late = accounts.close_late(Instant::now());
            accounts.is_swept = accounts.connections() > 0;
            let goes_on = accounts.is_swept;
            drop(accounts);
            self.report(late);
            if !goes_on {
                return;
            }
        }
    }

    fn report(&self, closed: Vec<Closed>) {
        for Closed { code, why } in closed {
            self.gate.log_rate_limited(code, |unlogged| {
                let name = self.limits.name;
                tracing::warn!(code, unlogged, "closed a connection to {name}: {why}");
            });
        }
    }
}

/// The caller at the other end of one connection.
#[derive(Clone)]
pub struct Peer {
    budget: Arc<Budget>,
    id: Id,
    /// On the API's unix socket.
    pub user: Option<Arc<LocalUser>>,
}

impl Peer {
    pub fn gate(&self) -> &Gate {
        &self.budget.gate
    }

    /// Counts memory against this connection, until the charge is dropped.
    pub fn charge(&self, awaiting: Awaiting, bytes: usize) -> Charge {
        let (id, closed) = self.accounts().charge(self.id, awaiting, bytes);
        self.budget.report(closed);
        let peer = self.clone();
        Charge { peer, id }
    }

    /// Keeps the connection from counting as idle, until this is dropped.
    pub fn begin_call(&self) -> Busy {
        self.accounts().begin_call(self.id);
        Busy(self.clone())
    }

    /// Whether a call may last, without tying up one of the listener's last connections.
    pub fn has_room(&self) -> bool {
        self.accounts().may_be_busy(self.id)
    }

    /// The refusal for a call when [`Self::has_room`] is false.
    pub fn overloaded(&self) -> Refusal {
        Reason::Overloaded.because(format!(
            "nearly every connection that {} may have is in use; try again when some calls have ended, have callers share connections, or raise `ulimit -n`",
            self.budget.limits.name
        ))
    }

    /// Waits until there is room for a large answer. Keep the permit until that is charged.
    pub async fn list_permit(&self) -> Permit {
        let permit = self.budget.listings.clone().acquire_owned().await.ok();
        while !self.make_room() {
            sleep(ROOM_POLL).await;
        }
        Permit { _permit: permit }
    }

    /// The same, if it takes no waiting.
    pub fn try_list_permit(&self) -> Option<Permit> {
        let permit = Some(self.budget.listings.clone().try_acquire_owned().ok()?);
        self.make_room().then_some(Permit { _permit: permit })
    }

    /// For reading a few records, which waits only for other such reads.
    pub async fn small_read_permit(&self) -> Permit {
        let permit = self.budget.small_reads.clone().acquire_owned().await.ok();
        Permit { _permit: permit }
    }

    fn make_room(&self) -> bool {
        let (has_room, closed) = self.accounts().make_room(Instant::now());
        self.budget.report(closed);
        has_room
    }

    pub(super) fn close(&self) {
        self.accounts().close(self.id);
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        lock(&self.budget.accounts)
    }
}

pub struct Charge {
    peer: Peer,
    id: Id,
}

impl Charge {
    pub fn set(&self, awaiting: Awaiting, bytes: usize) {
        let closed = self.peer.accounts().change(self.id, awaiting, bytes);
        self.peer.budget.report(closed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.peer.accounts().release(self.id);
    }
}

pub struct Busy(Peer);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.accounts().end_call(self.0.id);
    }
}

pub struct Permit {
    _permit: Option<OwnedSemaphorePermit>,
}
