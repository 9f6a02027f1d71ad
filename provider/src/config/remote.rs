//! The `[remote]` table. Every key is required, so there is no way to listen without mutual TLS.

use std::{net::SocketAddr, path::PathBuf};

use super::{Error, Value};

pub(super) const KEYS: &[&str] = &["listen", "cert_file", "key_file", "client_ca_file"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remote {
    pub listen: SocketAddr,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    pub client_ca_file: PathBuf,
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
    let listen = table.get("listen", Value::address)?;
    Ok(Remote {
        listen: listen.ok_or_else(|| missing("listen"))?,
        cert_file: path("cert_file")?,
        key_file: path("key_file")?,
        client_ca_file: path("client_ca_file")?,
    })
}
