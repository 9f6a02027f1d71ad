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
    IdleReaders, News, Tx, Witness,
    cache::Cache,
    connection::{Access, Connection, Fault},
    stopped,
    store::Store,
};
use crate::{
    metrics::Metrics,
    model::{Error, Result, Text},
    support::sync::lock,
};

/// Callers wait for a place, so those who give up on a stalled disk leave nothing behind.
const MAX_QUEUED: usize = 1024;
const MAX_CONFLICTS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Commit,
    Undo,
}

trait Job: Send {
    /// Runs the body and keeps its result.
    fn run(&mut self, tx: &mut Tx<'_>) -> Fate;

    /// Answers the caller, once the batch has committed or failed.
    fn answer(self: Box<Self>, batch: Result<(), Fault>);
}

struct Queued<T, F> {
    body: F,
    fate: Fate,
    result: Option<Result<T>>,
    caller: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: FnMut(&mut Tx<'_>) -> Result<T> + Send> Job for Queued<T, F> {
    fn run(&mut self, tx: &mut Tx<'_>) -> Fate {
        // One rule's bug must not end the thread that every other depends on.
        let result = catch_unwind(AssertUnwindSafe(|| (self.body)(tx))).unwrap_or_else(|_| {
            Err(Error::Store(Text::new(
                "a transaction met a bug in diskward and was undone; please report it, with the log",
            )))
        });
        let fault = tx.fault.borrow().clone();
        let result = fault.map_or(result, |fault| Err(fault.into()));
        if self.result.insert(result).is_ok() {
            self.fate
        } else {
            Fate::Undo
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

enum Message {
    Job(Box<dyn Job>),
    Witness(Box<Witness>),
    CheckFiles(oneshot::Sender<()>),
    Close,
}

pub struct Handle {
    queue: mpsc::Sender<Message>,
    fault: watch::Receiver<Option<Text>>,
}

impl Handle {
    pub fn spawn(
        store: Arc<dyn Store>,
        access: Access,
        signals: mpsc::UnboundedSender<News>,
        metrics: Arc<Metrics>,
        idle_readers: IdleReaders,
    ) -> Result<Self> {
        let (queue, messages) = mpsc::channel(MAX_QUEUED);
        let (report, fault) = watch::channel(None);
        let writer = Writer {
            store,
            access,
            connection: None,
            cache: None,
            witness: None,
            idle_readers,
            signals,
            metrics,
            fault: report,
        };
        let thread = std::thread::Builder::new()
            .name("ledger".into())
            .spawn(move || writer.run(messages));
        thread.map_err(|error| {
            Error::Store(Text::new(format!(
                "cannot start the ledger's thread: {error}"
            )))
        })?;
        Ok(Self { queue, fault })
    }

    pub async fn submit<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
        fate: Fate,
    ) -> Result<T> {
        let (caller, answer) = oneshot::channel();
        self.queue
            .send(Message::Job(Box::new(Queued {
                body,
                fate,
                result: None,
                caller,
            })))
            .await
            .map_err(stopped)?;
        answer.await.map_err(stopped)?
    }

    pub async fn witness(&self, witness: Witness) {
        let _ = self.queue.send(Message::Witness(witness.into())).await;
    }

    pub async fn check_files(&self) {
        let (done, is_done) = oneshot::channel();
        let _ = self.queue.send(Message::CheckFiles(done)).await;
        let _ = is_done.await;
    }

    pub fn fault(&self) -> watch::Receiver<Option<Text>> {
        self.fault.clone()
    }

    pub async fn close(&self) {
        let _ = self.queue.send(Message::Close).await;
        self.queue.closed().await;
    }
}

struct Writer {
    store: Arc<dyn Store>,
    connection: Option<Box<dyn Connection>>,
    /// Left by the last transaction if it committed, with the version that it is true of.
    cache: Option<(i64, Cache)>,
    witness: Option<Box<Witness>>,
    idle_readers: IdleReaders,
    access: Access,
    signals: mpsc::UnboundedSender<News>,
    metrics: Arc<Metrics>,
    fault: watch::Sender<Option<Text>>,
}

enum Pass {
    Committed,
    /// This job's writes must be undone, which takes running the others again without it.
    Without(usize),
}

impl Writer {
    fn run(mut self, mut queue: mpsc::Receiver<Message>) {
        let (mut messages, mut open) = (Vec::new(), true);
        while open && queue.blocking_recv_many(&mut messages, self.store.batch_limit()) > 0 {
            let mut jobs = Vec::with_capacity(messages.len());
            for message in messages.drain(..) {
                match message {
                    Message::Job(job) => jobs.push(job),
                    Message::Witness(witness) => self.witness = Some(witness),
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
        self.witness.iter_mut().for_each(|it| it.renew_mark());
    }

    fn connect(&self) -> Result<Box<dyn Connection>, Fault> {
        // Readers that hold a lost log would keep a new one from being made.
        lock(&self.idle_readers).retain(|reader| reader.is_reusable());
        self.store.connect(self.access)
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
            Ok(Pass::Without(_))
            | Err(Fault {
                is_conflict: true, ..
            }) => connection.rollback().is_ok(),
            Err(fault) => {
                self.report(Some(fault));
                false
            }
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
        let found = self.witness.as_mut().map(|it| it.begin(&mut tx));
        let mut found = unless_broken(&tx, found.transpose())?;
        for (index, job) in jobs.iter_mut().enumerate() {
            let (writes, signals) = (tx.writes, tx.signals.len());
            let fate = job.run(&mut tx);
            match tx.fault.take() {
                Some(fault) if fault.is_conflict => return Err(fault),
                // The fault may be this job's alone, and must not fail its neighbours for ever.
                Some(fault) => {
                    self.report(Some(&fault));
                    return Ok(Pass::Without(index));
                }
                None if fate == Fate::Commit => {}
                None if tx.writes > writes => return Ok(Pass::Without(index)),
                None => tx.signals.truncate(signals),
            }
        }
        if let (Some(witness), Some(found), 1..) = (&self.witness, &mut found, tx.writes) {
            let counted = witness.count(&mut tx, found);
            unless_broken(&tx, counted)?;
        }
        connection.commit(&tx.signals)?;
        if let (Some(witness), Some(found)) = (&mut self.witness, found) {
            witness.committed(found);
        }
        self.cache = version.zip(tx.cache.take().map(RefCell::into_inner));
        if tx.writes > 0 && self.access == Access::Write {
            self.metrics.commit(started.elapsed(), jobs.len());
            self.report(None);
        }
        if !tx.signals.is_empty() {
            let _ = self.signals.send(News::Ours(tx.signals));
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

/// A failure of the witness is the whole batch's.
fn unless_broken<T>(tx: &Tx<'_>, result: Result<T>) -> Result<T, Fault> {
    match tx.fault.take() {
        Some(fault) => Err(fault),
        None => result.map_err(|error| Fault::new(error.to_string())),
    }
}
