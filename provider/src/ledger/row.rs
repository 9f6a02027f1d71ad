//! Records as the stores have them, and the ways to ask for them.

use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

use crate::model::{Error, Record, Result, Text};

pub type TableName = &'static str;

pub struct Row {
    pub body: String,
    /// The values of its table's indexes, if we wrote it.
    pub indexes: Option<Vec<Option<String>>>,
    decoded: OnceLock<Box<dyn Any + Send + Sync>>,
}

/// A row that a [`Lookup`] has found.
#[derive(Clone)]
pub struct Found {
    /// Its value of the index.
    pub at: String,
    pub key: String,
    pub row: Arc<Row>,
}

pub enum Lookup {
    Key(TableName, String),
    Span(Span),
}

/// The first `limit` rows of an index from `start`, and before `end`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Span {
    pub table: TableName,
    pub index: &'static str,
    pub start: String,
    pub end: String,
    pub limit: usize,
}

/// What a look-up is taken to find, until the store has been asked.
pub struct Guess {
    pub lookup: Lookup,
    pub rows: Vec<Arc<Row>>,
}

impl Span {
    /// The row as this would find it. `indexes` are those of the table.
    pub fn find(&self, indexes: &[&str], key: &str, row: &Arc<Row>) -> Option<Found> {
        let at = match indexes.iter().position(|it| *it == self.index) {
            Some(column) => row.indexes.as_ref()?.get(column)?.as_deref()?,
            None => key,
        };
        (*self.start <= *at && *at < *self.end).then(|| Found {
            at: at.to_owned(),
            key: key.to_owned(),
            row: row.clone(),
        })
    }
}

impl Found {
    pub fn new([at, body, key]: [&str; 3]) -> Self {
        let row = Row {
            body: body.to_owned(),
            indexes: None,
            decoded: OnceLock::new(),
        };
        Self {
            at: at.to_owned(),
            key: key.to_owned(),
            row: row.into(),
        }
    }
}

impl Lookup {
    pub fn of<R: Record>(key: String) -> Self {
        Self::Key(R::TABLE, key)
    }

    pub(super) fn table(&self) -> TableName {
        match self {
            Self::Key(table, _) | Self::Span(Span { table, .. }) => table,
        }
    }
}

impl Row {
    pub fn of<R: Record>(key: &str, record: &R) -> Result<Self> {
        /// Most records fit, and growing the buffer would cost as much as filling it.
        const USUAL_BYTES: usize = 768;
        let mut body = Vec::with_capacity(USUAL_BYTES);
        let written = serde_json::to_writer(&mut body, record);
        let body =
            written.and_then(|()| String::from_utf8(body).map_err(serde::ser::Error::custom));
        Ok(Self {
            body: body.map_err(|error| damaged::<R>(key, &error))?,
            indexes: Some(record.indexes()),
            decoded: OnceLock::from(Box::new(record.clone()) as Box<_>),
        })
    }

    /// `at` names it, should it be damaged. A row that somebody keeps is decoded only once.
    pub fn record<R: Record>(self: &Arc<Self>, at: &str) -> Result<R> {
        if let Some(record) = self.decoded.get().and_then(|it| it.downcast_ref::<R>()) {
            return Ok(record.clone());
        }
        let record: R = serde_json::from_str(&self.body).map_err(|it| damaged::<R>(at, &it))?;
        if Arc::strong_count(self) > 1 {
            let _ = self.decoded.set(Box::new(record.clone()));
        }
        Ok(record)
    }
}

fn damaged<R: Record>(key: &str, error: &serde_json::Error) -> Error {
    Error::Store(Text::new(format!(
        "record {key:?} of table {} is damaged: {error}",
        R::TABLE
    )))
}
