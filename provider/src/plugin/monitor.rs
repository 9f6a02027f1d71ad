//! The task that keeps a plugin connected.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};

use super::{Down, DriverCheck, Plugin, session::Session};
use crate::{
    model::{Facts, Text},
    support::backoff::doubling,
};

impl Plugin {
    pub(super) async fn monitor(self: Arc<Self>, check: DriverCheck) {
        let _on_exit = [&self.first_attempt, &self.stopped].map(|token| token.clone().drop_guard());
        match &self.config().command {
            Some(command) => self.supervise(command, &check).await,
            None => {
                let failed = |why| {
                    self.report_down(why);
                    self.first_attempt.cancel();
                };
                self.stopping
                    .run_until_cancelled(self.stay_connected(&check, failed))
                    .await;
            }
        }
        self.go_down(Text::new("the plugin has been stopped"));
    }

    pub(super) async fn stay_connected(
        &self,
        check: &DriverCheck,
        failed: impl Fn(Text),
    ) -> Infallible {
        let mut backoff = doubling(Duration::from_millis(10), Duration::from_secs(1));
        loop {
            let mut run = Duration::ZERO;
            match self.handshake().await {
                Err(why) => failed(why),
                Ok(session) => {
                    let session = Arc::new(session);
                    let verdict = self.admit(&session.facts, check).await;
                    match &verdict {
                        Ok(()) => self.go_up(&session),
                        Err(why) => self.report_down(why.clone()),
                    }
                    self.first_attempt.cancel();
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
                () = self.connect_now.notified() => {}
            }
        }
    }

    async fn admit(&self, facts: &Arc<Facts>, check: &DriverCheck) -> Result<(), Text> {
        let config = self.config();
        match &config.driver {
            Some(expected) if expected != facts.driver.as_str() => Err(Text::new(format!(
                "{} answers as the driver {}, not {expected}; correct endpoint or driver in the configuration",
                config.endpoint.display(),
                facts.driver
            ))),
            _ => check(Arc::clone(facts)).await,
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
    pub(super) fn go_down(&self, why: impl Into<Down>) -> bool {
        let why = why.into();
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

    pub(super) fn report_down(&self, why: Text) {
        if self.go_down(why.clone()) {
            tracing::warn!(%why, "the plugin is down");
        }
    }
}
