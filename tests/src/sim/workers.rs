//! Drives the product's [`Worker`]s, as the engine does with tokio. Nothing polls: a worker goes
//! on only for a signal, its timer, a permit or a sweep, so a rule that forgets a signal leaves
//! work that never ends.

use std::{sync::Arc, time::Duration};

use diskward::{
    model::{
        Call, Claim, Failure, Flight, Framework, Intent, IntentId, Outcome, Record, Reply, Text,
    },
    rules::{
        Env, replay,
        worker::{Action, Event, PlannedInspection, Rule, Transaction, Worker},
    },
};

use super::{Mutant, World, world::trace};

/// A worker, and the action that it is in.
pub struct Task {
    worker: Worker,
    /// Tells the end of that action from the end of a wait that was cut short.
    serial: u64,
    pub has_permit: bool,
    awaits_permit: bool,
    /// The call under way, if it may be replayed, and its first answer once it has been.
    replay: Option<(Call, Option<Reply>)>,
}

impl World {
    pub(super) fn wake_soon(&mut self, node: usize, id: IntentId) {
        let delay = self.retry_pause(node);
        self.in_process(node, delay, move |world| {
            if world.task(node, id).is_none_or(|task| task.worker.wake()) {
                world.report_to_worker(node, id, Event::Ready);
            }
        });
    }

    fn task(&mut self, node: usize, id: IntentId) -> Option<&mut Task> {
        self.machines[node].process.as_mut()?.tasks.get_mut(&id)
    }

    pub(super) fn report_to_worker(&mut self, node: usize, id: IntentId, event: Event) {
        let serial = self.next_serial();
        let Some(process) = &mut self.machines[node].process else {
            return;
        };
        let (mut worker, had_permit) = match process.tasks.remove(&id) {
            Some(task) => (task.worker, task.has_permit),
            None => (Worker::new(id), false),
        };
        let action = worker.next(event);
        let task = Task {
            worker,
            serial,
            has_permit: matches!(action, Action::Call(_)),
            awaits_permit: matches!(action, Action::AwaitPermit(_)),
            replay: match &action {
                Action::Call(it) if it.intent.scratch => Some((*it.call.clone(), None)),
                _ => None,
            },
        };
        let waiting = (process.tasks.iter()).filter(|(_, it)| had_permit && it.awaits_permit);
        let waiting: Vec<_> = waiting.map(|(id, _)| *id).collect();
        if !matches!(action, Action::Stop) {
            process.tasks.insert(id, task);
        }
        self.carry_out(node, id, serial, action);
        waiting.into_iter().for_each(|id| self.wake_soon(node, id));
    }

    fn carry_out(&mut self, node: usize, id: IntentId, serial: u64, action: Action) {
        let report_after = move |world: &mut Self, delay: Duration, event| {
            world.in_process(node, delay, move |world| {
                if world.task(node, id).is_some_and(|it| it.serial == serial) {
                    world.report_to_worker(node, id, event);
                }
            });
        };
        match action {
            Action::Commit(transaction) => self.run_transaction(node, id, &transaction),
            Action::Call(it) => self.start_call(node, it.intent, it.flight, *it.call),
            Action::Inspect(PlannedInspection { intent, query, .. }) => {
                let delay = self.a_moment();
                self.in_process(node, delay, move |world| {
                    let (report, delay) = (world.inspect(node, &intent, query), world.a_moment());
                    report_after(world, delay, Event::Inspected(report));
                });
            }
            Action::Sleep(until) => {
                let delay = until.since(self.machines[node].clock(self.now));
                report_after(self, delay, Event::Ready);
            }
            Action::AwaitLedger { .. } => {
                let delay = self.retry_pause(node);
                report_after(self, delay, Event::Ready);
            }
            Action::AwaitPermit(_) => self.reach("intent", "waited for a permit"),
            Action::Stop => {}
        }
    }

    fn start_call(&mut self, node: usize, sent: Arc<Intent>, flight: Flight, call: Call) {
        let passed_check = matches!(call, Call::Create(_))
            && self.may_call(node, &sent)
            && (self.scripted_freeze.is_some()
                || std::mem::take(&mut self.machines[node].freezes_at_next_create));
        if passed_check {
            self.freeze_at_create(node, &sent);
        }
        let delay = self.a_moment();
        self.in_process(node, delay, move |world| {
            if passed_check || world.may_call(node, &sent) {
                return world.send(node, sent, flight, call, passed_check);
            }
            world.reach("call", "stopped by the lease");
            let outcome = Err(Failure::NotSent(Text::new("the lease ran out")));
            world.answered(node, sent, flight, outcome);
        });
    }

    pub(super) fn answered(
        &mut self,
        node: usize,
        sent: Arc<Intent>,
        flight: Flight,
        mut outcome: Outcome,
    ) {
        let (pid, task) = (self.pid(node), self.task(node, sent.id));
        match (task.map(|task| &mut task.replay), &outcome) {
            (Some(Some((call, first @ None))), Ok(reply)) if replay::is_due(&sent, reply) => {
                *first = Some(reply.clone());
                let call = call.clone();
                return self.start_call(node, sent, flight, call);
            }
            (Some(Some((_, Some(first)))), second) => {
                let first = first.clone();
                let judged = self.transact(node, |tx, env| {
                    replay::judge(tx, env, &sent, flight.step, &first, second)
                });
                outcome = judged.unwrap_or_else(|error| Err(replay::unanswered(error)));
            }
            _ => {}
        }
        if self.pid(node) == pid {
            self.report_to_worker(node, sent.id, Event::Answered(outcome));
        }
    }

    /// A mutant gives the real transaction a false view.
    fn run_transaction(&mut self, node: usize, id: IntentId, transaction: &Transaction) {
        let stored = || self.store.row::<Intent>(&id.to_string());
        let (mut pretence, mut is_skipped) = (None, false);
        self.store.hidden = match (self.options.mutant, &transaction.rule) {
            (Some(Mutant::CleanUpIgnoresClaims), Rule::Conclude(_)) => {
                stored().and_then(|it| it.leftover().map(|_| Claim::TABLE))
            }
            (Some(Mutant::ResultWithoutUpdate), Rule::Conclude(_)) => Some(Framework::TABLE),
            (Some(Mutant::OwnerUnchecked), Rule::Begin) => {
                pretence = stored().and_then(|it| it.owner.clone());
                None
            }
            (mutant, rule) => {
                is_skipped = mutant == Some(Mutant::FencedDoubtDropped)
                    && matches!(rule, Rule::RecordDoubt(_));
                None
            }
        };
        let committed = self.transact_unfenced(node, |tx, env| {
            let me = pretence.as_ref().unwrap_or(env.me);
            match is_skipped {
                true => Ok(None),
                false => transaction.run(tx, &Env { me, ..*env }),
            }
        });
        if let (Ok(_), Rule::Conclude(_) | Rule::RecordDoubt(_)) = (&committed, &transaction.rule) {
            self.oracle.stale_creates.remove(&(node, id));
        }
        if let (Ok(_), Rule::RecordDoubt(_)) = (&committed, &transaction.rule) {
            trace!(self, "node-{node} is fenced, and records its doubt");
        }
        self.report_to_worker(node, id, Event::Committed(committed));
    }
}
