//! What a call fails with.

use std::io::{self, ErrorKind};

use tonic::{Code, Status};

/// Not a `Status`, whose own conversion would make any missing file a missing volume.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct Error(pub Code, pub String);

pub type Result<T, E = Error> = std::result::Result<T, E>;

macro_rules! fail {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::local::error::Error(tonic::Code::$code, format!($($message)+)).into())
    };
}
pub(super) use fail;

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Code::ResourceExhausted,
            ErrorKind::FileTooLarge => Code::OutOfRange,
            ErrorKind::Unsupported | ErrorKind::ResourceBusy => Code::FailedPrecondition,
            _ => Code::Internal,
        };
        Self(code, error.to_string())
    }
}

impl From<Error> for Status {
    fn from(Error(code, message): Error) -> Self {
        Self::new(code, message)
    }
}

/// For `map_err`: says what could not be done, and to which path.
pub fn cannot(verb: &str, path: &std::path::Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let why = format!("cannot {verb} {}: {error}", path.display());
        io::Error::new(error.kind(), why)
    }
}
