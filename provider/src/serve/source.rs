//! Where the configuration comes from, at the start and at a reload.

use std::{env, fs::DirBuilder, io::ErrorKind, os::unix::fs::DirBuilderExt, path::PathBuf};

use rustix::process::geteuid;

use super::Error;
use crate::config::{self, Config};

const DEV_STATE_DIR: &str = ".diskward";
const FAKE_PLUGIN: &str = "fake-csi-plugin";

pub enum Source {
    /// `socket` is used in place of the file's.
    File {
        path: PathBuf,
        socket: Option<PathBuf>,
    },
    /// There was no file at the start. A reload looks again.
    Packaged {
        socket: Option<PathBuf>,
    },
    Dev {
        socket: PathBuf,
    },
}

impl Source {
    /// The usual file, or else what the package would have put in it.
    pub fn usual(socket: Option<PathBuf>) -> Self {
        let path = PathBuf::from(config::DEFAULT_FILE);
        match path.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::Packaged { socket },
            _ => Self::File { path, socket },
        }
    }

    pub(super) fn load(&self) -> Result<Config, Error> {
        match self {
            Self::File { path, socket } => Ok(config::load(path, socket.as_deref())?),
            Self::Packaged { socket } => match Self::usual(socket.clone()) {
                file @ Self::File { .. } => file.load(),
                _ if !geteuid().is_root() => Err(Error::NotRoot),
                _ => Ok(config::packaged(socket.as_deref())?),
            },
            Self::Dev { socket } => Ok(Config::dev(
                DEV_STATE_DIR.into(),
                socket.clone(),
                fake_plugin()?,
            )?),
        }
    }

    /// The fake plugin would leave its directory open. If this fails, so does the plugin, which says why.
    pub(super) fn prepare(&self, config: &Config) {
        if let Self::Dev { .. } = self {
            let dir = config.state_dir.join(config::DEV_PLUGIN_DIR);
            let _ = DirBuilder::new().mode(0o700).create(dir);
        }
    }
}

fn fake_plugin() -> Result<PathBuf, Error> {
    let beside = env::current_exe()
        .ok()
        .map(|exe| exe.with_file_name(FAKE_PLUGIN));
    let path = env::var_os("PATH").unwrap_or_default();
    let on_path = env::split_paths(&path).map(|dir| dir.join(FAKE_PLUGIN));
    beside
        .into_iter()
        .chain(on_path)
        .find(|program| program.is_file())
        .ok_or(Error::NoFakePlugin)
}
