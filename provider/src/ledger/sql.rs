//! The statements on a table. Both stores take the same text.

use std::{cell::RefCell, fmt::Write as _, rc::Rc};

use foldhash::HashMap;

use crate::model::{KEY, Record};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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

pub fn text<R: Record>(verb: Verb) -> Rc<str> {
    thread_local! {
        static SPELLED: RefCell<Spelled> = RefCell::default();
    }
    SPELLED.with_borrow_mut(|spelled| {
        if spelled.len() >= MAX_SPELLED {
            spelled.clear();
        }
        let known = spelled.entry((R::TABLE, verb));
        (known.or_insert_with(|| spell(R::TABLE, R::INDEXES, verb).into())).clone()
    })
}

pub fn get(table: &str, key: &str, body: &str) -> String {
    format!("SELECT {key}, {body} FROM {table} WHERE {key} = $1")
}

pub fn scan(table: &str, index: &str, body: &str, limit: usize) -> String {
    format!(
        "SELECT {index}, {body} FROM {table} WHERE {index} >= $1 AND {index} < $2 \
         ORDER BY {index} LIMIT {limit}"
    )
}

pub fn spell(table: &str, indexes: &[&str], verb: Verb) -> String {
    match verb {
        Verb::Get => get(table, KEY, "body"),
        Verb::Scan { index, limit } => scan(table, index, "body", limit),
        Verb::Count => format!("SELECT '', CAST(count(*) AS TEXT) FROM {table}"),
        Verb::Put => {
            let [mut columns, mut values, mut updates] = [const { String::new() }; 3];
            for (index, number) in indexes.iter().zip(3..) {
                let _ = write!(columns, ", {index}");
                let _ = write!(values, ", ${number}");
                let _ = write!(updates, ", {index} = excluded.{index}");
            }
            format!(
                "INSERT INTO {table} ({KEY}, body{columns}) VALUES ($1, $2{values}) \
                 ON CONFLICT ({KEY}) DO UPDATE SET body = excluded.body{updates}"
            )
        }
        Verb::Rewrite => format!("UPDATE {table} SET body = $1 WHERE {KEY} = $2"),
        Verb::Delete => format!("DELETE FROM {table} WHERE {KEY} = $1"),
    }
}
