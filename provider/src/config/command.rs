//! How a supervised plugin is started.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use crate::model::Map;

#[derive(Clone, PartialEq, derive_more::Debug)]
// Arguments and the environment can hold credentials.
#[debug("Command({program:?}, ..)")]
pub struct Command {
    /// Absolute, or a bare name to look for on `PATH`.
    pub program: PathBuf,
    pub args: Vec<OsString>,
    pub env: Map,
    /// Where it runs, so that relative paths among its arguments start at the file too.
    pub dir: PathBuf,
}

impl Command {
    /// It names the running program even when an upgrade has replaced its file.
    pub(super) const THIS_PROGRAM: &str = "/proc/self/exe";

    pub(super) fn is_builtin(&self) -> bool {
        self.program == Path::new(Self::THIS_PROGRAM)
    }

    /// What `ps` shows.
    pub fn name(&self) -> &Path {
        match self.is_builtin() {
            true => Path::new("diskward"),
            false => &self.program,
        }
    }
}
