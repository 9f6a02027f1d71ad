//! Accepting TCP connections. Each handshake is a task of its own, bounded in time and in
//! number, so a peer that stalls keeps nobody else out.

use std::{collections::VecDeque, io, net::SocketAddr, sync::Arc, time::Duration};

use hyper::http::Extensions;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::AbortHandle,
    time::{Instant, sleep, timeout_at},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::TlsConnectInfo;

use super::{ACCEPT_PAUSE, Tls, access::Role, identity::Identity};
use crate::front::gate::{Budget, Gate, Guarded, Peer};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const MAX_HANDSHAKES: usize = 128;

type Secured = TlsStream<Guarded<TcpStream>>;
type Connection = io::Result<Secured>;

/// The connections whose certificates were accepted. Listening ends when this is dropped.
pub fn incoming(
    listener: TcpListener,
    tls: Arc<Tls>,
    budget: Arc<Budget>,
) -> ReceiverStream<Connection> {
    let (server, connections) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            () = accept(&listener, &tls, &budget, &server) => {}
            () = server.closed() => {}
        }
    });
    ReceiverStream::new(connections)
}

/// A request's connection, and what its certificate names.
pub fn identify(request: &Extensions) -> Option<(Peer, Role, Identity)> {
    let connection = request.get::<TlsConnectInfo<Peer>>()?;
    let chain = connection.peer_certs().unwrap_or_default();
    let role = (chain.first())
        .and_then(|leaf| webpki::EndEntityCert::try_from(leaf).ok())
        .map_or(Role::Nobody, |leaf| Role::named_by(leaf.valid_uri_names()));
    Some((connection.get_ref().clone(), role, Identity::Remote(chain)))
}

async fn accept(
    listener: &TcpListener,
    tls: &Tls,
    budget: &Arc<Budget>,
    server: &mpsc::Sender<Connection>,
) {
    let gate = budget.gate();
    let mut handshakes: VecDeque<(AbortHandle, SocketAddr)> = VecDeque::new();
    loop {
        let (stream, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                gate.refused_connection("accept_failed", None, error);
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let _ = stream.set_nodelay(true);
        let Some(stream) = budget.admit(stream).await else {
            continue;
        };
        handshakes.retain(|(task, _)| !task.is_finished());
        // Drop the oldest: refusing the newest would let idle connections keep others out.
        if handshakes.len() == MAX_HANDSHAKES
            && let Some((oldest, peer)) = handshakes.pop_front()
        {
            oldest.abort();
            let why = format!("{MAX_HANDSHAKES} newer handshakes have begun");
            gate.refused_connection("too_many_handshakes", Some(peer), why);
        }
        let (acceptor, gate, server) = (tls.acceptor(), gate.clone(), server.clone());
        let task = tokio::spawn(async move {
            if let Some(stream) = handshake(acceptor, stream, peer, &gate).await {
                let _ = server.send(Ok(stream)).await;
            }
        });
        handshakes.push_back((task.abort_handle(), peer));
    }
}

async fn handshake(
    acceptor: TlsAcceptor,
    stream: Guarded<TcpStream>,
    peer: SocketAddr,
    gate: &Gate,
) -> Option<Secured> {
    let deadline = Instant::now() + HANDSHAKE_TIME;
    match timeout_at(deadline, acceptor.accept(stream).into_fallible()).await {
        Ok(Ok(stream)) => return Some(stream),
        Ok(Err((error, mut stream))) => {
            gate.refused_connection("handshake_failed", Some(peer), error);
            // Closing with data unread resets the connection, and the peer loses the alert.
            let _ = stream.shutdown().await;
            let _ = timeout_at(
                deadline,
                tokio::io::copy(&mut stream, &mut tokio::io::sink()),
            )
            .await;
        }
        Err(_) => {
            let why = format!("no TLS handshake within {HANDSHAKE_TIME:?}");
            gate.refused_connection("handshake_timeout", Some(peer), why);
        }
    }
    None
}
