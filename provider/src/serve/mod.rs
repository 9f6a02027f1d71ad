//! Running the sidecar: take the state directory, listen, start the engine, stop on a signal.

mod import;
mod listen;
mod local_driver;
mod metrics;
mod privacy;
mod reload;
mod signals;
mod source;
mod state_dir;
mod store;
mod systemd;

use std::{io, path::PathBuf, pin::pin, process::ExitCode, sync::Arc, time::Duration};

use tokio::task::{JoinError, JoinSet};

pub use self::{import::import, local_driver::local_driver, source::Source};
use self::{listen::Socket, reload::reload, signals::Signals, state_dir::StateDir};
use crate::{
    config::{self, Config},
    engine::{self, Engine},
    front::{api, docker, gate::Gate, mesos},
    host,
    ledger::{postgres, sqlite::OpenError},
    metrics::Metrics,
    model::{self, PluginName},
    plugin, proto,
};

/// How long callers get to read their last answers at a stop.
const DRAIN: Duration = Duration::from_secs(1);
const START_RETRY: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] config::Error),
    #[error(
        "`serve --dev` needs the program fake-csi-plugin, beside diskward or on the PATH; `cargo install` the package fake-plugin as you did diskward, or run `make build` in a checkout"
    )]
    NoFakePlugin,
    #[error(
        "real disks need root; run `sudo diskward serve`, or try diskward with fake ones: `diskward serve --dev`"
    )]
    NotRoot,
    #[error(transparent)]
    LocalDriver(io::Error),
    #[error("another diskward{by} is using {dir}; stop it first, or use another state_dir")]
    Locked { dir: PathBuf, by: String },
    #[error("the sidecar{by} is running; leave out --offline and --config to ask it instead")]
    Running { by: String },
    #[error("cannot use the state directory {dir}: {source}; check state_dir and its permissions")]
    StateDir { dir: PathBuf, source: io::Error },
    #[error("cannot listen on {address}: {source}")]
    Listen { address: String, source: io::Error },
    #[error("cannot use socket_group: {0}")]
    SocketGroup(String),
    #[error("cannot handle signals: {0}")]
    Signals(io::Error),
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Database(#[from] postgres::OpenError),
    #[error(
        "{0} has a standalone ledger, whose disks the cluster would not know of; move it there with `diskward cluster import --config FILE`, or use another state_dir"
    )]
    NotImported(PathBuf),
    #[error("{0} has no [cluster] table; add one that names the database and this member")]
    NoCluster(PathBuf),
    #[error("the import was cut short: {0}; run it again, since the old ledger no longer serves")]
    ImportCutShort(model::Error),
    #[error("cannot use the ledger: {0}")]
    Ledger(#[from] model::Error),
    #[error(transparent)]
    Tls(#[from] api::tls::Error),
    #[error(transparent)]
    Api(#[from] api::Error),
    #[error("a front end crashed: {0}; this is a bug in diskward")]
    Crashed(#[from] JoinError),
}

impl Error {
    /// Whether the arguments or the configuration are at fault.
    pub fn is_usage(&self) -> bool {
        matches!(
            self,
            Self::Config(_) | Self::NoCluster(_) | Self::Tls(_) | Self::SocketGroup(_)
        )
    }
}

/// What answers callers. Each runs until the gate closes, and one that fails stops the sidecar.
type FrontEnds = JoinSet<Result<(), Error>>;

pub async fn run(source: Source) -> Result<(), Error> {
    let mut signals = Signals::listen().map_err(Error::Signals)?;
    let config = source.load()?;
    let _state_dir = StateDir::create(&config.state_dir)?;
    source.prepare(&config);
    privacy::enforce(&config).await;
    // It must not wait for the ledger.
    tokio::spawn(host::quiesce::resume_all(config.quiesce_dir()));
    let metrics = Arc::new(Metrics::default());
    let gate = Arc::new(Gate::new(metrics.clone()));
    gate.set_mount_root(config.catalog.mount_root.clone());

    let mut front_ends = FrontEnds::new();
    let group = config.socket_group.as_ref();
    let gid = group.map(|it| host::accounts::group(&it.name)).transpose();
    let (_socket, listener) = Socket::bind(&config.socket, gid.map_err(Error::SocketGroup)?)?;
    let remote = match &config.remote {
        Some(remote) => {
            let tls = Arc::new(api::Tls::load(remote)?);
            let listener = listen::tcp(remote.listen, "remote.listen", "remote callers").await?;
            Some((listener, tls))
        }
        None => None,
    };
    let tls = remote.as_ref().map(|(_, tls)| tls.clone());
    let serving = api::serve(listener, group.map(|it| it.role), remote, gate.clone());
    front_ends.spawn(async { Ok(serving.await?) });
    if let Some(address) = config.metrics_listen {
        let listener = listen::tcp(address, "metrics_listen", "metrics").await?;
        front_ends.spawn(metrics::serve(listener, metrics.clone(), gate.clone()));
    }
    let _docker_socket = match config.docker.clone() {
        Some(settings) => {
            let (socket, listener) = Socket::bind(&settings.socket, None)?;
            let serving = docker::serve(listener, settings, config.clone(), gate.clone());
            front_ends.spawn(async {
                serving.await;
                Ok(())
            });
            Some(socket)
        }
        None => None,
    };

    let engine = tokio::select! {
        engine = start(config, metrics, &gate) => engine?,
        () = signals.stop.recv() => return Ok(()),
        error = failure(&mut front_ends) => return Err(error),
    };
    gate.open(engine.clone());
    // Apart from the others, because it must end before the engine does.
    let mut mesos = FrontEnds::new();
    let providing = mesos::serve(gate.clone(), engine.clone());
    mesos.spawn(async { Ok(providing.await?) });
    let socket = engine.config().socket.clone();
    tracing::info!(
        socket = %socket.display(),
        ledger = %engine.ledger_location(),
        "diskward {} is ready",
        env!("CARGO_PKG_VERSION")
    );

    systemd::ready();

    let mut sweeping = pin!(plugin::sweep_strays(engine.config().state_dir.clone()));
    let mut enforcing = pin!(privacy::keep_enforcing(engine.clone()));
    let outcome = loop {
        tokio::select! {
            never = &mut enforcing => match never {},
            () = signals.stop.recv() => break Ok(()),
            _ = signals.reload.recv() => gate.reloaded(&reload(&source, &engine, tls.as_deref()).await),
            waiting = gate.reload_requested() => {
                let outcome = reload(&source, &engine, tls.as_deref()).await;
                gate.reloaded(&outcome);
                for reply in waiting {
                    let _ = reply.send(outcome.clone());
                }
            }
            error = failure(&mut front_ends) => break Err(error),
            error = failure(&mut mesos) => break Err(error),
            never = &mut sweeping => match never {},
        }
    };
    tracing::info!("shutting down");
    systemd::stopping();
    gate.begin_closing();
    let drained = finish(&mut mesos).await;
    engine.stop().await;
    gate.close();
    let answered = async { while front_ends.join_next().await.is_some() {} };
    let _ = tokio::time::timeout(DRAIN, answered).await;
    outcome.and(drained)
}

/// Waits until all have ended, or one has failed or panicked.
async fn finish(front_ends: &mut FrontEnds) -> Result<(), Error> {
    while let Some(ended) = front_ends.join_next().await {
        ended??;
    }
    Ok(())
}

/// Never completes if all end well.
async fn failure(front_ends: &mut FrontEnds) -> Error {
    match finish(front_ends).await {
        Ok(()) => std::future::pending().await,
        Err(error) => error,
    }
}

/// Reconciles in place of a sidecar that is stopped.
pub async fn reconcile_offline(
    source: Source,
    only: Option<&PluginName>,
) -> Result<(Vec<proto::Listing>, Vec<proto::Finding>), Error> {
    let config = source.load()?;
    // The lock also keeps us from starting a second copy of a supervised plugin.
    let _state_dir = StateDir::lock(&config.state_dir).map_err(|error| match error {
        Error::Locked { by, .. } => Error::Running { by },
        error => error,
    })?;
    // A renamed plugin's old copy would still hold the socket that the new one needs.
    if only.is_none() {
        plugin::reclaim_strays(&config).await;
    }
    let (store, _scratch) = store::open(&config).await?;
    let (reports, problems) = engine::reconcile_offline(&config, store, only).await?;
    Ok((
        reports.into_iter().map(api::replies::listing).collect(),
        problems.into_iter().map(api::replies::problem).collect(),
    ))
}

/// A full disk, or an unreachable database, is waited out with the socket open to say so.
async fn start(config: Config, metrics: Arc<Metrics>, gate: &Gate) -> Result<Arc<Engine>, Error> {
    // First, since a renamed plugin may want the socket that its earlier copy has.
    plugin::reclaim_strays(&config).await;
    loop {
        let attempt = async {
            let store = store::open_or_create(&config, gate).await?;
            Ok(Engine::start(config.clone(), store, metrics.clone()).await?)
        };
        match attempt.await {
            Err(Error::Database(postgres::OpenError::Away(why))) => gate.still_starting(why),
            Err(
                error @ (Error::Open(OpenError::Unusable { .. })
                | Error::Ledger(model::Error::Store(_))),
            ) => gate.still_starting(model::Text::new(error.to_string())),
            outcome => return outcome,
        }
        tokio::time::sleep(START_RETRY).await;
    }
}

/// Runs as one of the helper processes that a sidecar starts, if this is one.
pub fn run_as_helper() -> Option<ExitCode> {
    if std::env::args_os().eq([plugin::KEEPER]) {
        return Some(plugin::keep_output().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS));
    }
    host::serve_as_helper()
        .or_else(host::tied::serve)
        .or_else(host::quiesce::serve)
        .or_else(host::transfer::helper::serve)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_front_end_that_panics_is_a_failure_even_after_another_has_ended_well() {
        let mut front_ends = FrontEnds::new();
        front_ends.spawn(async { Ok(()) });
        front_ends.spawn(async { panic!("on purpose") });
        front_ends.spawn(std::future::pending());
        assert!(matches!(failure(&mut front_ends).await, Error::Crashed(_)));
    }
}
