//! The loop that works on one intent, as a state machine without I/O.
//!
//! The engine drives it with tokio and the simulator with a seeded scheduler. A driver carries
//! out each [`Action`] and reports the [`Event`] that ends it. It keeps at most one worker for an
//! intent, which is what keeps that intent's calls from overlapping.

use std::sync::Arc;

use super::{advance::Next, attempts};
use crate::{
    model::{
        AssetRef, Call, Error, Flight, Intent, IntentId, MountQuery, MountReport, Noted, Outcome,
        PluginName, Result, Time, Write,
    },
    rules::{
        core::{Env, Plan},
        volume::fenced,
    },
};

pub struct Worker {
    id: IntentId,
    state: State,
    /// The intent may have changed since the worker last read it.
    is_woken: bool,
}

enum State {
    Waiting,
    Committing {
        rule: Rule,
        failures: u32,
    },
    Calling(Arc<Intent>, Flight),
    /// `failures` counts the answers in a row that could not be recorded.
    Inspecting {
        failures: u32,
    },
}

pub enum Action {
    /// Run the transaction, and report [`Event::Committed`].
    Commit(Transaction),
    /// Call the plugin, and report [`Event::Answered`].
    Call(PlannedCall),
    /// Ask the kernel, and report [`Event::Inspected`].
    Inspect(PlannedInspection),
    /// Report [`Event::Ready`] at this time, or sooner if the worker is woken.
    Sleep(Time),
    /// Likewise, when the plugin can take another call.
    AwaitPermit(PluginName),
    /// Report [`Event::Ready`] after a back-off for this many failed commits in a row.
    AwaitLedger { failures: u32, error: Error },
    /// Drop the worker. The intent gets a new one when it is woken.
    Stop,
}

pub struct PlannedCall {
    pub intent: Arc<Intent>,
    /// What the intent works on, for the log.
    pub subject: Option<AssetRef>,
    pub flight: Flight,
    pub call: Box<Call>,
    pub noted: Option<Box<Noted>>,
}

pub struct PlannedInspection {
    pub intent: Box<Intent>,
    pub query: MountQuery,
    pub noted: Option<Box<Noted>>,
}

pub enum Event {
    /// The worker is new, or its wait is over.
    Ready,
    /// A new worker may also start with this, if the transaction that made its intent began it.
    Committed(Result<Option<Next>>),
    Answered(Outcome),
    Inspected(MountReport),
}

#[derive(Clone)]
pub struct Transaction {
    id: IntentId,
    pub rule: Rule,
}

#[derive(Clone)]
pub enum Rule {
    Begin,
    Inspected(Arc<MountReport>),
    Conclude(Arc<Attempt>),
    /// The only write that a member makes after losing its lease.
    RecordDoubt(Arc<Attempt>),
}

/// A call that has ended.
pub struct Attempt {
    /// As it was when the call was made.
    intent: Arc<Intent>,
    flight: Flight,
    outcome: Outcome,
}

impl Worker {
    pub fn new(id: IntentId) -> Self {
        Self {
            id,
            state: State::Waiting,
            is_woken: false,
        }
    }

    /// Has the worker read its intent again before it next waits or stops. Says whether it is
    /// waiting now, in which case the driver must end the wait.
    pub fn wake(&mut self) -> bool {
        self.is_woken = true;
        matches!(self.state, State::Waiting)
    }

