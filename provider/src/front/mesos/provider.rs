//! One provider's loop: take in news, commit the books, start errands, tell the agent.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{
    books::Books,
    errands::Errands,
    id::Token,
    link::{Link, News},
    session::{Applicant, Rebuff},
    store::{self, Owner},
    underway::{Done, Underway},
    wire::{Call, Event, State},
};
use crate::{
    config::{mesos as config, mesos::Mesos},
    engine::Engine,
    front::gate::{FrontEndStatus, Gate},
    model::{PluginName, Result, Text},
};

/// Before the ledger, or a plugin that did not give its capacity, is asked again.
const PAUSE: Duration = Duration::from_secs(1);

pub struct Provider {
    gate: Arc<Gate>,
    owner: Owner,
    mesos: Mesos,
    errands: Errands,
    books: Books,
    /// What the ledger has.
    saved: Arc<Books>,
    link: Link,
    underway: Underway,
}

pub fn report(gate: &Gate, plugin: &PluginName, up: bool, detail: String) {
    let name = format!("mesos/{plugin}");
    gate.report(FrontEndStatus { name, up, detail });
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
        let books = engine.read(move |tx| store::load(tx, &whose)).await?;
        let errands = Errands {
            engine,
            plugin: owner.plugin.clone(),
            framework: books.account.framework.clone(),
            settings,
            publish_timeout: mesos.publish_timeout,
        };
        Ok(Self {
            link: Link::new(applicant(&mesos, &errands, &books)),
            saved: Arc::new(books.clone()),
            underway: Underway::default(),
            gate,
            owner,
            mesos,
            errands,
            books,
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
            let resend = self.link.dialogue().and_then(|it| it.next_resend());
            if draining && resend.is_none() && !self.underway.is_publishing() {
                return;
            }
            let timers = [resend, self.underway.next_due()].into_iter().flatten();
            let due = timers.min().filter(|_| !draining);
            engine_has_updates = false;
            tokio::select! {
                news = self.link.news() => self.hear(news),
                done = self.underway.next() => {
                    engine_has_updates = matches!(done, Done::Publishing(..));
                    self.record(done);
                }
                () = sleep_until(due.unwrap_or_else(Instant::now).into()), if due.is_some() => {}
                () = stop.cancelled(), if !draining => {}
            }
        }
    }

    /// Nothing is started or said that the ledger does not have.
    async fn turn(&mut self, draining: bool, engine_has_updates: bool) {
        let mut calls = Vec::new();
        if let Some(dialogue) = self.link.dialogue() {
            for (uuid, failure) in self.underway.answers(&self.books) {
                if let Some(why) = &failure {
                    tracing::warn!("a launch fails for want of its disks: {}", Text::new(why));
                }
                dialogue.published(uuid, failure.is_none());
            }
            calls = match draining {
                true => dialogue.poll_replies(),
                false => dialogue.poll(&mut self.books, Instant::now(), Token::random()),
            };
        }
        if engine_has_updates || self.books != *self.saved {
            self.save().await;
        }
        self.underway
            .start(&self.books, &self.errands, Instant::now());
        for call in calls {
            let Link::Up(up) = &mut self.link else { break };
            log(&call);
            // A later call must not overtake one whose fate is unknown, so we start afresh.
            if let Err(why) = up.session.send(&call).await {
                self.resubscribe(&why.into());
            }
        }
    }

    /// Outlasts a fault, or a lapsed lease, without closing the stream: operations are
    /// never sent again, and leaving abruptly can abort the agent.
    async fn save(&mut self) {
        let new = Arc::new(self.books.clone());
        loop {
            let (owner, old, books) = (self.owner.clone(), self.saved.clone(), new.clone());
            let engine = &self.errands.engine;
            let saved = engine.transact(move |tx, env| store::save(tx, env, &owner, &old, &books));
            let Err(error) = saved.await else { break };
            let detail = format!("waiting for the ledger, and trying each second: {error}");
            report(&self.gate, &self.owner.plugin, false, detail);
            sleep(PAUSE).await;
        }
        self.saved = new;
    }

    fn hear(&mut self, news: News) {
        match news {
            News::Subscribed(identity) => {
                let id = Text::new(&identity.provider.value);
                tracing::info!(provider = %id, "subscribed to the Mesos agent");
                self.books.identify(Some(identity));
            }
            News::Events(events) => events.into_iter().for_each(|event| self.handle(event)),
            News::Failed(rebuff) => self.resubscribe(&rebuff),
        }
    }

    fn handle(&mut self, event: Event) {
        let (Some(dialogue), books) = (self.link.dialogue(), &mut self.books) else {
            return;
        };
        match event {
            Event::ApplyOperation { apply_operation } => dialogue.apply(books, apply_operation),
            Event::AcknowledgeOperationStatus {
                acknowledge_operation_status: acknowledge,
            } => dialogue.acknowledge(books, &acknowledge),
            Event::ReconcileOperations {
                reconcile_operations: reconcile,
            } => dialogue.reconcile(books, &reconcile.operation_uuids),
            Event::PublishResources {
                publish_resources: it,
            } => self
                .underway
                .publish(books, &self.errands, it.uuid, &it.resources),
            Event::Teardown => {
                books.identify(None);
                let why = "an operator marked the provider gone; it takes a new id unless its \
                           plugin leaves the configuration";
                self.resubscribe(&why.to_owned().into());
            }
            Event::Subscribed { .. } | Event::Unknown => {}
        }
    }

    fn record(&mut self, done: Done) {
        let interval = self.mesos.refresh_interval;
        let next = |answered| {
            Instant::now()
                + if answered {
                    interval
                } else {
                    interval.min(PAUSE)
                }
        };
        let agreement = self.underway.record(&mut self.books, done, next);
        if let Some(dialogue) = self.link.dialogue() {
            dialogue.note(agreement);
        }
    }

    fn resubscribe(&mut self, rebuff: &Rebuff) {
        self.underway.forget_publishes();
        let applicant = applicant(&self.mesos, &self.errands, &self.books);
        self.link.retry(applicant, rebuff);
    }

    fn reconfigure(&mut self) {
        if let Some(mesos) = &self.errands.engine.config().mesos
            && let Some(settings) = mesos.providers.get(&self.owner.plugin)
            && *mesos != self.mesos
        {
            self.errands.settings = settings.clone();
            self.errands.publish_timeout = mesos.publish_timeout;
            self.mesos = mesos.clone();
        }
    }

    fn report(&self) {
        let Books {
            disks, operations, ..
        } = &self.books;
        let pending = operations.values().filter(|it| it.ending.is_none()).count();
        let counts = [
            ("disks", disks.len()),
            ("pending operations", pending),
            ("unacknowledged statuses", operations.len() - pending),
            (
                "disks to erase",
                disks.values().filter(|it| it.erase_due).count(),
            ),
        ];
        let counts = counts.iter().filter(|(_, count)| *count > 0);
        let framework = format!("framework {}", self.errands.framework);
        let mut parts = vec![self.link.to_string(), framework];
        parts.extend(counts.map(|(what, count)| format!("{what}: {count}")));
        parts.extend(
            (self.underway.stock_error.iter()).map(|why| format!("capacity unknown: {why}")),
        );
        if self.errands.settings.profiles.is_empty() {
            parts.push("no profile selects it, so check its name and plugin_type".into());
        }
        let up = matches!(self.link, Link::Up(_));
        report(&self.gate, &self.owner.plugin, up, parts.join("; "));
    }
}

fn applicant(mesos: &Mesos, errands: &Errands, books: &Books) -> Applicant {
    Applicant {
        agent: mesos.agent.clone(),
        provider_type: mesos.provider_type.clone(),
        name: errands.settings.name.clone(),
        identity: books.account.identity.clone(),
    }
}

fn log(call: &Call) {
    match call {
        Call::UpdateOperationStatus {
            operation_uuid: uuid,
            status,
            ..
        } if status.state != State::Finished => {
            let detail = (status.message.as_ref()).map(|it| tracing::field::display(Text::new(it)));
            tracing::info!(operation = %uuid, detail, "telling Mesos: {:?}", status.state);
        }
        _ => tracing::debug!("telling Mesos: {}", <&str>::from(call)),
    }
}
