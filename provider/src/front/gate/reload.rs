//! Handing a caller's request for a reload to the loop that carries it out.

use std::{mem, sync::Mutex};

use tokio::sync::{Notify, oneshot};

use super::Gate;
use crate::{engine::shutting_down, model::Refusal, support::sync::lock};

/// Tells one caller whether the configuration was accepted.
pub type ReloadReply = oneshot::Sender<Result<(), Refusal>>;

#[derive(Default)]
pub struct Reloads {
    waiting: Mutex<Vec<ReloadReply>>,
    asked: Notify,
    refusal: Mutex<Option<Refusal>>,
}

impl Gate {
    /// The outcome of a reload that began after this call did.
    pub async fn reload(&self) -> Result<(), Refusal> {
        let (reply, outcome) = oneshot::channel();
        lock(&self.reloads.waiting).push(reply);
        self.reloads.asked.notify_one();
        tokio::select! {
            biased;
            Ok(outcome) = outcome => outcome,
            () = self.closing() => Err(shutting_down()),
        }
    }

    /// Keeps the outcome of a reload, however it was asked for.
    pub fn reloaded(&self, outcome: &Result<(), Refusal>) {
        self.metrics.reloaded(outcome.is_err());
        *lock(&self.reloads.refusal) = outcome.clone().err();
    }

    /// Why the sidecar runs with another configuration than its file has, if it does.
    pub fn reload_refusal(&self) -> Option<Refusal> {
        lock(&self.reloads.refusal).clone()
    }

    /// Waits until a reload is requested, and returns all who want one. One reload serves them all.
    pub async fn reload_requested(&self) -> Vec<ReloadReply> {
        loop {
            let waiting = mem::take(&mut *lock(&self.reloads.waiting));
            if !waiting.is_empty() {
                return waiting;
            }
            self.reloads.asked.notified().await;
        }
    }
}
