//! Records as a store sees them: rows of text, in named tables.

use crate::model::{
    Alias, Asset, Claim, Driver, Finding, Format, Framework, Intent, Lease, Member, MesosRecord,
    Operation, Pause, Publication, Record, Update,
};

/// Every table of the schema.
pub const TABLES: &[Table] = &[
    Table::of::<Operation>(),
    Table::of::<Alias>(),
    Table::of::<Intent>(),
    Table::of::<Asset>(),
    Table::of::<Claim>(),
    Table::of::<Publication>(),
    Table::of::<Finding>(),
    Table::of::<Framework>(),
    Table::of::<Update>(),
    Table::of::<Driver>(),
    Table::of::<Pause>(),
    Table::of::<Member>(),
    Table::of::<Lease>(),
    Table::of::<Format>(),
    Table::of::<MesosRecord>(),
];

#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub name: &'static str,
    pub indexes: &'static [&'static str],
}

impl Table {
    pub const fn of<R: Record>() -> Self {
        Self {
            name: R::TABLE,
            indexes: R::INDEXES,
        }
    }
}

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Row {
    /// One for each of its table's.
    pub indexes: Vec<Option<String>>,
    /// The record as JSON, on one line.
    pub body: String,
}

impl Row {
    /// The parameters of [`Verb::Put`](super::sql::Verb::Put).
    pub fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = Option<&'a str>> {
        let indexes = self.indexes.iter().map(Option::as_deref);
        [Some(key), Some(&self.body)].into_iter().chain(indexes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ledger::SCHEMA, model::KEY};

    /// A table left out would make the first journal entry that names it unreadable.
    #[test]
    fn the_tables_are_those_of_the_schema() {
        let db = rusqlite::Connection::open_in_memory().unwrap();
        db.execute_batch(SCHEMA).unwrap();
        let columns = "SELECT t.name || ' ' || group_concat(c.name, ' ' ORDER BY c.cid) \
                       FROM sqlite_schema t, pragma_table_info(t.name) c \
                       WHERE t.type = 'table' GROUP BY t.rowid";
        let mut statement = db.prepare(columns).unwrap();
        let found = statement.query_map([], |row| row.get(0)).unwrap();
        let listed = TABLES
            .iter()
            .map(|table| [&[table.name, KEY], table.indexes, &["body"]].concat());
        assert_eq!(
            found.map(Result::unwrap).collect::<Vec<String>>(),
            listed.map(|words| words.join(" ")).collect::<Vec<_>>()
        );
    }
}
