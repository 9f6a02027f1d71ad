//! The volume plugin protocol of Docker and Podman, as a front end to the engine.
//!
//! A volume is a disk, and a mount is a counted hold. Both are in the ledger; what is
//! kept here only says which Mounts were never answered, and losing it errs towards
//! keeping a disk mounted.

mod attempts;
mod caller;
mod holder;
mod last_known;
mod lookups;
mod mount_state;
mod mounts;
mod options;
mod protocol;
mod root;
mod size;
mod stale;
mod users;
mod volumes;

use std::{sync::Arc, time::Duration};

use axum::serve::ListenerExt;
use hyper::body::Bytes;
use tokio::{
    net::UnixListener,
    sync::OnceCell,
    time::{Instant, timeout, timeout_at},
};
use uuid::Uuid;

pub use self::caller::MAKER;
use self::{
    attempts::Attempts, last_known::LastKnown, mount_state::MountStates, users::Visibility,
};
use super::gate::{Budget, Gate, Limits, http1};
use crate::{
    config::{Config, DockerConfig},
    engine::{Engine, Mode, OperationView},
    model::{
        Caller, Error, Operation, OperationId, OperationKey, OperationState, Reason, Refusal,
        Request, Submission, Text,
    },
    support::shared::Shared,
};

/// Well within the five seconds that Podman allows a call.
const SHORT_WAIT: Duration = Duration::from_secs(2);

/// Answers until the gate closes.
pub async fn serve(
    listener: UnixListener,
    config: DockerConfig,
    initial_config: Config,
    gate: Arc<Gate>,
) {
    let detail = format!("listening on {}", config.socket.display());
    gate.report("docker".into(), true, detail);
    let front = Arc::new(FrontEnd {
        gate: gate.clone(),
        config,
        mount_states: OnceCell::new(),
        attempts: Attempts::new(&initial_config.state_dir, gate.clone()),
        last_known: LastKnown::new(&initial_config),
        initial_config: Arc::new(initial_config),
        visibility: Visibility::default(),
        list: Shared::default(),
    });
    let (accepting, answering) = (front.clone(), front.clone());
    let listener = listener.tap_io(move |peer| accepting.visibility.note(peer));
    let answer = move |peer, request| protocol::handle(answering.clone(), peer, request);
    tokio::select! {
        () = http1::serve(listener, Budget::new(&gate, Limits::DOCKER), answer) => {}
        never = stale::release_periodically(&front) => match never {},
    }
}

struct FrontEnd {
    gate: Arc<Gate>,
    /// As it was at the start. A reload can change all but the socket.
    config: DockerConfig,
    /// For while there is no engine to ask.
    initial_config: Arc<Config>,
    mount_states: OnceCell<MountStates>,
    attempts: Arc<Attempts>,
    last_known: LastKnown,
    visibility: Visibility,
    list: Shared<Result<Bytes>>,
}

impl FrontEnd {
    /// The engines do not retry a "not now", so this waits briefly for start-up to finish.
    async fn call(&self, max_wait: Duration) -> Result<Call<'_>> {
        let deadline = Instant::now() + max_wait;
        let _ = timeout(SHORT_WAIT, self.gate.opened()).await;
        let engine = self.gate.engine()?;
        let recover = || MountStates::recover(&engine, &self.attempts);
        let mount_states = self.mount_states.get_or_try_init(recover);
        Ok(Call {
            mount_states: mount_states.await?,
            config: (engine.config().docker.clone()).unwrap_or_else(|| self.config.clone()),
            front: self,
            engine,
            deadline,
        })
    }
}

/// What answering one call needs.
struct Call<'a> {
    engine: Arc<Engine>,
    config: DockerConfig,
    mount_states: &'a MountStates,
    front: &'a FrontEnd,
    /// When to stop waiting, and say what for.
    deadline: Instant,
}

