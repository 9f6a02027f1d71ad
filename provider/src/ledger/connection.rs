//! What a connection to a database must provide.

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

    /// Every query selects two text columns.
    fn query(
        &self,
        sql: &str,
        parameters: &[&str],
        row: &mut dyn FnMut(&str, &str),
    ) -> Result<(), Fault>;
}

/// A statement failed, and its transaction cannot go on.
#[derive(Clone, Debug)]
pub struct Fault {
    pub message: Text,
    /// It lost a race with another transaction, and can simply be run again.
    pub is_conflict: bool,
}

impl Fault {
    pub fn new(message: impl AsRef<str>) -> Self {
        Self {
            message: Text::new(message),
            is_conflict: false,
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Store(fault.message)
    }
}
