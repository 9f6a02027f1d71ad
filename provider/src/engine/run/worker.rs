//! Gives each intent that has something to do a task, which drives its [`Worker`].

use std::{
    collections::hash_map::Entry,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use foldhash::HashMap;
use tokio::sync::Notify;
use uuid::Uuid;

use crate::{
    engine::{Engine, crash, transact::CallPermit},
    model::{IntentId, PluginName},
    rules::worker::{Action, Event, Transaction, Worker},
    support::{backoff, sync::lock},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Reached only by work that fails while the ledger takes other writes, as on a damaged page.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// The intents that have a task, and how to wake each.
#[derive(Default)]
pub struct Workers(Mutex<HashMap<IntentId, Arc<Notify>>>);

/// The right to work on one intent.
pub struct Task {
    engine: Arc<Engine>,
    id: IntentId,
    wakes: Arc<Notify>,
}

impl Engine {
    /// Has the intent read again, whether or not it has a task.
    pub(super) fn wake(self: &Arc<Self>, id: IntentId) {
        if let Some(task) = self.register(id) {
            self.spawn(task.run(Event::Ready, None));
        }
    }

    /// One task probes a failing ledger, so that any number can wait for it at no cost.
    pub(in crate::engine) async fn wait_for_ledger(&self, pause: Duration) {
        tokio::time::sleep(pause).await;
        let _ = self.ledger.fault().wait_for(Option::is_none).await;
    }

    /// `None` if the intent has a task already, which is then woken.
    pub(super) fn register(self: &Arc<Self>, id: IntentId) -> Option<Task> {
        match lock(&self.workers.0).entry(id) {
            Entry::Occupied(working) => {
                working.get().notify_one();
                None
            }
            Entry::Vacant(idle) => Some(Task {
                engine: self.clone(),
                id,
                wakes: idle.insert(Arc::default()).clone(),
            }),
        }
    }
}

impl Task {
    pub async fn run(self, mut event: Event, mut permit: Option<CallPermit>) {
        let (engine, mut worker) = (&self.engine, Worker::new(self.id));
        let mut called = None;
        loop {
            if self.take_wake() {
                worker.wake();
            }
            let action = worker.next(event);
            permit = permit.filter(|_| action.needs_permit());
            event = match action {
                Action::Commit(transaction) => self.commit(transaction, &mut permit).await,
                Action::Call(planned) => {
                    let step = planned.flight.step;
                    called = Some(step.method());
                    let outcome = engine.call(&planned, permit.as_ref()).await;
                    // Queueing again would cost each step a commit, and put it behind all waiting work.
                    permit = permit.filter(|_| outcome.is_ok() && step.leads_on());
                    Event::Answered(outcome)
                }
                Action::Inspect(planned) => {
                    Event::Inspected(Box::pin(engine.inspect(planned)).await)
                }
                Action::Sleep(until) => {
                    self.unless_woken(engine.clock.sleep_until(until)).await;
                    Event::Ready
                }
                Action::AwaitPermit(plugin) => {
                    permit = self.unless_woken(self.permit(&plugin)).await.flatten();
                    Event::Ready
                }
                Action::AwaitLedger { failures, error } => {
                    if failures == 1 && engine.ledger_fault().is_none() {
                        tracing::error!(intent = %self.id, "cannot record progress, and will keep trying: {error}");
                    }
                    let pause = ledger_pause(failures, LONGEST_PAUSE);
                    engine.wait_for_ledger(pause).await;
                    Event::Ready
                }
                Action::Stop if self.unregister() => return,
                Action::Stop => Event::Ready,
            };
            if let Some(method) = called.take_if(|_| matches!(event, Event::Committed(Ok(_)))) {
                crash::point(format_args!("committed:{method}"));
            }
        }
    }

    async fn commit(&self, transaction: Transaction, permit: &mut Option<CallPermit>) -> Event {
        let context = self.engine.context(Uuid::now_v7(), permit.take());
        let rule = context.bind(move |tx, env| transaction.run(tx, env));
        let committed = self.engine.ledger.write(rule).await;
        *permit = context.take_permit();
        Event::Committed(self.engine.count_fenced(committed))
    }

    async fn permit(&self, plugin: &PluginName) -> Option<CallPermit> {
        let plugin = self.engine.setup().plugin(plugin)?.clone();
        let _permit = plugin.permit().await;
        Some(CallPermit { plugin, _permit })
    }

    async fn unless_woken<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            done = wait => Some(done),
            () = self.wakes.notified() => None,
        }
    }

    /// Whether it has been woken since this was last asked.
    fn take_wake(&self) -> bool {
        pin!(self.wakes.notified()).enable()
    }

    /// Gives the intent up, unless a wake has just come in.
    fn unregister(&self) -> bool {
        let mut registry = lock(&self.engine.workers.0);
        let woken = self.take_wake();
        if !woken {
            registry.remove(&self.id);
        }
        !woken
    }
}

/// The waits between attempts on a ledger that is failing.
pub fn ledger_pauses(longest: Duration) -> impl Iterator<Item = Duration> {
    (1..).map(move |failures| ledger_pause(failures, longest))
}

fn ledger_pause(failures: u32, longest: Duration) -> Duration {
    backoff::delay(FIRST_PAUSE, 2 * longest, failures, backoff::jitter())
}
