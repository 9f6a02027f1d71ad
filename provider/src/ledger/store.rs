//! What a database must provide.

use std::path::Path;

use tokio::sync::mpsc;

use super::{
    SignalBatch, Tx,
    connection::{Access, Connection, Fault},
    migrate::Progress,
};
use crate::model::{Result, Text};

pub trait Store: Send + Sync {
    /// Where the records are, for people. Holds no password.
    fn location(&self) -> String;

    /// The most writes that should share one commit.
    fn batch_limit(&self) -> usize;

    /// Passes on the signals of other processes, if any can write to it.
    fn listen(&self, _sender: mpsc::UnboundedSender<SignalBatch>) {}

    /// Blocks, as every method of a connection does.
    fn connect(&self, access: Access) -> Result<Box<dyn Connection>, Fault>;

    /// The corruption that any connection has met. Other records may still be in use.
    fn damage(&self) -> Option<Text> {
        None
    }

    /// Takes a ledger that is in use to the newest format, if every member can read that and no
    /// other is doing so. Blocks.
    fn migrate(&self, _: Progress<'_>) -> Result<()> {
        Ok(())
    }

    /// Copies the ledger to a new file, lets `prepare` change the copy, and returns its size.
    fn back_up(&self, to: &Path, prepare: &dyn Fn(&mut Tx<'_>) -> Result<()>) -> Result<u64>;
}
