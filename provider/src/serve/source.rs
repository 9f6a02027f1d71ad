//! Where the configuration comes from, at the start and on SIGHUP.

use std::{env, path::PathBuf, sync::Arc};

use super::Error;
use crate::{
    config::{self, Config},
    engine::Engine,
};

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
            Self::File { path, socket } => Ok(config::load_with_socket(path, socket.as_deref())?),
            Self::Dev { socket } => Ok(Config::dev(
                DEV_STATE_DIR.into(),
                socket.clone(),
                fake_plugin()?,
            )?),
        }
    }

    /// A file is taken whole or not at all.
    pub(super) async fn reload(&self, engine: &Arc<Engine>) {
        let new = match self.load() {
            Ok(new) => new,
            Err(error) => return tracing::error!("keeping the old configuration: {error}"),
        };
        if let Some(key) = engine.config().needs_restart_for(&new) {
            return tracing::error!(
                "keeping the old configuration: a change of {key} takes a restart"
            );
        }
        engine.reload(new).await;
        tracing::info!("reloaded the configuration");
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
