//! An agent behind TLS that asks for a client certificate.

use std::{net::SocketAddr, sync::Arc};

use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        server::WebPkiClientVerifier,
    },
};

use super::*;

/// Writes `NAME.pem`, a self-signed certificate for 127.0.0.1, and `NAME.key`.
fn certify(world: &World, openssl: &Path, name: &str) {
    let line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
         -keyout {name}.key -out {name}.pem"
    );
    let made = (world.spawn(world.command(openssl).args(line.split(' ')))).wait();
    assert!(made.status.success(), "{made}");
}

/// Passes connections on to `agent` until the runtime is dropped.
#[allow(deprecated, reason = "ring is the only provider that is built")]
fn proxy(runtime: &Runtime, world: &World, agent: SocketAddr) -> SocketAddr {
    let certificate = |name| CertificateDer::from_pem_file(world.path(name)).unwrap();
    let mut clients = RootCertStore::empty();
    clients.add(certificate("client.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(world.path("agent.key")).unwrap();
    let config = ServerConfig::builder()
        .with_client_cert_verifier(
            WebPkiClientVerifier::builder(clients.into())
                .build()
                .unwrap(),
        )
        .with_single_cert(vec![certificate("agent.pem")], key);
    let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    runtime.spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let accepting = acceptor.accept(socket);
            tokio::spawn(async move {
                let (mut outer, mut inner) = (accepting.await?, TcpStream::connect(agent).await?);
                tokio::io::copy_bidirectional(&mut outer, &mut inner).await
            });
        }
    });
    address
}

#[test]
fn only_a_trusted_agent_is_subscribed_to() {
    let Some(openssl) = Need::new("openssl", "openssl").meet() else {
        return;
    };
    let mut site = Site::prepared();
    let (world, runtime) = (site.sidecar.world().clone(), Runtime::new().unwrap());
    for name in ["agent", "client", "trusted"] {
        certify(&world, &openssl, name);
    }
    site.sidecar.configure(format!(
        "[mesos]
         agent = 'https://{}'
         ca_file = '../trusted.pem'
         cert_file = '../client.pem'
         key_file = '../client.key'",
        proxy(&runtime, &world, site.agent.address())
    ));
    site.sidecar.start();
    site.wait_detail(|it| it.contains("TLS") && it.contains("ca_file"));
    assert!(site.agent.providers().is_empty());

    std::fs::copy(world.path("agent.pem"), world.path("trusted.pem")).unwrap();
    site.create_disk("MOUNT");
    site.assert_settled();
}
