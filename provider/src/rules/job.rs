//! An intent and the operation that waits for it, changed and written together.

use std::sync::Arc;

use super::{Env, frameworks, lookup, members};
use crate::model::{
    Asset, Class, Intent, IntentId, Operation, OperationKey, OperationState, Progress, Read,
    Reason, Record, Result, Schedule, SecretsRef, Signal, Site, Text, Work, Write, refuse,
};
use crate::support::backoff;

pub struct Job {
    pub intent: Intent,
    operation: Option<Operation>,
}

/// Whether an intent has more to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Then {
    Continue,
    Close,
}

impl Job {
    /// Work that nobody waits for yet, on no asset.
    pub fn new(env: &Env<'_>, site: Site, work: Work) -> Self {
        let intent = Intent {
            id: IntentId(env.nonce),
            created_at: env.now,
            asset: None,
            position: 0,
            profile: None,
            secrets: SecretsRef::Unknown,
            operation: None,
            pinned_to: site.member.clone(),
            site,
            owner: None,
            scratch: false,
            work,
            progress: Progress::default(),
        };
        Self {
            intent,
            operation: None,
        }
    }

    /// The first work on a new asset.
    pub fn first(env: &Env<'_>, asset: &Asset, work: Work) -> Self {
        let mut job = Self::new(env, asset.site.clone(), work);
        job.intent.asset = Some(asset.at.key());
        job.intent.profile = asset.spec.profile.clone();
        job.intent.secrets = asset.spec.secrets.clone();
        job.intent.scratch = asset.scratch;
        job
    }

    /// Work that runs after whatever the asset already has.
    pub fn queued(tx: &impl Read, env: &Env<'_>, asset: &Asset, work: Work) -> Result<Self> {
        let mut job = Self::first(env, asset, work);
        job.intent.position = lookup::lane(tx, asset.at.id)?
            .last()
            .map_or(0, |last| last.position + 1);
        Ok(job)
    }

    pub fn load(tx: &impl Read, intent: Intent) -> Result<Self> {
        let operation = match &intent.operation {
            Some(key) => Some(
                tx.get(&key.key())?
                    .ok_or_else(|| lookup::lacks(&intent, "operation"))?,
            ),
            None => None,
        };
        Ok(Self { intent, operation })
    }

    pub fn attach(&mut self, mut operation: Operation) {
        operation.intent = Some(self.intent.id);
        self.intent.operation = Some(operation.key.clone());
        self.operation = Some(operation);
    }

    pub fn operation(&mut self) -> Option<&mut Operation> {
        self.operation.as_mut()
    }

    pub fn note(&mut self, env: &Env<'_>, text: impl AsRef<str>) {
        if let Some(operation) = &mut self.operation {
            operation.note(env.now, text);
        }
    }

    /// Gives the operation its terminal state. The intent may go on without it.
    pub fn end(&mut self, tx: &mut impl Write, env: &Env<'_>, ending: Ending) -> Result<()> {
        self.intent.operation = None;
        self.operation.take().map_or(Ok(()), |operation| {
            end(tx, env, operation, ending).map(drop)
        })
    }

    pub fn finish(&mut self, tx: &mut impl Write, env: &Env<'_>) -> Result<Then> {
        self.end(tx, env, Ending::FINISHED)?;
        Ok(Then::Close)
    }

    /// Work left by a process that has gone is in doubt even before it is taken over.
    pub fn may_have_taken_effect(&self, tx: &impl Read) -> Result<bool> {
        let progress = &self.intent.progress;
        Ok(progress.doubt || progress.flight.is_some() || self.has_lost_its_owner(tx)?)
    }

    fn has_lost_its_owner(&self, tx: &impl Read) -> Result<bool> {
        let owner = self.intent.owner.as_ref();
        owner.map_or(Ok(false), |owner| Ok(!members::is_live(tx, owner)?))
    }

    /// Keeps a repair from racing a call. That of a member that has gone may never be concluded.
    pub fn check_idle(&self, tx: &impl Read) -> Result<()> {
        match self.intent.progress.flight {
            Some(_) if self.has_lost_its_owner(tx)? => Ok(()),
            Some(flight) => refuse!(
                Reason::Busy,
                "{} has been under way since {}; try again when it ends, or hold further calls with `diskward plugin pause {}`",
                flight.step.method(),
                flight.since,
                self.intent.site.plugin
            ),
            None => Ok(()),
        }
    }

    pub fn close_when_idle(&self) -> Then {
        if self.intent.progress.flight.is_some() {
            Then::Continue
        } else {
            Then::Close
        }
    }

    /// Starts the count of attempts afresh, for a different call.
    pub fn next_step(&mut self) {
        if matches!(&self.intent.work, Work::Mount(it) if it.started_over && !it.published) {
            self.intent.progress.doubt = false;
            return;
        }
        let Progress {
            flight, stalled_at, ..
        } = self.intent.progress;
        self.intent.progress = Progress {
            flight,
            stalled_at,
            ..Progress::default()
        };
    }

