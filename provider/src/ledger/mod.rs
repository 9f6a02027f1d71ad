//! Durable records. The rules see only [`Read`](crate::model::Read) and
//! [`Write`](crate::model::Write); a [`Store`] supplies the connections behind them.

mod cache;
mod connection;
pub mod inventory;
mod mark;
mod migrate;
pub mod postgres;
mod sql;
pub mod sqlite;
mod store;
mod tx;
mod witness;
mod writer;

use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, mpsc, watch};

use self::connection::{Access, Connection};
pub use self::{connection::Fault, store::Store, tx::Tx, witness::Witness};
use crate::{
    metrics::Metrics,
    model::{Error, Result, Signal, Text},
    support::sync::lock,
};

const SCHEMA: &str = include_str!("schema.sql");

const READERS: usize = 4;

pub struct Ledger {
    store: Arc<dyn Store>,
    writer: writer::Handle,
    news: mpsc::UnboundedSender<News>,
    metrics: Arc<Metrics>,
    idle_readers: IdleReaders,
    reading: Arc<Semaphore>,
    after_close: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
}

type IdleReaders = Arc<Mutex<Vec<Box<dyn Connection>>>>;

/// What there is to hear of commits.
pub enum News {
    Ours(Vec<Signal>),
    /// Another member's. An operation's end comes as [`Signal::Operation`].
    Theirs(Vec<Signal>),
    /// Some signals may never come.
    Missed,
}

pub type Signals = mpsc::UnboundedReceiver<News>;

/// A queue and a connection for leases, which must not wait behind other writes.
pub struct LeaseWriter(writer::Handle);

impl LeaseWriter {
    /// As [`Ledger::write`].
    pub async fn write<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.submit(body, writer::Fate::Commit).await
    }
}

impl Ledger {
    pub fn start(store: Arc<dyn Store>, metrics: Arc<Metrics>) -> Result<(Self, Signals)> {
        let (news, received) = mpsc::unbounded_channel();
        let idle_readers = IdleReaders::default();
        let writer = writer::Handle::spawn(
            store.clone(),
            Access::Write,
            news.clone(),
            metrics.clone(),
            idle_readers.clone(),
        )?;
        store.listen(news.clone());
        let reading = Arc::new(Semaphore::new(READERS));
        Ok((
            Self {
                store,
                writer,
                news,
                metrics,
                idle_readers,
                reading,
                after_close: Mutex::default(),
            },
            received,
        ))
    }

    pub fn express(&self) -> Result<LeaseWriter> {
        let (store, news) = (self.store.clone(), self.news.clone());
        let (metrics, readers) = (self.metrics.clone(), self.idle_readers.clone());
        writer::Handle::spawn(store, Access::Lease, news, metrics, readers).map(LeaseWriter)
    }

    /// Has every later write check that the ledger has lost none before it.
    pub async fn witness(&self, witness: Witness) {
        self.writer.witness(witness).await;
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
        self.writer.check_files().await;
    }

    pub fn store(&self) -> &Arc<dyn Store> {
        &self.store
    }

    /// Runs a transaction, and returns once it is durable. An error undoes it, except
    /// that after [`Error::Store`] it may have committed all the same.
    ///
    /// `body` may run more than once, and may run even if this future is dropped.
    pub async fn write<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(body, writer::Fate::Commit).await
    }

    /// Runs a transaction and undoes it.
    pub async fn rehearse<T: Send + 'static>(
        &self,
        body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.writer.submit(body, writer::Fate::Undo).await
    }

    /// Reads one consistent view, without waiting for the writer.
    pub async fn read<T: Send + 'static>(
        &self,
        body: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self
            .reading
            .clone()
            .acquire_owned()
            .await
            .map_err(stopped)?;
        let (store, idle) = (self.store.clone(), self.idle_readers.clone());
        let read = move || {
            let _turn = turn;
            let pooled = lock(&idle).pop().filter(|pooled| pooled.is_reusable());
            let connection = pooled.map_or_else(|| store.connect(Access::Read), Ok)?;
            connection.begin()?;
            let result = body(&Tx::new(&*connection));
            if connection.rollback().is_ok() && connection.is_reusable() {
                lock(&idle).push(connection);
            }
            result
        };
        tokio::task::spawn_blocking(read).await.map_err(stopped)?
    }

    /// Why the last write failed, until one succeeds.
    pub fn fault(&self) -> watch::Receiver<Option<Text>> {
        self.writer.fault()
    }

    /// Commits what is queued and closes the connections.
    pub async fn close(&self) {
        self.reading.close();
        lock(&self.idle_readers).clear();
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
