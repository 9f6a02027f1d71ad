//! What each kind of request tells `accept`.

use super::{job::Job, operations::Ending};
use crate::model::{Asset, Operation, OperationKey};

/// What a request comes to.
pub enum Start {
    /// New work, which the operation waits for.
    Work(Box<Job>),
    /// Work that was already under way, which the operation now waits for.
    Follow(Box<Job>),
    /// It is done in this transaction.
    Done(Ending),
    /// An earlier operation asked for the same.
    Join(OperationKey),
}

impl Start {
    pub fn finished(message: impl AsRef<str>) -> Self {
        Self::Done(Ending::finished(message))
    }
}

impl From<Job> for Start {
    fn from(job: Job) -> Self {
        Self::Work(Box::new(job))
    }
}

/// Ties an operation to a record, and not to its name.
pub fn bind(operation: &mut Operation, asset: &Asset) {
    operation.asset = Some(asset.at.clone());
    operation.site = Some(asset.site.clone());
    operation.backend_id = asset.backend_id.clone();
}
