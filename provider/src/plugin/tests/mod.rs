//! A plugin host against a scripted tonic server, which can say what no real plugin should.

mod answers;
mod classification;
mod hosting;

use std::{
    collections::HashMap,
    convert::Infallible,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};

use csi_proto as csi;
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request, Response, body::Bytes};
use prost::Message;
use tempfile::TempDir;
use tokio::{net::UnixListener, runtime::Runtime, sync::watch};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Status, body::Body, transport::Server};

use super::{connection::Rpc, session::OWN_SECRETS, *};
use crate::model::*;

const PATIENCE: Duration = Duration::from_mins(1);

#[derive(Clone)]
enum Answer {
    /// OK, with these bytes as the message.
    Bytes(Bytes),
    Status(Status),
    /// This HTTP status and these headers, and nothing else.
    Http(u16, &'static [(&'static str, &'static str)]),
    /// Headers first, then this code in the trailers.
    Trailer(&'static str),
    Hang,
}

/// Answers UNIMPLEMENTED unless told otherwise. It has its own runtime, so that it can be killed.
struct Stub {
    answers: Arc<Mutex<HashMap<&'static str, Answer>>>,
    /// The path and message of each request.
    requests: watch::Receiver<Vec<(String, Bytes)>>,
    runtime: Option<Runtime>,
}

impl Stub {
    fn serve(socket: &Path, driver: &str) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let (log, requests) = watch::channel(Vec::new());
        let mut stub = Self {
            answers: Arc::default(),
            requests,
            runtime: None,
        };
        stub.reply::<csi::GetPluginInfoRequest>(csi::GetPluginInfoResponse {
            name: driver.into(),
            ..Default::default()
        });
        let answers = Arc::clone(&stub.answers);
        let service = tower::service_fn(move |request: Request<Body>| {
            assert_eq!(request.uri().host(), Some("localhost"));
            let path = request.uri().path().to_owned();
            let answer = answers.lock().unwrap().get(path.as_str()).cloned();
            let answer = answer.unwrap_or(Answer::Status(Status::unimplemented("")));
            let log = log.clone();
            async move {
                let frame = request.into_body().collect().await.unwrap().to_bytes();
                log.send_modify(|log| log.push((path, frame.slice(5..))));
                Ok::<_, Infallible>(respond(answer).await)
            }
        });
        let _ = std::fs::remove_file(socket);
        let listener = {
            let _entered = runtime.enter();
            UnixListenerStream::new(UnixListener::bind(socket).unwrap())
        };
        runtime.spawn(Server::builder().serve_with_incoming(service, listener));
        stub.runtime = Some(runtime);
        stub
    }

    fn answer<R: Rpc>(&self, answer: Answer) {
        self.answers.lock().unwrap().insert(R::PATH, answer);
    }

    fn reply<R: Rpc>(&self, reply: R::Reply) {
        self.answer::<R>(Answer::Bytes(reply.encode_to_vec().into()));
    }

    fn advertise(&self, capabilities: &[i32]) {
        use csi::{controller_service_capability as controller, plugin_capability as plugin};
        let service = plugin::Service {
            r#type: plugin::service::Type::ControllerService.into(),
        };
        self.reply::<csi::GetPluginCapabilitiesRequest>(csi::GetPluginCapabilitiesResponse {
            capabilities: vec![csi::PluginCapability {
                r#type: Some(plugin::Type::Service(service)),
            }],
        });
        let capability = |&r#type| csi::ControllerServiceCapability {
            r#type: Some(controller::Type::Rpc(controller::Rpc { r#type })),
        };
        self.reply::<csi::ControllerGetCapabilitiesRequest>(
            csi::ControllerGetCapabilitiesResponse {
                capabilities: capabilities.iter().map(capability).collect(),
            },
        );
    }

    fn received<R: Rpc + Default>(&self) -> Vec<R> {
        let log = self.requests.borrow();
        let messages = log.iter().filter(|(path, _)| path == R::PATH);
        messages
            .map(|(_, message)| R::decode(message.clone()).unwrap())
            .collect()
    }
}

impl Drop for Stub {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

async fn respond(answer: Answer) -> Response<Body> {
    let grpc = Response::builder().header("content-type", "application/grpc");
    let (body, code) = match answer {
        Answer::Hang => return std::future::pending().await,
        Answer::Status(status) => return status.into_http(),
        Answer::Http(status, headers) => {
            let response = headers.iter().fold(grpc, |response, (name, value)| {
                response.header(*name, *value)
            });
            return response.status(status).body(Body::empty()).unwrap();
        }
        Answer::Trailer(code) => (Vec::new(), code),
        Answer::Bytes(message) => {
            let length = u32::try_from(message.len()).unwrap().to_be_bytes();
            ([&[0][..], &length, &message].concat(), "0")
        }
    };
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.parse().unwrap())]);
    let body = Full::new(Bytes::from(body)).with_trailers(std::future::ready(Some(Ok(trailers))));
    grpc.body(Body::new(body.boxed_unsync())).unwrap()
}

struct Host {
    dir: TempDir,
    config: PluginConfig,
}

impl Host {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let config = PluginConfig::new("p".parse().unwrap(), dir.path().join("csi.sock"));
        Self { dir, config }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn stub(&self, driver: &str) -> Stub {
        Stub::serve(&self.config.endpoint, driver)
    }

    /// Accepts only the driver `good`.
    fn start(&self) -> Arc<Plugin> {
        let check: DriverCheck = Arc::new(|facts| {
            let is_good = facts.driver.as_str() == "good";
            Box::pin(async move { is_good.then_some(()).ok_or_else(|| Text::new("vetoed")) })
        });
        Plugin::start(
            self.config.clone(),
            Supervision {
                state_dir: self.dir.path().into(),
                profiles: Vec::new(),
                has_log: true,
            },
            Arc::default(),
            check,
        )
    }

    async fn connect(&self) -> Arc<Plugin> {
        let plugin = self.start();
        until(&plugin, |health| health.facts.is_ok()).await;
        plugin
    }
}

async fn until(plugin: &Plugin, condition: impl FnMut(&Health) -> bool) {
    let mut health = plugin.health();
    let is_met = timeout(PATIENCE, health.wait_for(condition)).await.is_ok();
    assert!(is_met, "{:?}", plugin.health().borrow().facts);
}

async fn until_down(plugin: &Plugin, cause: &str) {
    until(plugin, |health| {
        health
            .facts
            .as_ref()
            .is_err_and(|why| why.why.as_str().contains(cause))
    })
    .await;
}

fn id() -> BackendId {
    BackendId::new("v").unwrap()
}

fn create(access: Access) -> Call {
    let item = Item::Volume {
        size: Size::from_bytes(1).unwrap(),
        access,
        placement: Placement::Within([("zone".into(), "a".into())].into()),
        source: None,
    };
    let name = CsiName::generated(uuid::Uuid::nil());
    Call::Create(Order::new(name, Map::new(), item))
}

async fn failure_of_create(plugin: &Plugin) -> Failure {
    plugin
        .call(&create(Access::default()), &OWN_SECRETS)
        .await
        .unwrap_err()
}
