//! Keeps a plugin that has a command running, and decides whether it outlives us.

use std::{
    convert::Infallible,
    io,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    Down, DriverCheck, Plugin, START_GRACE,
    launch::{Files, Output, Supervised},
};
use crate::{
    config::{Command, Config, Lifetime},
    model::{PluginName, Profile, Text},
    support::backoff::doubling,
};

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
    Ended(Text),
    /// It is outdated, and serves nothing any more.
    Replaceable,
    Left,
}

impl Plugin {
    /// We connect only while our own process runs, so never to a copy that is about to be ended.
    pub(super) async fn supervise(
        &self,
        command: &Command,
        how: &Supervision,
        check: &DriverCheck,
    ) {
        let mut backoff = doubling(Duration::from_millis(100), Duration::from_secs(10));
        let (mut output, mut last_end, mut is_left) = (None, None, false);
        while !self.stopping.is_cancelled() {
            let (run_end, run) = match self.launch(command, how, &mut output).await {
                Err(why) => (RunEnd::Ended(Text::new(why.to_string())), Duration::ZERO),
                Ok(process) => {
                    let began = Instant::now();
                    if last_end.is_some() {
                        self.restarts.fetch_add(1, Ordering::Relaxed);
                        self.metrics.add_restarts(&self.name, 1);
                    }
                    let run_end = self.watch(process, output.as_ref(), check, last_end.as_ref());
                    (run_end.await, began.elapsed())
                }
            };
            is_left = matches!(run_end, RunEnd::Left);
            last_end = None;
            let RunEnd::Ended(end) = run_end else {
                continue;
            };
            if self.stopping.is_cancelled() {
                break;
            }
            let delay = backoff.pause_after(run);
            self.report_down(Text::new(format!(
                "{end}; it will be restarted in {delay:?}"
            )));
            self.first_attempt.cancel();
            last_end = Some(end);
            tokio::select! {
                () = sleep(delay) => {}
                () = self.stopping.cancelled() => {}
                never = self.answer_probes() => match never {},
            }
        }
        if let Some(output) = output {
            output.close(is_left).await;
        }
    }

    /// Takes back the run that is there, or starts one.
    async fn launch(
        &self,
        command: &Command,
        how: &Supervision,
        output: &mut Option<Output>,
    ) -> io::Result<Supervised> {
        let files = Files::of(&how.state_dir, &self.name);
        let mut config = self.configured.clone();
        config.lifetime = self.config().lifetime;
        let running = Supervised::take_back(&config, command, &files).await?;
        // The plugin may print its secrets before any call has taught us them.
        let mut can_redact = self.secrets(None).await.is_ok();
        if !how.has_log
            && let Some(running) = running
        {
            return Ok(running);
        }
        let output = match output {
            Some(output) => output,
            None => {
                for profile in &how.profiles {
                    if let Some(flags) = profile.access.flags() {
                        self.redactor.learn_flags(flags);
                    }
                    can_redact &= self.secrets(profile.secrets_file.as_deref()).await.is_ok();
                }
                let redactor = Arc::clone(&self.redactor);
                let process = running.as_ref().and_then(Supervised::taken_back);
                output.insert(Output::open(&files, process, redactor, can_redact).await?)
            }
        };
        match running {
            Some(running) => Ok(running),
            None => Supervised::start(&config, command, &files, output).await,
        }
    }

    /// Stays connected to one run of the plugin.
    async fn watch(
        &self,
        mut process: Supervised,
        output: Option<&Output>,
        check: &DriverCheck,
        last_end: Option<&Text>,
    ) -> RunEnd {
        self.use_endpoints_of(&process);
        let began = Instant::now();
        let failed = |why| {
            let why = match last_end {
                Some(end) => Text::new(format!("{why} (before this, {end})")),
                None => why,
            };
            // Not answering is normal for a process that has just started.
            if began.elapsed() < START_GRACE {
                let (why, is_starting) = (Text::new(format!("starting: {why}")), true);
                self.go_down(Down { why, is_starting });
            } else {
                self.report_down(why);
            }
        };
        let replaceable = process.replaceable();
        let run_end = tokio::select! {
            biased;
            () = process.exited() => None,
            () = self.stopping.cancelled() => Some(RunEnd::Left),
            () = replaceable => Some(RunEnd::Replaceable),
            never = self.stay_connected(check, failed) => match never {},
        };
        self.go_down(Text::new("the plugin's process is ending"));
        self.outdated.send_replace(None);
        let lifetime = self.config().lifetime;
        match run_end {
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
        let end = process.end(lifetime).await;
        let last_line = match output {
            Some(output) => output.last_line().await,
            None => None,
        };
        RunEnd::Ended(match last_line {
            Some(line) => Text::new(format!("{end}, and its last output was: {line}")),
            None => end,
        })
    }

    /// Calls go where the process listens, which a change that waits has not moved yet.
    fn use_endpoints_of(&self, process: &Supervised) {
        let (endpoint, node_endpoint) = process.endpoints();
        self.config.send_modify(|config| {
            let config = Arc::make_mut(config);
            config.endpoint = endpoint.into();
            config.node_endpoint = node_endpoint.map(PathBuf::from);
        });
        let outdated = process.outdated();
        if let Some(why) = &outdated {
            tracing::warn!(%why, "the plugin is outdated");
        }
        self.outdated.send_replace(outdated);
    }

    /// Between two runs there is nothing to connect to, and `probe` should not wait for it.
    async fn answer_probes(&self) -> Infallible {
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
