//! The wire: JSON in HTTP POSTs. The engines disagree on the media type, so any is taken.

use std::{sync::Arc, time::Duration};

use hyper::{
    Method, Request, StatusCode,
    body::{Bytes, Incoming},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{Failure, FrontEnd, Result, caller::Caller, holder, options::Options, unfinished};
use crate::{
    front::gate::{self, Peer, http1::Answer},
    model::{AssetName, Reason, Refusal},
};

const MEDIA_TYPE: &str = "application/vnd.docker.plugins.v1.2+json";
const MAX_REQUEST_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, strum::EnumString)]
pub enum Endpoint {
    Create,
    Remove,
    Mount,
    Unmount,
    Path,
    Get,
    List,
    Capabilities,
}

impl Endpoint {
    /// A little less than Docker's timeout, so that its user hears what we are waiting for.
    pub fn max_wait(self) -> Duration {
        Duration::from_secs(match self {
            Self::Create | Self::Mount => 110,
            _ => 50,
        })
    }

    /// Whether it cannot be answered without a plugin, which may take any time.
    fn needs_plugin(self) -> bool {
        matches!(self, Self::Create | Self::Remove | Self::Mount)
    }
}

/// What any request may name.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Body {
    name: String,
    #[serde(rename = "ID")]
    id: String,
}

/// What only a Create has. Go writes an empty map as null.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CreateBody {
    opts: Option<Options>,
}

fn parse<T: Default + DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    if bytes.len() > MAX_REQUEST_BYTES {
        return Err(unreadable("it is longer than 2 MiB").into());
    }
    match bytes.trim_ascii() {
        [] | b"null" => Ok(T::default()),
        json => Ok(serde_json::from_slice(json).map_err(unreadable)?),
    }
}

fn unreadable(why: impl std::fmt::Display) -> Refusal {
    Reason::InvalidArgument.because(format!(
        "the request is not the JSON of the volume plugin protocol: {why}"
    ))
}

/// `None` to hang up.
pub(super) async fn handle(
    front: Arc<FrontEnd>,
    peer: Peer,
    request: Request<Incoming>,
) -> Option<Answer> {
    let (head, body) = request.into_parts();
    let received = gate::receive(&peer, &head, body, MAX_REQUEST_BYTES).await;
    let may_wait = peer.has_room();
    let _busy = peer.begin_call();
    let name = head.uri.path().trim_start_matches('/');
    if head.method != Method::POST {
        let why = "every call of the volume plugin protocol is a POST";
        return failed(StatusCode::METHOD_NOT_ALLOWED, why);
    }
    if name == "Plugin.Activate" {
        let implements = json!({ "Implements": ["VolumeDriver"] });
        return respond(StatusCode::OK, text(&implements));
    }
    let endpoint = name.strip_prefix("VolumeDriver.");
    let Some(Ok(endpoint)) = endpoint.map(str::parse::<Endpoint>) else {
        let why = format!("{name} is not part of the volume plugin protocol");
        return failed(StatusCode::NOT_FOUND, &why);
    };
    let by = Caller::of(&head.headers);
    let answered = async {
        if endpoint.needs_plugin() && !may_wait {
            return Err(peer.overloaded().into());
        }
        let (bytes, _charge) = received.map_err(unreadable)?;
        answer(&front, &peer, by, endpoint, bytes, may_wait).await
    };
    let failure = match answered.await {
        Ok(body) => return respond(StatusCode::OK, body),
        Err(failure) => failure,
    };
    match &failure {
        Failure::Refused(why) | Failure::ExistenceUnknown(why) => front.gate.refused(name, why),
        Failure::Unfinished(why) => tracing::warn!(call = name, "{why}"),
    }
    // Docker takes any failed Get for absence, unless it is the connection that fails.
    if by == Caller::Docker && matches!(failure, Failure::ExistenceUnknown(_)) {
        return None;
    }
    // Podman takes any 200 for success, whatever `Err` says.
    failed(StatusCode::INTERNAL_SERVER_ERROR, &failure.to_string())
}

fn respond(status: StatusCode, body: Bytes) -> Option<Answer> {
    Some(Answer {
        status,
        media_type: MEDIA_TYPE,
        body,
    })
}

fn failed(status: StatusCode, why: &str) -> Option<Answer> {
    respond(status, text(&json!({ "Err": why })))
}

async fn answer(
    front: &Arc<FrontEnd>,
    peer: &Peer,
    by: Caller,
    endpoint: Endpoint,
    bytes: Bytes,
    may_wait: bool,
) -> Result<Bytes> {
    // When Docker repeats a call whose connection broke, it has used up the body.
    if matches!(endpoint, Endpoint::Get) && bytes.is_empty() {
        return Err(Failure::ExistenceUnknown(unreadable("it is empty")));
    }
    let body: Body = parse(&bytes)?;
    let CreateBody { opts } = match endpoint {
        Endpoint::Create => parse(&bytes)?,
        _ => CreateBody::default(),
    };
    // What was parsed takes their place in the charge.
    drop(bytes);
    let call = || front.call(endpoint.max_wait());
    let name = || body.name.parse::<AssetName>();
    let holder = || holder::named(&body.id);
    let done = |()| json!({});
    let mut reply = match endpoint {
        Endpoint::Create => {
            let options = opts.unwrap_or_default().0;
            done(call().await?.create(by, name()?, options).await?)
        }
        Endpoint::Remove => done(call().await?.remove(by, name()?).await?),
        Endpoint::Unmount => {
            let (name, holder) = (name()?, holder()?);
            done(call().await?.unmount(name, holder, may_wait).await?)
        }
        Endpoint::Mount => {
            let path = call().await?.mount(name()?, holder()?).await?;
            json!({ "Mountpoint": path.to_string_lossy() })
        }
        Endpoint::Path => {
            let call = call().await?;
            json!({ "Mountpoint": call.mountpoint(&call.get(&name()?).await?) })
        }
        Endpoint::Get => json!({ "Volume": front.describe(&name()?).await? }),
        Endpoint::List => {
            let (shared, first) = (front.clone(), peer.clone());
            let crashed = || unfinished("listing crashed; this is a bug in diskward");
            let list = (front.list.get(|| list(shared, first)).await).ok_or_else(crashed)??;
            // Each reader is charged for all of it, since any may be the last to hold it.
            let _permit = peer.list_permit().await;
            return Ok(list);
        }
        Endpoint::Capabilities => {
            let scope = if front.is_global() { "global" } else { "local" };
            json!({ "Capabilities": { "Scope": scope } })
        }
    };
    reply["Err"] = "".into();
    Ok(text(&reply))
}

fn text(json: &Value) -> Bytes {
    json.to_string().into()
}

async fn list(front: Arc<FrontEnd>, peer: Peer) -> Result<Bytes> {
    let _permit = peer.list_permit().await;
    let volumes = front.describe_all().await?;
    let list = format!(r#"{{"Err":"","Volumes":[{}]}}"#, volumes.join(","));
    Ok(list.into_bytes().into_boxed_slice().into())
}
