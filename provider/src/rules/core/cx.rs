//! What a rule works with while it decides about one job.

use std::sync::Arc;

use super::{
    env::Env,
    job::{Job, Then},
    lookup,
    operations::Ending,
};
use crate::{
    model::{Asset, Class, Facts, NextAttempt, Policy, Publication, Result, Signal, Text, Write},
    support::backoff,
};

/// The context of a decision. Whoever makes one writes the job afterwards.
pub struct Cx<'a, T> {
    pub tx: &'a mut T,
    pub env: &'a Env<'a>,
    pub job: &'a mut Job,
}

impl<'a, T: Write> Cx<'a, T> {
    pub fn new(tx: &'a mut T, env: &'a Env<'a>, job: &'a mut Job) -> Self {
        Self { tx, env, job }
    }

    /// The disk or snapshot that the job is about.
    pub fn asset(&self) -> Result<Asset> {
        lookup::asset_of(self.tx, &self.job.intent)
    }

    /// The job's disk on the job's member.
    pub fn publication(&self) -> Result<Option<Publication>> {
        lookup::publication(self.tx, &self.job.intent)
    }

    pub fn policy(&self) -> Policy {
        self.env.policy(&self.job.intent.site)
    }

    /// What the job's plugin says of itself, if it is up.
    pub fn facts(&self) -> Option<Arc<Facts>> {
        self.env.host.facts(&self.job.intent.site.plugin)
    }

    /// Adds a line to the operation's history.
    pub fn note(&mut self, text: impl AsRef<str>) {
        self.job.note(self.env, text);
    }

    /// Has every member look at the plugin's work and health again.
    pub fn signal_plugin(&mut self) {
        let plugin = self.job.intent.site.plugin.clone();
        self.tx.signal(Signal::Plugin(plugin));
    }

    /// See [`Job::end`].
    pub fn end(&mut self, ending: Ending) -> Result<()> {
        self.job.end(self.tx, self.env, ending)
    }

    /// Ends the operation, and the intent with it.
    pub fn close(&mut self, ending: Ending) -> Result<Then> {
        self.end(ending).map(|()| Then::Close)
    }

    pub fn finish(&mut self) -> Result<Then> {
        self.close(Ending::FINISHED)
    }

    /// Ends work that has nothing to undo, and that can simply be asked for again.
    pub fn give_up(&mut self, mut ending: Ending) -> Result<Then> {
        if self.job.may_have_taken_effect(self.tx)? {
            ending = ending.and("an attempt may have taken effect; it is safe to ask again");
        }
        self.end(ending)?;
        Ok(self.job.close_when_idle())
    }

    pub fn back_off(&mut self) -> Then {
        let policy = self.policy();
        let cap = self.job.longest_wait(self.env);
        let progress = &mut self.job.intent.progress;
        let (first, jitter) = (policy.retry_initial, self.env.jitter);
        let due = self.env.now + backoff::delay(first, cap, progress.failures, jitter);
        // One attempt falls on the end of `give_up_after`, so that it is not overshot.
        let last_chance = progress.patience_from.map(|it| it + policy.give_up_after);
        let last_chance = last_chance.filter(|at| *at > self.env.now);
        progress.next_attempt = NextAttempt::At(last_chance.map_or(due, |at| at.min(due)));
        Then::Continue
    }

    /// For work that only a success can end.
    pub fn persist(&mut self, class: Class) -> Then {
        if class == Class::Invalid {
            self.job.intent.progress.next_attempt = NextAttempt::Parked;
            return Then::Continue;
        }
        self.back_off()
    }

    /// Leaves the work to an operator, for a reason of our own.
    pub fn park(&mut self, why: Text) -> Then {
        if let Some(operation) = self.job.operation() {
            operation.note(self.env.now, why.as_str());
            operation.last_error = Some(why.clone());
        }
        let progress = &mut self.job.intent.progress;
        progress.failing_since.get_or_insert(self.env.now);
        (progress.last_error, progress.next_attempt) = (Some(why), NextAttempt::Parked);
        Then::Continue
    }
}
