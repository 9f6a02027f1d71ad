//! HTTP to the agent. Each request has a connection of its own, so none meets a stale one.

use std::{fmt::Display, path::Path};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use http_body_util::Full;
use hyper::{
    Request, Response, Uri,
    body::{Bytes, Incoming},
    client::conn::http1,
    header,
};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};

use crate::{
    config::{file::Document, mesos::Agent},
    support::tls,
};

pub const STREAM_ID: &str = "mesos-stream-id";
const DEFAULT_PORT: u16 = 5051;

pub struct Http {
    url: Uri,
    authorization: Option<String>,
    tls: Option<TlsConnector>,
}

impl Http {
    /// Reads the credentials and certificates.
    pub fn new(agent: &Agent) -> Result<Self, String> {
        let secure = agent.url.scheme_str() == Some("https");
        Ok(Self {
            url: agent.url.clone(),
            authorization: (agent.credentials_file.as_deref().map(authorization)).transpose()?,
            tls: secure.then(|| connector(agent)).transpose()?,
        })
    }

    /// Dropping the response closes its connection.
    pub async fn post(
        &self,
        path: &str,
        stream_id: Option<&str>,
        body: &impl Serialize,
    ) -> Result<Response<Incoming>, String> {
        let host = self.url.host().unwrap_or_default();
        let port = self.url.port_u16().unwrap_or(DEFAULT_PORT);
        let failed = |error: &dyn Display| format!("cannot reach {host}:{port}: {error}");

        let mut request = Request::post(format!("{}{path}", self.url.path().trim_end_matches('/')))
            .header(header::HOST, format!("{host}:{port}"))
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::ACCEPT, "application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if let Some(stream_id) = stream_id {
            request = request.header(STREAM_ID, stream_id);
        }
        let body = serde_json::to_vec(body).map_err(|error| failed(&error))?;
        let request = (request.body(Full::from(body))).map_err(|error| failed(&error))?;

        let name = host.trim_matches(['[', ']']);
        let socket = (TcpStream::connect((name, port)).await)
            .map_err(|error| failed(&format!("{error}; check that the agent is running")))?;
        let _ = socket.set_nodelay(true);
        let response = match &self.tls {
            None => exchange(socket, request).await,
            Some(tls) => {
                let name = ServerName::try_from(name.to_owned()).map_err(|error| failed(&error))?;
                let socket = tls.connect(name, socket).await.map_err(|error| {
                    failed(&format!("TLS: {error}; check ca_file and the host's name"))
                })?;
                exchange(socket, request).await
            }
        };
        response.map_err(|error| {
            failed(&format!(
                "{error}; the agent has stopped, or expects other TLS settings"
            ))
        })
    }
}

async fn exchange(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: Request<Full<Bytes>>,
) -> hyper::Result<Response<Incoming>> {
    let mut builder = http1::Builder::new();
    let handshake = builder
        .title_case_headers(true)
        .handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await?;
    tokio::spawn(connection);
    sender.send_request(request).await
}

/// Takes the two forms of Mesos's own `--credential` file.
fn authorization(path: &Path) -> Result<String, String> {
    // Parsed, a large file of the wrong kind would take a hundred times its size.
    let file = Document::read_within(path, 1).map_err(|error| error.to_string())?;
    let json = serde_json::from_str::<Value>(file.text());
    let pair = match (&json, &*file.text().split_whitespace().collect::<Vec<_>>()) {
        (Ok(json), _) => json["principal"].as_str().zip(json["secret"].as_str()),
        (Err(_), [principal, secret]) if !principal.starts_with('{') => Some((*principal, *secret)),
        (Err(_), _) => None,
    };
    let (principal, secret) = pair.ok_or_else(|| {
        let form = r#"{"principal": "NAME", "secret": "SECRET"}"#;
        format!("{} holds no credential; write {form}", path.display())
    })?;
    let encoded = BASE64_STANDARD.encode(format!("{principal}:{secret}"));
    Ok(format!("Basic {encoded}"))
}

fn connector(agent: &Agent) -> Result<TlsConnector, String> {
    let roots = tls::authorities(agent.ca_file.as_deref()).map_err(|error| error.to_string())?;
    tls::connector(
        |builder| builder.with_root_certificates(roots),
        agent.identity.as_ref(),
    )
    .map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    /// What the agent would decode from the header.
    fn sent(contents: &str) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        let header = authorization(file.path())?;
        let decoded = BASE64_STANDARD.decode(header.strip_prefix("Basic ").unwrap());
        Ok(String::from_utf8(decoded.unwrap()).unwrap())
    }

    proptest! {
        #[test]
        fn both_forms_give_the_credential(
            principal in "[a-z][!-9;-~]{0,8}",
            secret in "[!-~é]{1,12}",
            blank in "[ \t\r\n]{1,3}",
        ) {
            let json = json!({"principal": principal, "secret": secret});
            for contents in [format!("{json:#}"), format!("{principal}{blank}{secret}{blank}")] {
                prop_assert_eq!(sent(&contents), Ok(format!("{principal}:{secret}")));
            }
        }

        #[test]
        fn a_refusal_never_shows_the_secret(
            contents in r#"(TOP!SECRET|"secret":|"principal":|[{}\[\]", \n]|.){0,10}"#,
        ) {
            let refusal = sent(&contents).err().unwrap_or_default();
            prop_assert!(!refusal.contains("TOP!SECRET"), "{}", refusal);
        }
    }
}
