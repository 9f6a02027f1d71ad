//! The `[remote]` table. Every key is required, so there is no way to listen without mutual TLS.

use std::{net::SocketAddr, path::PathBuf};

use super::{Error, file::Value, listen_address};

pub(super) const KEYS: &[&str] = &["listen", "certificate", "key", "client_ca"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub listen: SocketAddr,
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: PathBuf,
}

pub(super) fn read(value: &Value<'_>) -> Result<Remote, Error> {
    let table = value.table(KEYS)?;
    let missing = |key| {
        value.error(format!(
            "{key} is missing; remote access is by mutual TLS only, so give all of {}",
            KEYS.join(", ")
        ))
    };
    let path = |key| table.get(key, Value::path)?.ok_or_else(|| missing(key));
    let listen = table.get("listen", listen_address)?;
    Ok(Remote {
        listen: listen.ok_or_else(|| missing("listen"))?,
        certificate: path("certificate")?,
        key: path("key")?,
        client_ca: path("client_ca")?,
    })
}
