//! What a database must provide.

use std::path::Path;

use super::Tx;
use crate::model::{Error, Reason, Result, Signal, Text, refuse};

pub trait Store: Send + Sync {
    /// Where the records are, for people. Holds no password.
    fn location(&self) -> String;

    /// Whether other processes write to it too.
    fn is_shared(&self) -> bool;

    /// Blocks, as every method of a connection does.
    fn connect(&self, access: Access) -> Result<Box<dyn Connection>, Fault>;

    /// Copies the ledger to a new file, lets `prepare` change the copy, and returns its size.
    fn back_up(&self, _to: &Path, _prepare: &dyn Fn(&mut Tx<'_>) -> Result<()>) -> Result<u64> {
        refuse!(
            Reason::Unsupported,
            "{} is backed up with its own tools",
            self.location()
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Each transaction sees one snapshot.
    Read,
    /// Transactions are serializable, and durable when `commit` returns.
    Write,
}

/// Statements number their parameters `$1`, `$2`, ... in the order of first use.
pub trait Connection: Send {
    fn begin(&self) -> Result<(), Fault>;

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

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        Self::Store(fault.message)
    }
}
