//! Records as SQL rows. A transaction reads its own changes, which the store gets all together.

use std::cell::{Cell, RefCell};

use super::{
    cache::Cache,
    changes::Changes,
    connection::{Connection, Fault},
    migrate::mixed,
    row::{Found, Lookup, Row, Span},
    sql::{self, Verb},
    view::View,
};
use crate::model::{Error, Range, Read, Record, Result, Signal, Text, Time, Write};

/// An open transaction.
pub struct Tx<'a> {
    connection: &'a dyn Connection,
    view: RefCell<View<'a>>,
    changes: RefCell<Changes>,
    /// How many changes may be held back.
    room: usize,
    /// How often the store has been sent some.
    sendings: Cell<usize>,
    pub(super) signals: Vec<Signal>,
    pub(super) writes: usize,
    pub(super) has_misguessed: bool,
    /// Kept here, so that a rule that drops an error cannot commit half a change.
    pub(super) fault: RefCell<Option<Fault>>,
}

/// Where a transaction stood.
pub(super) struct Savepoint {
    sendings: usize,
    signals: usize,
    writes: usize,
}

impl<'a> Tx<'a> {
    /// Each change goes to the store at once.
    pub(super) fn new(connection: &'a dyn Connection) -> Self {
        Self::holding_back(connection, None, 0)
    }

    /// It must end with [`Self::commit`].
    pub(super) fn holding_back(
        connection: &'a dyn Connection,
        cache: Option<Cache>,
        room: usize,
    ) -> Self {
        Self {
            connection,
            view: View::new(connection, cache).into(),
            changes: RefCell::default(),
            room,
            sendings: Cell::new(0),
            signals: Vec::new(),
            writes: 0,
            has_misguessed: false,
            fault: RefCell::new(None),
        }
    }

    /// The time by the store's own clock.
    pub fn clock(&self) -> Result<Time> {
        self.leave_guessing()?;
        self.check(self.connection.clock())
    }

    /// How many records a table holds. This reads the whole of its index.
    pub fn count<R: Record>(&self) -> Result<u64> {
        self.send_changes()?;
        let (sql, mut count) = (sql::text(R::TABLE, &[], Verb::Count), 0);
        let mut read = |[text, ..]: [&str; 3]| count = text.parse().unwrap_or(0);
        self.check(self.connection.query(&sql, &[], &mut read))?;
        Ok(count)
    }

    /// Reads records that are about to be asked for, where that saves round trips.
    pub fn read_ahead(&self, lookups: impl IntoIterator<Item = Lookup>) -> Result<()> {
        if !self.connection.is_remote() {
            return Ok(());
        }
        // Making them may take reads.
        let lookups = Vec::from_iter(lookups);
        let loaded = self.view.borrow_mut().load(lookups);
        self.check(loaded)
    }

    pub(super) fn place(&self) -> Result<Option<String>> {
        self.send_changes()?;
        self.check(self.connection.place())
    }

    /// Replaces any earlier savepoint.
    pub(super) fn savepoint(&mut self) -> Savepoint {
        self.changes.get_mut().keep();
        Savepoint {
            sendings: self.sendings.get(),
            signals: self.signals.len(),
            writes: self.writes,
        }
    }

    /// Says whether it could, which it cannot once the store has some of the changes.
    pub(super) fn undo(&mut self, to: Savepoint) -> bool {
        if self.writes > to.writes && self.sendings.get() > to.sendings {
            return false;
        }
        self.changes.get_mut().undo();
        self.signals.truncate(to.signals);
        self.writes = to.writes;
        true
    }

    /// Runs `body` on guesses until they are right, or for `tries` runs and then on the truth.
    pub(super) fn guessing<T>(
        &mut self,
        tries: usize,
        mut body: impl FnMut(&mut Self) -> T,
    ) -> Result<T, Fault> {
        for _ in 0..tries {
            self.view.get_mut().start_guessing();
            let outcome = body(self);
            let (guesses, were_enough) = self.view.get_mut().stop_guessing();
            if self.view.get_mut().check(guesses)? && were_enough {
                return Ok(outcome);
            }
            (self.changes, self.signals, self.writes) = Default::default();
            self.has_misguessed = true;
            if !were_enough {
                break;
            }
        }
        Ok(body(self))
    }

