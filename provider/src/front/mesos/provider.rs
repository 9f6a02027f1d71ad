//! One provider's loop: take an event, commit the state, start tasks, and tell the agent.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    task::JoinSet,
    time::{sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    backend::Backend,
    connection::{Connection, Received},
    disks::DiskOperation,
    id::MesosUuid,
    launches::Launches,
    operations::Outcome,
    refresh::Observed,
    session::{SubscribeError, Subscriber},
    state::{ProviderState, Resync},
    store::{self, Owner},
    wire::{Call, Event, OperationState},
};
use crate::{
    config::{mesos as config, mesos::Mesos},
    engine::Engine,
    front::gate::Gate,
    model::{PluginName, Refusal, Result, Text},
};

/// Before the ledger, or a plugin that did not give its capacity, is asked again.
const PAUSE: Duration = Duration::from_secs(1);

pub struct Provider {
    gate: Arc<Gate>,
    owner: Owner,
    mesos: Mesos,
    backend: Backend,
    state: ProviderState,
    /// What the ledger has.
    saved: Arc<ProviderState>,
    connection: Connection,
    tasks: JoinSet<Done>,
    /// The operations that have a task.
    running: BTreeSet<MesosUuid>,
    launches: Launches,
    refresh: Refresh,
    /// Why the pools may be out of date.
    capacity_error: Option<String>,
}

enum Done {
    Operation(MesosUuid, Outcome),
    Erase(String, Result<(), Refusal>),
    Publish(MesosUuid, Result<(), Refusal>),
    Refresh(Result<Observed>),
}

#[derive(PartialEq)]
enum Refresh {
    DueAt(Instant),
    Running,
    /// An operation has ended meanwhile, so the answer fits neither the old state nor the new.
    Outdated,
}

pub fn report(gate: &Gate, plugin: &PluginName, up: bool, detail: String) {
    gate.report(format!("mesos/{plugin}"), up, detail);
}

impl Provider {
    pub async fn load(
        gate: Arc<Gate>,
        engine: Arc<Engine>,
        mesos: Mesos,
        plugin: PluginName,
        settings: config::Provider,
    ) -> Result<Self> {
        let member = engine.member();
        let owner = Owner { member, plugin };
        let whose = owner.clone();
        let state = engine.read(move |tx| store::load(tx, &whose)).await?;
        let backend = Backend {
            engine,
            plugin: owner.plugin.clone(),
            framework: state.registration.framework.clone(),
            settings,
            publish_timeout: mesos.publish_timeout,
        };
        Ok(Self {
            connection: Connection::new(subscriber(&mesos, &backend, &state)),
            saved: Arc::new(state.clone()),
            tasks: JoinSet::new(),
            running: BTreeSet::new(),
            launches: Launches::default(),
            refresh: Refresh::DueAt(Instant::now()),
            capacity_error: None,
            gate,
            owner,
            mesos,
            backend,
            state,
        })
    }

    /// Runs until it is stopped and the agent owes it no acknowledgement: one that arrives
    /// just after the stream has closed aborts the agent.
    pub async fn run(mut self, stop: CancellationToken) {
        let mut engine_has_updates = false;
        loop {
            self.reconfigure();
            let draining = stop.is_cancelled();
            self.turn(draining, engine_has_updates).await;
            self.report();
            let resend = (self.connection.subscription()).and_then(|it| it.next_resend());
            if draining && resend.is_none() && self.launches.are_answered() {
                return;
            }
            let refresh = match self.refresh {
                Refresh::DueAt(due) => Some(due),
                Refresh::Running | Refresh::Outdated => None,
            };
            let timers = [resend, refresh].into_iter().flatten();
            let due = timers.min().filter(|_| !draining);
            engine_has_updates = false;
            tokio::select! {
                received = self.connection.receive() => self.receive(received),
                Some(done) = self.tasks.join_next() => match done {
                    Ok(done) => {
                        engine_has_updates = matches!(done, Done::Publish(..));
                        self.record(done);
                    }
                    Err(error) => tracing::error!("a task ended early: {error}"),
                },
                () = sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {}
                () = stop.cancelled(), if !draining => {}
            }
        }
    }

