//! Readiness. The socket answers before the engine exists and after it has stopped,
//! and every "not now" has a reason, a log line and a count. Each listener has a [`Budget`].

mod accounts;
mod bodies;
mod budget;
mod guarded;
pub mod http1;
mod reload;
mod user;

use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicUsize},
    time::{Duration, Instant, SystemTime},
};

use tokio::sync::watch;

pub use self::{
    accounts::{Awaiting, Limits},
    bodies::{CALL_BYTES, receive, until_sent},
    budget::{Budget, Busy, Charge, Peer, Permit},
    guarded::Guarded,
    user::LocalUser,
};

use crate::{
    engine::{Engine, shutting_down},
    metrics::Metrics,
    model::{Reason, Refusal, Text, Time},
    proto::FrontEndStatus,
    support::sync::lock,
};

/// Repeated refusals are logged once in this long, for each reason.
const LOG_EVERY: Duration = Duration::from_secs(1);

pub struct Gate {
    phase: watch::Sender<Phase>,
    metrics: Arc<Metrics>,
    started_at: Time,
    front_ends: Mutex<BTreeMap<String, FrontEndStatus>>,
    /// When each reason was last logged, and how often it has been given since.
    logged: Mutex<HashMap<&'static str, (Instant, u64)>>,
    /// By all the listeners together.
    connections_wanted: AtomicUsize,
    reloads: reload::Reloads,
    /// As it was at the start.
    mount_root: OnceLock<PathBuf>,
}

#[derive(Clone)]
enum Phase {
    /// With what it waits for, if that is known.
    Starting(Option<Text>),
    Open(Arc<Engine>),
    Closing,
    Closed,
}

impl Gate {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        let phase = watch::Sender::new(Phase::Starting(None));
        Self {
            phase,
            metrics,
            started_at: SystemTime::now().into(),
            front_ends: Mutex::default(),
            logged: Mutex::default(),
            connections_wanted: AtomicUsize::default(),
            reloads: reload::Reloads::default(),
            mount_root: OnceLock::new(),
        }
    }

    pub fn set_mount_root(&self, dir: PathBuf) {
        let _ = self.mount_root.set(dir);
    }

    /// Known even while there is no engine.
    pub fn mount_root(&self) -> Option<PathBuf> {
        match self.engine() {
            Ok(engine) => Some(engine.config().catalog.mount_root.clone()),
            Err(_) => self.mount_root.get().cloned(),
        }
    }

    pub fn still_starting(&self, why: Text) {
        let earlier = self.phase.send_replace(Phase::Starting(Some(why.clone())));
        if !matches!(earlier, Phase::Starting(Some(known)) if known == why) {
            tracing::warn!("waiting for the database: {why}");
        }
    }

    pub fn migrating(&self, how_far: Text) {
        tracing::info!("{how_far}");
        self.phase.send_replace(Phase::Starting(Some(how_far)));
    }

    pub fn waits_for_database(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Starting(Some(_)))
    }

    pub fn open(&self, engine: Arc<Engine>) {
        self.phase.send_replace(Phase::Open(engine));
    }

    /// From now on every request is told that we are shutting down.
    pub fn begin_closing(&self) {
        self.phase.send_replace(Phase::Closing);
    }

    /// Lets the listeners end.
    pub fn close(&self) {
        self.phase.send_replace(Phase::Closed);
    }

    pub fn engine(&self) -> Result<Arc<Engine>, Refusal> {
        match &*self.phase.borrow() {
            Phase::Open(engine) => Ok(engine.clone()),
            Phase::Starting(Some(why)) => Err(Reason::Starting.because(format!(
                "the sidecar is starting, and waits for its database: {why}"
            ))),
            Phase::Starting(None) => {
                Err(Reason::Starting
                    .because("the sidecar is starting, and its ledger is not open yet"))
            }
            Phase::Closing | Phase::Closed => Err(shutting_down()),
        }
    }

    /// `None` if the sidecar stops without ever having opened.
    pub async fn opened(&self) -> Option<Arc<Engine>> {
        self.reach(|phase| !matches!(phase, Phase::Starting(_)))
            .await;
        self.engine().ok()
    }

    pub async fn closing(&self) {
        self.reach(|phase| matches!(phase, Phase::Closing | Phase::Closed))
            .await;
    }

    pub async fn closed(&self) {
        self.reach(|phase| matches!(phase, Phase::Closed)).await;
    }

    async fn reach(&self, reached: impl FnMut(&Phase) -> bool) {
        let _ = self.phase.subscribe().wait_for(reached).await;
    }

    pub fn started_at(&self) -> Time {
        self.started_at
    }

    /// Sets what `status` says of a front end.
    pub fn report(&self, name: String, up: bool, detail: String) {
        lock(&self.front_ends).insert(name.clone(), FrontEndStatus { name, up, detail });
    }

    pub fn front_ends(&self) -> Vec<FrontEndStatus> {
        lock(&self.front_ends).values().cloned().collect()
    }

    /// Every front end passes its refusals through here.
    pub fn refused(&self, call: &str, refusal: &Refusal) {
        let code: &'static str = refusal.reason.into();
        if refusal.reason.retry_after().is_none() {
            match refusal.reason {
                Reason::NotFound => tracing::debug!(call, code, "refused: {refusal}"),
                _ => tracing::info!(call, code, "refused: {refusal}"),
            }
            return;
        }
        self.metrics.not_now(code);
        self.log_rate_limited(code, |unlogged| {
            tracing::warn!(call, code, unlogged, "not now: {refusal}");
        });
    }

    /// Logs a connection that failed before it could make a call.
    pub fn refused_connection(
        &self,
        code: &'static str,
        peer: Option<SocketAddr>,
        why: impl Display,
    ) {
        self.log_rate_limited(code, |unlogged| {
            let peer = peer.map(tracing::field::display);
            tracing::warn!(peer, code, unlogged, "refused a connection: {why}");
        });
    }

    /// `log` is told how many lines were left out since the last, if any.
    fn log_rate_limited(&self, code: &'static str, log: impl FnOnce(Option<u64>)) {
        let mut logged = lock(&self.logged);
        match logged.get_mut(code) {
            Some((at, unlogged)) if at.elapsed() < LOG_EVERY => *unlogged += 1,
            earlier => {
                let unlogged = earlier.map(|(_, unlogged)| *unlogged);
                log(unlogged.filter(|count| *count > 0));
                logged.insert(code, (Instant::now(), 0));
            }
        }
    }
}
