//! Records as rows.

use std::cell::RefCell;

use super::{
    cache::Cache,
    store::{Connection, Fault},
    table::{Row, Table},
};
use crate::model::{Error, Range, Read, Record, Result, Signal, Text, Time, Write};

/// An open transaction.
pub struct Tx<'a> {
    connection: &'a dyn Connection,
    /// Only a writer has one.
    pub(super) cache: Option<RefCell<Cache>>,
    pub(super) signals: Vec<Signal>,
    pub(super) writes: usize,
    /// Kept here, so that a rule that drops an error cannot commit half a change.
    pub(super) fault: RefCell<Option<Fault>>,
}

impl<'a> Tx<'a> {
    pub(super) fn new(connection: &'a dyn Connection) -> Self {
        Self {
            connection,
            cache: None,
            signals: Vec::new(),
            writes: 0,
            fault: RefCell::new(None),
        }
    }

    /// The time by the store's own clock.
    pub fn clock(&self) -> Result<Time> {
        self.check(self.connection.clock())
    }

    /// How many records a table holds. This reads the whole of its index.
    pub fn count<R: Record>(&self) -> Result<u64> {
        self.check(self.connection.count(Table::of::<R>()))
    }

    /// As [`Read::scan`], except that a damaged record does not hide its neighbours.
    pub fn scan_each<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, Result<R>)>> {
        let mut rows = Vec::new();
        let mut visit = |at: &str, body: &str| rows.push((at.to_owned(), decode(at, body)));
        self.check(self.connection.scan(Table::of::<R>(), range, &mut visit))?;
        Ok(rows)
    }

    fn set<R: Record>(&mut self, key: &str, row: Option<Row>) -> Result<()> {
        self.writes += 1;
        self.check(self.connection.set(Table::of::<R>(), key, row))
    }

    fn cached<T>(&self, visit: impl FnOnce(&mut Cache) -> T) -> Option<T> {
        Some(visit(&mut self.cache.as_ref()?.borrow_mut()))
    }

    fn check<T>(&self, result: Result<T, Fault>) -> Result<T> {
        result.map_err(|fault| self.fault.borrow_mut().get_or_insert(fault).clone().into())
    }
}

fn encode(record: &impl Record) -> serde_json::Result<String> {
    /// Most records fit, and growing the buffer would cost as much as filling it.
    const USUAL_BYTES: usize = 768;
    let mut body = Vec::with_capacity(USUAL_BYTES);
    serde_json::to_writer(&mut body, record)?;
    String::from_utf8(body).map_err(serde::ser::Error::custom)
}

fn decode<R: Record>(key: &str, body: &str) -> Result<R> {
    serde_json::from_str(body).map_err(|error| damaged::<R>(key, &error))
}

fn damaged<R: Record>(key: &str, error: &serde_json::Error) -> Error {
    Error::Store(Text::new(format!(
        "record {key:?} of table {} is damaged: {error}",
        R::TABLE
    )))
}

impl Read for Tx<'_> {
    fn get<R: Record>(&self, key: &str) -> Result<Option<R>> {
        let known = self.cached(|cache| cache.get::<R>(key).map(Option::<&R>::cloned));
        if let Some(known) = known.flatten() {
            return Ok(known);
        }
        let (mut found, mut bytes) = (None, 0);
        let mut visit = |body: &str| (found, bytes) = (Some(decode::<R>(key, body)), body.len());
        self.check(self.connection.get(Table::of::<R>(), key, &mut visit))?;
        let found = found.transpose()?;
        self.cached(|cache| cache.set(key.to_owned(), found.clone(), bytes));
        Ok(found)
    }

    fn scan<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, R)>> {
        let rows = self.scan_each(range)?.into_iter();
        rows.map(|(at, record)| Ok((at, record?))).collect()
    }
}

impl Write for Tx<'_> {
    fn put<R: Record>(&mut self, record: &R) -> Result<()> {
        let (key, indexes) = (record.key(), record.indexes());
        let body = encode(record).map_err(|error| damaged::<R>(&key, &error))?;
        let bytes = body.len();
        self.set::<R>(&key, Some(Row { indexes, body }))?;
        self.cached(|cache| cache.set(key, Some(record.clone()), bytes));
        Ok(())
    }

    fn delete<R: Record>(&mut self, key: &str) -> Result<()> {
        self.cached(|cache| cache.forget::<R>(key));
        self.set::<R>(key, None)
    }

    fn signal(&mut self, signal: Signal) {
        self.signals.push(signal);
    }
}
