//! What a transaction has written, and the store has yet to be told.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;

use super::{
    row::{Found, Row, Span, TableName},
    sql::Verb,
};
use crate::model::Record;

#[derive(Default)]
pub struct Changes {
    tables: BTreeMap<TableName, Table>,
    /// What each change since [`Self::keep`] has displaced.
    undo: Vec<(TableName, String, Option<Change>)>,
    made: usize,
}

pub struct Table {
    pub name: TableName,
    pub indexes: &'static [&'static str],
    changes: HashMap<String, Change>,
}

/// All that has happened to one key.
struct Change {
    /// `None` if it is deleted.
    row: Option<Arc<Row>>,
    effect: Effect,
    /// When it got its place in the indexes.
    order: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Effect {
    /// The stored row keeps its place in the indexes.
    Rewrite,
    Put,
    /// The stored row goes first, since another may have taken its place in a unique index.
    Replace,
}

impl Changes {
    /// How many have been made, even if they have been undone or overwritten.
    pub fn made(&self) -> usize {
        self.made
    }

    /// `Some(None)` if the key's row is deleted.
    pub fn get(&self, table: TableName, key: &str) -> Option<&Option<Arc<Row>>> {
        Some(&self.tables.get(table)?.changes.get(key)?.row)
    }

    /// `stored` is the key's row in the store, if that is known.
    pub fn set<R: Record>(&mut self, key: String, row: Option<Row>, stored: Option<&Row>) {
        let table = self.tables.entry(R::TABLE).or_insert_with(|| Table {
            name: R::TABLE,
            indexes: R::INDEXES,
            changes: HashMap::default(),
        });
        self.made += 1;
        let stays = |was: Option<&Row>| {
            (was.zip(row.as_ref())).is_some_and(|(was, now)| was.indexes == now.indexes)
        };
        let (effect, order) = match table.changes.get(&key) {
            _ if row.is_none() => (Effect::Replace, self.made),
            Some(earlier) if stays(earlier.row.as_deref()) => (earlier.effect, earlier.order),
            Some(earlier) if earlier.effect != Effect::Rewrite => (Effect::Replace, self.made),
            None if stays(stored) => (Effect::Rewrite, self.made),
            Some(_) | None => (Effect::Put, self.made),
        };
        let row = row.map(Arc::new);
        let displaced = (table.changes).insert(key.clone(), Change { row, effect, order });
        self.undo.push((R::TABLE, key, displaced));
    }

    /// Puts the changes so far beyond [`Self::undo`].
    pub fn keep(&mut self) {
        self.undo.clear();
    }

    pub fn undo(&mut self) {
        for (table, key, displaced) in self.undo.drain(..).rev() {
            if let Some(Table { changes, .. }) = self.tables.get_mut(table) {
                match displaced {
                    Some(change) => changes.insert(key, change),
                    None => changes.remove(&key),
                };
            }
        }
    }

    /// The changed rows that lie in a span, in no order and whatever its limit.
    pub fn within(&self, span: &Span) -> Vec<Found> {
        self.tables.get(span.table).map_or(Vec::new(), |table| {
            let find =
                |(key, it): (&String, &Change)| span.find(table.indexes, key, it.row.as_ref()?);
            table.changes.iter().filter_map(find).collect()
        })
    }

    /// Likewise, as they were when they were `last_seen`.
    pub fn formerly_within(
        &self,
        span: &Span,
        last_seen: impl Fn(&str) -> Option<Arc<Row>>,
    ) -> Vec<Found> {
        self.tables.get(span.table).map_or(Vec::new(), |table| {
            let find = |key: &String| span.find(table.indexes, key, &last_seen(key)?);
            table.changes.keys().filter_map(find).collect()
        })
    }

    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.tables.values()
    }

    /// Has them made one row at a time, with the parameters that each verb takes.
    pub fn one_by_one<E>(
        &self,
        mut run: impl FnMut(&Table, Verb, &[Option<&str>]) -> Result<(), E>,
    ) -> Result<(), E> {
        for table in self.tables() {
            (table.deleted()).try_for_each(|key| run(table, Verb::Delete, &[Some(key)]))?;
            for (key, row, effect) in table.in_order() {
                match effect {
                    Effect::Rewrite => run(table, Verb::Rewrite, &[Some(&row.body), Some(key)])?,
                    _ => run(table, Verb::Put, &Vec::from_iter(columns(key, row)))?,
                }
            }
        }
        Ok(())
    }

    pub fn into_rows(self) -> impl Iterator<Item = (TableName, String, Option<Arc<Row>>)> {
        self.tables.into_iter().flat_map(|(name, table)| {
            (table.changes.into_iter()).map(move |(key, change)| (name, key, change.row))
        })
    }
}

impl Table {
    /// The keys to delete, before any row is put.
    pub fn deleted(&self) -> impl Iterator<Item = &str> {
        let deleted = (self.changes.iter()).filter(|(_, it)| it.effect == Effect::Replace);
        deleted.map(|(key, _)| key.as_str())
    }

    /// The key, the body and the indexes of each row to put, in the order to put them.
    pub fn rows(&self) -> impl Iterator<Item = impl Iterator<Item = Option<&str>>> {
        (self.in_order().into_iter()).map(|(key, row, _)| columns(key, row))
    }

    fn in_order(&self) -> Vec<(&str, &Row, Effect)> {
        let mut changes = Vec::from_iter(&self.changes);
        changes.sort_unstable_by_key(|(_, it)| it.order);
        (changes.into_iter())
            .filter_map(|(key, it)| Some((key.as_str(), it.row.as_deref()?, it.effect)))
            .collect()
    }
}

fn columns<'a>(key: &'a str, row: &'a Row) -> impl Iterator<Item = Option<&'a str>> {
    let indexes = row.indexes.iter().flatten().map(Option::as_deref);
    [Some(key), Some(&*row.body)].into_iter().chain(indexes)
}
