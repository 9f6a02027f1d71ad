//! The connection to a sidecar: opening it, retrying over it, and reporting its changes.

use std::{
    fmt, io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::{net::UnixStream, time::Instant};
use tonic::{
    Response, Status,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};

use uuid::Uuid;

use super::{
    Error,
    error::root_cause,
    pipeline::{MAX_PIPELINED_BYTES, Pipeline, Stub},
};
use crate::{
    proto::{Operation, SubmitRequest},
    support::{
        backoff::{Doubling, doubling, jitter, spread},
        parse::check_socket_length,
        text::Text,
    },
};

const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
const FIRST_BACK_OFF: Duration = Duration::from_millis(50);
const MAX_BACK_OFF: Duration = Duration::from_secs(2);
const LISTENER_POLL: Duration = Duration::from_millis(20);
const MAX_REPLY_BYTES: usize = 256 << 20;
/// Pings, not deadlines, notice a dead peer, because a reconciliation may rightly take minutes.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// A change in the connection, as told to [`Client::on_connection`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Connection {
    /// The sidecar answers, for the first time or again.
    Up,
    /// An attempt failed, and another follows. Failures that end a call are returned instead.
    #[non_exhaustive]
    Retrying { cause: Error, after: Duration },
}

/// A handle on one sidecar. Clones share the connection, which is opened on first use.
#[derive(Clone)]
pub struct Client {
    stub: Stub,
    address: Arc<str>,
    patience: Duration,
    observer: Arc<dyn Fn(&Connection) + Send + Sync>,
    state: Arc<LinkState>,
    pipeline: Option<Arc<Pipeline>>,
}

#[derive(Default)]
struct LinkState {
    /// The sidecar has answered at least once, so the address is right.
    answered: AtomicBool,
    up: AtomicBool,
}

impl Client {
    /// A client of the sidecar on a unix socket. Call it inside a Tokio runtime.
    pub fn unix(socket: impl AsRef<Path>) -> Result<Self, Error> {
        Self::unix_within(socket.as_ref(), Duration::ZERO)
    }

