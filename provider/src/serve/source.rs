//! Where the configuration comes from, at the start and at a reload.

use std::{env, fs::DirBuilder, os::unix::fs::DirBuilderExt, path::PathBuf};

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
    Dev {
        socket: PathBuf,
    },
}

impl Source {
    pub(super) fn load(&self) -> Result<Config, Error> {
        match self {
            Self::File { path, socket } => Ok(config::load(path, socket.as_deref())?),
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
