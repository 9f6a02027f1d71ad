//! Errors, split by what the caller must do about them.

use std::time::Duration;

use strum::{Display, EnumIter, IntoStaticStr};

use super::Text;

/// Why a request was refused. The snake-case word is stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    InvalidArgument,
    NotFound,
    /// The name belongs to something made by a different request.
    NameTaken,
    /// The operation id belongs to a different request.
    IdTaken,
    /// A record, or a delete under way, holds the volume id.
    VolumeTaken,
    /// The disk holds another volume than the caller said.
    VolumeMismatch,
    /// The disk or snapshot is not in a state that allows it.
    WrongState,
    Protected,
    Held,
    /// Unfinished work depends on it.
    InUse,
    /// The plugin does not advertise a capability that is needed.
    Unsupported,
    /// The operation has ended, or may already have taken effect.
    TooLate,
    /// The operation id was written off.
    Dropped,
    StaleEpoch {
        current: u64,
    },
    Retired,
    /// The framework has too many unacknowledged updates.
    Backlog,
    Forbidden,
    /// A call that the request would race is under way.
    Busy,
    Starting,
    ShuttingDown,
    Overloaded,
    LedgerUnavailable,
}

impl Reason {
    pub fn because(self, message: impl AsRef<str>) -> Refusal {
        Refusal {
            reason: self,
            message: Text::new(message),
        }
    }

    /// For a "not now": when the same request is worth sending again.
    pub fn retry_after(self) -> Option<Duration> {
        match self {
            Self::Starting | Self::Busy => Some(Duration::from_millis(100)),
            Self::ShuttingDown | Self::Overloaded | Self::LedgerUnavailable => {
                Some(Duration::from_secs(1))
            }
            _ => None,
        }
    }
}

/// A request that was not carried out, with the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    pub message: Text,
}

/// Why a transaction did not commit.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The rules said no. Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// This process no longer speaks for its member. Stop; do not retry.
    #[error("this member lost its lease, and others have taken over its work")]
    Fenced,
    /// The store failed, perhaps only for now.
    #[error("{0}")]
    Store(Text),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal,
            Error::Fenced | Error::Store(_) => {
                Reason::LedgerUnavailable.because(format!("the ledger is unavailable: {error}"))
            }
        }
    }
}

/// Returns early with a refusal.
macro_rules! refuse {
    ($reason:expr, $($message:tt)+) => {
        return Err($reason.because(format!($($message)+)).into())
    };
}
pub(crate) use refuse;

impl Error {
    /// Adds what to do about it, if it is a refusal.
    pub fn advise(self, advice: impl std::fmt::Display) -> Self {
        match self {
            Self::Refused(refusal) => refusal
                .reason
                .because(format!("{refusal}; {advice}"))
                .into(),
            other => other,
        }
    }
}
