//! PEM files and the set-up of rustls, for the API, the Mesos agent and the database.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio_rustls::{
    TlsConnector,
    rustls::{
        self, ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier,
        client::WantsClientCert,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

#[derive(Debug, thiserror::Error)]
#[error("cannot read {path}: {why}; give a PEM file")]
pub struct BadPem {
    path: PathBuf,
    pub why: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Pem(#[from] BadPem),
    #[error("cannot use the certificate {certificate} with the key {key}: {source}")]
    Identity {
        certificate: PathBuf,
        key: PathBuf,
        source: rustls::Error,
    },
    #[error("this system has no CA certificates; install some, or name a CA file")]
    NoAuthorities,
    #[error("cannot set up TLS: {0}")]
    Setup(#[from] rustls::Error),
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the client is built on it too"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

/// At least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, BadPem> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|error| bad_pem(path, error))?;
    if found.is_empty() {
        return Err(bad_pem(path, "it holds no certificate"));
    }
    Ok(found)
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, BadPem> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| bad_pem(path, error))
}

/// The certificate authorities in `file`, or else the system's. One that rustls cannot use is
/// skipped, since a system's list may hold some.
pub fn authorities(file: Option<&Path>) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match file {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if file.is_none() && roots.is_empty() {
        return Err(Error::NoAuthorities);
    }
    Ok(roots)
}

/// `trust` says which servers to accept. `identity` is our certificate and its key.
pub fn connector(
    trust: impl FnOnce(
        ConfigBuilder<ClientConfig, WantsVerifier>,
    ) -> ConfigBuilder<ClientConfig, WantsClientCert>,
    identity: Option<&(PathBuf, PathBuf)>,
) -> Result<TlsConnector, Error> {
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = trust(builder.with_safe_default_protocol_versions()?);
    let config = match identity {
        None => builder.with_no_client_auth(),
        Some((certificate, key)) => builder
            .with_client_auth_cert(certificates(certificate)?, private_key(key)?)
            .map_err(|source| Error::Identity {
                certificate: certificate.clone(),
                key: key.clone(),
                source,
            })?,
    };
    Ok(Arc::new(config).into())
}

fn bad_pem(path: &Path, why: impl Display) -> BadPem {
    BadPem {
        path: path.to_owned(),
        why: why.to_string(),
    }
}
