//! Statements that each read or change any number of rows.

use std::{borrow::Cow, collections::BTreeMap};

use tokio_postgres::types::{ToSql, Type};

use super::signals::CHANNEL;
use crate::{
    ledger::{
        changes::Changes,
        row::{Guess, Lookup},
        sql::{self, Verb},
    },
    model::KEY,
};

/// A setting of the transaction, in which [`check`] leaves its verdict.
const GUESSED: &str = "diskward.guessed";

type List<'a> = Vec<Option<Cow<'a, str>>>;

/// Its parameters are the texts, or else the lists.
#[derive(Default)]
pub struct Statement<'a> {
    pub sql: String,
    texts: Vec<Option<&'a str>>,
    lists: Vec<List<'a>>,
}

/// When changes take effect.
#[derive(Clone, Copy)]
pub enum When {
    Always,
    GuessedRight,
}

impl<'a> Statement<'a> {
    pub fn new(sql: &str, texts: &[Option<&'a str>]) -> Self {
        Self {
            sql: sql.to_owned(),
            texts: texts.into(),
            lists: Vec::new(),
        }
    }

    pub fn types(&self) -> Vec<Type> {
        let texts = self.texts.iter().map(|_| Type::TEXT);
        texts
            .chain(self.lists.iter().map(|_| Type::TEXT_ARRAY))
            .collect()
    }

    pub fn values(&self) -> Vec<&(dyn ToSql + Sync)> {
        let texts = self.texts.iter().map(|it| it as _);
        texts.chain(self.lists.iter().map(|it| it as _)).collect()
    }

    /// Has it make several changes, and select something. `None` if there is nothing to do.
    fn of_parts(self, changes: &[String], selected: Option<String>) -> Option<Self> {
        let named = (changes.iter().enumerate()).map(|(n, it)| format!("change{n} AS ({it})"));
        let sql = match Vec::from_iter(named).join(", ") {
            with if with.is_empty() => format!("SELECT {}", selected?),
            with => format!("WITH {with} SELECT {}", selected.unwrap_or_default()),
        };
        Some(Self { sql, ..self })
    }

    /// Adds a parameter, and returns its name.
    fn list<T: Into<Cow<'a, str>>>(
        &mut self,
        values: impl IntoIterator<Item = Option<T>>,
    ) -> String {
        self.lists
            .push(values.into_iter().map(|it| it.map(Into::into)).collect());
        format!("${}", self.lists.len())
    }

    /// Adds a parameter for each column, and returns the table that they make. `None` if it is empty.
    fn table(
        &mut self,
        rows: impl IntoIterator<Item = impl IntoIterator<Item = Option<Cow<'a, str>>>>,
    ) -> Option<String> {
        let mut columns = Vec::<List<'a>>::new();
        for (column, value) in rows.into_iter().flat_map(|row| row.into_iter().enumerate()) {
            columns.resize(columns.len().max(column + 1), List::new());
            columns[column].push(value);
        }
        let names = Vec::from_iter(columns.into_iter().map(|it| self.list(it)));
        (!names.is_empty()).then(|| format!("unnest({})", names.join(", ")))
    }
}

/// Selects the columns of each [`Found`](crate::ledger::row::Found), and the `place` in `lookups`
/// of the one that found it.
pub fn read<'a>(lookups: &[&'a Lookup]) -> Statement<'a> {
    let (mut shapes, mut statement) = (BTreeMap::<_, Vec<_>>::new(), Statement::default());
    for (place, lookup) in lookups.iter().enumerate() {
        let (verb, parameters) = sql::of(lookup);
        let row = [Cow::from(place.to_string())]
            .into_iter()
            .chain(parameters.into_iter().map(Cow::from));
        shapes
            .entry((lookup.table(), verb))
            .or_default()
            .push(row.map(Some));
    }
    let select = |((table, verb), rows): ((_, Verb), Vec<_>)| {
        let (asked, each) = (
            statement.table(rows)?,
            sql::spell(table, &[], verb).replace('$', "asked.p"),
        );
        let names = if verb == Verb::Get { "p1" } else { "p1, p2" };
        // OFFSET keeps the planner from making a join of it, which could read a whole index.
        Some(format!(
            "SELECT found.*, asked.place::int FROM {asked} AS asked (place, {names}), \
             LATERAL ({each} OFFSET 0) AS found (at, body, key)"
        ))
    };
    let sql = Vec::from_iter(shapes.into_iter().filter_map(select)).join(" UNION ALL ");
    Statement { sql, ..statement }
}

/// Selects whether the guesses are right, for which there must be some.
pub fn check<'a>(guesses: &[&'a Guess]) -> Statement<'a> {
    let mut statement = read(&Vec::from_iter(guesses.iter().map(|it| &it.lookup)));
    let rows = (guesses.iter().enumerate())
        .flat_map(|(place, it)| it.rows.iter().map(move |row| (place, row)));
    let places = statement.list(rows.clone().map(|(place, _)| Some(place.to_string())));
    let bodies = statement.list(rows.map(|(_, row)| Some(&*row.body)));
    let are =
        |column, list| format!("COALESCE(array_agg({column} ORDER BY place, at), '{{}}') = {list}");
    let sql = format!(
        "SELECT set_config('{GUESSED}', ({} AND {})::text, true) FROM ({}) AS truth",
        are("place::text", places),
        are("body", bodies),
        statement.sql
    );
    Statement { sql, ..statement }
}

/// One statement deletes, and a second puts and notifies. The server leaves alone the indexes
/// whose values have not changed.
pub fn write<'a>(changes: &'a Changes, payloads: &'a [String], when: When) -> Vec<Statement<'a>> {
    let condition = match when {
        When::Always => "true".to_owned(),
        When::GuessedRight => format!("current_setting('{GUESSED}') = 'true'"),
    };
    [
        delete(changes, &condition),
        put(changes, payloads, &condition),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn delete<'a>(changes: &'a Changes, condition: &str) -> Option<Statement<'a>> {
    let (mut statement, mut parts) = (Statement::default(), Vec::new());
    for table in changes.tables().filter(|it| it.deleted().next().is_some()) {
        let (name, keys) = (table.name, statement.list(table.deleted().map(Some)));
        parts.push(format!(
            "DELETE FROM {name} WHERE {KEY} = ANY({keys}) AND {condition}"
        ));
    }
    statement.of_parts(&parts, None)
}

fn put<'a>(changes: &'a Changes, payloads: &'a [String], condition: &str) -> Option<Statement<'a>> {
    let (mut statement, mut parts) = (Statement::default(), Vec::new());
    for table in changes.tables() {
        let rows = table.rows().map(|row| row.map(|it| it.map(Cow::from)));
        if let Some(rows) = statement.table(rows) {
            let rows = format!("SELECT * FROM {rows} WHERE {condition}");
            parts.push(sql::upsert(table.name, table.indexes, &rows));
        }
    }
    let payloads = statement.table(payloads.iter().map(|it| [Some(Cow::from(it))]));
    let notify =
        |all| format!("pg_notify('{CHANNEL}', payload) FROM {all} AS payload WHERE {condition}");
    statement.of_parts(&parts, payloads.map(notify))
}
