//! gRPC on a unix socket.
//!
//! Messages pass through as bytes and each connection is served by hand,
//! because faults must be able to spoil any reply and to drop one connection.

use std::{
    convert::Infallible, fs, os::unix::fs::FileTypeExt, path::Path, sync::Arc, time::Duration,
};

use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::bytes::{Buf, BufMut, Bytes};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::mpsc,
};
use tonic::{
    Status,
    body::Body,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    codegen::BoxFuture,
    server::{Grpc, UnaryService},
};

use crate::{
    Error, Rpc,
    node::Node,
    pipeline::{self, Connection},
    plugin::Plugin,
};

/// Listens at `path`, replacing a socket that nobody answers.
pub(crate) fn bind(path: &Path) -> Result<UnixListener, Error> {
    if (path.symlink_metadata()).is_ok_and(|found| found.file_type().is_socket()) {
        if std::os::unix::net::UnixStream::connect(path).is_ok() {
            return Err(Error::InUse(path.into()));
        }
        fs::remove_file(path).map_err(Error::at(path))?;
    }
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent).map_err(Error::at(parent))?;
    }
    UnixListener::bind(path).map_err(Error::at(path))
}

pub(crate) async fn accept(listener: &UnixListener) -> UnixStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            // Probably out of descriptors, until some connection closes.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

pub(crate) async fn serve(listener: UnixListener, plugin: Arc<Plugin>, node: Node) {
    loop {
        let stream = accept(&listener).await;
        let (hang_up, mut told_to) = mpsc::channel(1);
        let connection = Connection {
            plugin: Arc::clone(&plugin),
            node: node.clone(),
            hang_up,
        };
        tokio::spawn(async move {
            tokio::select! {
                _ = told_to.recv() => {}
                () = converse(stream, Arc::new(connection)) => {}
            }
        });
    }
}

async fn converse(stream: UnixStream, connection: Arc<Connection>) {
    let service = service_fn(|request| route(Arc::clone(&connection), request));
    let serving = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        // With the defaults, hung calls would block others, and a burst of
        // abandoned ones would close the connection.
        .max_concurrent_streams(None)
        .max_pending_accept_reset_streams(1 << 16)
        .serve_connection(TokioIo::new(stream), service);
    // How a client leaves is its own business.
    let _ = serving.await;
}

async fn route(
    connection: Arc<Connection>,
    request: hyper::Request<Incoming>,
) -> Result<hyper::Response<Body>, Infallible> {
    let path = request.uri().path();
    Ok(match Rpc::from_path(path) {
        Some(rpc) => Grpc::new(Raw).unary(Method(connection, rpc), request).await,
        None => Status::unimplemented(format!("no method {path}")).into_http(),
    })
}

struct Method(Arc<Connection>, Rpc);

impl UnaryService<Bytes> for Method {
    type Response = Vec<u8>;
    type Future = BoxFuture<tonic::Response<Vec<u8>>, Status>;

    fn call(&mut self, request: tonic::Request<Bytes>) -> Self::Future {
        let reply = pipeline::handle(Arc::clone(&self.0), self.1, request.into_inner());
        Box::pin(async { reply.await.map(tonic::Response::new) })
    }
}

struct Raw;

/// Most messages are far smaller than tonic's default buffer.
fn small_buffers() -> BufferSettings {
    BufferSettings::new(512, 32 * 1024)
}

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        small_buffers()
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }

    fn buffer_settings(&self) -> BufferSettings {
        small_buffers()
    }
}
