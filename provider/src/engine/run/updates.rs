//! Delivering a framework's status updates. A subscription is only a position in
//! the ledger's queue, so a slow or absent subscriber holds no memory and delays nobody.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use crate::{
    engine::{Engine, OperationView, crash, watchers::Watch},
    model::{
        FrameworkName, KeyPart, Leader, OperationId, OperationKey, Range, Read, Result, Update,
        UpdateId,
    },
    rules::{self, frameworks},
    support::backoff::{Doubling, doubling},
};

/// No stream is silent for longer.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
const PAGE: usize = 64;

pub enum Delivery {
    Update(Box<Update>, OperationView),
    Heartbeat,
}

pub struct Subscription {
    engine: Arc<Engine>,
    leader: Leader,
    changes: Watch<FrameworkName, ()>,
    ready: VecDeque<(Update, OperationView)>,
    /// The queue position of the newest update sent on this stream.
    sent: Option<String>,
    resend: Option<Resend>,
    pauses: Doubling,
}

/// A pass over what was sent and is still unacknowledged.
struct Resend {
    due: Instant,
    /// Newer updates have not waited a whole pause, and are left to the next pass.
    through: String,
    reached: Option<String>,
}

fn resend_pauses() -> Doubling {
    doubling(Duration::from_secs(2), Duration::from_mins(1))
}

impl Engine {
    /// The epoch is durable, and older streams are told, before the first update is read.
    pub async fn subscribe(self: &Arc<Self>, leader: Leader) -> Result<Subscription> {
        let changes = self.frameworks.watch(leader.framework.clone());
        self.lead(leader.clone()).await?;
        crash::point("subscribed");
        tracing::info!(framework = %leader.framework, epoch = leader.epoch, "subscribed");
        Ok(Subscription {
            engine: self.clone(),
            leader,
            changes,
            ready: VecDeque::new(),
            sent: None,
            resend: None,
            pauses: resend_pauses(),
        })
    }

    /// Checks a leader's epoch, and records it if it is new.
    pub async fn lead(&self, leader: Leader) -> Result<()> {
        self.transact(move |tx, _| frameworks::lead(tx, &leader).map(drop))
            .await
    }

    pub async fn acknowledge(&self, leader: Leader, id: UpdateId) -> Result<()> {
        self.transact(move |tx, env| frameworks::acknowledge(tx, env, &leader, id))
            .await?;
        crash::point("acknowledged");
        Ok(())
    }

    pub async fn reconcile_operations(
        &self,
        leader: Leader,
        ids: Vec<OperationId>,
    ) -> Result<Vec<OperationView>> {
        let viewer = self.viewer();
        let views = self.transact(move |tx, env| {
            let operations = frameworks::reconcile(tx, env, &leader, &ids)?;
            operations
                .into_iter()
                .map(|operation| viewer.operation(tx, operation.into()))
                .collect()
        });
        let views = views.await?;
        crash::point("reconciled");
        Ok(views)
    }
}

impl Subscription {
    /// An error ends the stream, and says why: a newer leader, retirement or a stop.
    pub async fn next(&mut self) -> Result<Delivery> {
        let heartbeat = Instant::now() + HEARTBEAT;
        loop {
            if let Some((update, view)) = self.ready.pop_front() {
                return Ok(Delivery::Update(update.into(), view));
            }
            self.fill().await?;
            if !self.ready.is_empty() {
                continue;
            }
            if Instant::now() >= heartbeat {
                return Ok(Delivery::Heartbeat);
            }
            let wake = (self.resend.as_ref()).map_or(heartbeat, |it| it.due.min(heartbeat));
            let wait = async {
                tokio::select! {
                    () = self.changes.changed() => {}
                    () = sleep_until(wake) => {}
                }
            };
            self.engine.unless_stopping(wait).await?;
        }
    }

    async fn fill(&mut self) -> Result<()> {
        if let Some(mut resend) = self.resend.take_if(|resend| resend.due <= Instant::now()) {
            let mut due = self.queued_after(resend.reached.clone()).await?;
            due.retain(|(update, _)| update.queue_position() <= resend.through);
            match due.last() {
                Some((last, _)) => {
                    resend.reached = Some(last.queue_position());
                    self.resend = Some(resend);
                    self.ready.extend(due);
                    return Ok(());
                }
                None if resend.reached.is_some() => self.schedule_resend(),
                // Everything was acknowledged in time, so the back-off starts over.
                None => {
                    self.pauses = resend_pauses();
                    if self.sent.as_ref() != Some(&resend.through) {
                        self.schedule_resend();
                    }
                }
            }
        }
        let fresh = self.queued_after(self.sent.clone()).await?;
        if let Some((last, _)) = fresh.last() {
            self.sent = Some(last.queue_position());
            self.ready.extend(fresh);
            if self.resend.is_none() {
                self.schedule_resend();
            }
        }
        Ok(())
    }

    fn schedule_resend(&mut self) {
        let due = Instant::now() + self.pauses.pause();
        self.resend = self.sent.clone().map(|through| Resend {
            due,
            through,
            reached: None,
        });
    }

    async fn queued_after(&self, after: Option<String>) -> Result<Vec<(Update, OperationView)>> {
        let (leader, viewer) = (self.leader.clone(), self.engine.viewer());
        let read = self.engine.read(move |tx| {
            frameworks::check_leader(tx, &leader)?;
            let prefix = leader.framework.prefix();
            let range = Range::of(Update::BY_QUEUE, &prefix).after(after.as_deref());
            let with_view = |update: Update| {
                let key = OperationKey {
                    framework: Some(update.framework.clone()),
                    id: update.operation.clone(),
                };
                let operation = rules::operation(tx, &key)?;
                Ok((update, viewer.operation(tx, operation.into())?))
            };
            let page = tx.page(range.limit(PAGE))?;
            page.items.into_iter().map(with_view).collect()
        });
        read.await
    }
}
