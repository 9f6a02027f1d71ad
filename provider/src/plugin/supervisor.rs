//! Keeps a plugin that has a command running, and decides whether it outlives us.

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    Down, Plugin, START_GRACE, Vet,
    launch::{Files, Output, Process},
};
use crate::{
    config::{Command, Config, Lifetime},
    model::{Form, PluginName, Profile, Text},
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

/// How our time with one run ended.
enum Parting {
    Ended(Text),
    /// It is outdated, and serves nothing any more.
    Replaceable,
    Left,
}

impl Plugin {
    /// We connect only while our own process runs, so never to a copy that is about to be ended.
    pub(super) async fn supervise(&self, command: &Command, how: &Supervision, vet: &Vet) {
        let mut backoff = doubling(Duration::from_millis(100), Duration::from_secs(10));
        let (mut output, mut last_end, mut is_left) = (None, None, false);
        while !self.stopping.is_cancelled() {
            let (parting, run) = match self.launch(command, how, &mut output).await {
                Err(why) => (Parting::Ended(why), Duration::ZERO),
                Ok(process) => {
                    let began = Instant::now();
                    if last_end.is_some() {
                        self.restarts.fetch_add(1, Ordering::Relaxed);
                        self.metrics.add_restarts(&self.name, 1);
                    }
                    let parting = self.attend(process, output.as_ref(), vet, last_end.as_ref());
                    (parting.await, began.elapsed())
                }
            };
            is_left = matches!(parting, Parting::Left);
            last_end = None;
            let Parting::Ended(end) = parting else {
                continue;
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
    ) -> Result<Process, Text> {
        let files = Files::of(&how.state_dir, &self.name);
        let mut config = self.configured.clone();
        config.lifetime = self.config().lifetime;
        let running = Process::take_back(&config, command, &files).await?;
        // The plugin may print its secrets before any call has taught us them.
        let mut can_scrub = self.secrets(None).await.is_ok();
        let output = match (output, running) {
            (_, Some(running)) if !how.has_log => return Ok(running),
            (Some(_), Some(running)) => return Ok(running),
            (Some(output), None) => output,
            (slot @ None, running) => {
                for profile in &how.profiles {
                    if let Form::Mount { flags, .. } = &profile.access.form {
                        self.scrubber.learn_flags(flags);
                    }
                    can_scrub &= self.secrets(profile.secrets_file.as_deref()).await.is_ok();
                }
                let scrubber = Arc::clone(&self.scrubber);
                let opened = Output::open(&files, running.as_ref(), scrubber, can_scrub).await?;
                let output = slot.insert(opened);
                if let Some(running) = running {
                    return Ok(running);
                }
                output
            }
        };
        Process::start(&config, command, &files, output).await
    }

    /// Stays connected to one run of the plugin.
    async fn attend(
        &self,
        mut process: Process,
        output: Option<&Output>,
        vet: &Vet,
        last_end: Option<&Text>,
    ) -> Parting {
        self.follow(&process);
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
        let parting = tokio::select! {
            biased;
            () = process.exited() => None,
            () = self.stopping.cancelled() => Some(Parting::Left),
            () = replaceable => Some(Parting::Replaceable),
            never = self.stay_connected(vet, failed) => match never {},
        };
        self.go_down(Text::new("the plugin's process is ending"));
        self.outdated.send_replace(None);
        let lifetime = self.config().lifetime;
        match parting {
            // The next launch looks again, now that no call can begin.
            Some(Parting::Replaceable) if !self.stopping.is_cancelled() => {
                return Parting::Replaceable;
            }
            Some(_) if outlives_us(&process, lifetime).await => {
                tracing::info!("left the plugin running");
                process.leave();
                return Parting::Left;
            }
            Some(_) | None => {}
        }
        let end = process.end(lifetime).await;
        let last_words = match output {
            Some(output) => output.last_words().await,
            None => None,
        };
        Parting::Ended(match last_words {
            Some(line) => Text::new(format!("{end}, and its last output was: {line}")),
            None => end,
        })
    }

    /// Calls go where the process listens, which a change that waits has not moved yet.
    fn follow(&self, process: &Process) {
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
    async fn decline_to_hurry(&self) -> Infallible {
        loop {
            self.hurry.notified().await;
            self.attempted.notify_waiters();
        }
    }
}

async fn outlives_us(process: &Process, lifetime: Lifetime) -> bool {
    match lifetime {
        Lifetime::WhileServing => process.serves().await,
        Lifetime::Always => true,
        Lifetime::Never => false,
    }
}
