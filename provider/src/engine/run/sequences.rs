//! Driving sequences: one task for each, which does what [`sequence::advance`] says.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{
    engine::{Engine, Mode, crash, shutting_down},
    ledger::Tx,
    model::{Error, OperationKey, Read, Refusal, Result, Sequence, Time},
    rules::{
        Env, procedure,
        sequence::{self, Progress},
    },
    support::{backoff::doubling, sync::lock},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

impl Engine {
    /// Commits `rule`, which starts or undoes the sequence, and waits for the sequence to end.
    /// It goes on if the caller stops waiting.
    pub async fn run_sequence(
        self: &Arc<Self>,
        key: OperationKey,
        rule: impl Fn(&mut Tx<'_>, &Env<'_>) -> Result<()> + Clone + Send + Sync + 'static,
    ) -> Result<Sequence> {
        let (engine, (answer, answered)) = (self.clone(), oneshot::channel());
        self.spawn(async move {
            let run = async {
                let subject = format!("sequence {key}");
                let commit = || engine.transact(rule.clone());
                engine.persist(&subject, commit).await?;
                engine.drive_sequence(&key).await
            };
            let _ = answer.send(run.await);
        });
        Ok(answered.await.map_err(|_| shutting_down())??)
    }

    /// Resumes this member's sequences, whether or not their owners come back for them.
    pub(in crate::engine) async fn resume_sequences(self: Arc<Self>) {
        let unfinished = || {
            let me = self.member();
            self.read(move |tx| {
                let mut keys = Vec::new();
                tx.each_intact(|it: Sequence| {
                    keys.extend(
                        (it.member == me && !it.has_ended() && it.procedure.is_none())
                            .then(|| it.operation_key()),
                    );
                })?;
                Ok(keys)
            })
        };
        for key in (self.persist("resuming sequences", unfinished).await).unwrap_or_default() {
            let engine = self.clone();
            self.spawn(async move { drop(engine.drive_sequence(&key).await) });
        }
    }

    /// Gives each operation of several steps one driver here, since two would each make its copy.
    pub(in crate::engine) async fn drive_procedures(self: Arc<Self>) {
        let driven = Arc::new(Mutex::new(HashSet::new()));
        loop {
            let mine = self.consult(|tx, env| {
                let mut keys = Vec::new();
                tx.each_intact(|it: Sequence| {
                    keys.extend(
                        procedure::is_mine(tx, env, &it)
                            .unwrap_or(false)
                            .then(|| it.operation_key()),
                    )
                })?;
                Ok(keys)
            });
            for key in mine.await.unwrap_or_default() {
                if lock(&driven).insert(key.clone()) {
                    let (engine, driven) = (self.clone(), driven.clone());
                    self.spawn(async move {
                        drop(engine.drive_sequence(&key).await);
                        lock(&driven).remove(&key);
                    });
                }
            }
            // Nothing announces a commit that went unseen, or a member that stays away.
            let _ = timeout(LONGEST_PAUSE, self.procedure_due.notified()).await;
        }
    }

    async fn drive_sequence(self: &Arc<Self>, key: &OperationKey) -> Result<Sequence, Refusal> {
        let subject = format!("sequence {key}");
        loop {
            let advance = || self.advance_sequence(key);
            if let Some(ended) = self.persist(&subject, advance).await? {
                return Ok(ended);
            }
        }
    }

    /// Returns the sequence if it has ended.
    async fn advance_sequence(self: &Arc<Self>, key: &OperationKey) -> Result<Option<Sequence>> {
        let (key, same) = (key.clone(), key.clone());
        let progress = self.transact(move |tx, env| sequence::advance(tx, env, &same));
        match progress.await? {
            Progress::Ended(ended) => return Ok(Some(*ended)),
            Progress::Copy(step) => self.see_copy_through(&step).await?,
            Progress::Wait(operation) => drop(self.follow(operation).end(true).await?),
            Progress::Submit(step) => {
                crash::point(format_args!("step:{}", step.request.kind()));
                let mode = Mode::Wait(Duration::ZERO);
                match self
                    .submit_for(Some(key.clone()), (*step).clone(), mode)
                    .await
                {
                    Err(Error::Refused(refusal)) if refusal.reason.retry_after().is_none() => {
                        (self.transact(move |tx, _| sequence::refused(tx, &key, &step, &refusal)))
                            .await?;
                    }
                    Err(Error::Refused(refusal)) => {
                        let why = refusal.message.clone();
                        self.transact(move |tx, _| procedure::put_off(tx, &key, &why))
                            .await?;
                        return Err(refusal.into());
                    }
                    submitted => drop(submitted?),
                }
            }
        }
        Ok(None)
    }

    /// Repeats an attempt for as long as it is refused only for now, and logs why it waits.
    pub async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        subject: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T, Refusal> {
        let (mut pauses, mut since) = (doubling(FIRST_PAUSE, LONGEST_PAUSE), None::<Time>);
        loop {
            let refusal = match attempt().await.map_err(Refusal::from) {
                Err(refusal) if refusal.reason.retry_after().is_some() => refusal,
                answer => return answer,
            };
            let pause = pauses.pause();
            // A single refusal is an ordinary race.
            match since {
                Some(since) => {
                    tracing::warn!(%since, retry_in = ?pause, "{subject} waits: {refusal}")
                }
                None => since = Some(self.clock.now()),
            }
            sleep(pause).await;
        }
    }
}
