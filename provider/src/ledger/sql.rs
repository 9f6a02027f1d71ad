//! The statements on a table. Both stores take the same text.

use std::{cell::RefCell, fmt::Write as _, rc::Rc};

use foldhash::HashMap;

use super::row::{Lookup, TableName};
use crate::model::KEY;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verb {
    Get,
    /// From `$1` up to `$2`.
    Scan {
        index: &'static str,
        limit: usize,
    },
    Count,
    /// Takes the key, the body and the indexes.
    Put,
    /// Takes the body and the key. It leaves the indexes alone, and so writes none of their pages.
    Rewrite,
    Delete,
}

/// Scans name their limits, which callers choose.
const MAX_SPELLED: usize = 256;

type Spelled = HashMap<(&'static str, Verb), Rc<str>>;

pub fn text(table: TableName, indexes: &[&str], verb: Verb) -> Rc<str> {
    thread_local! {
        static SPELLED: RefCell<Spelled> = RefCell::default();
    }
    SPELLED.with_borrow_mut(|spelled| {
        if spelled.len() >= MAX_SPELLED {
            spelled.clear();
        }
        let known = spelled.entry((table, verb));
        (known.or_insert_with(|| spell(table, indexes, verb).into())).clone()
    })
}

pub fn get(table: &str, key: &str, body: &str) -> String {
    format!("SELECT {key}, {body}, {KEY} FROM {table} WHERE {key} = $1")
}

pub fn scan(table: &str, index: &str, body: &str, limit: usize) -> String {
    format!(
        "SELECT {index}, {body}, {KEY} FROM {table} WHERE {index} >= $1 AND {index} < $2 \
         ORDER BY {index} LIMIT {limit}"
    )
}

/// `rows` has the key, the body and the indexes.
pub fn upsert(table: &str, indexes: &[&str], rows: &str) -> String {
    let [mut columns, mut updates] = [const { String::new() }; 2];
    for index in indexes {
        let _ = write!(columns, ", {index}");
        let _ = write!(updates, ", {index} = excluded.{index}");
    }
    format!(
        "INSERT INTO {table} ({KEY}, body{columns}) {rows} \
         ON CONFLICT ({KEY}) DO UPDATE SET body = excluded.body{updates}"
    )
}

/// The verb of a look-up, and its parameters.
pub fn of(lookup: &Lookup) -> (Verb, Vec<&str>) {
    match lookup {
        Lookup::Key(_, key) => (Verb::Get, vec![key]),
        Lookup::Span(it) => {
            let (index, limit) = (it.index, it.limit);
            (Verb::Scan { index, limit }, vec![&it.start, &it.end])
        }
    }
}

pub fn spell(table: &str, indexes: &[&str], verb: Verb) -> String {
    match verb {
        Verb::Get => get(table, KEY, "body"),
        Verb::Scan { index, limit } => scan(table, index, "body", limit),
        Verb::Count => format!("SELECT CAST(count(*) AS TEXT) FROM {table}"),
        Verb::Put => {
            let numbers = Vec::from_iter((1..=indexes.len() + 2).map(|it| format!("${it}")));
            upsert(table, indexes, &format!("VALUES ({})", numbers.join(", ")))
        }
        Verb::Rewrite => format!("UPDATE {table} SET body = $1 WHERE {KEY} = $2"),
        Verb::Delete => format!("DELETE FROM {table} WHERE {KEY} = $1"),
    }
}
