//! Subscribing to the agent, and the stream and the calls that follow.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use reqwest::{Body, Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    http::{Http, STREAM_ID, cause},
    id::Id,
    state::Identity,
    wire::{Call, Envelope, Event, Records},
};
use crate::config::mesos::Agent;

const OPERATOR_API: &str = "/api/v1";
const PROVIDER_API: &str = "/api/v1/resource_provider";
/// For an answer. The stream itself may be silent for ever.
const TIMEOUT: Duration = Duration::from_mins(1);
const MAX_BODY_BYTES: usize = 64 << 20;

/// Who asks to subscribe.
pub struct Subscriber {
    pub agent: Agent,
    pub provider_type: String,
    pub name: String,
    pub identity: Option<Identity>,
}

#[derive(Debug, thiserror::Error)]
pub enum SubscribeError {
    #[error(
        "the agent ended the stream without an event, so it probably does not know this \
         provider id; the provider will ask for a new id if that happens again"
    )]
    UnknownId,
    #[error("{0}")]
    Other(String),
}

impl From<String> for SubscribeError {
    fn from(message: String) -> Self {
        Self::Other(message)
    }
}

/// Dropping it closes the stream, which withdraws the provider's resources.
pub struct Session {
    pub identity: Identity,
    http: Http,
    stream_id: String,
    stream: Stream,
}

struct Stream {
    response: Response,
    records: Records,
    ready: Vec<Event>,
}

impl Subscriber {
    pub async fn subscribe(&self) -> Result<Session, SubscribeError> {
        let subscribed = timeout(TIMEOUT, self.try_subscribe()).await;
        subscribed.map_err(|_| timed_out("the subscription"))?
    }

    async fn try_subscribe(&self) -> Result<Session, SubscribeError> {
        let http = Http::new(&self.agent)?;
        let about = ask(&http, "GET_AGENT").await?;
        let agent = Id::deserialize(&about["get_agent"]["agent_info"]["id"]).map_err(|_| {
            "the agent has no id yet; check that it can reach its master".to_owned()
        })?;
        // An agent with a new id has forgotten its providers.
        let known = (self.identity.as_ref()).filter(|identity| identity.agent == agent);
        self.check_absent(&http, known).await?;

        let mut info = json!({ "type": self.provider_type, "name": self.name });
        if let Some(identity) = known {
            info["id"] = json!(identity.provider);
        }
        let call = json!({ "type": "SUBSCRIBE", "subscribe": { "resource_provider_info": info } });
        let response = accepted("SUBSCRIBE", http.post(PROVIDER_API, None, &call).await?).await?;
        let stream_id = response.headers().get(STREAM_ID);
        let stream_id = stream_id.and_then(|id| id.to_str().ok()).map(str::to_owned);
        let mut stream = Stream {
            response,
            records: Records::default(),
            ready: Vec::new(),
        };
        let first = stream.fill().await?.then(|| stream.ready.remove(0));
        match (first, stream_id) {
            (Some(Event::Subscribed { subscribed }), Some(stream_id)) => Ok(Session {
                identity: Identity {
                    agent,
                    provider: subscribed.provider_id,
                },
                http,
                stream_id,
                stream,
            }),
            (None, _) if known.is_some() => Err(SubscribeError::UnknownId),
            _ => Err(SubscribeError::Other(
                "the stream did not begin with SUBSCRIBED; see the agent's log".into(),
            )),
        }
    }

    /// The end of an older stream would undo the new subscription, and then abort the agent.
    async fn check_absent(&self, http: &Http, known: Option<&Identity>) -> Result<(), String> {
        let listing = ask(http, "GET_RESOURCE_PROVIDERS").await?;
        let providers = listing["get_resource_providers"]["resource_providers"].as_array();
        let is_us = |listed: &Value| {
            let info = &listed["resource_provider_info"];
            (info["type"] == self.provider_type && info["name"] == self.name)
                || known.is_some_and(|known| info["id"]["value"] == known.provider.value)
        };
        if providers.into_iter().flatten().any(is_us) {
            return Err(format!(
                "the agent still lists a provider {} of type {}; if this continues, stop the other \
                 sidecar or remove the built-in provider",
                self.name, self.provider_type
            ));
        }
        Ok(())
    }
}

impl Session {
    /// The events that have arrived, at least one. Nothing is lost if this is cancelled.
    pub async fn events(&mut self) -> Result<Vec<Event>, String> {
        if !self.stream.fill().await? {
            return Err("the agent closed the stream".into());
        }
        Ok(std::mem::take(&mut self.stream.ready))
    }

    pub async fn send(&self, call: &Call) -> Result<(), String> {
        let envelope = Envelope {
            r#type: call.into(),
            resource_provider_id: &self.identity.provider,
            call,
        };
        let send = async {
            let response = (self.http).post(PROVIDER_API, Some(&self.stream_id), &envelope);
            accepted(envelope.r#type, response.await?).await.map(drop)
        };
        (timeout(TIMEOUT, send).await).map_err(|_| timed_out(envelope.r#type))?
    }
}

impl Stream {
    /// Waits for an event. False if the agent ends the stream in good order instead.
    async fn fill(&mut self) -> Result<bool, String> {
        while self.ready.is_empty() {
            let broken = |error| {
                format!(
                    "the stream broke, as when the agent stops: {}",
                    cause(&error)
                )
            };
            let Some(chunk) = self.response.chunk().await.map_err(broken)? else {
                return Ok(false);
            };
            for record in self.records.feed(&chunk)? {
                match serde_json::from_slice(&record) {
                    Ok(event) => self.ready.push(event),
                    Err(error) => tracing::warn!("ignoring a malformed event: {error}"),
                }
            }
        }
        Ok(true)
    }
}

async fn ask(http: &Http, call: &str) -> Result<Value, String> {
    let response = http
        .post(OPERATOR_API, None, &json!({ "type": call }))
        .await?;
    let body = read(accepted(call, response).await?).await;
    serde_json::from_slice(&body)
        .map_err(|_| format!("the answer to {call} is not JSON; check that this is a Mesos agent"))
}

async fn read(response: Response) -> Vec<u8> {
    let body = Limited::new(Body::from(response), MAX_BODY_BYTES).collect();
    (body.await).map_or_else(|_| Vec::new(), |body| body.to_bytes().into())
}

async fn accepted(call: &str, response: Response) -> Result<Response, String> {
    let status = response.status();
    let cause = match status {
        StatusCode::OK | StatusCode::ACCEPTED => return Ok(response),
        StatusCode::UNAUTHORIZED => "the credentials are missing or wrong; check credentials_file",
        StatusCode::FORBIDDEN => "its ACLs do not allow this principal; check them",
        StatusCode::NOT_FOUND => "it is still starting, or this is not an agent's URL",
        StatusCode::SERVICE_UNAVAILABLE => {
            "it is recovering, or has not registered; check that it can reach its master"
        }
        _ => "see its log",
    };
    let body = String::from_utf8_lossy(&read(response).await).into_owned();
    let said = match body.trim().chars().take(200).collect::<String>() {
        said if said.is_empty() => said,
        said => format!(" ({said})"),
    };
    Err(format!(
        "the agent answered {call} with {status}{said}: {cause}"
    ))
}

fn timed_out(what: &str) -> String {
    format!("the agent did not answer {what} within {TIMEOUT:?}; check that it is not stuck")
}
