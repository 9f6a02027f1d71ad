//! One connection, which sees the tables through the [journal](super::journal).

use std::{
    cell::{Cell, RefCell},
    ops::ControlFlow::{self, Break, Continue},
    time::SystemTime,
};

use rusqlite::params_from_iter;

use super::{
    database::{Database, text},
    journal::{Changes, Journal},
};
use crate::{
    ledger::{
        sql::{self, Verb},
        store::{Connection, Fault},
        table::{Row, Table},
    },
    model::{Range, Signal, Time},
};

pub struct Link {
    db: Database,
    journal: RefCell<Journal>,
    /// The `data_version` at which the journal was read.
    version: Cell<Option<i64>>,
}

impl Link {
    pub fn new(db: Database) -> Self {
        Self {
            db,
            journal: RefCell::default(),
            version: Cell::new(None),
        }
    }

    /// Reads the entries that others have added. A fold deletes every entry, and numbers
    /// are never used again, so if the last that we know has gone, all before it have.
    fn catch_up(&self, journal: &mut Journal) -> Result<(), Fault> {
        if self.db.number("SELECT min(number) FROM journal")? > journal.last() {
            *journal = Journal::default();
        }
        let newer = "SELECT number, entry FROM journal WHERE number > $1 ORDER BY number";
        self.db.query(newer, [journal.last()], |row| {
            let replayed = journal.replay(row.get(0)?, text(row, 1)?);
            replayed.map(Continue).map_err(Fault::new)
        })
    }

    fn append(&self, journal: &Journal, entry: &[u8]) -> Result<(), Fault> {
        let entry = str::from_utf8(entry).map_err(Fault::new)?;
        let values = (journal.last() + 1, entry);
        (self.db).execute("INSERT INTO journal VALUES ($1, $2)", values)
    }

    /// Commits with every change in its table. An empty entry keeps the count going.
    fn fold(&self, journal: &mut Journal) -> Result<(), Fault> {
        for Changes { table, rows, .. } in journal.tables() {
            let [put, delete] = [Verb::Put, Verb::Delete].map(|verb| sql::text(*table, verb));
            let mut rows: Vec<_> = rows.iter().collect();
            rows.sort_unstable_by_key(|(key, _)| *key);
            for (key, row) in rows {
                match row {
                    Some(row) => self.db.execute(&put, params_from_iter(row.values(key)))?,
                    None => self.db.execute(&delete, [key])?,
                }
            }
        }
        self.db.execute("DELETE FROM journal", [])?;
        self.append(journal, b"")?;
        self.db.execute("COMMIT", [])?;
        *journal = Journal::after(journal.last() + 1);
        Ok(())
    }

    /// Reads the table alone.
    fn get_folded(
        &self,
        table: Table,
        key: &str,
        visit: &mut dyn FnMut(&str),
    ) -> Result<(), Fault> {
        self.db.query(&sql::text(table, Verb::Get), [key], |row| {
            visit(text(row, 0)?);
            Ok(Break(()))
        })
    }

    /// Visits value, key and body, from `start` up to `end` of an index.
    fn merge(
        &self,
        table: Table,
        index: &'static str,
        (start, end): (&str, &str),
        mut visit: impl FnMut([&str; 3]) -> ControlFlow<()>,
    ) -> Result<(), Fault> {
        let journal = self.journal.borrow();
        let changes = journal.changes(table);
        let recent = changes.map(|changes| changes.scan(index, start..end));
        let mut recent = recent.into_iter().flatten().peekable();
        let mut flow = Continue(());
        let scan = sql::text(table, Verb::Scan { index, limit: None });
        self.db.query(&scan, [start, end], |row| {
            let folded @ [value, key, _] = [text(row, 0)?, text(row, 1)?, text(row, 2)?];
            let earlier = std::iter::from_fn(|| recent.next_if(|[next, ..]| *next <= value));
            let unchanged = (changes.is_none_or(|it| !it.rows.contains_key(key))).then_some(folded);
            flow = (earlier.map(|row| row as [&str; 3]).chain(unchanged)).try_for_each(&mut visit);
            Ok(flow)
        })?;
        if flow.is_continue() {
            let _ = recent.try_for_each(visit);
        }
        Ok(())
    }

