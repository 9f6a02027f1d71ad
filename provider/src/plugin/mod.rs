//! One CSI plugin: its connection, its calls and, if we run it, its process.
//!
//! No generated CSI type leaves this module, and no text from a plugin leaves it unredacted.

mod adoption;
mod calls;
mod connection;
mod control;
mod convert;
mod handshake;
mod image;
mod launch;
mod limiter;
mod listing;
mod log;
mod lookup;
mod monitor;
mod mounting;
mod next_run;
mod queries;
mod redact;
mod session;
mod supervisor;
#[cfg(test)]
mod tests;

use std::{
    pin::Pin,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, SystemTime},
};

use tokio::{
    sync::{Mutex, Notify, watch},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::{control::Wish, limiter::Limiter, log::Log, redact::Redactor, session::Session};
pub use self::{
    launch::{KEEPER, keep_output, reclaim_strays, sweep_strays},
    limiter::Permit,
    listing::Coverage,
    log::LogLine,
    lookup::{Presence, Unlisted},
    queries::Capacity,
    supervisor::Supervision,
};
use crate::{
    config::PluginConfig,
    metrics::Metrics,
    model::{Facts, PluginName, Text},
};

/// The longest that somebody who only asks a question is kept waiting.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// How long [`Plugin::wait_for_start`] waits for a plugin that is still starting.
const START_GRACE: Duration = Duration::from_secs(10);

/// Decides, after each handshake, whether the plugin that answered may be used.
pub type DriverCheck =
    Arc<dyn Fn(Arc<Facts>) -> Pin<Box<dyn Future<Output = Result<(), Text>> + Send>> + Send + Sync>;

#[derive(Clone, Debug)]
pub struct Health {
    /// When it last came up or went down.
    pub since: SystemTime,
    /// A new `Arc` for every connection, or why there is none.
    pub facts: Result<Arc<Facts>, Down>,
}

/// Why a plugin cannot be used.
#[derive(Clone, Debug, PartialEq)]
pub struct Down {
    pub why: Text,
    /// Its process is new and has yet to answer.
    pub is_starting: bool,
}

impl From<Text> for Down {
    fn from(why: Text) -> Self {
        let is_starting = false;
        Self { why, is_starting }
    }
}

pub struct Plugin {
    name: PluginName,
    /// With the endpoints that are in use, which are an outdated process's own.
    config: watch::Sender<Arc<PluginConfig>>,
    /// As it was when this was started.
    configured: PluginConfig,
    supervision: Supervision,
    outdated: watch::Sender<Option<Text>>,
    wish: watch::Sender<Wish>,
    /// Held by the operator's request that may change `wish`.
    control: Mutex<()>,
    /// It has failed, and waits to be started again.
    is_between_runs: AtomicBool,
    /// Its image has been looked up since an operator last asked for that.
    has_newest_image: AtomicBool,
    log: Arc<Log>,
    metrics: Arc<Metrics>,
    redactor: Arc<Redactor>,
    limiter: Limiter,
    health: watch::Sender<Health>,
    /// Set before `health` says up, and cleared before it says down.
    session: watch::Sender<Option<Arc<Session>>>,
    /// How often it has been started again, and why the run before the last time ended.
    restarts: watch::Sender<(u64, Option<Text>)>,
    /// Asks for an attempt to connect, which `attempted` answers.
    connect_now: Notify,
    attempted: Notify,
    started_at: Instant,
    first_attempt: CancellationToken,
    stopping: CancellationToken,
    stopped: CancellationToken,
}

impl Plugin {
    /// Returns at once. Whatever goes wrong shows in [`Self::health`].
    pub fn start(
        config: PluginConfig,
        supervision: Supervision,
        metrics: Arc<Metrics>,
        check: DriverCheck,
    ) -> Arc<Self> {
        let name = config.name().clone();
        let span = tracing::info_span!(parent: None, "plugin", plugin = %name);
        metrics.set_up(&name, false);
        metrics.add_restarts(&name, 0);
        let unanswered = Down {
            why: Text::new(format!(
                "{} has not answered yet",
                config.endpoint.display()
            )),
            is_starting: config.command.is_some(),
        };
        let plugin = Arc::new(Self {
            name,
            metrics,
            redactor: Arc::default(),
            limiter: Limiter::new(config.max_in_flight),
            health: watch::Sender::new(Health {
                since: SystemTime::now(),
                facts: Err(unanswered),
            }),
            configured: config.clone(),
            supervision,
            outdated: watch::Sender::new(None),
            wish: watch::Sender::new(Wish::Run),
            control: Mutex::default(),
            is_between_runs: AtomicBool::default(),

            has_newest_image: AtomicBool::default(),
            log: Arc::default(),
            config: watch::Sender::new(Arc::new(config)),
            session: watch::Sender::new(None),
            restarts: watch::Sender::new((0, None)),
            connect_now: Notify::new(),
            attempted: Notify::new(),
            started_at: Instant::now(),
            first_attempt: CancellationToken::new(),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
        });
        let monitor = Arc::clone(&plugin).monitor(check);
        tokio::spawn(monitor.instrument(span));
        plugin
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// `None` while it is down.
    pub fn facts(&self) -> Option<Arc<Facts>> {
        self.health.borrow().facts.as_ref().ok().cloned()
    }

    pub fn config(&self) -> Arc<PluginConfig> {
        Arc::clone(&self.config.borrow())
    }

    pub fn restarts(&self) -> u64 {
        self.restarts.borrow().0
    }

    pub fn watch_restarts(&self) -> watch::Receiver<(u64, Option<Text>)> {
        self.restarts.subscribe()
    }

    /// Why its process is not the one that the configuration asks for.
    pub fn outdated(&self) -> Option<Text> {
        self.outdated.borrow().clone()
    }

    /// What it has written lately, after the line of that time.
    pub fn log(&self, after: Option<SystemTime>) -> Vec<LogLine> {
        self.log.after(after)
    }

    /// Waits until the plugin has had its first chance to come up.
    pub async fn wait_for_start(&self) {
        let deadline = self.started_at + START_GRACE;
        let _ = timeout_at(deadline, self.first_attempt.cancelled()).await;
    }

    /// Asks the plugin whether it is well. If it is down, tries to connect first.
    pub async fn probe(&self) -> Result<(), Down> {
        if let Ok(session) = self.session() {
            let ready = self.check_ready(&session.controller, session.node.as_ref(), QUERY_TIMEOUT);
            return Ok(ready.await?);
        }
        // Twice, because the first attempt to end may have begun before we were asked.
        let attempts = async {
            for _ in 0..2 {
                let attempted = self.attempted.notified();
                if self.facts().is_some() {
                    break;
                }
                self.connect_now.notify_one();
                attempted.await;
            }
        };
        let _ = timeout(QUERY_TIMEOUT, self.stopped.run_until_cancelled(attempts)).await;
        self.health.borrow().facts.clone().map(drop)
    }

    /// Waits for room under `max_in_flight`.
    pub async fn permit(&self) -> Permit {
        self.limiter.enter().await
    }

    pub fn try_permit(&self) -> Option<Permit> {
        self.limiter.try_enter()
    }

    /// Applies `new` in place, unless it needs another connection or process.
    #[must_use]
    pub fn reconfigure(&self, new: &PluginConfig) -> bool {
        self.config.send_if_modified(|now| {
            let old = &self.configured;
            let is_same_plugin = old.offer.site == new.offer.site
                && old.endpoint == new.endpoint
                && old.node_endpoint == new.node_endpoint
                && old.command == new.command
                && old.driver == new.driver;
            if is_same_plugin {
                self.limiter.resize(now.max_in_flight, new.max_in_flight);
                *now = Arc::new(PluginConfig {
                    endpoint: now.endpoint.clone(),
                    node_endpoint: now.node_endpoint.clone(),
                    ..new.clone()
                });
            }
            is_same_plugin
        })
    }

    /// Refuses further calls, and ends a supervised plugin unless it is to outlive us.
    pub async fn stop(&self) {
        self.stopping.cancel();
        self.stopped.cancelled().await;
    }
}