    /// Nothing is started or said that the ledger does not have.
    async fn turn(&mut self, draining: bool, engine_has_updates: bool) {
        let mut calls = Vec::new();
        if let Some(subscription) = self.connection.subscription() {
            for (uuid, failure) in self.launches.answers(&self.state) {
                if let Some(why) = &failure {
                    tracing::warn!(
                        "a launch fails because its disks are not available: {}",
                        Text::new(why)
                    );
                }
                subscription.published(uuid, failure.is_none());
            }
            calls = match draining {
                true => subscription.poll_replies(),
                false => subscription.poll(&mut self.state, Instant::now(), MesosUuid::random()),
            };
        }
        if engine_has_updates || self.state != *self.saved {
            self.save().await;
        }
        self.start_tasks();
        for call in calls {
            let Some(up) = self.connection.up() else {
                break;
            };
            log(&call);
            // A later call must not overtake one whose fate is unknown, so we start afresh.
            if let Err(why) = up.session.send(&call).await {
                self.resubscribe(&why.into());
            }
        }
    }

    /// Starts what the state calls for. It must be durable.
    fn start_tasks(&mut self) {
        for (&uuid, operation) in &self.state.operations {
            let Some(source) = operation.pending_source() else {
                continue;
            };
            let is_erasing = source.id().is_some_and(|id| self.launches.is_erasing(id));
            if !is_erasing && self.running.insert(uuid) {
                let operation = DiskOperation {
                    backend: self.backend.clone(),
                    uuid,
                    operation: operation.clone(),
                    disk: source.id().and_then(|id| self.state.disks.get(id)).cloned(),
                };
                let task = async move { Done::Operation(uuid, operation.run().await) };
                self.tasks.spawn(task.in_current_span());
            }
        }
        for (id, disk) in self.launches.start_erases(&self.state) {
            self.spawn(|backend| async move { Done::Erase(id, backend.erase(&disk).await) });
        }
        if matches!(self.refresh, Refresh::DueAt(due) if due <= Instant::now()) {
            self.refresh = Refresh::Running;
            let disks = self.state.disks.iter();
            let disks = (disks.filter_map(|(id, disk)| Some((id.clone(), disk.asset?)))).collect();
            self.spawn(|backend| async move { Done::Refresh(backend.observe(disks).await) });
        }
    }