    /// The tables cannot do this: they would find a clash only at the fold, and fail every
    /// write from then on. A value that ends in its own key can clash with none.
    fn check_unique(&self, table: Table, key: &str, row: &Row) -> Result<(), Fault> {
        for (index, value) in table.indexes.iter().zip(&row.indexes) {
            let Some(value) = value.as_ref().filter(|value| !value.ends_with(key)) else {
                continue;
            };
            let (end, mut clashes) = ([value, "\u{1}"].concat(), false);
            self.merge(table, index, (value, &end), |[_, holder, _]| {
                clashes |= holder != key;
                Continue(())
            })?;
            if clashes {
                let table = table.name;
                return Err(Fault::new(format_args!(
                    "two {table} would have the {index} {value:?}"
                )));
            }
        }
        Ok(())
    }
}

impl Connection for Link {
    fn begin(&self) -> Result<(), Fault> {
        let (mut journal, mut known) = (self.journal.borrow_mut(), self.version.take());
        // The last transaction wrote, and did not commit.
        if !journal.draft().is_empty() {
            (*journal, known) = (Journal::default(), None);
        }
        self.db.begin()?;
        let version = Some(self.db.number("PRAGMA data_version")?);
        if version != known {
            self.catch_up(&mut journal)?;
        }
        self.version.set(version);
        Ok(())
    }

    fn version(&self) -> Option<i64> {
        self.version.get()
    }

    fn commit(&self, _: &[Signal]) -> Result<(), Fault> {
        let mut journal = self.journal.borrow_mut();
        if journal.draft().is_empty() {
            return self.db.execute("COMMIT", []);
        }
        if journal.is_full() {
            return self.fold(&mut journal);
        }
        self.append(&journal, journal.draft())?;
        self.db.execute("COMMIT", [])?;
        journal.seal();
        Ok(())
    }

    fn clock(&self) -> Result<Time, Fault> {
        Ok(SystemTime::now().into())
    }

    fn rollback(&self) -> Result<(), Fault> {
        self.db.execute("ROLLBACK", [])
    }

    /// Leaves plain tables, for whoever opens the file with other tools.
    fn close(self: Box<Self>) -> Result<(), Fault> {
        self.begin()?;
        let mut journal = self.journal.borrow_mut();
        match journal.is_empty() {
            true => Ok(()),
            false => self.fold(&mut journal),
        }
    }

    fn get(&self, table: Table, key: &str, visit: &mut dyn FnMut(&str)) -> Result<(), Fault> {
        let journal = self.journal.borrow();
        match journal.changes(table).and_then(|it| it.rows.get(key)) {
            Some(Some(row)) => visit(&row.body),
            Some(None) => {}
            None => self.get_folded(table, key, visit)?,
        }
        Ok(())
    }

    fn scan(
        &self,
        table: Table,
        range: Range<'_>,
        visit: &mut dyn FnMut(&str, &str),
    ) -> Result<(), Fault> {
        let ((start, end), mut left) = (range.bounds(), range.limit);
        if left == 0 {
            return Ok(());
        }
        self.merge(table, range.index, (&start, &end), |[value, _, body]| {
            visit(value, body);
            left -= 1;
            if left == 0 { Break(()) } else { Continue(()) }
        })
    }

    fn count(&self, table: Table) -> Result<u64, Fault> {
        let mut count = self.db.number(&sql::text(table, Verb::Count))?;
        let journal = self.journal.borrow();
        for (key, row) in journal.changes(table).into_iter().flat_map(|it| &it.rows) {
            self.get_folded(table, key, &mut |_| count -= 1)?;
            count += i64::from(row.is_some());
        }
        Ok(count.unsigned_abs())
    }

    fn set(&self, table: Table, key: &str, row: Option<Row>) -> Result<(), Fault> {
        if let Some(row) = &row {
            self.check_unique(table, key, row)?;
        }
        (self.journal.borrow_mut().write(table, key, row)).map_err(Fault::new)
    }
}
