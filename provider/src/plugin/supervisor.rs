//! Keeps a plugin that has a command running, and decides whether it outlives us.

use std::{
    convert::Infallible,
    fmt::Display,
    io,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    Down, DriverCheck, Plugin, START_GRACE,
    control::Wish,
    launch::{Output, Supervised},
    session::OWN_SECRETS,
};
use crate::{
    config::{Command, Config, Lifetime},
    host::blocking,
    model::{PluginName, Profile, Text},
    support::backoff::doubling,
};

/// How long the calls under way are given, when an operator stops the plugin.
const LAST_CALLS: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(20);

/// What supervising a plugin takes beside its own settings.
pub struct Supervision {
    pub state_dir: PathBuf,
    /// A plugin that we take back may echo their secrets and flags, which an earlier sidecar sent.
    pub profiles: Vec<Profile>,
    /// Without one, a running plugin's output is left for the next sidecar.
    pub has_log: bool,
}

impl Supervision {
    pub fn new(config: &Config, plugin: &PluginName) -> Self {
        let profiles = config.catalog.profiles.values();
        Self {
            state_dir: config.state_dir.clone(),
            profiles: profiles
                .filter(|it| it.plugin == *plugin)
                .cloned()
                .collect(),
            has_log: true,
        }
    }
}

/// Why we stopped watching one run.
enum RunEnd {
    Ended(String),
    /// It is outdated, and serves nothing any more.
    Replaceable,
    Halted,
    Left,
}

impl Plugin {
    /// We connect only while our own process runs, so never to a copy that is about to be ended.
    pub(super) async fn supervise(&self, command: &Command, check: &DriverCheck) {
        let new_backoff = || doubling(Duration::from_millis(100), Duration::from_secs(10));
        let (mut backoff, mut output) = (new_backoff(), None);
        let (mut last_end, mut is_left) = (None, false);
        let files = self.files();
        if blocking(move || Ok(files.is_stopped()))
            .await
            .is_ok_and(|it| it)
        {
            self.wish.send_replace(Wish::Halt);
        }
        while !self.stopping.is_cancelled() {
            if self.is_halted() {
                self.stay_halted(command).await;
                (backoff, last_end, is_left) = (new_backoff(), None, false);
                continue;
            }
            let place = self.log.end();
            let (run_end, run) = match self.launch(command, &mut output, last_end.as_ref()).await {
                Err(why) => (RunEnd::Ended(why.to_string()), Duration::ZERO),
                Ok(None) => {
                    // Whatever ran before is still there.
                    is_left = true;
                    continue;
                }
                Ok(Some(process)) => {
                    let began = Instant::now();
                    if last_end.is_some() {
                        self.restarts
                            .send_modify(|it| *it = (it.0 + 1, last_end.clone()));
                        self.metrics.add_restarts(&self.name, 1);
                    }
                    let run_end = self.watch(process, command, check, last_end.as_ref());
                    (run_end.await, began.elapsed())
                }
            };
            is_left = matches!(run_end, RunEnd::Left);
            last_end = None;
            if let Some(output) = output.as_ref().filter(|_| !is_left) {
                output.flush().await;
            }
            let RunEnd::Ended(end) = run_end else {
                continue;
            };
            if self.stopping.is_cancelled() {
                break;
            }
            self.log.event(&end);
            let (end, delay) = (self.log.explain(&end, place), backoff.pause_after(run));
            let mut wish = self.wish.subscribe();
            self.is_between_runs.store(true, Ordering::Relaxed);
            self.report_down(Text::new(format!(
                "{end}; it will be restarted in {delay:?}"
            )));
            self.first_attempt.cancel();
            last_end = Some(end);
            tokio::select! {
                () = sleep(delay) => {}
                _ = wish.changed() => {}
                () = self.interrupted() => {}
                never = self.answer_probes() => match never {},
            }
            self.is_between_runs.store(false, Ordering::Relaxed);
        }
        if let Some(output) = output {
            output.close(is_left).await;
        }
    }