    /// The same, for a sidecar that may take `grace` from now to begin listening.
    pub(crate) fn unix_within(socket: &Path, grace: Duration) -> Result<Self, Error> {
        let (socket, deadline) = (socket.to_owned(), Instant::now() + grace);
        check_socket_length(&socket).map_err(Error::Setup)?;
        let address = socket.display().to_string();
        let connector = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { connect(&socket, deadline).await.map(TokioIo::new) }
        });
        let endpoint = with_pings(Endpoint::from_static("http://localhost"));
        let channel = endpoint.connect_with_connector_lazy(connector);
        Ok(Self::new(channel, &address))
    }

    /// A client of the sidecar at `https://host:port`, with mutual TLS. The CA's
    /// certificate, and the caller's certificate and key, are PEM. Call it inside a Tokio runtime.
    pub fn tls(url: &str, ca: &[u8], certificate: &[u8], key: &[u8]) -> Result<Self, Error> {
        let endpoint = Endpoint::from_shared(url.to_owned())
            .ok()
            .filter(|endpoint| endpoint.uri().scheme_str() == Some("https"))
            .ok_or_else(|| {
                Error::Setup(format!(
                    "{url:?} is not a server address; write https://HOST:PORT"
                ))
            })?;
        let tls = ClientTlsConfig::new()
            .ca_certificate(Certificate::from_pem(ca))
            .identity(Identity::from_pem(certificate, key))
            .timeout(PING_TIMEOUT);
        let endpoint = with_pings(endpoint).tls_config(tls).map_err(|error| {
            Error::Setup(format!(
                "cannot set up TLS: {}; give PEM files, and the key that matches the certificate",
                root_cause(&error)
            ))
        })?;
        Ok(Self::new(endpoint.connect_lazy(), url))
    }

    fn new(channel: Channel, address: &str) -> Self {
        Self {
            stub: Stub::new(channel).max_decoding_message_size(MAX_REPLY_BYTES),
            address: Text::new(address).as_str().into(),
            patience: DEFAULT_PATIENCE,
            observer: Arc::new(log),
            state: Arc::default(),
            pipeline: None,
        }
    }

    /// How long a call is retried through "not now" and lost connections; 30 seconds unless set.
    /// Following an operation and subscribing have no such limit.
    #[must_use]
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Tells `observer` of every change in the connection. Without one they go to `tracing`.
    #[must_use]
    pub fn on_connection(mut self, observer: impl Fn(&Connection) + Send + Sync + 'static) -> Self {
        self.observer = Arc::new(observer);
        self
    }

    /// Has this client and its clones send their submissions over one stream, which is much
    /// faster if many are under way at once. [`Self::submit`] retries as it does without, and the
    /// ids that it generates rise with time.
    #[must_use]
    pub fn pipelined(mut self) -> Self {
        self.pipeline = Some(Pipeline::new(self.stub(), self.address.clone()).into());
        self
    }

    /// One that is random from its first character can be abbreviated. Ids that rise cost the
    /// ledger less, which counts where there are many.
    pub(super) fn new_id(&self) -> Uuid {
        match self.pipeline {
            Some(_) => Uuid::now_v7(),
            None => Uuid::new_v4(),
        }
    }

    pub(super) async fn attempt_submit(&self, request: SubmitRequest) -> Result<Operation, Error> {
        match &self.pipeline {
            Some(pipeline) if request.encoded_len() <= MAX_PIPELINED_BYTES => {
                self.note(pipeline.submit(request).await)
            }
            Some(_) | None => Box::pin(self.attempt(self.stub().submit(request))).await,
        }
    }

    /// Makes a call that is safe to repeat, retrying while patience lasts.
    pub(super) async fn call<Request: Clone, Reply, Call>(
        &self,
        request: Request,
        send: impl Fn(Stub, Request) -> Call,
    ) -> Result<Reply, Error>
    where
        Call: Future<Output = Result<Response<Reply>, Status>>,
    {
        let mut retries = Retries::new();
        loop {
            match self.attempt(send(self.stub(), request.clone())).await {
                Err(error) if self.worth_retrying(&error, &mut retries) => {
                    self.back_off(error, &mut retries).await;
                }
                result => return result,
            }
        }
    }

    pub(super) async fn attempt<Reply>(
        &self,
        call: impl Future<Output = Result<Response<Reply>, Status>>,
    ) -> Result<Reply, Error> {
        let result = call.await.map(Response::into_inner);
        self.note(result.map_err(|status| self.error(&status)))
    }

    /// Keeps track of the connection, by how an attempt ended.
    fn note<Reply>(&self, result: Result<Reply, Error>) -> Result<Reply, Error> {
        if !matches!(result, Err(Error::Unreachable { .. })) {
            self.state.answered.store(true, Ordering::Relaxed);
        }
        if result.as_ref().is_err_and(Error::is_transient) {
            self.state.up.store(false, Ordering::Relaxed);
        } else if !self.state.up.swap(true, Ordering::Relaxed) {
            (self.observer)(&Connection::Up);
        }
        result
    }

    pub(super) fn worth_retrying(&self, error: &Error, retries: &mut Retries) -> bool {
        let failing_since = retries.failing_since.get_or_insert_with(Instant::now);
        error.is_transient() && self.has_answered() && failing_since.elapsed() < self.patience
    }

    pub(super) async fn back_off(&self, cause: Error, retries: &mut Retries) {
        let mut after = spread(retries.delays.pause(), jitter());
        if let Error::NotNow { retry_after, .. } = cause {
            after = after.max(retry_after);
        }
        self.state.up.store(false, Ordering::Relaxed);
        (self.observer)(&Connection::Retrying { cause, after });
        tokio::time::sleep(after).await;
    }

    pub(super) fn has_answered(&self) -> bool {
        self.state.answered.load(Ordering::Relaxed)
    }

    pub(super) fn stub(&self) -> Stub {
        self.stub.clone()
    }

    pub(super) fn error(&self, status: &Status) -> Error {
        Error::from_status(status, &self.address)
    }

    pub(super) fn unreachable(&self, cause: impl AsRef<str>) -> Error {
        Error::unreachable(&self.address, cause)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.address).finish()
    }
}

/// One run of failed attempts.
#[derive(Debug)]
pub(super) struct Retries {
    delays: Doubling,
    failing_since: Option<Instant>,
}

impl Retries {
    pub(super) fn new() -> Self {
        Self {
            delays: doubling(FIRST_BACK_OFF, MAX_BACK_OFF),
            failing_since: None,
        }
    }
}

async fn connect(socket: &Path, deadline: Instant) -> io::Result<UnixStream> {
    loop {
        match UnixStream::connect(socket).await {
            Err(error) if nobody_listens(&error) && Instant::now() < deadline => {
                tokio::time::sleep(LISTENER_POLL).await;
            }
            result => return result,
        }
    }
}

/// The socket is absent, or was left by a sidecar that has died.
fn nobody_listens(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused
    )
}

fn with_pings(endpoint: Endpoint) -> Endpoint {
    endpoint
        .connect_timeout(PING_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
}

fn log(change: &Connection) {
    match change {
        Connection::Up => tracing::info!("connected to the sidecar"),
        Connection::Retrying { cause, after } => tracing::warn!(?after, "{cause}; retrying"),
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixListener;

    use super::*;

    #[tokio::test]
    async fn a_listener_that_comes_before_the_deadline_is_reached() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("api.sock");
        connect(&socket, Instant::now()).await.unwrap_err();
        let (stream, _listener) = tokio::join!(
            biased;
            connect(&socket, Instant::now() + Duration::from_secs(90)),
            async { UnixListener::bind(&socket).unwrap() },
        );
        stream.unwrap();
    }
}
