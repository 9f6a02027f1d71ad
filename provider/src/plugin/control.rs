//! An operator's stop, start and restart of a supervised plugin.

use std::{io, sync::atomic::Ordering};

use tokio::sync::MutexGuard;

use super::{
    Down, Plugin,
    launch::{Files, Supervised},
};
use crate::{
    config::Command,
    host::{blocking, mounts::servers, process::Process},
    model::Text,
};

/// Whether the supervisor is to keep a process running.
#[derive(Clone, PartialEq)]
pub(super) enum Wish {
    Run,
    /// It has yet to end the process.
    Halt,
    /// With the reason, if a process is still there.
    Halted(Option<Text>),
}

/// The right to stop and start a plugin, which one caller has at a time.
pub struct Control<'a> {
    plugin: &'a Plugin,
    command: &'a Command,
    _turn: MutexGuard<'a, ()>,
}

impl Plugin {
    /// `None` if something else runs it.
    pub async fn control(&self) -> Option<Control<'_>> {
        Some(Control {
            plugin: self,
            command: self.configured.command.as_ref()?,
            _turn: self.control.lock().await,
        })
    }

    /// Whether an operator has stopped it.
    pub fn is_halted(&self) -> bool {
        *self.wish.borrow() != Wish::Run
    }

    /// Completes when the sidecar stops, or an operator stops the plugin.
    pub(super) async fn interrupted(&self) {
        let mut wish = self.wish.subscribe();
        let halted = wish.wait_for(|it| *it != Wish::Run);
        drop(self.stopping.run_until_cancelled(halted).await);
    }

    /// Until an operator starts it. A run may be left from before the sidecar's start.
    pub(super) async fn stay_halted(&self, command: &Command) {
        let (name, files, store) = (&self.name, self.files(), self.store());
        let halted = Supervised::halt_any(&self.configured, command, &files, &store).await;
        let failure = halted
            .err()
            .map(|why| Text::new(format!("it cannot be stopped: {why}")));
        let why = format!("an operator stopped it; `diskward plugin start {name}` starts it");
        self.log
            .event(failure.as_ref().map_or("stopped the plugin", Text::as_str));
        self.report_down(failure.clone().unwrap_or(Text::new(why)));
        self.first_attempt.cancel();
        self.wish.send_if_modified(|wish| {
            let is_awaited = *wish == Wish::Halt;
            if is_awaited {
                *wish = Wish::Halted(failure);
            }
            is_awaited
        });
        let mut wish = self.wish.subscribe();
        tokio::select! {
            _ = wish.wait_for(|it| !matches!(it, Wish::Halted(_))) => {}
            () = self.stopping.cancelled() => {}
            never = self.answer_probes() => match never {},
        }
    }

    pub(super) fn files(&self) -> Files {
        Files::of(&self.supervision.state_dir, &self.name)
    }
}

impl Control<'_> {
    /// Makes sure that a new run could start, and fetches its image while the old run still works.
    pub async fn prepare(&self) -> io::Result<()> {
        self.plugin.has_newest_image.store(false, Ordering::Relaxed);
        let prepared = self.plugin.prepare(self.command, |_| ());
        (self.plugin.stopping.run_until_cancelled(prepared).await).unwrap_or_else(|| {
            Err(io::Error::other(
                "its configuration has changed, or the sidecar is stopping",
            ))
        })
    }

    pub async fn serves_mounts(&self) -> bool {
        let pids = self.plugin.pids();
        let mut processes = pids.into_iter().filter_map(Process::read);
        let serves = move || Ok(processes.any(|it| servers::serves(it.group)));
        blocking(serves).await.unwrap_or(true)
    }

    /// Whether it is to stay stopped when the sidecar next starts.
    pub async fn keep_stopped(&self, is_stopped: bool) -> io::Result<()> {
        if is_stopped {
            self.plugin.has_newest_image.store(false, Ordering::Relaxed);
        }
        let files = self.plugin.files();
        blocking(move || files.mark_stopped(is_stopped)).await
    }

    /// Returns once its process has ended.
    pub async fn halt(&self) -> Result<(), Text> {
        let plugin = self.plugin;
        plugin.wish.send_if_modified(|wish| {
            let is_due = !matches!(wish, Wish::Halt | Wish::Halted(None));
            if is_due {
                *wish = Wish::Halt;
            }
            is_due
        });
        let mut wish = plugin.wish.subscribe();
        let halted = wish.wait_for(|it| matches!(it, Wish::Halted(_)));
        match plugin
            .stopped
            .run_until_cancelled(halted)
            .await
            .and_then(Result::ok)
            .as_deref()
        {
            Some(Wish::Halted(Some(why))) => Err(why.clone()),
            _ => Ok(()),
        }
    }

    /// Returns at once. One that is between two attempts makes the next now.
    pub fn start(&self) {
        let plugin = self.plugin;
        if plugin.is_halted() || plugin.is_between_runs.load(Ordering::Relaxed) {
            let (why, is_starting) = (Text::new("starting"), true);
            plugin.go_down(Down { why, is_starting });
            plugin.wish.send_replace(Wish::Run);
        }
    }
}
