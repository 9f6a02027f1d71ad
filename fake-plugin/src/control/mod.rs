//! The control interface: one JSON command and one JSON answer for each
//! connection to `control.sock` in the state directory.

mod client;
mod meddle;
mod server;

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

pub use self::client::Control;
pub(crate) use self::server::serve;
use crate::{Access, Error, script::ScriptFile};

pub(crate) const SOCKET: &str = "control.sock";

/// The control socket by way of an open descriptor, because a state directory's
/// path may be longer than a socket's can be.
pub(crate) struct SocketPath {
    pub path: PathBuf,
    _dir: File,
}

impl SocketPath {
    pub fn new(dir: &Path) -> Result<Self, Error> {
        let dir = File::open(dir).map_err(Error::at(dir))?;
        let path = format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()).into();
        Ok(Self { path, _dir: dir })
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Command {
    State,
    Count,
    Settings,
    Faults,
    Held,
    Load(ScriptFile),
    ClearFaults,
    Reset,
    Release(String),
    ReleaseOne(String),
    CreateVolume {
        name: String,
        bytes: i64,
        access: Access,
    },
    CreateSnapshot {
        name: String,
        volume_id: String,
    },
    Seed {
        prefix: String,
        count: u64,
        bytes: i64,
    },
    Remove(String),
    Restore(String),
    Resize {
        id: String,
        bytes: i64,
    },
    Reboot {
        node: Option<String>,
        detach: bool,
    },
    LoseMounts {
        id: String,
        node: Option<String>,
    },
    Detach {
        id: String,
        node: Option<String>,
    },
    RenameNode {
        old: String,
        new: String,
    },
}

impl Command {
    fn only_reads(&self) -> bool {
        matches!(
            self,
            Self::State | Self::Count | Self::Settings | Self::Faults | Self::Held
        )
    }
}
