//! A refusal as a gRPC status.

use tonic::{
    Code, Status,
    metadata::{MetadataMap, MetadataValue},
};

use crate::{
    model::{Reason, Refusal},
    proto::{CODE_KEY, EPOCH_KEY, RETRY_AFTER_KEY},
};

pub fn status(Refusal { reason, message }: &Refusal) -> Status {
    let mut metadata = MetadataMap::new();
    metadata.insert(CODE_KEY, MetadataValue::from_static(reason.into()));
    if let Some(wait) = reason.retry_after() {
        metadata.insert(
            RETRY_AFTER_KEY,
            u64::try_from(wait.as_millis()).unwrap_or(u64::MAX).into(),
        );
    }
    if let Reason::StaleEpoch { current } = reason {
        metadata.insert(EPOCH_KEY, (*current).into());
    }
    Status::with_metadata(code(*reason), message.as_str(), metadata)
}

pub fn is(status: &Status, reason: Reason) -> bool {
    (status.metadata().get(CODE_KEY)).is_some_and(|code| code == <&str>::from(reason))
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