impl Call<'_> {
    /// Starts an operation or joins it, and waits until it ends or the deadline passes.
    async fn submit(&self, id: OperationId, request: Request) -> Result<OperationView> {
        let wait = self.deadline.saturating_duration_since(Instant::now());
        submit(&self.engine, id, request, wait).await
    }

    /// As [`Self::submit`], and fails unless the operation has succeeded.
    async fn run(&self, request: Request) -> Result<()> {
        succeeded(&self.submit(new_id(), request).await?)
    }

    /// Waits for an operation that is on record to succeed.
    async fn join(&self, key: OperationKey) -> Result<()> {
        succeeded(&self.outcome(key).await?)
    }

    /// An operation that is on record, at its end or at the deadline.
    async fn outcome(&self, key: OperationKey) -> Result<OperationView> {
        let mut follower = self.engine.follow(key.clone());
        if let Ok(ended) = timeout_at(self.deadline, follower.end(true)).await {
            ended?;
        }
        Ok(self.engine.operation(key).await?)
    }
}

async fn submit(
    engine: &Arc<Engine>,
    id: OperationId,
    request: Request,
    wait: Duration,
) -> Result<OperationView> {
    let submission = Submission {
        caller: Caller::ContainerEngine,
        id,
        request,
        requested_by: Text::new("docker"),
    };
    Ok(engine.submit(submission, Mode::Wait(wait)).await?)
}

fn new_id() -> OperationId {
    OperationId::generated(Uuid::new_v4())
}

/// The protocol has no "pending", so that too is a failure.
fn succeeded(view: &OperationView) -> Result<()> {
    let operation = &view.operation;
    let (id, state) = (&operation.key.id, operation.state);
    let sentence = match waiting(view) {
        Some(waiting) => {
            format!("{waiting}; it goes on, so try again, or see `diskward op show {id}`")
        }
        None if state == OperationState::Finished => return Ok(()),
        None => {
            let why = (operation.message.as_ref().or(operation.last_error.as_ref()))
                .map_or_else(String::new, |why| format!(": {why}"));
            let subject = subject(operation);
            format!("{subject} ended as {state}{why}; see `diskward op show {id}`")
        }
    };
    Err(unfinished(sentence))
}

/// What it waits for, if it is pending.
fn waiting(view: &OperationView) -> Option<String> {
    let (operation, wait) = (&view.operation, view.wait.as_ref());
    let on = wait.map_or("its turn", |wait| &wait.on);
    let obstacle = wait.and_then(|wait| wait.obstacle.as_ref());
    let why = (obstacle.or(operation.last_error.as_ref()))
        .map_or_else(String::new, |why| format!(" ({why})"));
    (operation.is_pending())
        .then(|| format!("{} is still waiting for {on}{why}", subject(operation)))
}

fn subject(operation: &Operation) -> String {
    let kind = operation.kind();
    (operation.disk()).map_or(kind.to_owned(), |disk| format!("{kind} of {disk}"))
}

/// What the engine's user is told, in one sentence.
#[derive(Clone, Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The work was accepted, and has failed or is not done yet.
    #[error("{0}")]
    Unfinished(Text),
    /// Nothing says whether the volume exists.
    #[error(transparent)]
    ExistenceUnknown(Refusal),
}

type Result<T> = std::result::Result<T, Failure>;

fn unfinished(why: impl AsRef<str>) -> Failure {
    Failure::Unfinished(Text::new(why))
}

/// Turns "not found" into `None`.
fn if_found<T>(result: std::result::Result<T, impl Into<Failure>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(failure) if failure.is(Reason::NotFound) => Ok(None),
        found => found.map(Some),
    }
}

impl Failure {
    /// Whether it says nothing about the volume, only that the ledger cannot be asked now.
    fn is_outage(&self) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.reason.retry_after().is_some())
    }

    fn is(&self, reason: Reason) -> bool {
        matches!(self, Self::Refused(refusal) if refusal.reason == reason)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error.into())
    }
}
