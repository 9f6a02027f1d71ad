//! An intent and the operation that waits for it, changed and written together.

use super::{
    env::Env,
    lookup,
    operations::{self, Ending},
    queue,
};
use crate::model::{
    Asset, Intent, IntentId, MemberName, NextAttempt, Operation, Progress, Read, Reason, Record,
    Result, SecretsRef, Signal, Site, Work, Write, refuse,
};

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
        job.intent.position = queue::of(tx, asset.at.id)?
            .last()
            .map_or(0, |last| last.position + 1);
        Ok(job)
    }

    /// Work on one member that is not in its disk's queue.
    pub fn unqueued(
        env: &Env<'_>,
        disk: &Asset,
        member: &MemberName,
        purpose: &str,
        work: Work,
    ) -> Self {
        let mut job = Self::new(env, disk.site.clone(), work);
        job.intent.id = IntentId(env.derive_id(purpose));
        job.intent.pinned_to = Some(member.clone());
        job.intent.profile = disk.spec.profile.clone();
        job.intent.secrets = disk.spec.secrets.clone();
        job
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
            operations::end(tx, env, operation, ending).map(drop)
        })
    }

    /// Work left by a process that has gone is in doubt even before it is taken over.
    pub fn may_have_taken_effect(&self, tx: &impl Read) -> Result<bool> {
        let progress = &self.intent.progress;
        Ok(progress.doubt || progress.flight.is_some() || self.has_lost_its_owner(tx)?)
    }

    fn has_lost_its_owner(&self, tx: &impl Read) -> Result<bool> {
        let owner = self.intent.owner.as_ref();
        owner.map_or(Ok(false), |owner| Ok(!lookup::is_live(tx, owner)?))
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

    pub fn refuse_cancel<T>(&self, why: &str) -> Result<T> {
        let key = lookup::listed(&self.intent.operation);
        refuse!(
            Reason::TooLate,
            "operation {key} cannot be cancelled: {why}"
        )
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
        if (self.intent.work.as_publish()).is_some_and(|it| it.started_over && !it.published) {
            self.intent.progress.doubt = false;
            return;
        }
        let progress = &mut self.intent.progress;
        let before = std::mem::take(progress);
        (progress.flight, progress.stalled_at) = (before.flight, before.stalled_at);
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
            && let Some(next) = queue::head(tx, asset.id)?
        {
            tx.signal(Signal::Intent(next.id));
        }
        Ok(None)
    }

    /// Ends its back-off or its parking, from outside its own loop.
    pub fn retry_now(mut self, tx: &mut impl Write) -> Result<()> {
        self.intent.progress.next_attempt = NextAttempt::Now;
        self.hand_back(tx, Then::Continue)
    }

    /// Writes a change made from outside the job's own loop, and wakes that loop.
    pub fn hand_back(self, tx: &mut impl Write, then: Then) -> Result<()> {
        tx.signal(Signal::Intent(self.intent.id));
        self.write(tx, then).map(drop)
    }
}