    /// Runs `body` on guesses, and has the store commit if it finds them right. `None` if nothing
    /// was committed.
    pub(super) fn commit_on_guesses<T>(
        &mut self,
        body: impl FnOnce(&mut Self) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        self.view.get_mut().start_guessing();
        let (outcome, changes) = (body(self), self.changes.take());
        let (guesses, were_enough) = self.view.get_mut().stop_guessing();
        self.has_misguessed = outcome.is_none()
            || !were_enough
            || !self
                .connection
                .commit_if(&guesses, &changes, &self.signals)?;
        if self.has_misguessed {
            return Ok(None);
        }
        self.view.get_mut().take_in(changes);
        Ok(outcome)
    }

    pub(super) fn commit(&mut self) -> Result<(), Fault> {
        let changes = self.changes.take();
        self.connection.write_and_commit(&changes, &self.signals)?;
        self.view.get_mut().take_in(changes);
        Ok(())
    }

    pub(super) fn take_cache(&self) -> Option<Cache> {
        self.view.borrow_mut().cache.take()
    }

    fn leave_guessing(&self) -> Result<()> {
        match self.view.borrow_mut().leave_guessing() {
            true => Ok(()),
            false => Err(Error::Store(Text::new("the transaction must run again"))),
        }
    }

    fn send_changes(&self) -> Result<()> {
        self.leave_guessing()?;
        let (db, changes) = (self.connection, self.changes.take());
        if changes.made() == 0 {
            return Ok(());
        }
        self.sendings.update(|count| count + 1);
        self.check(match db.is_in_format_1() {
            true => mixed::write(db, &changes),
            false => db.write(&changes),
        })?;
        self.view.borrow_mut().take_in(changes);
        Ok(())
    }

    fn change<R: Record>(&mut self, key: String, row: Option<Row>) -> Result<()> {
        self.writes += 1;
        let (cache, changes) = (self.view.get_mut().cache.as_ref(), self.changes.get_mut());
        let stored = cache.and_then(|it| it.known(R::TABLE, &key)?.as_deref());
        changes.set::<R>(key, row, stored);
        match changes.made() > self.room {
            true => self.send_changes(),
            false => Ok(()),
        }
    }

    /// A span's rows, as the changes leave them.
    fn rows(&self, mut span: Span) -> Result<Vec<Found>> {
        let (changes, wanted) = (self.changes.borrow(), span.limit);
        let (mut changed, mut rows) = (changes.within(&span), Vec::new());
        // The row that has just been changed is often the first, and would cost another read.
        span.limit = wanted.saturating_add(usize::from(self.room > 0));
        while rows.len() < wanted {
            let stored = self.view.borrow_mut().span(&span, &changes);
            let stored = self.check(stored)?;
            let last = stored.last().filter(|_| stored.len() == span.limit);
            let next = last.map(|it| Range::past(&it.at));
            let is_unchanged = |it: &Found| changes.get(span.table, &it.key).is_none();
            rows.extend(stored.into_iter().filter(is_unchanged));
            let Some(next) = next else { break };
            span.start = next;
        }
        if !changed.is_empty() {
            rows.append(&mut changed);
            rows.sort_by(|a, b| a.at.cmp(&b.at));
        }
        rows.truncate(wanted);
        Ok(rows)
    }

    fn check<T>(&self, result: Result<T, Fault>) -> Result<T> {
        result.map_err(|fault| self.fault.borrow_mut().get_or_insert(fault).clone().into())
    }
}

impl Read for Tx<'_> {
    fn get<R: Record>(&self, key: &str) -> Result<Option<R>> {
        let changed = self.changes.borrow().get(R::TABLE, key).cloned();
        let row = changed.map_or_else(|| self.view.borrow_mut().row(R::TABLE, key), Ok);
        self.check(row)?.map(|row| row.record(key)).transpose()
    }

    fn scan_each<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, Result<R>)>> {
        let ((start, end), Range { index, limit, .. }) = (range.bounds(), range);
        let rows = self.rows(Span {
            table: R::TABLE,
            index,
            start,
            end,
            limit,
        })?;
        let decode = |Found { at, row, .. }| {
            let record = row.record(&at);
            (at, record)
        };
        Ok(rows.into_iter().map(decode).collect())
    }

    fn scan<R: Record>(&self, range: Range<'_>) -> Result<Vec<(String, R)>> {
        let rows = self.scan_each(range)?.into_iter();
        rows.map(|(at, record)| Ok((at, record?))).collect()
    }
}

impl Write for Tx<'_> {
    fn put<R: Record>(&mut self, record: &R) -> Result<()> {
        let key = record.key();
        let row = Row::of(&key, record)?;
        self.change::<R>(key, Some(row))
    }

    fn delete<R: Record>(&mut self, key: &str) -> Result<()> {
        self.change::<R>(key.to_owned(), None)
    }

    fn signal(&mut self, signal: Signal) {
        self.signals.push(signal);
    }
}
