//! Starting operations, and waiting for them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::{Semaphore, oneshot},
    time::timeout,
};
use uuid::Uuid;

use crate::{
    engine::{Engine, HEARTBEAT, OperationView, crash, shutting_down, watchers::Watch},
    model::{
        Caller, Error, Intent, IntentId, Operation, OperationId, OperationKey, OperationState,
        Reason, Request, Result, Stray, Submission, Text, refuse,
    },
    rules::{self, Accepted, worker::Event},
};

/// How far [`Engine::submit`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Changes nothing.
    DryRun,
    /// Waits up to this long for the terminal state.
    Wait(Duration),
}

/// Submissions on their way into the ledger. Each has a task that outlives its caller.
const MAX_ENTERING: usize = 1024;

pub struct Intake {
    /// How many more intents may be taken on before they are counted again.
    allowance: AtomicU64,
    entering: Arc<Semaphore>,
}

impl Default for Intake {
    fn default() -> Self {
        Self {
            allowance: AtomicU64::new(0),
            entering: Arc::new(Semaphore::new(MAX_ENTERING)),
        }
    }
}

/// An operation's changes, as they come.
pub struct Follower {
    engine: Arc<Engine>,
    key: OperationKey,
    changes: Watch<OperationKey, Change>,
    /// The last view of work that nobody asked for, which leaves no record when it ends.
    background: Option<OperationView>,
}

/// What those who wait for an operation are told.
#[derive(Clone, Default)]
pub enum Change {
    /// Only the ledger can say.
    #[default]
    Unknown,
    StillPending,
    /// It is handed over, which spares them a read.
    Ended(Arc<Operation>),
}

impl Engine {
    /// Starts an operation or joins it. By the time this returns, it is on disk.
    pub async fn submit(
        self: &Arc<Self>,
        submission: Submission,
        mode: Mode,
    ) -> Result<OperationView> {
        self.submit_for(None, submission, mode).await
    }

    /// As [`Self::submit`], and if a sequence is given, as its next step.
    pub(super) async fn submit_for(
        self: &Arc<Self>,
        sequence: Option<OperationKey>,
        submission: Submission,
        mode: Mode,
    ) -> Result<OperationView> {
        self.guard.check()?;
        let stray = Box::pin(self.check_outside_ledger(&submission)).await?;
        let Mode::Wait(patience) = mode else {
            return Box::pin(self.dry_run(submission, stray)).await;
        };
        let key = submission.key();
        self.check_intake(&submission).await?;
        Box::pin(self.flush_source(&submission)).await?;
        let mut follower = (!patience.is_zero()).then(|| self.follow(key.clone()));
        let mut operation = self.accept(sequence, submission, stray).await?;
        match (&operation.request, &operation.asset) {
            (Some(Request::UnpublishDisk { .. }), Some(disk)) => {
                Box::pin(self.refresh_note(disk.id, None)).await;
            }
            _ => drop(Box::pin(self.check_path(&operation)).await),
        }
        if let Some(follower) = follower.as_mut().filter(|_| operation.is_pending()) {
            let joined_another = operation.key != key;
            if joined_another {
                *follower = self.follow(operation.key.clone());
            }
            // Whatever cuts the wait short, the caller must still learn that it was accepted.
            if let Ok(Ok(ended)) = timeout(patience, follower.end(joined_another)).await {
                operation = ended;
            }
        }
        let view = self.view(operation.clone()).await;
        Ok(view.unwrap_or_else(|_| OperationView::bare(operation)))
    }

    /// Checks a request against what the rules cannot see, and finds any mount for it to take over.
    async fn check_outside_ledger(&self, submission: &Submission) -> Result<Option<Box<Stray>>> {
        self.check_recovered(submission).await?;
        self.check_not_behind(submission).await?;
        self.check_snapshot_exists(submission).await?;
        Ok(self.check_mounts(submission).await?.map(Box::new))
    }

    /// The task that commits the intent goes on as its worker, so that the work does
    /// not depend on the caller, and the first call needs no further commit.
    async fn accept(
        self: &Arc<Self>,
        sequence: Option<OperationKey>,
        submission: Submission,
        stray: Option<Box<Stray>>,
    ) -> Result<Arc<Operation>> {
        let entering = self.intake.entering.clone().acquire_owned().await;
        let (nonce, key) = (Uuid::now_v7(), submission.key());
        let task = self
            .register(IntentId(nonce))
            .ok_or_else(|| Reason::Busy.because("two requests drew the same id"))?;
        let (answer, answered) = oneshot::channel();
        let engine = self.clone();
        self.spawn(async move {
            let context = engine.context(nonce, None);
            let rule = context.bind(move |tx, env| {
                rules::strays::prepare(tx, env, &submission, stray.as_deref())?;
                match &sequence {
                    Some(sequence) => rules::sequence::accept(tx, env, sequence, &submission),
                    None => rules::accept(tx, env, &submission),
                }
            });
            let accepted = engine.ledger.write(rule).await;
            let permit = context.take_permit();
            drop((context, entering));
            match engine.count_fenced(accepted) {
                Ok(Accepted { operation, next }) => {
                    crash::point("accepted");
                    if operation.request.as_ref().is_some_and(Request::has_steps) {
                        engine.procedure_due.notify_one();
                    }
                    let _ = answer.send(Ok(operation));
                    task.run(Event::Committed(Ok(next)), permit).await;
                }
                Err(error) => {
                    drop(permit);
                    let _ = answer.send(Err(error));
                    // If it committed all the same, it is woken when the fault has passed.
                    task.run(Event::Committed(Ok(None)), None).await;
                }
            }
        });
        match answered.await.map_err(|_| shutting_down())? {
            Err(Error::Store(why)) => Err(Error::Store(Text::new(format!(
                "{why}; operation {key} may yet turn out to be recorded, so repeat it under the same id"
            )))),
            answer => answer,
        }
    }

