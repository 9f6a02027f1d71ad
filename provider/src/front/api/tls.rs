//! The sidecar's side of mutual TLS.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use tokio_rustls::{
    TlsAcceptor,
    rustls::{RootCertStore, ServerConfig, server::WebPkiClientVerifier},
};

use crate::{
    config::Remote,
    support::{
        sync::lock,
        tls::{self, BadPem},
    },
};

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use {path} as remote.{key}: {why}; give readable PEM files, and the key that matches the certificate"
)]
pub struct Error {
    key: &'static str,
    path: PathBuf,
    why: String,
}

/// The certificates in use, which can be replaced while connections stay.
pub struct Tls {
    files: Remote,
    config: Mutex<Arc<ServerConfig>>,
}

impl Tls {
    pub fn load(files: &Remote) -> Result<Self, Error> {
        Ok(Self {
            config: Mutex::new(read(files)?),
            files: files.clone(),
        })
    }

    pub fn reload(&self) -> Result<(), Error> {
        *lock(&self.config) = read(&self.files)?;
        Ok(())
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        lock(&self.config).clone().into()
    }
}

fn read(files: &Remote) -> Result<Arc<ServerConfig>, Error> {
    let provider = tls::provider();
    let mut roots = RootCertStore::empty();
    for authority in pem("client_ca_file", &files.client_ca_file, tls::certificates)? {
        (roots.add(authority)).map_err(bad_file("client_ca_file", &files.client_ca_file))?;
    }
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .build()
        .map_err(bad_file("client_ca_file", &files.client_ca_file))?;
    let chain = pem("cert_file", &files.cert_file, tls::certificates)?;
    let key = pem("key_file", &files.key_file, tls::private_key)?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            (builder.with_client_cert_verifier(clients)).with_single_cert(chain, key)
        })
        .map_err(bad_file("key_file", &files.key_file))?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config))
}

fn pem<T>(
    key: &'static str,
    path: &Path,
    read: fn(&Path) -> Result<T, BadPem>,
) -> Result<T, Error> {
    read(path).map_err(|bad| bad_file(key, path)(bad.why))
}

fn bad_file<E: Display>(key: &'static str, path: &Path) -> impl FnOnce(E) -> Error {
    move |why| Error {
        key,
        path: path.to_owned(),
        why: why.to_string(),
    }
}
