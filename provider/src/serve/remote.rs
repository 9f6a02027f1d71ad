//! Opening the listener for remote callers.

use std::sync::Arc;

use tokio::net::TcpListener;

use super::Error;
use crate::{config::Remote, front::api::Tls};

pub async fn bind(remote: &Remote) -> Result<(TcpListener, Arc<Tls>), Error> {
    let tls = Tls::load(remote)?;
    let failed = |source| Error::Listen {
        address: format!("{} (remote.listen)", remote.listen),
        source,
    };
    let listener = TcpListener::bind(remote.listen).await.map_err(failed)?;
    tracing::info!(address = %listener.local_addr().map_err(failed)?, "serving remote callers");
    Ok((listener, Arc::new(tls)))
}
