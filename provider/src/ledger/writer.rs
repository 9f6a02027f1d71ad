//! Group commit: writes that queue during one sync share the next, and nothing waits on a timer.
//!
//! Records go straight to their tables. A journal table folded in later would be only a tenth
//! faster, and would give every record two homes.

use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    RestoreCheck, Shared, SignalBatch, Tx,
    cache::Cache,
    connection::{Access, Connection, Fault},
    stopped,
};
use crate::{
    model::{Error, Result, Text},
    support::sync::lock,
};

/// Callers wait for a place, so those who give up on a stalled disk leave nothing behind.
const MAX_QUEUED: usize = 1024;
const MAX_CONFLICTS: usize = 32;

/// What to do with the writes of one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Commit,
    Undo,
}

pub(super) trait Job: Send {
    /// Runs the body and keeps its result.
    fn run(&mut self, tx: &mut Tx<'_>) -> Ending;

    /// Answers the caller, once the batch has committed or failed.
    fn answer(self: Box<Self>, batch: Result<(), Fault>);
}

struct Queued<T, F> {
    body: F,
    ending: Ending,
    result: Option<Result<T>>,
    caller: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: FnMut(&mut Tx<'_>) -> Result<T> + Send> Job for Queued<T, F> {
    fn run(&mut self, tx: &mut Tx<'_>) -> Ending {
        // One rule's bug must not end the thread that every other depends on.
        let result = catch_unwind(AssertUnwindSafe(|| (self.body)(tx))).unwrap_or_else(|_| {
            Err(Error::Store(Text::new(
                "a transaction met a bug in diskward and was undone; please report it, with the log",
            )))
        });
        let fault = tx.fault.borrow().clone();
        let result = fault.map_or(result, |fault| Err(fault.into()));
        if self.result.insert(result).is_ok() {
            self.ending
        } else {
            Ending::Undo
        }
    }

    fn answer(self: Box<Self>, batch: Result<(), Fault>) {
        let Self { result, caller, .. } = *self;
        let result = batch
            .map_err(Error::from)
            .and_then(|()| result.unwrap_or_else(|| Err(stopped(()))));
        let _ = caller.send(result);
    }
}

pub(super) enum Message {
    Job(Box<dyn Job>),
    RestoreCheck(Box<RestoreCheck>),
    CheckFiles(oneshot::Sender<()>),
    Close,
}

/// The queue of one thread, which commits whatever it is sent.
pub struct Writer {
    queue: mpsc::Sender<Message>,
    pub(super) fault: watch::Receiver<Option<Text>>,
}

impl Writer {
    pub(super) fn spawn(shared: Arc<Shared>, access: Access) -> Result<Self> {
        let (queue, messages) = mpsc::channel(MAX_QUEUED);
        let (report, fault) = watch::channel(None);
        let thread = Thread {
            shared,
            access,
            connection: None,
            cache: None,
            restore_check: None,
            fault: report,
        };
        std::thread::Builder::new()
            .name("ledger".into())
            .spawn(move || thread.run(messages))
            .map_err(|error| Fault::new(format!("cannot start the ledger's thread: {error}")))?;
        Ok(Self { queue, fault })
    }

    /// As [`Ledger::write`](super::Ledger::write).
    pub async fn write<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.submit(body, Ending::Commit).await
    }

    pub(super) async fn submit<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
        ending: Ending,
    ) -> Result<T> {
        let (caller, answer) = oneshot::channel();
        let job = Box::new(Queued {
            body,
            ending,
            result: None,
            caller,
        });
        self.queue.send(Message::Job(job)).await.map_err(stopped)?;
        answer.await.map_err(stopped)?
    }

    /// Does nothing once the thread has ended.
    pub(super) async fn send(&self, message: Message) {
        let _ = self.queue.send(message).await;
    }

    pub(super) async fn close(&self) {
        self.send(Message::Close).await;
        self.queue.closed().await;
    }
}

struct Thread {
    shared: Arc<Shared>,
    access: Access,
    connection: Option<Box<dyn Connection>>,
    /// Left by the last transaction if it committed, with the version that it is true of.
    cache: Option<(i64, Cache)>,
    restore_check: Option<Box<RestoreCheck>>,
    fault: watch::Sender<Option<Text>>,
}

enum Pass {
    Committed,
    /// This job's writes must be undone, which takes running the others again without it.
    Without(usize),
}

impl Thread {
    fn run(mut self, mut queue: mpsc::Receiver<Message>) {
        let (mut messages, mut open) = (Vec::new(), true);
        let limit = self.shared.store.batch_limit();
        while open && queue.blocking_recv_many(&mut messages, limit) > 0 {
            let mut jobs = Vec::with_capacity(messages.len());
            for message in messages.drain(..) {
                match message {
                    Message::Job(job) => jobs.push(job),
                    Message::RestoreCheck(check) => self.restore_check = Some(check),
                    Message::CheckFiles(done) => {
                        self.check_files();
                        let _ = done.send(());
                    }
                    Message::Close => open = false,
                }
            }
            self.commit(jobs);
        }
        // Closed before the queue is, which is what `close` waits for.
        self.check_files();
        self.disconnect();
    }

    fn check_files(&mut self) {
        match self.connection.as_ref().map(|it| it.check()) {
            Some(Ok(())) => self.renew_mark(),
            Some(Err(fault)) => {
                self.report(Some(&fault));
                self.disconnect();
            }
            None => {}
        }
    }

