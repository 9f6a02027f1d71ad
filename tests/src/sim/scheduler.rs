//! A framework whose leader changes, behind a network that delays, repeats and
//! loses its messages. Those of a deposed leader keep arriving.

use std::collections::{BTreeMap, BTreeSet};

use diskward::{
    model::{
        Caller, Error, Leader, OperationId, OperationKey, OperationState, Reason, Request, Result,
        Submission, Update, UpdateId,
    },
    rules::frameworks,
};

use super::{Guarantee, Mutant, World, name, world::trace};

pub const FRAMEWORK: &str = "scheduler";

#[derive(Clone, Debug)]
pub enum Message {
    Subscribe,
    Submit(OperationId, Request),
    Cancel(OperationId),
    Acknowledge(UpdateId),
    Reconcile(Vec<OperationId>),
}

#[derive(Default)]
pub struct Scheduler {
    /// The present leader's.
    epoch: u64,
    /// The highest that a sidecar has been seen to honour.
    honoured: u64,
    /// Submitted, and not known to have ended.
    open: BTreeSet<OperationId>,
    /// Those that a sidecar said it had accepted.
    accepted: BTreeSet<OperationId>,
    endings: BTreeMap<OperationId, OperationState>,
    /// Sent on the present subscription.
    sent: BTreeSet<UpdateId>,
    feed_is_due: bool,
}

impl Scheduler {
    pub fn leader(&self) -> Leader {
        Leader {
            framework: name(FRAMEWORK),
            epoch: self.epoch,
        }
    }

    pub fn was_dropped(&self, key: &OperationKey) -> bool {
        self.endings.get(&key.id) == Some(&OperationState::Dropped)
    }

    /// Retention bounds how long an id means anything.
    pub fn forget_pruned(&mut self, key: &OperationKey) {
        self.endings.remove(&key.id);
        self.accepted.remove(&key.id);
    }

    /// An accepted operation whose end no leader has heard.
    pub fn unanswered(&self) -> Option<&OperationId> {
        self.accepted
            .iter()
            .find(|id| !self.endings.contains_key(id))
    }
}

impl World {
    pub(super) fn order(&mut self, request: Request) {
        let id: OperationId = name(format!("op{}", self.next_serial()));
        self.scheduler.open.insert(id.clone());
        self.post(Message::Submit(id.clone(), request));
        // An impatient leader's question can overtake its submission.
        if self.chance(10) {
            self.post(Message::Reconcile(vec![id]));
        }
    }

    pub(super) fn fail_over(&mut self) {
        self.scheduler.epoch += 1;
        trace!(
            self,
            "the framework's leader is now {}", self.scheduler.epoch
        );
        self.post(Message::Subscribe);
        let open = self.scheduler.open.iter().cloned().collect();
        self.post(Message::Reconcile(open));
    }

    /// Sends a message from the present leader.
    pub(super) fn post(&mut self, message: Message) {
        let is_stormy = self.scenario.call_faults > 0;
        let copies = match self.rng.u8(..10) {
            0 if is_stormy => 0,
            1 | 2 if is_stormy => 2,
            _ => 1,
        };
        for _ in 0..copies {
            let (leader, message) = (self.scheduler.leader(), message.clone());
            let delay = match self.chance(30) {
                true => self.any_pause(),
                false => self.a_moment(),
            };
            self.after(delay, move |world| world.receive(leader, &message));
        }
    }

    fn receive(&mut self, leader: Leader, message: &Message) {
        let Some(node) = self.any_running() else {
            return;
        };
        let epoch = leader.epoch;
        match self.serve(node, leader, message) {
            Ok(()) if epoch < self.scheduler.honoured => {
                let detail = format!("deposed leader {epoch} was obeyed: {message:?}");
                self.violate(Guarantee::OneLeader, detail);
            }
            Ok(()) => self.scheduler.honoured = epoch,
            Err(Error::Refused(refusal)) => {
                if let (Reason::StaleEpoch { .. }, Message::Acknowledge(_)) =
                    (refusal.reason, message)
                {
                    self.reach("acknowledgement", "from a deposed leader");
                }
            }
            Err(_) => {}
        }
    }

    fn serve(&mut self, node: usize, mut leader: Leader, message: &Message) -> Result<()> {
        match message {
            Message::Subscribe => {
                self.transact(node, |tx, _| frameworks::lead(tx, &leader))?;
                self.scheduler.sent.clear();
                self.feed_soon();
            }
            Message::Submit(id, request) => {
                let submission = Submission {
                    caller: Caller::Framework(leader),
                    requested_by: diskward::model::Text::new("the scheduler"),
                    id: id.clone(),
                    request: request.clone(),
                };
                let operation = self.submit(node, &submission)?;
                self.scheduler.accepted.insert(operation.key.id.clone());
            }
            Message::Cancel(id) => drop(self.cancel(node, &Caller::Framework(leader), id)?),
            Message::Acknowledge(id) => {
                if self.is_mutant(Mutant::AnyLeaderAcknowledges) {
                    leader = self.scheduler.leader();
                }
                self.oracle.acknowledging = Some(*id);
                let done = self.transact(node, |tx, env| {
                    frameworks::acknowledge(tx, env, &leader, *id)
                });
                self.oracle.acknowledging = None;
                done?;
            }
            Message::Reconcile(ids) => {
                trace!(self, "leader {} reconciles {ids:?}", leader.epoch);
                let answers =
                    self.transact(node, |tx, env| frameworks::reconcile(tx, env, &leader, ids))?;
                for operation in answers {
                    self.hear(&operation.key.id, operation.state);
                }
            }
        }
        Ok(())
    }

    fn hear(&mut self, id: &OperationId, state: OperationState) {
        if state == OperationState::Pending {
            return;
        }
        self.scheduler.open.remove(id);
        let earlier = self.scheduler.endings.insert(id.clone(), state);
        let denied = state == OperationState::Dropped && self.scheduler.accepted.contains(id);
        if denied || earlier.is_some_and(|earlier| earlier != state) {
            let detail = format!("{id} was accepted or ended otherwise, and is now {state}");
            self.violate(Guarantee::NoLostAnswer, detail);
        }
    }

    pub(super) fn feed_soon(&mut self) {
        if self.scenario.framework_share > 0 && !self.scheduler.feed_is_due {
            self.scheduler.feed_is_due = true;
            let delay = self.a_moment();
            self.after(delay, Self::feed);
        }
    }

    /// The subscription sends what it has not sent yet, and the leader acknowledges it.
    fn feed(&mut self) {
        self.scheduler.feed_is_due = false;
        let owed = self.store.rows::<Update>().filter(|update| {
            update.acknowledged_at.is_none() && self.scheduler.sent.insert(update.id)
        });
        for update in owed.cloned().collect::<Vec<_>>() {
            self.hear(&update.operation, update.state);
            self.post(Message::Acknowledge(update.id));
        }
    }
}