    /// Repairs, and repeats of what was accepted, get through even past the limit.
    async fn check_intake(&self, submission: &Submission) -> Result<()> {
        let allowance = &self.intake.allowance;
        let take = || allowance.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        if submission.request.is_repair() || take().is_ok() {
            return Ok(());
        }
        let key = submission.key();
        let (pending, known) = self
            .read(move |tx| Ok((tx.count::<Intent>()?, rules::by_id(tx, &key)?.is_some())))
            .await?;
        let limit = self.config().catalog.limits.pending_operations;
        if pending >= limit && !known {
            refuse!(
                Reason::Overloaded,
                "{pending} operations and leftovers are unfinished, and the limit is {limit}; `diskward status` shows where"
            );
        }
        // Half, because requests that are already past this check have not been counted.
        allowance.store(limit.saturating_sub(pending + 1) / 2, Relaxed);
        Ok(())
    }

    pub async fn operation(&self, key: OperationKey) -> Result<OperationView> {
        let viewer = self.viewer();
        let read = self.read(move |tx| match rules::background(tx, &key)? {
            Some(intent) => viewer.background(tx, &intent),
            None => viewer.operation(tx, rules::operation(tx, &key)?.into()),
        });
        let view = read.await?;
        match Box::pin(self.check_path(&view.operation)).await {
            true => self.view(view.operation).await,
            false => Ok(view),
        }
    }

    /// A publish that ended earlier gives its path again only if that is still sound. Says
    /// whether the record may have changed.
    async fn check_path(&self, operation: &Operation) -> bool {
        match (&operation.request, &operation.asset, operation.state) {
            (Some(Request::PublishDisk(_)), Some(disk), OperationState::Finished) => {
                self.check_paths(disk.id).await.unwrap_or(false)
            }
            _ => false,
        }
    }

    pub fn follow(self: &Arc<Self>, key: OperationKey) -> Follower {
        Follower {
            engine: self.clone(),
            changes: self.operations.watch(key.clone()),
            key,
            background: None,
        }
    }

    pub async fn cancel(&self, caller: Caller, id: OperationId) -> Result<OperationView> {
        self.check_not_finished(caller.key(id.clone())).await?;
        let operation = self
            .transact(move |tx, env| rules::cancel(tx, env, &caller, &id))
            .await?;
        self.procedure_due.notify_one();
        if let (Some(Request::UnpublishDisk { holder, .. }), Some(disk)) =
            (&operation.request, &operation.asset)
        {
            Box::pin(self.seal_again(disk.id, holder)).await;
        }
        self.view(operation.into()).await
    }

    pub async fn retry(&self, caller: Caller, id: OperationId) -> Result<OperationView> {
        let key = caller.key(id.clone());
        if let Ok(view) = self.operation(key.clone()).await
            && view.background.is_some()
        {
            self.transact(move |tx, _| rules::retry_background(tx, &key))
                .await?;
            return Ok(view);
        }
        let operation = self
            .transact(move |tx, env| rules::retry(tx, env, &caller, &id))
            .await?;
        self.view(operation.into()).await
    }
}

impl Follower {
    /// The operation as it is now.
    pub async fn first(&mut self) -> Result<OperationView> {
        match (
            self.engine.operation(self.key.clone()).await,
            self.background.take(),
        ) {
            (Err(Error::Refused(why)), Some(last)) if why.reason == Reason::NotFound => {
                Ok(last.vanished())
            }
            (view, _) => {
                self.background = view
                    .as_ref()
                    .ok()
                    .filter(|it| it.background.is_some())
                    .cloned();
                view
            }
        }
    }

    /// The operation after its next change, or after a heartbeat's time without one.
    pub async fn next(&mut self) -> Result<OperationView> {
        let change = timeout(HEARTBEAT, self.changes.changed());
        match self.engine.unless_stopping(change).await? {
            Ok(Change::Ended(ended)) => self.engine.view(ended).await,
            _ => self.first().await,
        }
    }

    /// Waits for the terminal state. `look_first` if it may have come before we followed.
    pub async fn end(&mut self, mut look_first: bool) -> Result<Arc<Operation>> {
        let engine = &self.engine;
        loop {
            if look_first {
                let key = self.key.clone();
                let operation = engine.read(move |tx| rules::operation(tx, &key)).await?;
                if !operation.is_pending() {
                    return Ok(operation.into());
                }
            }
            let told = async {
                loop {
                    match self.changes.changed().await {
                        Change::Ended(ended) => return Some(ended),
                        Change::StillPending => {}
                        Change::Unknown => return None,
                    }
                }
            };
            if let Ok(Some(ended)) = engine.unless_stopping(timeout(HEARTBEAT, told)).await? {
                return Ok(ended);
            }
            look_first = true;
        }
    }
}
