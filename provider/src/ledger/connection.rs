//! What a connection to a database must provide.

use super::{
    changes::Changes,
    row::{Found, Guess, Lookup},
    sql,
};
use crate::model::{Error, Result, Signal, Text, Time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Each transaction sees one snapshot.
    Read,
    /// Transactions are serializable, and durable when `commit` returns.
    Write,
    /// As `Write`, but it never waits for its turn, and gives up sooner.
    Lease,
}

/// Statements number their parameters `$1`, `$2`, ... in the order of first use.
pub trait Connection: Send {
    /// Fails if what this connection uses is no longer what the next start would open.
    fn check(&self) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether a reader may be kept for another transaction.
    fn is_reusable(&self) -> bool {
        self.check().is_ok()
    }

    /// Where the ledger's origin is stored, in words that a restored dump would not repeat.
    fn place(&self) -> Result<Option<String>, Fault> {
        Ok(None)
    }

    fn begin(&self) -> Result<(), Fault>;

    /// Begins a transaction that has lost a race, so that it should not lose another.
    fn begin_again(&self) -> Result<(), Fault> {
        self.begin()
    }

    /// Whether the transaction that has begun sees a cluster's ledger that has yet to be migrated.
    fn is_in_format_1(&self) -> bool {
        false
    }

    /// Whether it pays to read many rows together, which [`Self::find_all`] then can.
    fn is_remote(&self) -> bool {
        false
    }

    /// A number that stays the same until another connection commits, if the store has one.
    fn version(&self) -> Result<Option<i64>, Fault> {
        Ok(None)
    }

    /// The time by the store's own clock.
    fn clock(&self) -> Result<Time, Fault>;

    /// A shared store also passes the signals to the other members.
    fn commit(&self, signals: &[Signal]) -> Result<(), Fault>;

    fn rollback(&self) -> Result<(), Fault>;

    fn execute(&self, sql: &str, parameters: &[Option<&str>]) -> Result<(), Fault>;

    fn write(&self, changes: &Changes) -> Result<(), Fault> {
        changes.one_by_one(|table, verb, parameters| {
            self.execute(&sql::text(table.name, table.indexes, verb), parameters)
        })
    }

    fn write_and_commit(&self, changes: &Changes, signals: &[Signal]) -> Result<(), Fault> {
        let kind = FaultKind::Batched;
        self.write(changes)
            .map_err(|fault| Fault { kind, ..fault })?;
        self.commit(signals)
    }

    /// Whether others are likely to wait for this transaction, so that [`Self::commit_if`] pays.
    fn holds_up_others(&self) -> bool {
        false
    }

    /// All of a transaction in one round trip. Says whether the guesses were right; if not, it has
    /// changed nothing.
    fn commit_if(&self, _: &[Guess], _: &Changes, _: &[Signal]) -> Result<bool, Fault> {
        Ok(false)
    }

    fn find(&self, lookup: &Lookup) -> Result<Vec<Found>, Fault> {
        let ((verb, parameters), mut rows) = (sql::of(lookup), Vec::new());
        let sql = sql::text(lookup.table(), &[], verb);
        self.query(&sql, &parameters, &mut |row| rows.push(Found::new(row)))?;
        Ok(rows)
    }

    fn find_all(&self, lookups: &[&Lookup]) -> Result<Vec<Vec<Found>>, Fault> {
        lookups.iter().map(|it| self.find(it)).collect()
    }

    /// A query selects up to three text columns. Any that it lacks is empty.
    fn query(
        &self,
        sql: &str,
        parameters: &[&str],
        row: &mut dyn FnMut([&str; 3]),
    ) -> Result<(), Fault>;
}

/// A statement failed, and its transaction cannot go on.
#[derive(Clone, Debug)]
pub struct Fault {
    pub message: Text,
    pub kind: FaultKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// It lost a race with another transaction, and can simply be run again.
    Conflict,
    /// It failed among the reads or the changes of many jobs, and nothing was committed.
    Batched,
    Other,
}

impl Fault {
    pub fn new(message: impl AsRef<str>) -> Self {
        Self {
            message: Text::new(message),
            kind: FaultKind::Other,
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Store(fault.message)
    }
}
