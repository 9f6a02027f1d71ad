//! The one loop. An intent with something to do has exactly one task, which is
//! what keeps its calls from overlapping.

use std::{
    collections::hash_map::Entry,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use foldhash::HashMap;
use tokio::sync::Notify;
use tracing::field::display;
use uuid::Uuid;

use super::{Engine, crash, transact::Room};
use crate::{
    ledger::Tx,
    model::{
        AssetKind, AssetRef, Call, Code, Error, Failure, Flight, Intent, IntentId, Method, Outcome,
        Result, Text,
    },
    rules::{self, Env, Next, Plan},
    support::{
        backoff::{doubling, jitter, spread},
        sync::lock,
    },
};

/// Reached only by work that fails while the ledger takes other writes, as on a damaged page.
pub const LONGEST_PAUSE: Duration = Duration::from_secs(15);

/// The intents that have a task, and how to wake each.
#[derive(Default)]
pub struct Registry(Mutex<HashMap<IntentId, Arc<Notify>>>);

/// The right to work on one intent.
pub struct Worker {
    engine: Arc<Engine>,
    id: IntentId,
    wakes: Arc<Notify>,
}

/// A committed decision, with the room for its call.
pub type Turn = Option<(Next, Option<Room>)>;

impl Engine {
    /// Has the intent looked at again, whether or not it has a task.
    pub(super) fn wake(self: &Arc<Self>, id: IntentId) {
        if let Some(worker) = self.enlist(id) {
            self.spawn(worker.resume());
        }
    }

    /// One task probes a failing ledger, so that any number can wait for it at no cost.
    pub(super) async fn wait_out_ledger(&self, pause: Duration) {
        tokio::time::sleep(pause).await;
        let _ = self.ledger.fault().wait_for(Option::is_none).await;
    }

    /// `None` if the intent has a task already, which is then woken.
    pub(super) fn enlist(self: &Arc<Self>, id: IntentId) -> Option<Worker> {
        match lock(&self.workers.0).entry(id) {
            Entry::Occupied(working) => {
                working.get().notify_one();
                None
            }
            Entry::Vacant(idle) => {
                let wakes = idle.insert(Arc::default()).clone();
                Some(Worker {
                    engine: self.clone(),
                    id,
                    wakes,
                })
            }
        }
    }
}

impl Worker {
    pub async fn resume(self) {
        let turn = self.begin(None).await;
        self.run(turn).await;
    }

    pub async fn run(self, mut turn: Turn) {
        loop {
            turn = match turn {
                Some((next, room)) => self.follow(next, room).await,
                None if self.retire() => return,
                None => self.begin(None).await,
            };
        }
    }

    /// Whether it has been woken since this was last asked.
    fn take_wake(&self) -> bool {
        pin!(self.wakes.notified()).enable()
    }

    /// Gives the intent up, unless it was woken since it was last read.
    fn retire(&self) -> bool {
        let mut registry = lock(&self.engine.workers.0);
        let woken = self.take_wake();
        if !woken {
            registry.remove(&self.id);
        }
        !woken
    }

    async fn follow(
        &self,
        Next {
            intent,
            subject,
            plan,
        }: Next,
        room: Option<Room>,
    ) -> Turn {
        match plan {
            Plan::Call(flight, call) => {
                let outcome = self
                    .call(&intent, subject.as_ref(), flight, &call, room)
                    .await;
                let turn = self.conclude(intent, flight, outcome).await;
                crash::point(format_args!("committed:{}", flight.step.method()));
                turn
            }
            Plan::Look(look) => {
                // This look answers any wake so far.
                self.take_wake();
                let (id, sight) = (
                    self.id,
                    Arc::new(Box::pin(self.engine.look(&intent, look)).await),
                );
                let looked = self.commit(room, move |tx, env| rules::looked(tx, env, id, &sight));
                looked.await.unwrap_or_default()
            }
            Plan::Sleep(due) => {
                tokio::select! {
                    () = self.engine.clock.sleep_until(due) => {}
                    () = self.wakes.notified() => {}
                }
                self.begin(None).await
            }
            Plan::AwaitRoom => {
                let plugin = self
                    .engine
                    .setup()
                    .plugins
                    .get(&intent.site.plugin)?
                    .plugin
                    .clone();
                let permit = tokio::select! {
                    permit = plugin.permit() => Some(permit),
                    () = self.wakes.notified() => None,
                };
                self.begin(permit.map(|_permit| Room { plugin, _permit }))
                    .await
            }
        }
    }

    async fn call(
        &self,
        intent: &Intent,
        subject: Option<&AssetRef>,
        flight: Flight,
        call: &Call,
        room: Option<Room>,
    ) -> Outcome {
        let method = flight.step.method();
        let room =
            room.ok_or_else(|| Failure::NotSent(Text::new("the plugin had no room for the call")))?;
        if intent.progress.last_error.is_some() {
            self.engine.metrics.retry(&intent.site.plugin);
        }
        let config = self.engine.config();
        crash::point(format_args!("before:{method}"));
        let (guard, mut sent) = (&self.engine.guard, false);
        let calling = async {
            sent = true;
            let (plugin, profile) = (&intent.site.plugin, intent.profile.as_ref());
            let secrets = config.catalog.secrets_for(&intent.secrets, plugin, profile);
            // Boxed, so that a task which only waits does not carry the state of a call.
            Box::pin(room.plugin.call(call, secrets.as_deref())).await
        };
        let calling = Box::pin(self.engine.guarded(intent, subject, call, calling));
        let owner = intent.owner.clone().unwrap_or_else(|| self.engine.me());
        let answer = guard.within(&owner, calling).await;
        let outcome = answer.unwrap_or_else(|| {
            let why = Text::new("this member could not renew its lease");
            Err(match sent {
                true => Failure::Transport(Code::Cancelled, why),
                false => Failure::NotSent(why),
            })
        });
        crash::point(format_args!("after:{method}"));
        log_call(intent, subject, method, &outcome);
        outcome
    }

    async fn begin(&self, room: Option<Room>) -> Turn {
        // This read answers any wake so far.
        self.take_wake();
        let id = self.id;
        let begun = self
            .commit(room, move |tx, env| rules::begin(tx, env, id))
            .await;
        // If this member was fenced, it wakes all its work when it has joined again.
        begun.unwrap_or_default()
    }

    /// Only the incarnation that made a call may conclude it.
    async fn conclude(&self, intent: Box<Intent>, flight: Flight, outcome: Outcome) -> Turn {
        let attempt = Arc::new((intent, outcome));
        let concluded = attempt.clone();
        let conclude = move |tx: &mut Tx<'_>, env: &Env<'_>| match &*concluded {
            (intent, _) if intent.owner.as_ref() != Some(env.me) => Err(Error::Fenced),
            (intent, outcome) => rules::conclude(tx, env, intent.id, flight, outcome.clone()),
        };
        if let Ok(turn) = self.commit(None, conclude).await {
            return turn;
        }
        let doubt = move |tx: &mut Tx<'_>, env: &Env<'_>| {
            rules::record_doubt(tx, env, &attempt.0, &attempt.1).map(|()| None)
        };
        self.commit(None, doubt).await.unwrap_or_default()
    }

    /// Waits out a ledger that cannot be written. No call goes out meanwhile, and an
    /// answer that we hold is kept until it can be recorded. Fails only if fenced.
    async fn commit(
        &self,
        mut room: Option<Room>,
        rule: impl Fn(&mut Tx<'_>, &Env<'_>) -> Result<Option<Next>> + Clone + Send + 'static,
    ) -> Result<Turn> {
        let engine = &self.engine;
        let mut reported = false;
        for pause in ledger_pauses(LONGEST_PAUSE) {
            let context = engine.context(Uuid::now_v7(), room.take());
            match engine.count_fenced(engine.ledger.write(context.bind(rule.clone())).await) {
                Ok(next) => return Ok(next.map(|next| turn(next, context.take_room()))),
                Err(Error::Fenced) => break,
                Err(error) if !reported && engine.ledger_fault().is_none() => {
                    reported = true;
                    tracing::error!(
                        intent = %self.id,
                        "cannot record progress, and will keep trying: {error}"
                    );
                }
                Err(Error::Store(_) | Error::Refused(_)) => {}
            }
            drop(context);
            engine.wait_out_ledger(pause).await;
        }
        Err(Error::Fenced)
    }
}

/// Room is held only for a call, or the look that comes just before one.
pub fn turn(next: Next, room: Option<Room>) -> (Next, Option<Room>) {
    let room = room.filter(|_| match &next.plan {
        Plan::Call(..) => true,
        Plan::Look(look) => look.before.is_some(),
        Plan::Sleep(_) | Plan::AwaitRoom => false,
    });
    (next, room)
}

/// The waits between attempts on a ledger that is failing.
pub fn ledger_pauses(longest: Duration) -> impl Iterator<Item = Duration> {
    doubling(Duration::from_millis(50), longest).map(|pause| spread(pause * 2, jitter()))
}

fn log_call(intent: &Intent, subject: Option<&AssetRef>, method: Method, outcome: &Outcome) {
    let name_of = |kind| subject?.name_if(kind).map(display);
    let origin = intent.leftover().map(|leftover| &leftover.origin);
    macro_rules! log {
        ($level:ident, $($rest:tt)*) => {
            tracing::$level!(
                operation = intent.operation.as_ref().or(origin).map(|key| display(&key.id)),
                disk = name_of(AssetKind::Disk),
                snapshot = name_of(AssetKind::Snapshot),
                plugin = %intent.site.plugin,
                leftover = origin.map(|_| display(intent.id)),
                $($rest)*
            )
        };
    }
    let attempt = intent.progress.failures.saturating_add(1);
    match outcome {
        Ok(_) if intent.operation.is_some() => log!(debug, "{method}: OK"),
        Ok(_) => log!(info, "{method}: OK"),
        Err(failure) => log!(warn, attempt, "{method}: {failure}"),
    }
}