    /// If another ledger has taken this one's place, the mark has the next start pause it.
    fn disconnect(&mut self) {
        // Its version means nothing to another connection.
        self.cache = None;
        if self.connection.take().map(drop).is_some() {
            self.renew_mark();
        }
    }

    fn renew_mark(&mut self) {
        self.restore_check.iter_mut().for_each(|it| it.renew_mark());
    }

    fn connect(&self) -> Result<Box<dyn Connection>, Fault> {
        // Readers that hold a lost log would keep a new one from being made.
        lock(&self.shared.idle_readers).retain(|reader| reader.is_reusable());
        self.shared.store.connect(self.access)
    }

    /// Refusals nearly always come before any write, so undoing a job by running the
    /// batch again is cheaper than a savepoint for each. Even a refusal is answered only
    /// after the commit, since it may rest on what an earlier job wrote.
    fn commit(&mut self, mut jobs: Vec<Box<dyn Job>>) {
        let mut undone = Vec::new();
        let mut conflicts = 0;
        let outcome = loop {
            if jobs.is_empty() {
                break Ok(());
            }
            match self.pass(&mut jobs, conflicts > 0) {
                Ok(Pass::Committed) => break Ok(()),
                Ok(Pass::Without(index)) => undone.push(jobs.remove(index)),
                Err(fault) if fault.is_conflict && conflicts < MAX_CONFLICTS => conflicts += 1,
                Err(fault) => break Err(fault),
            }
        };
        for job in jobs.into_iter().chain(undone) {
            job.answer(outcome.clone());
        }
    }

    /// A connection that has failed is dropped: a failed sync leaves its cache untrustworthy.
    fn pass(&mut self, jobs: &mut [Box<dyn Job>], again: bool) -> Result<Pass, Fault> {
        let connection = self.connection.take().map_or_else(|| self.connect(), Ok);
        let connection = connection.inspect_err(|fault| self.report(Some(fault)))?;
        let pass = self.transact(&*connection, jobs, again);
        let reusable = match &pass {
            Ok(Pass::Committed) => true,
            Err(fault) if !fault.is_conflict => {
                self.report(Some(fault));
                false
            }
            Ok(Pass::Without(_)) | Err(_) => connection.rollback().is_ok(),
        };
        self.connection = Some(connection);
        if !reusable {
            self.disconnect();
        }
        pass
    }

    fn transact(
        &mut self,
        connection: &dyn Connection,
        jobs: &mut [Box<dyn Job>],
        again: bool,
    ) -> Result<Pass, Fault> {
        let (started, kept) = (Instant::now(), self.cache.take());
        match again {
            true => connection.begin_again()?,
            false => connection.begin()?,
        }
        let (mut tx, version) = (Tx::new(connection), connection.version()?);
        let kept = kept.filter(|(at, _)| Some(*at) == version);
        tx.cache = Some(kept.map(|(_, cache)| cache).unwrap_or_default().into());
        let found = self.restore_check.as_mut().map(|it| it.begin(&mut tx));
        let mut found = unless_broken(&tx, found.transpose())?;
        for (index, job) in jobs.iter_mut().enumerate() {
            let (writes, signals) = (tx.writes, tx.signals.len());
            let ending = job.run(&mut tx);
            match tx.fault.take() {
                Some(fault) if fault.is_conflict => return Err(fault),
                // The fault may be this job's alone, and must not fail its neighbours for ever.
                Some(fault) => {
                    self.report(Some(&fault));
                    return Ok(Pass::Without(index));
                }
                None if ending == Ending::Commit => {}
                None if tx.writes > writes => return Ok(Pass::Without(index)),
                None => tx.signals.truncate(signals),
            }
        }
        if let (Some(check), Some(found), 1..) = (&self.restore_check, &mut found, tx.writes) {
            let counted = check.count(&mut tx, found);
            unless_broken(&tx, counted)?;
        }
        connection.commit(&tx.signals)?;
        if let (Some(check), Some(found)) = (&mut self.restore_check, found) {
            check.committed(found);
        }
        self.cache = version.zip(tx.cache.take().map(RefCell::into_inner));
        if tx.writes > 0 && self.access == Access::Write {
            self.shared.metrics.commit(started.elapsed(), jobs.len());
            self.report(None);
        }
        if !tx.signals.is_empty() {
            let _ = self.shared.signals.send(SignalBatch::Ours(tx.signals));
        }
        Ok(Pass::Committed)
    }

    fn report(&self, fault: Option<&Fault>) {
        // Whoever keeps the lease says why it cannot.
        if self.access == Access::Lease {
            return;
        }
        let message = fault.map(|fault| fault.message.clone());
        self.fault.send_if_modified(|known| {
            match &message {
                _ if *known == message => return false,
                Some(message) => tracing::error!("the ledger cannot be written: {message}"),
                None => tracing::info!("the ledger can be written again"),
            }
            *known = message;
            true
        });
    }
}

/// A failure of the restore check is the whole batch's.
fn unless_broken<T>(tx: &Tx<'_>, result: Result<T>) -> Result<T, Fault> {
    match tx.fault.take() {
        Some(fault) => Err(fault),
        None => result.map_err(|error| Fault::new(error.to_string())),
    }
}
