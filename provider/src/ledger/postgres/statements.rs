//! Statements that each read or change any number of rows.

use std::collections::BTreeMap;

use tokio_postgres::types::{ToSql, Type};

use crate::{
    ledger::{changes::Changes, row::Lookup, sql},
    model::KEY,
};

pub struct Statement<'a> {
    pub sql: String,
    values: Values<'a>,
}

enum Values<'a> {
    Texts(Vec<Option<&'a str>>),
    Lists(Vec<Vec<Option<&'a str>>>),
}

impl<'a> Statement<'a> {
    pub fn new(sql: &str, values: impl Into<Vec<Option<&'a str>>>) -> Self {
        Self {
            sql: sql.to_owned(),
            values: Values::Texts(values.into()),
        }
    }

    fn with_lists(sql: String, lists: Vec<Vec<Option<&'a str>>>) -> Self {
        Self {
            sql,
            values: Values::Lists(lists),
        }
    }

    pub fn types(&self) -> Vec<Type> {
        match &self.values {
            Values::Texts(texts) => vec![Type::TEXT; texts.len()],
            Values::Lists(lists) => vec![Type::TEXT_ARRAY; lists.len()],
        }
    }

    pub fn values(&self) -> Vec<&(dyn ToSql + Sync)> {
        match &self.values {
            Values::Texts(texts) => texts.iter().map(|it| it as _).collect(),
            Values::Lists(lists) => lists.iter().map(|it| it as _).collect(),
        }
    }
}

/// One statement for the look-ups of each shape, with their places in `lookups`. It selects
/// the columns of a [`Found`](crate::ledger::row::Found), and which of them found it, from 1.
pub fn reads(lookups: &[Lookup]) -> (Vec<Statement<'_>>, Vec<Vec<usize>>) {
    let mut shapes = BTreeMap::<_, (Vec<usize>, Vec<Vec<_>>)>::new();
    for (place, lookup) in lookups.iter().enumerate() {
        let (verb, parameters) = sql::of(lookup);
        let (places, lists) = shapes.entry((lookup.table(), verb)).or_default();
        places.push(place);
        append(lists, parameters.into_iter().map(Some));
    }
    let statement = |((table, verb), (places, lists)): ((_, sql::Verb), (_, Vec<_>))| {
        let each = sql::spell(table, &[], verb).replace('$', "asked.p");
        let (asked, names) = match verb {
            sql::Verb::Get => (unnest(1), "p1"),
            _ => (unnest(2), "p1, p2"),
        };
        // OFFSET keeps the planner from making a join of it, which could read a whole index.
        let sql = format!(
            "SELECT found.*, asked.n FROM {asked} WITH ORDINALITY AS asked ({names}, n), \
             LATERAL ({each} OFFSET 0) AS found"
        );
        (Statement::with_lists(sql, lists), places)
    };
    shapes.into_iter().map(statement).unzip()
}

/// At most two for each table. The server leaves alone the indexes whose values have not changed.
pub fn writes(changes: &Changes) -> Vec<Statement<'_>> {
    let mut statements = Vec::new();
    for table in changes.tables() {
        let deleted = Vec::from_iter(table.deleted().map(Some));
        if !deleted.is_empty() {
            let sql = format!("DELETE FROM {} WHERE {KEY} = ANY($1)", table.name);
            statements.push(Statement::with_lists(sql, vec![deleted]));
        }
        let mut lists = Vec::new();
        table.rows().for_each(|row| append(&mut lists, row));
        if !lists.is_empty() {
            let rows = format!("SELECT * FROM {}", unnest(lists.len()));
            statements.push(Statement::with_lists(
                sql::upsert(table.name, table.indexes, &rows),
                lists,
            ));
        }
    }
    statements
}

/// Adds a row's values to their columns' lists.
fn append<T>(lists: &mut Vec<Vec<T>>, row: impl Iterator<Item = T>) {
    for (column, value) in row.enumerate() {
        match lists.get_mut(column) {
            Some(list) => list.push(value),
            None => lists.push(vec![value]),
        }
    }
}

fn unnest(lists: usize) -> String {
    let numbers = Vec::from_iter((1..=lists).map(|it| format!("${it}")));
    format!("unnest({})", numbers.join(", "))
}