    /// Takes back the run that is there, or starts one. `None` if it was interrupted first.
    async fn launch(
        &self,
        command: &Command,
        output: &mut Option<Output>,
        last_end: Option<&Text>,
    ) -> io::Result<Option<Supervised>> {
        let (how, files, store) = (&self.supervision, self.files(), self.store());
        let mut config = self.configured.clone();
        config.lifetime = self.config().lifetime;
        let running =
            Supervised::take_back(&config, command, &files, &store, self.has_image(command))
                .await?;
        if running.as_ref().is_some_and(|it| it.outdated().is_none()) {
            self.has_newest_image.store(true, Ordering::Relaxed);
        }
        // The plugin may print its secrets before any call has taught us them.
        let mut can_redact = self.learn_secrets(&OWN_SECRETS).await;
        if !how.has_log && running.is_some() {
            return Ok(running);
        }
        let output = match output {
            Some(output) => output,
            None => {
                for profile in &how.profiles {
                    if let Some(flags) = profile.access.flags() {
                        self.redactor.learn_flags(flags);
                    }
                    can_redact &= self.learn_secrets(&profile.secrets).await;
                }
                let (redactor, log) = (Arc::clone(&self.redactor), Arc::clone(&self.log));
                let process = running.as_ref().and_then(Supervised::taken_back);
                output.insert(Output::open(&files, process, redactor, log, can_redact).await?)
            }
        };
        if running.is_some() {
            return Ok(running);
        }
        let show = |progress: &str| {
            let (why, is_starting) = (after(progress, last_end), true);
            self.go_down(Down { why, is_starting });
        };
        tokio::select! {
            prepared = self.prepare(command, show) => prepared?,
            () = self.interrupted() => return Ok(None),
            never = self.answer_probes() => match never {},
        }

        let run = Supervised::start(&config, command, &files, &store, output).await?;
        self.log.event(format!("started the plugin as {run}"));
        Ok(Some(run))
    }

    /// Stays connected to one run of the plugin.
    async fn watch(
        &self,
        mut process: Supervised,
        command: &Command,
        check: &DriverCheck,
        last_end: Option<&Text>,
    ) -> RunEnd {
        self.use_endpoints_of(&process);
        let began = Instant::now();
        let failed = |why: Text| {
            let why = after(why, last_end);
            // Not answering is normal for a process that has just started.
            if began.elapsed() < START_GRACE {
                let (why, is_starting) = (Text::new(format!("starting: {why}")), true);
                self.go_down(Down { why, is_starting });
            } else {
                self.report_down(why);
            }
        };
        let replaceable = self.replaceable(
            command,
            process.to_string(),
            process.outdated(),
            process.idle(),
        );
        let run_end = tokio::select! {
            biased;
            () = process.exited() => None,
            () = self.interrupted() => Some(match self.is_halted() {
                true => RunEnd::Halted,
                false => RunEnd::Left,
            }),
            () = replaceable => Some(RunEnd::Replaceable),
            never = self.stay_connected(check, failed) => match never {},
        };
        let session = self.session.borrow().as_ref().map(Arc::downgrade);
        let (why, is_starting) = (Text::new("the plugin's process is ending"), true);
        self.go_down(Down { why, is_starting });
        self.outdated.send_replace(None);
        let lifetime = self.config().lifetime;
        match run_end {
            Some(RunEnd::Halted) => {
                let (calls, deadline) = (session.unwrap_or_default(), Instant::now() + LAST_CALLS);
                while calls.strong_count() > 0 && Instant::now() < deadline {
                    sleep(POLL).await;
                }
                // If that fails, `stay_halted` tries again and says why.
                let _ = process.halt().await;
                return RunEnd::Halted;
            }
            // The next launch looks again, now that no call can begin.
            Some(RunEnd::Replaceable) if !self.stopping.is_cancelled() => {
                return RunEnd::Replaceable;
            }
            Some(_) if outlives_us(&process, lifetime).await => {
                tracing::info!("left the plugin running");
                process.leave();
                return RunEnd::Left;
            }
            Some(_) | None => {}
        }
        RunEnd::Ended((process.end(lifetime).await).unwrap_or_else(|why| why.to_string()))
    }

    /// Calls go where the process listens, which a change that waits has not moved yet.
    fn use_endpoints_of(&self, process: &Supervised) {
        let (endpoint, node_endpoint) = process.endpoints();
        self.config.send_modify(|config| {
            let config = Arc::make_mut(config);
            config.endpoint = endpoint.into();
            config.node_endpoint = node_endpoint.map(PathBuf::from);
        });
    }

    /// Between two runs there is nothing to connect to, and `probe` should not wait for it.
    pub(super) async fn answer_probes(&self) -> Infallible {
        loop {
            self.connect_now.notified().await;
            self.attempted.notify_waiters();
        }
    }
}

async fn outlives_us(process: &Supervised, lifetime: Lifetime) -> bool {
    match lifetime {
        Lifetime::WhileServing => process.serves().await,
        Lifetime::Always => true,
        Lifetime::Never => false,
    }
}

fn after(what: impl Display, last_end: Option<&Text>) -> Text {
    Text::new(match last_end {
        Some(end) => format!("{what} (before this, {end})"),
        None => what.to_string(),
    })
}
