//! Seeing a step that copies data to its end: doing a move's, or watching the caller do its own.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use crate::{
    engine::{Engine, crash},
    host::{
        process::has_exited,
        transfer::helper::{End, Job, News, Running},
    },
    model::{
        AssetName, Copier, CopyProgress, Error, Operation, OperationKey, OperationState, ProcessId,
        Read, Reason, Result, Text, Transfer, refuse,
    },
    rules::{self, copying, procedure},
};

const POLL: Duration = Duration::from_millis(200);
/// For one run of the sidecar, where a mount broke or the helper was killed.
const ATTEMPTS: u32 = 5;

/// What the caller that makes a copy says of it.
pub struct CopyReport {
    pub process: ProcessId,
    /// `None` until it has begun.
    pub progress: Option<CopyProgress>,
    /// Once it has ended: why it failed, if it did.
    pub ended: Option<Option<Text>>,
}

impl Engine {
    /// Returns when the step has ended, whoever ended it.
    pub(in crate::engine) async fn see_copy_through(
        self: &Arc<Self>,
        step: &Operation,
    ) -> Result<()> {
        let mut follower = self.follow(step.key.clone());
        let work = async {
            match copying::transfer_of(step).filter(|_| step.member == Some(self.member())) {
                Some(Transfer {
                    by: Copier::Caller(process),
                    ..
                }) => Ok(outlive(*process).await),
                Some(
                    transfer @ Transfer {
                        by: Copier::Sidecar { to },
                        ..
                    },
                ) => self.make_copy(step, transfer, to).await,
                None => std::future::pending().await,
            }
        };
        let error = tokio::select! {
            ended = follower.end(true) => return ended.map(drop),
            error = work => match error {
                Err(Error::Refused(why)) if why.reason.retry_after().is_none() => Some(why.message),
                other => other?,
            },
        };
        crash::point("copied");
        // Hours of work may hang on it.
        let conclude = || self.conclude_copy(step.key.clone(), error.clone());
        Ok(self
            .persist(&format!("operation {}", step.key), conclude)
            .await?)
    }

    async fn conclude_copy(&self, step: OperationKey, error: Option<Text>) -> Result<()> {
        self.transact(move |tx, env| copying::conclude(tx, env, &step, error.as_ref()))
            .await
    }

    /// Returns why it failed, if it did.
    async fn make_copy(
        &self,
        step: &Operation,
        transfer: &Transfer,
        to: &AssetName,
    ) -> Result<Option<Text>> {
        let (mut is_again, mut why) = (step.attempts > 0, String::new());
        for _ in 0..ATTEMPTS {
            let ends = (
                self.sound_end(transfer, &transfer.disk).await?,
                self.sound_end(transfer, to).await?,
            );
            let mut ended = match is_again {
                true => Some(None),
                false => {
                    self.run_helper(step, &Job::CheckEmpty(ends.1.clone()))
                        .await
                }
            };
            if ended == Some(None) {
                let key = step.key.clone();
                self.transact(move |tx, env| copying::begin_attempt(tx, env, &key))
                    .await?;
                ended = self
                    .run_helper(
                        step,
                        &Job::Copy {
                            from: ends.0,
                            to: ends.1,
                            is_again,
                        },
                    )
                    .await;
                is_again = true;
            }
            match ended {
                Some(None) => return Ok(None),
                Some(Some(error)) => why = error,
                None => {
                    why = "the process that made the copy was killed".into();
                    continue;
                }
            }
            if self
                .end_of(transfer, &transfer.disk)
                .await?
                .and(self.end_of(transfer, to).await?)
                .is_some()
            {
                break;
            }
        }
        Ok(Some(Text::new(why)))
    }

    /// `None` if it was killed, and otherwise why it failed, if it did.
    async fn run_helper(&self, step: &Operation, job: &Job) -> Option<Option<String>> {
        let mut running = match Running::start(job) {
            Ok(running) => running,
            Err(error) => return Some(Some(format!("cannot start the copy: {error}"))),
        };
        loop {
            match running.next().await? {
                News::Ended(error) => return Some(error),
                // The copy goes on while the ledger is away.
                News::Progress(progress) => {
                    drop(self.record_progress(step.key.clone(), progress).await)
                }
            }
        }
    }

    async fn record_progress(&self, step: OperationKey, progress: CopyProgress) -> Result<()> {
        self.transact(move |tx, _| copying::report(tx, &step, progress))
            .await
    }

    /// Waits out a repair.
    async fn sound_end(&self, transfer: &Transfer, disk: &AssetName) -> Result<End> {
        loop {
            match self.end_of(transfer, disk).await? {
                Some(end) => return Ok(end),
                None => sleep(POLL).await,
            }
        }
    }

    /// `None` unless its mount is sound now.
    async fn end_of(&self, transfer: &Transfer, disk: &AssetName) -> Result<Option<End>> {
        let read = || {
            let (me, transfer, disk) = (self.member(), transfer.clone(), disk.clone());
            self.read(move |tx| copying::end(tx, &me, &transfer, &disk))
        };
        let mut end = read().await?;
        if end.path.is_some() && self.check_paths(end.disk.at.id).await? {
            end = read().await?;
        }
        let must_mount = self.must_mount(&end.disk.site.plugin);
        Ok(end.path.map(|path| End(path, must_mount)))
    }

    /// Records what the caller says of its operation's copy. Returns where that is to be made, if
    /// the time for it has come. Refuses once the copy is no longer wanted.
    pub async fn report_copy(
        &self,
        whole: OperationKey,
        report: CopyReport,
    ) -> Result<Option<End>> {
        let read = self.read(move |tx| {
            let whole = rules::operation(tx, &whole)?;
            let sequence = procedure::of(tx, &whole)?;
            if whole
                .failure()
                .or(sequence.as_ref().and_then(|it| it.failure()))
                .is_some()
                || sequence.as_ref().is_some_and(|it| it.halt().is_some())
            {
                refuse!(
                    Reason::TooLate,
                    "operation {} no longer wants its copy",
                    whole.key
                );
            }
            let awaited = sequence.and_then(|it| it.awaited);
            awaited
                .map(|it| tx.get::<Operation>(&it.key()))
                .transpose()
                .map(Option::flatten)
        });
        let step = read.await?;
        let Some((step, transfer)) = step
            .as_ref()
            .and_then(|it| Some((it, copying::transfer_of(it)?)))
        else {
            return Ok(None);
        };
        if Copier::Caller(report.process) != transfer.by || step.member != Some(self.member()) {
            refuse!(
                Reason::Forbidden,
                "only the process that asked for the copy may report on it"
            );
        }
        if let Some(progress) = report.progress.filter(|_| step.is_pending()) {
            self.record_progress(step.key.clone(), progress).await?;
        }
        let Some(error) = report.ended else {
            return match report.progress {
                None => self.end_of(transfer, &transfer.disk).await,
                Some(_) => Ok(None),
            };
        };
        self.conclude_copy(step.key.clone(), error).await?;
        crash::point("copied");
        let key = step.key.clone();
        match self.read(move |tx| rules::operation(tx, &key)).await? {
            ended if ended.state == OperationState::Finished => Ok(None),
            ended => refuse!(Reason::TooLate, "the copy has ended as {}", ended.state),
        }
    }
}

async fn outlive(process: ProcessId) -> Option<Text> {
    while !has_exited(process) {
        sleep(POLL).await;
    }
    Some(Text::new(
        "the command that was making the copy ended before it was whole",
    ))
}
