//! The ledger in memory: typed records, unique indexes, and rollback.

use std::{any::Any, collections::BTreeMap, ops::Bound, rc::Rc};

use diskward::model::{Error, KEY, Lease, Range, Read, Record, Result, Signal, Text, Write};

#[derive(Clone)]
struct Row {
    record: Rc<dyn Any>,
    indexes: Vec<Option<String>>,
}

#[derive(Default)]
struct Table {
    rows: BTreeMap<String, Row>,
    /// From each index's value to the row's key.
    indexes: BTreeMap<usize, BTreeMap<String, String>>,
}

impl Table {
    fn replace(&mut self, key: &str, row: Option<Row>) -> Option<Row> {
        let old = self.rows.remove(key);
        for (n, value) in old.iter().flat_map(Row::index_values) {
            self.indexes.entry(n).or_default().remove(value);
        }
        if let Some(row) = row {
            for (n, value) in row.index_values() {
                let index = self.indexes.entry(n).or_default();
                index.insert(value.clone(), key.to_owned());
            }
            self.rows.insert(key.to_owned(), row);
        }
        old
    }
}

impl Row {
    fn index_values(&self) -> impl Iterator<Item = (usize, &String)> {
        let numbered = self.indexes.iter().enumerate();
        numbered.filter_map(|(n, value)| Some((n, value.as_ref()?)))
    }
}

/// One row that a transaction wrote.
pub struct Change {
    table: &'static str,
    key: String,
    before: Option<Row>,
}

impl Change {
    pub fn is_renewal(&self) -> bool {
        self.table == Lease::TABLE
    }
}

/// A record before and after a transaction.
pub type Revision<R> = (Option<Rc<R>>, Option<Rc<R>>);

#[derive(Default)]
pub struct Store {
    tables: BTreeMap<&'static str, Table>,
    changes: Vec<Change>,
    signals: Vec<Signal>,
    /// Stores what JSON makes of each record, as the real ledgers do.
    pub(super) through_json: bool,
    /// A table that reads as empty until the transaction ends, for the mutants.
    pub(super) hidden: Option<&'static str>,
}

impl Store {
    pub fn rows<R: Record>(&self) -> impl Iterator<Item = &R> {
        let rows = self.tables.get(R::TABLE).map(|table| table.rows.values());
        rows.into_iter()
            .flatten()
            .filter_map(|row| row.record.downcast_ref())
    }

    pub fn row<R: Record>(&self, key: &str) -> Option<Rc<R>> {
        let row = self.tables.get(R::TABLE)?.rows.get(key)?;
        row.record.clone().downcast().ok()
    }

    pub(super) fn commit(&mut self) -> (Vec<Change>, Vec<Signal>) {
        self.hidden = None;
        (
            std::mem::take(&mut self.changes),
            std::mem::take(&mut self.signals),
        )
    }

    pub(super) fn roll_back(&mut self) {
        for change in self.commit().0 {
            let table = self.tables.entry(change.table).or_default();
            table.replace(&change.key, None);
            self.changes.push(change);
        }
        // Only once all the new rows are out can the old ones have their index values back.
        for change in std::mem::take(&mut self.changes) {
            let table = self.tables.entry(change.table).or_default();
            table.replace(&change.key, change.before);
        }
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// What the transaction that has just committed did to one table.
    pub(super) fn revisions<R: Record>(&self, changes: &[Change]) -> Vec<Revision<R>> {
        let ours = changes.iter().filter(|change| change.table == R::TABLE);
        ours.map(|change| {
            let before = change.before.as_ref();
            let before = before.and_then(|row| row.record.clone().downcast().ok());
            (before, self.row(&change.key))
        })
        .collect()
    }

    fn replace(&mut self, table: &'static str, key: String, row: Option<Row>) {
        let writes = row.is_some();
        let before = self.tables.entry(table).or_default().replace(&key, row);
        let is_known = |change: &Change| change.table == table && change.key == key;
        if (writes || before.is_some()) && !self.changes.iter().any(is_known) {
            self.changes.push(Change { table, key, before });
        }
    }

    fn visible<R: Record>(&self) -> Option<&Table> {
        let table = self.tables.get(R::TABLE);
        table.filter(|_| self.hidden != Some(R::TABLE))
    }
}

fn broken(what: impl ToString) -> Error {
    Error::Store(Text::new(what.to_string()))
}

impl Read for Store {
    fn get<R: Record>(&self, key: &str) -> Result<Option<R>> {
        let row = self.visible::<R>().and_then(|table| table.rows.get(key));
        Ok(row.and_then(|row| row.record.downcast_ref().cloned()))
    }

    fn scan<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, R)>> {
        let (start, end) = range.bounds();
        let Some(table) = self.visible::<R>().filter(|_| start < end) else {
            return Ok(Vec::new());
        };
        let bounds = (Bound::Included(start), Bound::Excluded(end));
        let entry = |(at, row): (&String, &Row)| {
            Some((at.clone(), row.record.downcast_ref::<R>()?.clone()))
        };
        if range.index == KEY {
            let rows = table.rows.range(bounds);
            return Ok(rows.take(range.limit).filter_map(entry).collect());
        }
        let Some(n) = R::INDEXES.iter().position(|name| *name == range.index) else {
            return Err(broken(format!("{} has no index {}", R::TABLE, range.index)));
        };
        let run = table.indexes.get(&n).map(|index| index.range(bounds));
        let rows = run.into_iter().flatten().take(range.limit);
        Ok(rows
            .filter_map(|(at, key)| entry((at, table.rows.get(key)?)))
            .collect())
    }
}

impl Write for Store {
    fn put<R: Record>(&mut self, record: &R) -> Result<()> {
        let key = record.key();
        let stored: R = if self.through_json {
            serde_json::from_str(&serde_json::to_string(record).map_err(broken)?).map_err(broken)?
        } else {
            record.clone()
        };
        let row = Row {
            record: Rc::new(stored),
            indexes: record.indexes(),
        };
        let table = self.tables.entry(R::TABLE).or_default();
        for (n, value) in row.index_values() {
            let holder = table.indexes.get(&n).and_then(|index| index.get(value));
            if holder.is_some_and(|holder| *holder != key) {
                return Err(broken(format!("two {} have the value {value}", R::TABLE)));
            }
        }
        self.replace(R::TABLE, key, Some(row));
        Ok(())
    }

    fn delete<R: Record>(&mut self, key: &str) -> Result<()> {
        self.replace(R::TABLE, key.to_owned(), None);
        Ok(())
    }

    fn signal(&mut self, signal: Signal) {
        self.signals.push(signal);
    }
}
