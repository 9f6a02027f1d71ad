//! Handing a caller's request for a reload to the loop that carries it out.

use std::{mem, sync::Mutex};

use tokio::sync::{Notify, oneshot};

use super::Gate;
use crate::{engine::shutting_down, model::Refusal, support::sync::lock};

/// Hears whether the configuration was taken.
pub type Asker = oneshot::Sender<Result<(), Refusal>>;

#[derive(Default)]
pub struct Reloads {
    askers: Mutex<Vec<Asker>>,
    asked: Notify,
}

impl Gate {
    /// The outcome of a reload that began after this call did.
    pub async fn reload(&self) -> Result<(), Refusal> {
        let (asker, outcome) = oneshot::channel();
        lock(&self.reloads.askers).push(asker);
        self.reloads.asked.notify_one();
        tokio::select! {
            biased;
            Ok(outcome) = outcome => outcome,
            () = self.closing() => Err(shutting_down()),
        }
    }

    /// Everybody who waits for a reload, once anybody does. One reload serves them all.
    pub async fn reload_asked(&self) -> Vec<Asker> {
        loop {
            let askers = mem::take(&mut *lock(&self.reloads.askers));
            if !askers.is_empty() {
                return askers;
            }
            self.reloads.asked.notified().await;
        }
    }
}