    pub fn next(&mut self, event: Event) -> Action {
        match (std::mem::replace(&mut self.state, State::Waiting), event) {
            (
                State::Committing {
                    rule: Rule::Begin,
                    failures,
                },
                Event::Committed(Ok(next)),
            ) => self.follow(next, failures),
            (_, Event::Committed(Ok(next))) => self.follow(next, 0),
            (State::Committing { rule, failures }, Event::Committed(Err(error))) => {
                self.commit_failed(rule, failures.saturating_add(1), error)
            }
            (State::Committing { rule, failures }, Event::Ready) => self.commit(rule, failures),
            (State::Calling(intent, flight), Event::Answered(outcome)) => {
                let attempt = Attempt {
                    intent,
                    flight,
                    outcome,
                };
                self.commit(Rule::Conclude(attempt.into()), 0)
            }
            (State::Inspecting { failures }, Event::Inspected(report)) => {
                self.commit(Rule::Inspected(report.into()), failures)
            }
            // Reading the intent again is right in any state.
            _ => self.commit(Rule::Begin, 0),
        }
    }

    fn commit(&mut self, rule: Rule, failures: u32) -> Action {
        self.is_woken &= !matches!(rule, Rule::Begin);
        let transaction = Transaction {
            id: self.id,
            rule: rule.clone(),
        };
        self.state = State::Committing { rule, failures };
        Action::Commit(transaction)
    }

    fn follow(&mut self, next: Option<Next>, failures: u32) -> Action {
        let Some(Next {
            subject,
            noted,
            intent,
            plan,
        }) = next
        else {
            return match self.is_woken {
                true => self.commit(Rule::Begin, 0),
                false => Action::Stop,
            };
        };
        match plan {
            Plan::Call(flight, call) => {
                let intent = Arc::<Intent>::from(intent);
                self.state = State::Calling(intent.clone(), flight);
                Action::Call(PlannedCall {
                    intent,
                    subject,
                    flight,
                    call,
                    noted,
                })
            }
            Plan::Inspect(query) => {
                // The transaction that takes the answer reads the intent again.
                (self.state, self.is_woken) = (State::Inspecting { failures }, false);
                Action::Inspect(PlannedInspection {
                    intent,
                    query,
                    noted,
                })
            }
            _ if self.is_woken => self.commit(Rule::Begin, 0),
            Plan::Sleep(until) => Action::Sleep(until),
            Plan::AwaitPermit => Action::AwaitPermit(intent.site.plugin),
        }
    }

    /// No call goes out while the ledger fails, and a plugin's answer is kept until it is recorded.
    fn commit_failed(&mut self, rule: Rule, failures: u32, error: Error) -> Action {
        let rule = match (rule, &error) {
            (Rule::Conclude(attempt), Error::Fenced) => {
                return self.commit(Rule::RecordDoubt(attempt), 0);
            }
            // The member wakes all its work when it has joined again.
            (_, Error::Fenced) => return self.follow(None, 0),
            // By the time that the ledger is back, somebody may be using the mount.
            (Rule::Inspected(_), _) => Rule::Begin,
            (rule, _) => rule,
        };
        self.state = State::Committing { rule, failures };
        Action::AwaitLedger { failures, error }
    }
}

impl Action {
    /// Whether it needs the permit for a call that its transaction reserved.
    pub fn needs_permit(&self) -> bool {
        match self {
            Self::Call(_) | Self::Commit(_) => true,
            Self::Inspect(planned) => planned.query.before.is_some(),
            Self::Sleep(_) | Self::AwaitPermit(_) | Self::AwaitLedger { .. } | Self::Stop => false,
        }
    }
}

impl Transaction {
    pub fn run(&self, tx: &mut impl Write, env: &Env<'_>) -> Result<Option<Next>> {
        match &self.rule {
            Rule::Begin => attempts::begin(tx, env, self.id, None),
            Rule::Inspected(report) => attempts::begin(tx, env, self.id, Some(report)),
            // Only the incarnation that made a call may conclude it.
            Rule::Conclude(it) if it.intent.owner.as_ref() != Some(env.me) => Err(Error::Fenced),
            Rule::Conclude(it) => {
                attempts::conclude(tx, env, self.id, it.flight, it.outcome.clone())
            }
            Rule::RecordDoubt(it) => {
                fenced::record_doubt(tx, env, &it.intent, &it.outcome).map(|()| None)
            }
        }
    }
}
