//! Durable records. The rules see only [`Read`](crate::model::Read) and
//! [`Write`](crate::model::Write); a [`Store`] supplies the connections behind them.

mod cache;
pub mod postgres;
mod sql;
pub mod sqlite;
mod store;
mod tx;
mod writer;

use std::sync::{Arc, Mutex};

use tokio::sync::{Semaphore, mpsc, watch};

use self::store::{Access, Connection};
pub use self::{store::Store, tx::Tx};
use crate::{
    metrics::Metrics,
    model::{Error, Result, Signal, Text},
    sync::lock,
};

const SCHEMA: &str = include_str!("schema.sql");

const READERS: usize = 4;

pub struct Ledger {
    store: Arc<dyn Store>,
    writer: writer::Handle,
    news: mpsc::UnboundedSender<News>,
    metrics: Arc<Metrics>,
    idle_readers: Arc<Mutex<Vec<Box<dyn Connection>>>>,
    reading: Arc<Semaphore>,
}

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
pub struct Express(writer::Handle);

impl Express {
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
        let writer =
            writer::Handle::spawn(store.clone(), Access::Write, news.clone(), metrics.clone())?;
        store.listen(news.clone());
        let reading = Arc::new(Semaphore::new(READERS));
        Ok((
            Self {
                store,
                writer,
                news,
                metrics,
                idle_readers: Arc::default(),
                reading,
            },
            received,
        ))
    }

    pub fn express(&self) -> Result<Express> {
        let (store, news) = (self.store.clone(), self.news.clone());
        writer::Handle::spawn(store, Access::Lease, news, self.metrics.clone()).map(Express)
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
            let pooled = lock(&idle).pop();
            let connection = pooled.map_or_else(|| store.connect(Access::Read), Ok)?;
            connection.begin()?;
            let result = body(&Tx::new(&*connection));
            if connection.rollback().is_ok() {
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
    }
}

fn stopped(_: impl Sized) -> Error {
    Error::Store(Text::new("the ledger is closed"))
}
