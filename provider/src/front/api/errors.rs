//! A refusal as a gRPC status, or as a message.

use std::{error::Error as _, sync::Arc};

use tonic::{
    Code, Status,
    metadata::{MetadataMap, MetadataValue},
};

use crate::{
    model::{Error, Reason, Refusal},
    proto::{self, CODE_KEY, EPOCH_KEY, RETRY_AFTER_KEY},
};

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        let (reason, said) = (refusal.reason, message(&refusal));
        let mut metadata = MetadataMap::new();
        metadata.insert(CODE_KEY, MetadataValue::from_static(reason.into()));
        for (key, number) in [
            (RETRY_AFTER_KEY, said.retry_after_ms),
            (EPOCH_KEY, said.current_epoch),
        ] {
            if let Some(number) = number {
                metadata.insert(key, number.into());
            }
        }
        let mut status = Self::with_metadata(code(reason), said.message, metadata);
        status.set_source(Arc::new(refusal));
        status
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        Refusal::from(error).into()
    }
}

/// For an answer in a stream, which has no status of its own.
pub fn message(
    Refusal {
        reason, message, ..
    }: &Refusal,
) -> proto::Refusal {
    let wait = reason.retry_after();
    proto::Refusal {
        code: <&str>::from(*reason).to_owned(),
        message: message.to_string(),
        retry_after_ms: wait.map(|it| u64::try_from(it.as_millis()).unwrap_or(u64::MAX)),
        current_epoch: match reason {
            Reason::StaleEpoch { current } => Some(*current),
            _ => None,
        },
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
