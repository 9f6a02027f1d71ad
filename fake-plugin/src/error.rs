use std::{io, path::PathBuf};

/// Why the plugin could not start, or a control command failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("{0} is in use by another fake-csi-plugin; stop it or choose another path")]
    InUse(PathBuf),
    /// The command, script or argument is wrong. Nothing changed.
    #[error("{0}")]
    Refused(String),
    #[error("timed out waiting for {0}")]
    TimedOut(String),
}

impl Error {
    /// For `map_err`: names the file that an I/O error is about.
    pub(crate) fn at<E: Into<io::Error>>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Self {
        move |source| Self::Io {
            path: path.into(),
            source: source.into(),
        }
    }

    pub(crate) fn refused(reason: impl ToString) -> Self {
        Self::Refused(reason.to_string())
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        Self::internal(error.to_string())
    }
}
