//! A storage resource provider for a Mesos agent, one for each plugin.
//!
//! A wrong message aborts the agent or the master, so what to send is decided without I/O:
//! [`state`], [`operations`] and [`refresh`] keep the resources, [`subscription`] the versions
//! and statuses, and [`launches`] the requests to publish. [`provider`] joins them to the agent
//! ([`connection`], [`session`], [`http`]), the engine ([`disks`], [`backend`]) and the ledger
//! ([`store`]).

mod backend;
mod connection;
mod disks;
mod http;
mod id;
mod launches;
mod operations;
mod provider;
mod refresh;
mod resource;
mod session;
mod state;
mod store;
mod subscription;
mod wire;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    task::{JoinError, JoinSet},
    time::sleep,
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::provider::{Provider, report};
use super::gate::Gate;
use crate::{
    engine::Engine,
    model::{Error, PluginName},
};

/// How soon a reload's new plugins, and providers that could not start, are noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Runs the providers until the gate begins to close or one panics, and then drains them.
/// The engine must not be stopped until this has returned.
pub async fn serve(gate: Arc<Gate>, engine: Arc<Engine>) -> Result<(), JoinError> {
    let mut providers = JoinSet::new();
    let mut outcome = Ok(());
    let mut stops = BTreeMap::<PluginName, CancellationToken>::new();
    'serving: while let Some(mesos) = &engine.config().mesos {
        while let Some(ended) = providers.try_join_next() {
            outcome = ended.map(|plugin| drop(stops.remove(&plugin)));
            if outcome.is_err() {
                break 'serving;
            }
        }
        (stops.iter())
            .filter(|(plugin, _)| !mesos.providers.contains_key(plugin))
            .for_each(|(_, stop)| stop.cancel());
        for plugin in mesos.providers.keys() {
            stops.entry(plugin.clone()).or_insert_with(|| {
                let stop = CancellationToken::new();
                let provide = provide(gate.clone(), engine.clone(), plugin.clone(), stop.clone());
                providers.spawn(provide.instrument(tracing::info_span!("mesos", %plugin)));
                stop
            });
        }
        tokio::select! {
            () = gate.closing() => break,
            () = sleep(POLL_INTERVAL) => {}
        }
    }
    stops.values().for_each(CancellationToken::cancel);
    while let Some(ended) = providers.join_next().await {
        outcome = outcome.and(ended.map(drop));
    }
    outcome
}

async fn provide(
    gate: Arc<Gate>,
    engine: Arc<Engine>,
    plugin: PluginName,
    stop: CancellationToken,
) -> PluginName {
    let config = engine.config();
    let Some((mesos, settings)) =
        (config.mesos.as_ref()).and_then(|mesos| Some((mesos, mesos.providers.get(&plugin)?)))
    else {
        return plugin;
    };
    let run = async {
        let (gate, plugin) = (gate.clone(), plugin.clone());
        let provider = Provider::load(gate, engine, mesos.clone(), plugin, settings.clone());
        provider.await?.run(stop.clone()).await;
        Ok::<_, Error>(())
    };
    let overdue = async {
        stop.cancelled().await;
        sleep(mesos.drain_timeout).await;
    };
    let mut detail = "stopped".to_owned();
    tokio::select! {
        ended = run => if let Err(error) = ended {
            detail = format!("cannot read the ledger, and will keep trying: {error}");
        },
        () = overdue => {
            tracing::warn!("leaving the Mesos agent after drain_timeout, with answers outstanding");
        }
    }
    report(&gate, &plugin, false, detail);
    plugin
}
