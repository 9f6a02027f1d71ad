//! Reading the configuration and the certificates again, on SIGHUP or a caller's request.

use std::sync::Arc;

use super::{Source, privacy, systemd};
use crate::{
    engine::Engine,
    front::api::Tls,
    model::{Reason, Refusal},
};

/// Each is reloaded separately, so that a mistake in the file cannot keep an expiring certificate.
pub async fn reload(
    source: &Source,
    engine: &Arc<Engine>,
    tls: Option<&Tls>,
) -> Result<(), Refusal> {
    systemd::reloading();
    let mut problems = Vec::new();
    let mut note = |what: &str, outcome: Result<(), String>| match outcome {
        Ok(()) => tracing::info!("reloaded the {what}"),
        Err(why) => {
            tracing::error!("keeping the old {what}: {why}");
            problems.push(format!("the sidecar keeps the old {what}: {why}"));
        }
    };
    if let Some(tls) = tls {
        note("certificates", tls.reload().map_err(|why| why.to_string()));
    }
    note("configuration", configuration(source, engine).await);
    systemd::ready();
    if problems.is_empty() {
        return Ok(());
    }
    Err(Reason::InvalidArgument.because(problems.join("; and ")))
}

/// A file is taken whole or not at all.
async fn configuration(source: &Source, engine: &Arc<Engine>) -> Result<(), String> {
    let new = source.load().map_err(|error| error.to_string())?;
    if let Some(key) = engine.config().needs_restart_for(&new) {
        return Err(format!("a change of {key} takes a restart"));
    }
    privacy::enforce(&new).await;
    engine.reload(new).await;
    Ok(())
}
