//! Records as SQL rows.

use std::{cell::RefCell, fmt::Write as _};

use super::store::{Connection, Fault};
use crate::model::{Error, KEY, Range, Read, Record, Result, Signal, Text, Time, Write};

/// An open transaction.
pub struct Tx<'a> {
    connection: &'a dyn Connection,
    pub(super) signals: Vec<Signal>,
    pub(super) writes: usize,
    /// Kept here, so that a rule that drops an error cannot commit half a change.
    pub(super) fault: RefCell<Option<Fault>>,
}

impl<'a> Tx<'a> {
    pub(super) fn new(connection: &'a dyn Connection) -> Self {
        Self {
            connection,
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
        let sql = format!("SELECT '', CAST(count(*) AS TEXT) FROM {}", R::TABLE);
        self.check(
            self.connection
                .query(&sql, &[], &mut |_, text| count = text.parse().unwrap_or(0)),
        )?;
        Ok(count)
    }

    /// As [`Read::scan`], except that a damaged record does not hide its neighbours.
    pub fn scan_each<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, Result<R>)>> {
        let (table, Range { index, limit, .. }) = (R::TABLE, range);
        let sql = format!(
            "SELECT {index}, body FROM {table} WHERE {index} >= $1 AND {index} < $2 ORDER BY {index} LIMIT {limit}"
        );
        let (start, end) = range.bounds();
        self.select(&sql, &[&start, &end])
    }

    fn select<R: Record>(
        &self,
        sql: &str,
        parameters: &[&str],
    ) -> Result<Vec<(String, Result<R>)>> {
        let mut rows = Vec::new();
        let mut decode = |at: &str, body: &str| {
            let record = serde_json::from_str(body).map_err(|error| damaged::<R>(at, &error));
            rows.push((at.to_owned(), record));
        };
        self.check(self.connection.query(sql, parameters, &mut decode))?;
        Ok(rows)
    }

    fn execute(&mut self, sql: &str, parameters: &[Option<&str>]) -> Result<()> {
        self.writes += 1;
        self.check(self.connection.execute(sql, parameters))
    }

    fn check<T>(&self, result: Result<T, Fault>) -> Result<T> {
        result.map_err(|fault| self.fault.borrow_mut().get_or_insert(fault).clone().into())
    }
}

fn damaged<R: Record>(key: &str, error: &serde_json::Error) -> Error {
    Error::Store(Text::new(format!(
        "record {key:?} of table {} is damaged: {error}",
        R::TABLE
    )))
}

impl Read for Tx<'_> {
    fn get<R: Record>(&self, key: &str) -> Result<Option<R>> {
        let sql = format!("SELECT {KEY}, body FROM {} WHERE {KEY} = $1", R::TABLE);
        let row = self.select(&sql, &[key])?.pop();
        row.map(|(_, record)| record).transpose()
    }

    fn scan<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, R)>> {
        let rows = self.scan_each(range)?.into_iter();
        rows.map(|(at, record)| Ok((at, record?))).collect()
    }
}

impl Write for Tx<'_> {
    fn put<R: Record>(&mut self, record: &R) -> Result<()> {
        let (key, indexes) = (record.key(), record.indexes());
        let body = serde_json::to_string(record).map_err(|error| damaged::<R>(&key, &error))?;
        let mut parameters = vec![Some(key.as_str()), Some(body.as_str())];
        parameters.extend(indexes.iter().map(Option::as_deref));
        self.execute(&upsert::<R>(), &parameters)
    }

    fn delete<R: Record>(&mut self, key: &str) -> Result<()> {
        self.execute(
            &format!("DELETE FROM {} WHERE {KEY} = $1", R::TABLE),
            &[Some(key)],
        )
    }

    fn signal(&mut self, signal: Signal) {
        self.signals.push(signal);
    }
}

fn upsert<R: Record>() -> String {
    let (mut columns, mut values, mut updates) = (String::new(), String::new(), String::new());
    for (index, number) in R::INDEXES.iter().zip(3..) {
        let _ = write!(columns, ", {index}");
        let _ = write!(values, ", ${number}");
        let _ = write!(updates, ", {index} = excluded.{index}");
    }
    format!(
        "INSERT INTO {} ({KEY}, body{columns}) VALUES ($1, $2{values}) ON CONFLICT ({KEY}) DO UPDATE SET body = excluded.body{updates}",
        R::TABLE
    )
}
