//! Group commit: writes that queue during one sync share the next, and nothing waits on a timer.
//!
//! The jobs of a batch run one after another on its changes, which the store gets at the end.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Instant,
};

use tokio::sync::{mpsc, oneshot, watch};

use super::{
    RestoreCheck, Shared, SignalBatch, Tx,
    cache::Cache,
    connection::{Access, Connection, Fault, FaultKind},
    restore_check::Found,
    stopped,
};
use crate::{
    model::{Error, Result, Text},
    support::sync::lock,
};

/// Callers wait for a place, so those who give up on a stalled disk leave nothing behind.
const MAX_QUEUED: usize = 1024;
const MAX_HINTED_BEHIND: usize = 256;
const MAX_CONFLICTS: usize = 32;
/// A larger transaction sends its changes as it goes, which bounds its memory.
const MAX_HELD_BACK: usize = 2048;
/// Each run on guesses gets at least one read further. After this many, reads go one by one.
const MAX_GUESSES: usize = 5;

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
    /// Rows that a reader has seen.
    Seen(Box<Cache>),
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
            cache: Cache::default(),
            version: None,
            guesses_well: false,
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

    /// A writer that is far behind does without.
    pub(super) fn hint(&self, seen: Cache) {
        if self.queue.capacity() > MAX_QUEUED - MAX_HINTED_BEHIND {
            let _ = self.queue.try_send(Message::Seen(seen.into()));
        }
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
    cache: Cache,
    /// The one that the cache is true of, if the last transaction committed.
    version: Option<i64>,
    /// The last transaction needed no second guess.
    guesses_well: bool,
    restore_check: Option<Box<RestoreCheck>>,
    fault: watch::Sender<Option<Text>>,
}

enum Pass {
    Committed,
    /// The store has writes of this job that must be undone, so the others run again without it.
    Without(usize),
    /// It ran on a wrong guess, and nothing was written.
    Again,
}

/// With what the restore check found.
type Ran = (Pass, Option<Found>);

/// What the earlier passes over a batch have met.
#[derive(Clone, Copy, Default)]
struct Setbacks {
    conflicts: usize,
    /// Then nothing is guessed or held back, which shows whose it was.
    has_batched_fault: bool,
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
                    Message::Seen(rows) => self.cache.learn(*rows),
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
        self.version = None;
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

    /// Even a refusal is answered only after the commit, since it may rest on what an earlier
    /// job wrote.
    fn commit(&mut self, mut jobs: Vec<Box<dyn Job>>) {
        let mut undone = Vec::new();
        let mut met = Setbacks::default();
        let outcome = loop {
            if jobs.is_empty() {
                break Ok(());
            }
            match self.pass(&mut jobs, met) {
                Ok(Pass::Committed) => break Ok(()),
                Ok(Pass::Again) => {}
                Ok(Pass::Without(index)) => undone.push(jobs.remove(index)),
                Err(fault) => match fault.kind {
                    FaultKind::Conflict if met.conflicts < MAX_CONFLICTS => met.conflicts += 1,
                    FaultKind::Batched if !met.has_batched_fault => met.has_batched_fault = true,
                    FaultKind::Batched => {
                        self.report(Some(&fault));
                        break Err(fault);
                    }
                    FaultKind::Conflict | FaultKind::Other => break Err(fault),
                },
            }
        };
        for job in jobs.into_iter().chain(undone) {
            job.answer(outcome.clone());
        }
    }

    /// A connection whose commit has failed is dropped: a failed sync leaves its cache untrustworthy.
    fn pass(&mut self, jobs: &mut [Box<dyn Job>], met: Setbacks) -> Result<Pass, Fault> {
        let connection = self.connection.take().map_or_else(|| self.connect(), Ok);
        let connection = connection.inspect_err(|fault| self.report(Some(fault)))?;
        let pass = self.transact(&*connection, jobs, met);
        let reusable = match &pass {
            Ok(Pass::Committed) => true,
            Err(fault) if fault.kind == FaultKind::Other => {
                self.report(Some(fault));
                false
            }
            Ok(Pass::Without(_) | Pass::Again) | Err(_) => connection.rollback().is_ok(),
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
        met: Setbacks,
    ) -> Result<Pass, Fault> {
        let (started, cached) = (Instant::now(), self.version.take());
        match met.conflicts {
            0 => connection.begin()?,
            _ => connection.begin_again()?,
        }
        let version = connection.version()?;
        if version.is_none() || version != cached {
            self.cache.distrust();
        }
        let (room, tries) = match self.access {
            _ if met.has_batched_fault || connection.is_in_format_1() => (0, 0),
            Access::Write if connection.is_remote() => (MAX_HELD_BACK, MAX_GUESSES),
            _ => (MAX_HELD_BACK, 0),
        };
        let mut tx = Tx::holding_back(connection, Some(mem::take(&mut self.cache)), room);
        let ran = self.run_and_commit(connection, &mut tx, jobs, tries);
        self.cache = tx.take_cache().unwrap_or_default();
        self.guesses_well = !tx.has_misguessed;
        let (pass, found) = ran?;
        if !matches!(pass, Pass::Committed) {
            return Ok(pass);
        }
        self.version = version;
        if let (Some(check), Some(found)) = (&mut self.restore_check, found) {
            check.committed(found);
        }
        if tx.writes > 0 && self.access == Access::Write {
            self.shared.metrics.commit(started.elapsed(), jobs.len());
            self.report(None);
        }
        if !tx.signals.is_empty() {
            let _ = self.shared.signals.send(SignalBatch::Ours(tx.signals));
        }
        Ok(pass)
    }

    fn run_and_commit(
        &mut self,
        connection: &dyn Connection,
        tx: &mut Tx<'_>,
        jobs: &mut [Box<dyn Job>],
        tries: usize,
    ) -> Result<Ran, Fault> {
        let is_whole = |ran: &Ran| matches!(ran.0, Pass::Committed);
        if tries > 0 && self.guesses_well && connection.holds_up_others() {
            let ran = tx.commit_on_guesses(|tx| self.run_jobs(tx, jobs).ok().filter(is_whole))?;
            return Ok(ran.unwrap_or((Pass::Again, None)));
        }
        let ran = tx.guessing(tries, |tx| self.run_jobs(tx, jobs))??;
        if is_whole(&ran) {
            tx.commit()?;
        }
        Ok(ran)
    }

    /// All of a pass but its commit.
    fn run_jobs(&mut self, tx: &mut Tx<'_>, jobs: &mut [Box<dyn Job>]) -> Result<Ran, Fault> {
        let found = self.restore_check.as_mut().map(|it| it.begin(tx));
        let mut found = unless_broken(tx, found.transpose())?;
        for (index, job) in jobs.iter_mut().enumerate() {
            let before = tx.savepoint();
            let ending = job.run(tx);
            match tx.fault.take() {
                Some(fault) if fault.kind == FaultKind::Conflict => return Err(fault),
                // The fault may be this job's alone, and must not fail its neighbours for ever.
                Some(fault) => self.report(Some(&fault)),
                None if ending == Ending::Commit || tx.undo(before) => continue,
                None => {}
            }
            return Ok((Pass::Without(index), None));
        }
        if let (Some(check), Some(found), 1..) = (&self.restore_check, &mut found, tx.writes) {
            let counted = check.count(tx, found);
            unless_broken(tx, counted)?;
        }
        Ok((Pass::Committed, found))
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