    pub fn back_off(&mut self, env: &Env<'_>) -> Then {
        let policy = env.policy(&self.intent.site);
        let cap = self.longest_wait(env);
        let progress = &mut self.intent.progress;
        let due =
            env.now + backoff::delay(policy.retry_initial, cap, progress.failures, env.jitter);
        // One attempt falls on the end of `give_up_after`, so that it is not overshot.
        let last_chance = progress
            .patience_from
            .map(|from| from + policy.give_up_after);
        progress.schedule = Schedule::At(
            last_chance
                .filter(|at| *at > env.now)
                .map_or(due, |at| at.min(due)),
        );
        Then::Continue
    }

    /// For work that only a success can end.
    pub fn persist(&mut self, env: &Env<'_>, class: Class) -> Then {
        if class == Class::Invalid {
            self.intent.progress.schedule = Schedule::Parked;
            return Then::Continue;
        }
        self.back_off(env)
    }

    /// Leaves the work to an operator, for a reason of our own.
    pub fn park(&mut self, env: &Env<'_>, why: Text) -> Then {
        if let Some(operation) = &mut self.operation {
            operation.note(env.now, why.as_str());
            operation.last_error = Some(why.clone());
        }
        let progress = &mut self.intent.progress;
        progress.failing_since.get_or_insert(env.now);
        (progress.last_error, progress.schedule) = (Some(why), Schedule::Parked);
        Then::Continue
    }

    pub fn longest_wait(&self, env: &Env<'_>) -> std::time::Duration {
        let policy = env.policy(&self.intent.site);
        let is_watch =
            self.intent.loose_attachment().is_some() && self.intent.progress.failures == 0;
        if self.intent.leftover().is_some() || is_watch {
            policy.settle_window
        } else {
            policy.retry_max
        }
    }

    /// Writes the job, and hands back its intent if that goes on.
    pub fn write(self, tx: &mut impl Write, then: Then) -> Result<Option<Intent>> {
        if let Some(operation) = &self.operation {
            tx.put(operation)?;
            tx.signal(Signal::Operation(operation.key.clone()));
        }
        if then == Then::Continue {
            tx.put(&self.intent)?;
            return Ok(Some(self.intent));
        }
        tx.delete::<Intent>(&self.intent.key())?;
        if let Some(asset) = &self.intent.asset
            && let Some(next) = tx.first::<Intent>(Intent::BY_LANE, &Intent::prefix(asset.id))?
        {
            tx.signal(Signal::Intent(next.id));
        }
        Ok(None)
    }

    /// Writes a change made from outside the job's own loop, and wakes that loop.
    pub fn hand_back(self, tx: &mut impl Write, then: Then) -> Result<()> {
        tx.signal(Signal::Intent(self.intent.id));
        self.write(tx, then).map(drop)
    }
}

/// A terminal state, and why.
#[derive(Clone, Debug)]
pub struct Ending {
    pub state: OperationState,
    pub message: Option<Text>,
}

impl Ending {
    pub const FINISHED: Self = Self {
        state: OperationState::Finished,
        message: None,
    };

    pub fn new(state: OperationState, message: impl AsRef<str>) -> Self {
        Self {
            state,
            message: Some(Text::new(message)),
        }
    }

    pub fn finished(message: impl AsRef<str>) -> Self {
        Self::new(OperationState::Finished, message)
    }

    pub fn failed(message: impl AsRef<str>) -> Self {
        Self::new(OperationState::Failed, message)
    }

    pub fn and(self, more: impl AsRef<str>) -> Self {
        match self.message {
            Some(message) => Self::new(self.state, format!("{message}; {}", more.as_ref())),
            None => Self::new(self.state, more),
        }
    }
}

/// The only place where an operation leaves `pending`. Its update goes into the same transaction.
pub fn end(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut operation: Operation,
    ending: Ending,
) -> Result<Arc<Operation>> {
    operation.state = ending.state;
    operation.message = ending.message.or(operation.message);
    operation.intent = None;
    operation.ended_at = Some(env.now);
    operation.touched_at = env.now;
    frameworks::report(tx, env, &mut operation)?;
    tx.put(&operation)?;
    let operation = Arc::new(operation);
    tx.signal(Signal::Ended(operation.clone()));
    Ok(operation)
}

/// Adds to the history of a create that has ended. Once `kept` is false, retention may prune it.
pub fn annotate(
    tx: &mut impl Write,
    env: &Env<'_>,
    key: &OperationKey,
    kept: impl Into<Option<bool>>,
    text: impl AsRef<str>,
) -> Result<()> {
    let Some(mut operation) = tx.get::<Operation>(&key.key())? else {
        return Ok(());
    };
    operation.kept = kept.into().unwrap_or(operation.kept);
    operation.note(env.now, text);
    tx.put(&operation)
}
