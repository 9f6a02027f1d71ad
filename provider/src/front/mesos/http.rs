//! HTTP to the agent. Each request has a connection of its own, so none meets a stale one.

use std::{error::Error, iter::successors, path::Path};

use reqwest::{Client, Response, header, redirect};
use serde::Serialize;
use serde_json::Value;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use crate::{
    config::{file::Document, mesos::Agent},
    support::tls,
};

pub const STREAM_ID: &str = "mesos-stream-id";
const DEFAULT_PORT: u16 = 5051;

pub struct Http {
    client: Client,
    url: String,
    /// A principal and its secret.
    credential: Option<(String, String)>,
}

impl Http {
    /// Reads the credentials and certificates.
    pub fn new(agent: &Agent) -> Result<Self, String> {
        let client = Client::builder()
            .tls_backend_preconfigured(tls_config(agent).map_err(|error| error.to_string())?)
            .no_proxy()
            .redirect(redirect::Policy::none())
            .pool_max_idle_per_host(0)
            .http1_title_case_headers()
            // Giving up on a stream that the agent still has can abort it.
            .tcp_keepalive(None)
            .tcp_user_timeout(None);
        let url = &agent.url;
        Ok(Self {
            client: client.build().map_err(|error| cause(&error))?,
            url: format!(
                "{}://{}:{}{}",
                url.scheme_str().unwrap_or_default(),
                url.host().unwrap_or_default(),
                url.port_u16().unwrap_or(DEFAULT_PORT),
                url.path().trim_end_matches('/')
            ),
            credential: (agent.credentials_file.as_deref().map(credential)).transpose()?,
        })
    }

    /// Dropping the response closes its connection.
    pub async fn post(
        &self,
        path: &str,
        stream_id: Option<&str>,
        body: &impl Serialize,
    ) -> Result<Response, String> {
        let url = &self.url;
        let request = self.client.post(format!("{url}{path}")).json(body);
        let mut request = request.header(header::ACCEPT, "application/json");
        if let Some((principal, secret)) = &self.credential {
            request = request.basic_auth(principal, Some(secret));
        }
        if let Some(stream_id) = stream_id {
            request = request.header(STREAM_ID, stream_id);
        }
        request.send().await.map_err(|error| {
            let tls = match url.starts_with("https") {
                true => "that its TLS certificate matches ca_file and the host's name",
                false => "that it does not expect TLS",
            };
            let cause = cause(&error);
            format!("cannot reach {url}: {cause}; check that the agent is running, and {tls}")
        })
    }
}

/// The outer errors say only that a request failed.
pub fn cause(error: &reqwest::Error) -> String {
    let chain = successors(Some(error as &dyn Error), |error| (*error).source());
    chain.last().unwrap_or(error).to_string()
}

/// Takes the two forms of Mesos's own `--credential` file.
fn credential(path: &Path) -> Result<(String, String), String> {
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
    Ok((principal.to_owned(), secret.to_owned()))
}

fn tls_config(agent: &Agent) -> Result<ClientConfig, tls::Error> {
    let roots = match agent.url.scheme_str() {
        Some("https") => tls::authorities(agent.ca_file.as_deref())?,
        _ => RootCertStore::empty(),
    };
    let connector = tls::connector(
        |it| it.with_root_certificates(roots),
        agent.identity.as_ref(),
    )?;
    Ok(ClientConfig::clone(connector.config()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn sent(contents: &str) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        credential(file.path()).map(|(principal, secret)| format!("{principal}:{secret}"))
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
