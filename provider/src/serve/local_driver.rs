//! Running the built-in driver, as a process of its own.

use std::{io, path::Path};

use super::{Error, listen::Socket, signals::Signals};
use crate::local::{Driver, Settings};

/// A stop waits for no call, since the driver may be killed at any moment. Mounts stay.
pub async fn local_driver(settings: &Settings, endpoint: &Path) -> Result<(), Error> {
    let mut signals = Signals::listen().map_err(Error::Signals)?;
    let driver = Driver::open(settings).map_err(Error::LocalDriver)?;
    let (_socket, listener) = Socket::bind(endpoint, None)?;
    tracing::info!(directory = %settings.directory.display(), "the local driver is ready");
    tokio::select! {
        ended = driver.serve(listener) => ended.map_err(|it| Error::LocalDriver(io::Error::other(it))),
        () = signals.stop.recv() => Ok(()),
    }
}
