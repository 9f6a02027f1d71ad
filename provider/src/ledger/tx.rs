//! Records as SQL rows.

use std::cell::RefCell;

use super::{
    cache::{Cache, Row},
    connection::{Connection, Fault},
    migrate::mixed,
    sql::{self, Verb},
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
        let mut count = 0;
        self.query::<R>(Verb::Count, &[], &mut |_, text| {
            count = text.parse().unwrap_or(0)
        })?;
        Ok(count)
    }

    pub(super) fn place(&self) -> Result<Option<String>> {
        self.check(self.connection.place())
    }

    fn query<R: Record>(
        &self,
        verb: Verb,
        parameters: &[&str],
        visit: &mut dyn FnMut(&str, &str),
    ) -> Result<()> {
        let db = self.connection;
        self.check(match self.is_mixed::<R>() {
            true => mixed::query(db, R::TABLE, verb, parameters, visit),
            false => db.query(&sql::text::<R>(verb), parameters, visit),
        })
    }

    fn is_mixed<R: Record>(&self) -> bool {
        self.connection.is_in_format_1() && mixed::differs(R::TABLE)
    }

    fn execute<R: Record>(&mut self, verb: Verb, parameters: &[Option<&str>]) -> Result<()> {
        self.writes += 1;
        let db = self.connection;
        self.check(match self.is_mixed::<R>() {
            true => mixed::execute(db, R::TABLE, R::INDEXES, verb, parameters),
            false => db.execute(&sql::text::<R>(verb), parameters),
        })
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
        let known = self.cached(|cache| Some(cache.get::<R>(key)?.map(|row| row.record.clone())));
        if let Some(known) = known.flatten() {
            return Ok(known);
        }
        let (mut found, mut bytes) = (None, 0);
        self.query::<R>(Verb::Get, &[key], &mut |_, body| {
            (found, bytes) = (Some(decode::<R>(key, body)), body.len());
        })?;
        let found = found.transpose()?;
        self.cached(|cache| {
            let row = found.clone().map(|record| Row {
                record,
                indexes: None,
            });
            cache.set(key.to_owned(), row, bytes);
        });
        Ok(found)
    }

    fn scan_each<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, Result<R>)>> {
        let (start, end) = range.bounds();
        let Range { index, limit, .. } = range;
        let mut rows = Vec::new();
        self.query::<R>(
            Verb::Scan { index, limit },
            &[&start, &end],
            &mut |at, body| rows.push((at.to_owned(), decode(at, body))),
        )?;
        Ok(rows)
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
        let is_indexed = self.cached(|cache| {
            let stored = cache.get::<R>(&key).flatten();
            stored.is_some_and(|row| row.indexes.as_ref() == Some(&indexes))
        });
        if is_indexed == Some(true) {
            self.execute::<R>(Verb::Rewrite, &[Some(&body), Some(&key)])?;
        } else {
            let indexes = indexes.iter().map(Option::as_deref);
            let parameters: Vec<_> = [Some(&*key), Some(&*body)]
                .into_iter()
                .chain(indexes)
                .collect();
            self.execute::<R>(Verb::Put, &parameters)?;
        }
        self.cached(|cache| {
            let (record, indexes) = (record.clone(), Some(indexes));
            cache.set(key, Some(Row { record, indexes }), body.len());
        });
        Ok(())
    }

    fn delete<R: Record>(&mut self, key: &str) -> Result<()> {
        self.cached(|cache| cache.forget::<R>(key));
        self.execute::<R>(Verb::Delete, &[Some(key)])
    }

    fn signal(&mut self, signal: Signal) {
        self.signals.push(signal);
    }
}
