//! The changes that are committed, but not yet in their tables.
//!
//! A create touches ten b-trees, and writing their pages is most of what a commit costs. So a
//! commit adds one entry to the table `journal` instead, and every connection lays the entries
//! over the tables, in memory. The commit that finds the journal full *folds* it: each changed
//! row is written once, in key order, and one that has come and gone is never written at all.
//!
//! An entry has a line for each change: `[table, key, [indexes]]` as JSON, and then, unless the
//! row was deleted, a tab and its body.

use std::{
    collections::BTreeMap,
    ops::{Bound, Range},
};

use foldhash::HashMap;

use crate::ledger::table::{Row, TABLES, Table};

/// Bounds each connection's memory, and the time that a fold holds up other writes.
const FULL_BYTES: usize = 256 << 10;

/// One table's.
pub struct Changes {
    pub table: Table,
    /// By key. `None` is a deletion.
    pub rows: HashMap<String, Option<Row>>,
    /// For each index, from its value to the row's key.
    indexes: Vec<BTreeMap<String, String>>,
}

#[derive(Default)]
pub struct Journal {
    tables: Vec<Changes>,
    /// The number of the last entry.
    last: i64,
    /// The length of all the entries.
    bytes: usize,
    /// The entry of the open transaction, whose changes are in `tables` already.
    draft: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("entry {0} of the table journal is damaged; restore a backup")]
pub struct Damaged(i64);

impl Journal {
    /// An empty journal, whose next entry follows `last`.
    pub fn after(last: i64) -> Self {
        Self {
            last,
            ..Self::default()
        }
    }

    pub fn last(&self) -> i64 {
        self.last
    }

    pub fn is_full(&self) -> bool {
        self.bytes + self.draft.len() > FULL_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn draft(&self) -> &[u8] {
        &self.draft
    }

    pub fn tables(&self) -> &[Changes] {
        &self.tables
    }

    pub fn changes(&self, table: Table) -> Option<&Changes> {
        self.tables.iter().find(|changes| changes.table == table)
    }

    /// Adds a change to the draft.
    pub fn write(&mut self, table: Table, key: &str, row: Option<Row>) -> serde_json::Result<()> {
        let indexes = row.as_ref().map_or(&[][..], |row| &row.indexes);
        serde_json::to_writer(&mut self.draft, &(table.name, key, indexes))?;
        if let Some(row) = &row {
            self.draft.push(b'\t');
            self.draft.extend(row.body.as_bytes());
        }
        self.draft.push(b'\n');
        self.apply(table, key.to_owned(), row);
        Ok(())
    }

    /// The draft has been committed, as the next entry.
    pub fn seal(&mut self) {
        self.last += 1;
        self.bytes += self.draft.len();
        self.draft.clear();
    }

    /// Takes in an entry that was committed elsewhere.
    pub fn replay(&mut self, number: i64, entry: &str) -> Result<(), Damaged> {
        for line in entry.split_terminator('\n') {
            let (table, key, row) = parse(line).ok_or(Damaged(number))?;
            self.apply(table, key, row);
        }
        self.last = number;
        self.bytes += entry.len();
        Ok(())
    }

    fn apply(&mut self, table: Table, key: String, row: Option<Row>) {
        if let Some(changes) = self.tables.iter_mut().find(|it| it.table == table) {
            return changes.apply(key, row);
        }
        let changes = self.tables.push_mut(Changes {
            table,
            rows: HashMap::default(),
            indexes: vec![BTreeMap::new(); table.indexes.len()],
        });
        changes.apply(key, row);
    }
}

impl Changes {
    /// The rows whose value of an index is within bounds, in its order: value, key and body.
    pub fn scan(&self, index: &str, bounds: Range<&str>) -> Vec<[&str; 3]> {
        let mut columns = self.table.indexes.iter().zip(&self.indexes);
        let mut found: Vec<(&String, &String)> = match columns.find(|(name, _)| **name == index) {
            _ if bounds.is_empty() => Vec::new(),
            Some((_, keys)) => {
                let bounds = (Bound::Included(bounds.start), Bound::Excluded(bounds.end));
                keys.range::<str, _>(bounds).collect()
            }
            None => (self.rows.keys())
                .filter(|key| bounds.contains(&key.as_str()))
                .map(|key| (key, key))
                .collect(),
        };
        found.sort_unstable();
        let rows = found.into_iter().filter_map(|(value, key)| {
            Some([value.as_str(), key, &self.rows.get(key)?.as_ref()?.body])
        });
        rows.collect()
    }

    fn apply(&mut self, key: String, row: Option<Row>) {
        let before = self.rows.get(&key).and_then(Option::as_ref);
        for (column, keys) in self.indexes.iter_mut().enumerate() {
            let [old, new] = [before, row.as_ref()].map(|row| row?.indexes.get(column)?.as_ref());
            if old != new {
                old.map(|value| keys.remove(value));
                new.map(|value| keys.insert(value.clone(), key.clone()));
            }
        }
        self.rows.insert(key, row);
    }
}

fn parse(line: &str) -> Option<(Table, String, Option<Row>)> {
    let (head, body) = line.split_once('\t').unzip();
    let (name, key, indexes): (&str, String, Vec<_>) =
        serde_json::from_str(head.unwrap_or(line)).ok()?;
    let table = *TABLES.iter().find(|table| table.name == name)?;
    // A row that has lost its body must not pass for a deletion.
    let row = match body {
        Some(body) if indexes.len() == table.indexes.len() => Some(Row {
            indexes,
            body: body.to_owned(),
        }),
        None if indexes.is_empty() => None,
        Some(_) | None => return None,
    };
    Some((table, key, row))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::Claim;

    const TABLE: Table = Table::of::<Claim>();
    const AWKWARD: &str = "[a\t\n\r\"\\\\é]{0,3}";

    fn row() -> impl Strategy<Value = Row> {
        (proptest::option::of(AWKWARD), AWKWARD).prop_map(|(index, text)| Row {
            indexes: vec![index],
            body: serde_json::to_string(&text).unwrap(),
        })
    }

    proptest! {
        #[test]
        fn an_entry_replays_as_it_was_written(
            changes in proptest::collection::vec((AWKWARD, proptest::option::of(row())), 1..20)
        ) {
            let (mut written, mut replayed) = (Journal::default(), Journal::default());
            for (key, row) in changes.clone() {
                written.write(TABLE, &key, row).unwrap();
            }
            replayed.replay(1, str::from_utf8(written.draft()).unwrap()).unwrap();
            prop_assert_eq!(&replayed.changes(TABLE).unwrap().rows, &HashMap::from_iter(changes));
        }

        #[test]
        fn a_line_is_damaged_unless_it_fits_a_table(
            name in "claims|journal|claims; DROP TABLE assets",
            indexes in 0..3usize,
            body in "(\t\\{\\})?",
            junk in "[^\n]{1,20}",
        ) {
            let head = serde_json::to_string(&(&name, "key", vec!["value"; indexes])).unwrap();
            let replays = |entry: &str| Journal::default().replay(1, entry).is_ok();
            let fits = name == TABLE.name && indexes == usize::from(!body.is_empty());
            prop_assert_eq!(replays(&(head + &body)), fits);
            prop_assert!(!replays(&junk));
        }
    }
}
