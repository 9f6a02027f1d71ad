//! The task that keeps a plugin connected and, if it has a command, running.

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use super::{Plugin, START_GRACE, Vet, process::Process, session::Session};
use crate::{
    backoff::doubling,
    config::Command,
    model::{Facts, Text},
};

impl Plugin {
    pub(super) async fn monitor(self: Arc<Self>, pid_file: PathBuf, vet: Vet) {
        let _on_exit = [&self.settled, &self.stopped].map(|token| token.clone().drop_guard());
        match &self.config().command {
            Some(command) => self.supervise(command, &pid_file, &vet).await,
            None => {
                let failed = |why| {
                    self.report_down(why);
                    self.settled.cancel();
                };
                self.stopping
                    .run_until_cancelled(self.stay_connected(&vet, failed))
                    .await;
            }
        }
        self.go_down(Text::new("the plugin has been stopped"));
    }

    /// We connect only while our own process runs, so never to a copy that is about to be ended.
    async fn supervise(&self, command: &Command, pid_file: &Path, vet: &Vet) {
        let mut backoff = doubling(Duration::from_millis(100), Duration::from_secs(10));
        let mut last_end = None;
        while !self.stopping.is_cancelled() {
            // The plugin may print its secrets before any call has taught us them.
            let _ = self.secrets(None).await;
            let (endpoint, scrubber) = (self.config().endpoint.clone(), Arc::clone(&self.scrubber));
            let (end, run) = match Process::start(command, &endpoint, pid_file, scrubber).await {
                Err(why) => (why, Duration::ZERO),
                Ok(process) => {
                    let began = Instant::now();
                    if last_end.is_some() {
                        self.restarts.fetch_add(1, Ordering::Relaxed);
                        self.metrics.add_restarts(&self.name, 1);
                    }
                    (
                        self.attend(process, vet, last_end.as_ref()).await,
                        began.elapsed(),
                    )
                }
            };
            if self.stopping.is_cancelled() {
                break;
            }
            let delay = backoff.pause_after(run);
            self.report_down(Text::new(format!(
                "{end}; it is started again after {delay:?}"
            )));
            self.settled.cancel();
            last_end = Some(end);
            tokio::select! {
                () = sleep(delay) => {}
                () = self.stopping.cancelled() => {}
                never = self.decline_to_hurry() => match never {},
            }
        }
    }

    /// Stays connected to one run of the plugin, and says how it ended.
    async fn attend(&self, mut process: Process, vet: &Vet, last_end: Option<&Text>) -> Text {
        let began = Instant::now();
        let failed = |why| {
            let why = match last_end {
                Some(end) => Text::new(format!("{why} (before this, {end})")),
                None => why,
            };
            // Not answering is normal for a process that has just started.
            if began.elapsed() < START_GRACE {
                self.go_down(Text::new(format!("{}{why}", super::STARTING)));
            } else {
                self.report_down(why);
            }
        };
        tokio::select! {
            () = process.exited() => {}
            () = self.stopping.cancelled() => {}
            never = self.stay_connected(vet, failed) => match never {},
        }
        self.go_down(Text::new("the plugin's process is ending"));
        process.end().await
    }

    /// Between two runs there is nothing to connect to, and `probe` should not wait for it.
    async fn decline_to_hurry(&self) -> Infallible {
        loop {
            self.hurry.notified().await;
            self.attempted.notify_waiters();
        }
    }

    async fn stay_connected(&self, vet: &Vet, failed: impl Fn(Text)) -> Infallible {
        let mut backoff = doubling(Duration::from_millis(10), Duration::from_secs(1));
        loop {
            let mut run = Duration::ZERO;
            match self.handshake().await {
                Err(why) => failed(why),
                Ok(session) => {
                    let session = Arc::new(session);
                    let verdict = self.admit(&session.facts, vet).await;
                    match &verdict {
                        Ok(()) => self.go_up(&session),
                        Err(why) => self.report_down(why.clone()),
                    }
                    self.settled.cancel();
                    if verdict.is_ok() {
                        self.attempted.notify_waiters();
                        let began = Instant::now();
                        session.closed().await;
                        run = began.elapsed();
                        self.report_down(Text::new("the plugin closed the connection"));
                    }
                }
            }
            self.attempted.notify_waiters();
            tokio::select! {
                () = sleep(backoff.pause_after(run)) => {}
                () = self.hurry.notified() => {}
            }
        }
    }

    async fn admit(&self, facts: &Arc<Facts>, vet: &Vet) -> Result<(), Text> {
        let config = self.config();
        match &config.driver {
            Some(expected) if expected != facts.driver.as_str() => Err(Text::new(format!(
                "{} answers as the driver {}, not {expected}; correct endpoint or driver in the configuration",
                config.endpoint.display(),
                facts.driver
            ))),
            _ => vet(Arc::clone(facts)).await,
        }
    }

    fn go_up(&self, session: &Arc<Session>) {
        let facts = Arc::clone(&session.facts);
        tracing::info!(driver = %facts.driver, version = %facts.version, "the plugin is up");
        self.metrics.set_up(&self.name, true);
        self.session.send_replace(Some(Arc::clone(session)));
        self.health.send_modify(|health| {
            health.since = SystemTime::now();
            health.facts = Ok(facts);
        });
    }

    /// Returns whether the reason is new.
    fn go_down(&self, why: Text) -> bool {
        self.session.send_replace(None);
        self.metrics.set_up(&self.name, false);
        self.health.send_if_modified(|health| {
            if health.facts.is_ok() {
                health.since = SystemTime::now();
            }
            let is_news = health.facts.as_ref().err() != Some(&why);
            health.facts = Err(why);
            is_news
        })
    }

    fn report_down(&self, why: Text) {
        if self.go_down(why.clone()) {
            tracing::warn!(%why, "the plugin is down");
        }
    }
}
