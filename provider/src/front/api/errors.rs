//! A refusal as a gRPC status.

use std::{error::Error as _, sync::Arc};

use tonic::{
    Code, Status,
    metadata::{MetadataMap, MetadataValue},
};

use crate::{
    model::{Error, Reason, Refusal},
    proto::{CODE_KEY, EPOCH_KEY, RETRY_AFTER_KEY},
};

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let reason = refusal.reason;
        let mut metadata = MetadataMap::new();
        metadata.insert(CODE_KEY, MetadataValue::from_static(reason.into()));
        if let Some(wait) = reason.retry_after() {
            let millis = u64::try_from(wait.as_millis()).unwrap_or(u64::MAX);
            metadata.insert(RETRY_AFTER_KEY, millis.into());
        }
        if let Reason::StaleEpoch { current } = reason {
            metadata.insert(EPOCH_KEY, current.into());
        }
        let mut status = Self::with_metadata(code(reason), refusal.message.as_str(), metadata);
        status.set_source(Arc::new(refusal));
        status
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Refusal::from(error).into()
    }
}

/// The refusal that a response was made from, if any.
pub fn refusal_in<B>(response: &hyper::Response<B>) -> Option<&Refusal> {
    let status = response.extensions().get::<Status>()?;
    status.source()?.downcast_ref()
}

fn code(reason: Reason) -> Code {
    match reason {
        Reason::InvalidArgument => Code::InvalidArgument,
        Reason::NotFound => Code::NotFound,
        Reason::NameTaken | Reason::IdTaken | Reason::VolumeTaken => Code::AlreadyExists,
        Reason::VolumeMismatch
        | Reason::WrongState
        | Reason::Protected
        | Reason::Held
        | Reason::InUse
        | Reason::Unsupported
        | Reason::TooLate
        | Reason::Dropped
        | Reason::StaleEpoch { .. }
        | Reason::Retired => Code::FailedPrecondition,
        Reason::Backlog => Code::ResourceExhausted,
        Reason::Forbidden => Code::PermissionDenied,
        Reason::Busy
        | Reason::Starting
        | Reason::ShuttingDown
        | Reason::Overloaded
        | Reason::LedgerUnavailable => Code::Unavailable,
    }
}
