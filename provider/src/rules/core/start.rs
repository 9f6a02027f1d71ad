//! What each kind of request tells `accept`.

use super::{env::Env, job::Job, lookup, operations::Ending};
use crate::model::{
    Asset, AssetKind, AssetName, AssetState, Caller, Operation, OperationKey, Read, Reason,
    Request, Result, SequenceStep, refuse,
};

/// What a rule works with while it accepts a request.
pub struct Admission<'a, T> {
    pub tx: &'a mut T,
    pub env: &'a Env<'a>,
    pub caller: &'a Caller,
    pub operation: &'a mut Operation,
}

impl<T: Read> Admission<'_, T> {
    /// The disk or snapshot that the request is about, if the caller may touch it.
    pub fn subject(&mut self, kind: AssetKind, name: &AssetName) -> Result<Asset> {
        let asset = lookup::owned(self.tx, self.caller, kind, name)?;
        // A draft whose delete is stuck can still be forgotten.
        let passes = self
            .operation
            .request
            .as_ref()
            .is_some_and(Request::passes_reservations);
        if !passes && asset.state != AssetState::Destroying {
            lookup::check_unreserved(&asset, self.operation)?;
        }
        bind(self.operation, &asset);
        if kind == AssetKind::Snapshot {
            self.operation.source_disk = lookup::source(self.tx, &asset).map(|it| it.name);
        }
        Ok(asset)
    }

    pub fn disk(&mut self, name: &AssetName) -> Result<Asset> {
        self.subject(AssetKind::Disk, name)
    }

    /// One that is to get another name or volume, which its framework would not expect.
    pub fn own_subject(&mut self, kind: AssetKind, name: &AssetName) -> Result<Asset> {
        let asset = self.subject(kind, name)?;
        if let Some(owner) = asset
            .framework()
            .filter(|it| Some(*it) != self.caller.framework())
        {
            refuse!(
                Reason::Forbidden,
                "{} belongs to framework {owner}, which knows it by its name and id; only that framework may change them, with --framework and --epoch",
                asset.at
            );
        }
        Ok(asset)
    }
}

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
    /// Other operations, which are run in order. It ends when they have, or have been undone.
    Steps(Vec<SequenceStep>),
    /// It calls no plugin, and ends when whoever does the work says so.
    Outside,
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
    operation.asset = Some(asset.as_known());
    operation.site = Some(asset.site.clone());
    operation.backend_id = asset.backend_id.clone();
}
