//! What can go wrong with a call, split by what the caller should do.

use std::{error::Error as _, iter, time::Duration};

use tonic::{Code, Status};

use crate::{
    proto::{CODE_KEY, EPOCH_KEY, RETRY_AFTER_KEY, Refusal},
    support::text::Text,
};

const INVALID_ARGUMENT: &str = "invalid_argument";

/// Why a call has no result. Every text in it is one line that is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The sidecar said no. Sending the same request again will not help.
    #[error("{message}")]
    #[non_exhaustive]
    Refused {
        /// A stable word, such as `name_taken`.
        code: String,
        message: String,
        /// With `stale_epoch`: the epoch of the leader that replaced the caller.
        current_epoch: Option<u64>,
    },
    /// The sidecar cannot take the request at present, but may later.
    #[error("the sidecar says not now ({code}): {message}")]
    #[non_exhaustive]
    NotNow {
        /// A stable word, such as `starting`.
        code: String,
        message: String,
        retry_after: Duration,
    },
    /// There is no connection, or it broke or fell silent.
    #[error("cannot reach the sidecar at {address}: {cause}")]
    #[non_exhaustive]
    Unreachable { address: String, cause: String },
    /// A submission may have been accepted. Submit it again under `id`, never under a new one.
    #[error("operation {id} may or may not have been accepted: {last}")]
    #[non_exhaustive]
    Unconfirmed { id: String, last: Box<Error> },
    /// The answer is not one that this API defines.
    #[error("unexpected answer; check that this is a diskward sidecar, and its version: {0}")]
    Protocol(String),
    /// The address or the certificates cannot be used.
    #[error("{0}")]
    Setup(String),
}

impl Error {
    /// A stable word for the cause: the sidecar's own, where it gave one.
    pub fn code(&self) -> &str {
        match self {
            Self::Refused { code, .. } | Self::NotNow { code, .. } => code,
            Self::Unreachable { .. } => "unreachable",
            Self::Unconfirmed { .. } => "unconfirmed",
            Self::Protocol(_) => "protocol",
            Self::Setup(_) => INVALID_ARGUMENT,
        }
    }

    /// Whether the same request may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::NotNow { .. } | Self::Unreachable { .. } | Self::Unconfirmed { .. } => true,
            Self::Refused { .. } | Self::Protocol(_) | Self::Setup(_) => false,
        }
    }

    pub(super) fn from_status(status: &Status, address: &str) -> Self {
        let entry = |key: &str| status.metadata().get(key)?.to_str().ok();
        let number = |key: &str| entry(key)?.parse::<u64>().ok();
        let message = Text::new(status.message()).to_string();
        match entry(CODE_KEY) {
            Some(code) => Self::from_refusal(Refusal {
                code: code.to_owned(),
                message: status.message().to_owned(),
                retry_after_ms: number(RETRY_AFTER_KEY),
                current_epoch: number(EPOCH_KEY),
            }),
            // A status with a source was made by the transport, whatever its code.
            None => match status.source() {
                Some(source) => Self::unreachable(address, root_cause(source)),
                None if matches!(status.code(), Code::Unavailable | Code::Cancelled) => {
                    Self::unreachable(address, message)
                }
                // The gRPC library's own refusal, which names the limit.
                None if status.code() == Code::OutOfRange => Self::Refused {
                    code: INVALID_ARGUMENT.to_owned(),
                    message: format!("the message is too large: {message}"),
                    current_epoch: None,
                },
                None => Self::Protocol(format!("{:?}: {message}", status.code())),
            },
        }
    }

    pub(super) fn from_refusal(refusal: Refusal) -> Self {
        let [code, message] = [refusal.code, refusal.message].map(|it| Text::new(it).to_string());
        match refusal.retry_after_ms.map(Duration::from_millis) {
            Some(retry_after) => Self::NotNow {
                code,
                message,
                retry_after,
            },
            None => Self::Refused {
                code,
                message,
                current_epoch: refusal.current_epoch,
            },
        }
    }

    pub(super) fn unreachable(address: &str, cause: impl AsRef<str>) -> Self {
        Self::Unreachable {
            address: address.to_owned(),
            cause: Text::new(cause).to_string(),
        }
    }
}

/// The outer layers of a transport error say only "transport error".
pub(super) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = iter::successors(Some(error), |error| (*error).source());
    chain.last().unwrap_or(error).to_string()
}
