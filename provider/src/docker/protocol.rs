//! The wire: JSON in HTTP POSTs. The engines disagree on the media type, so it is not checked.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::{State, rejection::BytesRejection},
    http::{StatusCode, Uri, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Call, Failure, FrontEnd, Result, holder};
use crate::{
    engine::DiskView,
    model::{AssetName, HolderName, Map, Reason, Refusal},
};

const MEDIA_TYPE: &str = "application/vnd.docker.plugins.v1.2+json";

#[derive(Clone, Copy, strum::EnumString)]
enum Endpoint {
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
    /// A little less than Docker's, so that its user hears what we are waiting for.
    fn patience(self) -> Duration {
        Duration::from_secs(match self {
            Self::Create | Self::Mount => 110,
            Self::Remove
            | Self::Unmount
            | Self::Path
            | Self::Get
            | Self::List
            | Self::Capabilities => 50,
        })
    }
}

/// Every request's fields. Go writes an empty map as null.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Body {
    name: String,
    #[serde(rename = "ID")]
    id: String,
    opts: Option<Map>,
}

impl Body {
    fn parse(bytes: Result<Bytes>) -> Result<Self> {
        match bytes?.trim_ascii() {
            [] | b"null" => Ok(Self::default()),
            json => Ok(serde_json::from_slice(json).map_err(unreadable)?),
        }
    }

    fn name(&self) -> Result<AssetName> {
        Ok(self.name.parse()?)
    }

    fn holder(&self) -> Result<HolderName> {
        Ok(holder::named(&self.id)?)
    }
}

fn unreadable(why: impl std::fmt::Display) -> Refusal {
    Reason::InvalidArgument.because(format!(
        "the request is not the JSON of the volume plugin protocol: {why}"
    ))
}

pub fn router(front: Arc<FrontEnd>) -> Router {
    Router::new().fallback(post(handle)).with_state(front)
}

async fn handle(
    State(front): State<Arc<FrontEnd>>,
    uri: Uri,
    bytes: std::result::Result<Bytes, BytesRejection>,
) -> impl IntoResponse {
    let name = uri.path().trim_start_matches('/');
    let endpoint = name.strip_prefix("VolumeDriver.").map(str::parse);
    let (status, body) = match endpoint {
        Some(Ok(endpoint)) => {
            let bytes = bytes.map_err(|why| unreadable(why).into());
            match answer(&front, endpoint, bytes).await {
                Ok(body) => (StatusCode::OK, body),
                Err(failure) => {
                    match &failure {
                        Failure::Refused(refusal) => front.gate.refused(name, refusal),
                        Failure::Unfinished(why) => tracing::warn!(call = name, "{why}"),
                    }
                    // Podman takes any 200 for success, whatever `Err` says.
                    let body = json!({ "Err": failure.to_string() });
                    (StatusCode::INTERNAL_SERVER_ERROR, body)
                }
            }
        }
        None if name == "Plugin.Activate" => {
            (StatusCode::OK, json!({ "Implements": ["VolumeDriver"] }))
        }
        Some(Err(_)) | None => {
            let why = format!("{name} is no part of the volume plugin protocol");
            (StatusCode::NOT_FOUND, json!({ "Err": why }))
        }
    };
    (status, [(CONTENT_TYPE, MEDIA_TYPE)], body.to_string())
}

async fn answer(front: &FrontEnd, endpoint: Endpoint, bytes: Result<Bytes>) -> Result<Value> {
    let body = Body::parse(bytes)?;
    let call = front.call(endpoint.patience()).await?;
    let done = |()| json!({});
    let mut reply = match endpoint {
        Endpoint::Create => done(
            call.create(body.name()?, body.opts.unwrap_or_default())
                .await?,
        ),
        Endpoint::Remove => done(call.remove(body.name()?).await?),
        Endpoint::Unmount => done(call.unmount(body.name()?, body.holder()?).await?),
        Endpoint::Mount => {
            let path = call.mount(body.name()?, body.holder()?).await?;
            json!({ "Mountpoint": path.to_string_lossy() })
        }
        Endpoint::Path => {
            json!({ "Mountpoint": mountpoint(&call, &call.get(&body.name()?).await?) })
        }
        Endpoint::Get => json!({ "Volume": volume(&call, &call.get(&body.name()?).await?) }),
        Endpoint::List => {
            let volumes = call.list(|view| volume(&call, view)).await?;
            json!({ "Volumes": volumes })
        }
        Endpoint::Capabilities => {
            let scope = if call.is_global() { "global" } else { "local" };
            json!({ "Capabilities": { "Scope": scope } })
        }
    };
    reply["Err"] = "".into();
    Ok(reply)
}

/// Empty unless an engine has it mounted here.
fn mountpoint(call: &Call<'_>, view: &DiskView) -> String {
    let path = call
        .here(view)
        .and_then(|here| holder::of_engines(here).find_map(|holder| here.path_for(holder)));
    path.unwrap_or_default().to_string_lossy().into_owned()
}

fn volume(call: &Call<'_>, view: &DiskView) -> Value {
    let disk = &view.disk;
    let holders = view.publications.iter().flat_map(|it| it.holds.keys());
    json!({
        "Name": disk.at.name,
        "Mountpoint": mountpoint(call, view),
        "CreatedAt": disk.created_at.to_string(),
        "Status": {
            "state": disk.state,
            "plugin": disk.site.plugin,
            "profile": disk.spec.profile,
            "volume_id": disk.backend_id,
            // Go would show a number this large with an exponent.
            "size": disk.size.map(|size| size.to_string()),
            "holders": holders.collect::<Vec<_>>(),
        },
    })
}
