//! Durable records. The rules see only [`Read`](crate::model::Read) and
//! [`Write`](crate::model::Write); a [`Store`] supplies the connections behind them.

mod cache;
mod changes;
mod connection;
pub mod inventory;
mod mark;
mod migrate;
pub mod postgres;
mod restore_check;
mod row;
mod sql;
pub mod sqlite;
mod store;
mod tx;
mod view;
mod writer;

use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, mpsc, oneshot, watch};

pub use self::{
    connection::Fault, restore_check::RestoreCheck, row::Lookup, store::Store, tx::Tx,
    writer::Writer,
};
use self::{
    connection::{Access, Connection},
    writer::{Ending, Message},
};
use crate::{
    metrics::Metrics,
    model::{Error, Result, Signal, Text},
    support::{blocking, sync::lock},
};

const SCHEMA: &str = include_str!("schema.sql");

const READERS: usize = 4;

pub struct Ledger {
    shared: Arc<Shared>,
    writer: Writer,
    reading: Arc<Semaphore>,
    after_close: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

/// What the readers and the writers' threads have in common.
struct Shared {
    store: Arc<dyn Store>,
    signals: mpsc::UnboundedSender<SignalBatch>,
    metrics: Arc<Metrics>,
    idle_readers: Mutex<Vec<Box<dyn Connection>>>,
}

impl Shared {
    fn begin_reading(&self) -> Result<Box<dyn Connection>, Fault> {
        let pooled = lock(&self.idle_readers).pop().filter(|it| it.is_reusable());
        let connection = pooled.map_or_else(|| self.store.connect(Access::Read), Ok)?;
        connection.begin().map(|()| connection)
    }

    /// Lets go of the store too, which a command that is about to exit must clean up.
    fn end_reading(self: Arc<Self>, connection: Box<dyn Connection>) {
        if connection.rollback().is_ok() && connection.is_reusable() {
            lock(&self.idle_readers).push(connection);
        }
    }
}

/// The signals of one commit.
pub enum SignalBatch {
    Ours(Vec<Signal>),
    /// Another member's. An operation's end comes as [`Signal::Operation`].
    Theirs(Vec<Signal>),
    /// Some signals may never come.
    Missed,
}

pub type Signals = mpsc::UnboundedReceiver<SignalBatch>;

impl Ledger {
    pub fn start(store: Arc<dyn Store>, metrics: Arc<Metrics>) -> Result<(Self, Signals)> {
        let (signals, received) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            store,
            signals,
            metrics,
            idle_readers: Mutex::default(),
        });
        let writer = Writer::spawn(shared.clone(), Access::Write)?;
        shared.store.listen(shared.signals.clone());
        let ledger = Self {
            shared,
            writer,
            reading: Arc::new(Semaphore::new(READERS)),
            after_close: Mutex::default(),
        };
        Ok((ledger, received))
    }

    /// A queue and a connection for leases, which must not wait behind other writes.
    pub fn lease_writer(&self) -> Result<Writer> {
        Writer::spawn(self.shared.clone(), Access::Lease)
    }

    /// Has every later write check that the ledger has lost none before it.
    pub async fn check_for_restores(&self, check: RestoreCheck) {
        self.writer.send(Message::RestoreCheck(check.into())).await;
    }

    /// Commits nothing but its own count, so that a restore from before now can be told.
    pub async fn count_commit(&self) -> Result<()> {
        let count = |tx: &mut Tx<'_>| {
            tx.writes += 1;
            Ok(())
        };
        self.write(count).await
    }

    /// Has the writer look at its files, as it does at each commit. [`Self::fault`] then tells.
    pub async fn check_files(&self) {
        let (done, is_done) = oneshot::channel();
        self.writer.send(Message::CheckFiles(done)).await;
        let _ = is_done.await;
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.shared.store
    }

    /// Runs a transaction, and returns once it is durable. An error undoes it, except
    /// that after [`Error::Store`] it may have committed all the same.
    ///
    /// `body` may run more than once, and may run even if this future is dropped.
    pub async fn write<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.write(body).await
    }

    /// Runs a transaction and undoes it.
    pub async fn rehearse<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(body, Ending::Undo).await
    }

    /// Reads one consistent view, without waiting for the writer.
    pub async fn read<T: Send + 'static>(
        &self,
        body: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.reading.clone().acquire_owned().await;
        let (turn, shared) = (turn.map_err(stopped)?, self.shared.clone());
        let (caller, answer) = oneshot::channel();
        blocking::detach(Box::new(move || {
            let _turn = turn;
            let connection = match shared.begin_reading() {
                Ok(connection) => connection,
                Err(fault) => return drop(caller.send(Err(fault.into()))),
            };
            let result = body(&Tx::new(&*connection));
            // Only a round trip is not worth the caller's waiting for.
            if connection.is_remote() {
                let _ = caller.send(result);
                shared.end_reading(connection);
            } else {
                shared.end_reading(connection);
                let _ = caller.send(result);
            }
        }));
        answer.await.map_err(stopped)?
    }

    /// As [`Self::read`]. What it has read ahead also spares the next writes their wrong guesses.
    pub async fn read_for_writer<T: Send + 'static>(
        &self,
        body: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (result, seen) = self.read(|tx| Ok((body(tx)?, tx.take_cache()))).await?;
        if let Some(seen) = seen {
            self.writer.hint(seen);
        }
        Ok(result)
    }

    /// Why the last write failed, until one succeeds.
    pub fn fault(&self) -> watch::Receiver<Option<Text>> {
        self.writer.fault.clone()
    }

    /// Commits what is queued and closes the connections.
    pub async fn close(&self) {
        self.reading.close();
        lock(&self.shared.idle_readers).clear();
        self.writer.close().await;
        let last = std::mem::take(&mut *lock(&self.after_close));
        last.into_iter().for_each(|run| run());
    }

    /// Leaves something to do once the last commit has sent its signals.
    pub fn after_close(&self, run: impl FnOnce() + Send + 'static) {
        lock(&self.after_close).push(Box::new(run));
    }
}

fn stopped(_: impl Sized) -> Error {
    Error::Store(Text::new("the ledger is closed"))
}
