//! The statements on a table. Both stores take the same text.

use std::{cell::RefCell, fmt::Write as _, rc::Rc};

use foldhash::HashMap;

use super::table::Table;
use crate::model::KEY;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verb {
    /// Selects the body.
    Get,
    /// Selects the index, the key and the body, from `$1` up to `$2`.
    Scan {
        index: &'static str,
        limit: Option<usize>,
    },
    Count,
    /// Takes the key, the body and the indexes.
    Put,
    Delete,
}

/// Scans name their limits, which callers choose.
const MAX_SPELLED: usize = 256;

type Spelled = HashMap<(&'static str, Verb), Rc<str>>;

pub fn text(table: Table, verb: Verb) -> Rc<str> {
    thread_local! {
        static SPELLED: RefCell<Spelled> = RefCell::default();
    }
    SPELLED.with_borrow_mut(|spelled| {
        if spelled.len() >= MAX_SPELLED {
            spelled.clear();
        }
        let known = spelled.entry((table.name, verb));
        (known.or_insert_with(|| spell(table.name, table.indexes, verb).into())).clone()
    })
}

fn spell(table: &str, indexes: &[&str], verb: Verb) -> String {
    match verb {
        Verb::Get => format!("SELECT body FROM {table} WHERE {KEY} = $1"),
        Verb::Scan { index, limit } => format!(
            "SELECT {index}, {KEY}, body FROM {table} WHERE {index} >= $1 AND {index} < $2 \
             ORDER BY {index}{}",
            limit.map_or_else(String::new, |limit| format!(" LIMIT {limit}"))
        ),
        Verb::Count => format!("SELECT count(*) FROM {table}"),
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
        Verb::Delete => format!("DELETE FROM {table} WHERE {KEY} = $1"),
    }
}