    fn spawn<F: Future<Output = Done> + Send + 'static>(
        &mut self,
        task: impl FnOnce(Backend) -> F,
    ) {
        self.tasks
            .spawn(task(self.backend.clone()).in_current_span());
    }

    /// Waits out a fault, or a lapsed lease, without closing the stream: operations are
    /// never sent again, and leaving abruptly can abort the agent.
    async fn save(&mut self) {
        let new = Arc::new(self.state.clone());
        loop {
            let (owner, old, state) = (self.owner.clone(), self.saved.clone(), new.clone());
            let engine = &self.backend.engine;
            let saved = engine.transact(move |tx, env| store::save(tx, env, &owner, &old, &state));
            let Err(error) = saved.await else { break };
            let detail = format!("waiting for the ledger, and trying each second: {error}");
            report(&self.gate, &self.owner.plugin, false, detail);
            sleep(PAUSE).await;
        }
        self.saved = new;
    }

    fn receive(&mut self, received: Received) {
        match received {
            Received::Subscribed(identity) => {
                let id = Text::new(&identity.provider.value);
                tracing::info!(provider = %id, "subscribed to the Mesos agent");
                self.state.identify(Some(identity));
            }
            Received::Events(events) => events.into_iter().for_each(|event| self.handle(event)),
            Received::Failed(error) => self.resubscribe(&error),
        }
    }

    fn handle(&mut self, event: Event) {
        let (Some(subscription), state) = (self.connection.subscription(), &mut self.state) else {
            return;
        };
        match event {
            Event::ApplyOperation { apply_operation } => subscription.apply(state, apply_operation),
            Event::AcknowledgeOperationStatus {
                acknowledge_operation_status: acknowledge,
            } => subscription.acknowledge(state, &acknowledge),
            Event::ReconcileOperations {
                reconcile_operations: reconcile,
            } => subscription.reconcile(state, &reconcile.operation_uuids),
            Event::PublishResources {
                publish_resources: it,
            } => {
                for disk in self.launches.add(state, it.uuid, &it.resources) {
                    self.spawn(|backend| async move {
                        Done::Publish(it.uuid, backend.publish(&disk).await.map(drop))
                    });
                }
            }
            Event::Teardown => {
                state.identify(None);
                let why = "an operator marked the provider gone; it takes a new id unless its \
                           plugin leaves the configuration";
                self.resubscribe(&why.to_owned().into());
            }
            Event::Subscribed { .. } | Event::Unknown => {}
        }
    }

    fn record(&mut self, done: Done) {
        let resync = match done {
            Done::Operation(uuid, outcome) => {
                self.running.remove(&uuid);
                if self.refresh == Refresh::Running {
                    self.refresh = Refresh::Outdated;
                }
                self.state.conclude(uuid, outcome)
            }
            Done::Erase(id, result) => self.launches.erased(&mut self.state, id, result),
            Done::Publish(uuid, result) => return self.launches.published(uuid, result),
            Done::Refresh(_) if self.refresh == Refresh::Outdated => {
                self.refresh = Refresh::DueAt(Instant::now());
                return;
            }
            Done::Refresh(observed) => {
                self.capacity_error = match &observed {
                    Ok(it) => it.capacities.values().find_map(|it| it.clone().err()),
                    Err(error) => Some(error.to_string()),
                };
                let interval = match self.capacity_error {
                    None => self.mesos.refresh_interval,
                    Some(_) => self.mesos.refresh_interval.min(PAUSE),
                };
                self.refresh = Refresh::DueAt(Instant::now() + interval);
                observed.map_or(Resync::NotNeeded, |it| self.state.refresh(&it))
            }
        };
        if let Some(subscription) = self.connection.subscription() {
            subscription.note(resync);
        }
    }

    fn resubscribe(&mut self, error: &SubscribeError) {
        self.launches.forget();
        let subscriber = subscriber(&self.mesos, &self.backend, &self.state);
        self.connection.retry(subscriber, error);
    }

    fn reconfigure(&mut self) {
        if let Some(mesos) = &self.backend.engine.config().mesos
            && let Some(settings) = mesos.providers.get(&self.owner.plugin)
            && *mesos != self.mesos
        {
            self.backend.settings = settings.clone();
            self.backend.publish_timeout = mesos.publish_timeout;
            self.mesos = mesos.clone();
        }
    }

    fn report(&self) {
        let (disks, operations) = (&self.state.disks, &self.state.operations);
        let pending = operations.values().filter(|it| it.is_pending()).count();
        let to_erase = disks.values().filter(|it| it.erase_due).count();
        let counts = [
            ("disks", disks.len()),
            ("pending operations", pending),
            ("unacknowledged statuses", operations.len() - pending),
            ("disks to erase", to_erase),
        ];
        let counts = counts.iter().filter(|(_, count)| *count > 0);
        let framework = format!("framework {}", self.backend.framework);
        let mut parts = vec![self.connection.to_string(), framework];
        parts.extend(counts.map(|(what, count)| format!("{what}: {count}")));
        parts.extend((self.capacity_error.iter()).map(|why| format!("capacity unknown: {why}")));
        if self.backend.settings.profiles.is_empty() {
            parts.push("no profile selects it, so check its name and plugin_type".into());
        }
        let up = self.connection.is_up();
        report(&self.gate, &self.owner.plugin, up, parts.join("; "));
    }
}

fn subscriber(mesos: &Mesos, backend: &Backend, state: &ProviderState) -> Subscriber {
    Subscriber {
        agent: mesos.agent.clone(),
        provider_type: mesos.provider_type.clone(),
        name: backend.settings.name.clone(),
        identity: state.registration.identity.clone(),
    }
}

fn log(call: &Call) {
    match call {
        Call::UpdateOperationStatus {
            operation_uuid: uuid,
            status,
            ..
        } if status.state != OperationState::Finished => {
            let detail = (status.message.as_ref()).map(|it| tracing::field::display(Text::new(it)));
            tracing::info!(operation = %uuid, detail, "telling Mesos: {:?}", status.state);
        }
        _ => tracing::debug!("telling Mesos: {}", <&str>::from(call)),
    }
}
