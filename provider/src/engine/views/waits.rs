//! Records joined with what they wait for, since whatever waits must say on what.

use std::{path::PathBuf, sync::Arc};

use crate::{
    engine::{Engine, Setup},
    model::{
        AssetRef, Caller, Intent, IntentId, KeyPart, Leftover, Member, MemberState, NextAttempt,
        Operation, OperationId, OperationState, Pause, PluginName, Publication, Read, Request,
        Result, Sequence, Text, Time, Work,
    },
    rules::{self, procedure},
};

#[derive(Clone)]
pub struct OperationView {
    pub operation: Arc<Operation>,
    /// While it is pending.
    pub wait: Option<Wait>,
    /// Where a publish put its disk, if the disk is there now.
    pub path: Option<PathBuf>,
    /// The kind of work that nobody asked for, if it is that which is shown as an operation.
    pub background: Option<&'static str>,
    /// It is only what a dry run would have started.
    pub forecast: Option<Forecast>,
}

#[derive(Clone, Copy)]
pub struct Forecast {
    /// `None` if it takes no space, or the plugin cannot say.
    pub has_room: Option<bool>,
    /// The request would only join the operation.
    pub joins: bool,
}

impl OperationView {
    pub(in crate::engine) fn bare(operation: Arc<Operation>) -> Self {
        Self {
            operation,
            wait: None,
            path: None,
            background: None,
            forecast: None,
        }
    }

    /// Background work once it has gone.
    pub(in crate::engine) fn vanished(self) -> Self {
        let operation = Operation {
            state: OperationState::Finished,
            message: Some(Text::new(
                "it is no longer pending; `diskward events` shows what came of it",
            )),
            ..Operation::clone(&self.operation)
        };
        Self {
            background: self.background,
            ..Self::bare(operation.into())
        }
    }
}

#[derive(Clone)]
pub struct Wait {
    pub on: String,
    pub since: Time,
    pub next_attempt_at: Option<Time>,
    /// If a call is under way, whether it is a retry.
    pub calling: Option<bool>,
    /// Why no call can be made.
    pub obstacle: Option<Text>,
}

pub struct LeftoverView {
    pub id: IntentId,
    pub plugin: PluginName,
    pub subject: Option<AssetRef>,
    /// It is not retried until an operator says so.
    pub is_parked: bool,
    pub failures: u32,
    pub last_error: Option<Text>,
    pub leftover: Leftover,
    pub wait: Wait,
}

/// What explaining a wait needs to know beyond the ledger.
pub struct Viewer {
    /// Absent when no sidecar runs.
    setup: Option<Arc<Setup>>,
    now: Time,
}

impl Engine {
    pub(in crate::engine) fn viewer(&self) -> Viewer {
        Viewer {
            setup: Some(self.setup()),
            now: self.clock.now(),
        }
    }

    pub(in crate::engine) async fn view(&self, operation: Arc<Operation>) -> Result<OperationView> {
        if !operation.is_pending() && !matches!(operation.request, Some(Request::PublishDisk(_))) {
            return Ok(OperationView::bare(operation));
        }
        let viewer = self.viewer();
        // Read afresh, so that the operation and its intent are of one moment.
        self.read(move |tx| viewer.operation(tx, rules::operation(tx, &operation.key)?.into()))
            .await
    }
}

impl Wait {
    fn new(on: impl Into<String>, since: Time) -> Self {
        Self {
            on: on.into(),
            since,
            next_attempt_at: None,
            calling: None,
            obstacle: None,
        }
    }
}

impl Viewer {
    pub fn offline(now: Time) -> Self {
        Self { setup: None, now }
    }

    pub fn operation(&self, tx: &impl Read, operation: Arc<Operation>) -> Result<OperationView> {
        let intent = match operation.intent {
            Some(id) => tx.get::<Intent>(&id.key())?,
            None => None,
        };
        let mut wait = intent.as_ref().map(|it| self.wait(tx, it)).transpose()?;
        if let (Some(wait), Some(Intent { work, progress, .. })) = (&mut wait, &intent)
            && work.is_create()
            && operation.backend_id.is_some()
            && progress.last_error.is_none()
            && wait.next_attempt_at.is_some()
        {
            wait.on = "the snapshot to become ready to use".into();
        }
        if let Some(sequence) = procedure::of(tx, &operation)? {
            wait = Some(self.wait_for_step(tx, &operation, &sequence)?);
        }
        let mut path = None;
        if operation.state == OperationState::Finished
            && let Some(Request::PublishDisk(request)) = &operation.request
            && let (Some(disk), Some(member)) = (&operation.asset, &operation.member)
        {
            let publication = tx.get::<Publication>(&Publication::key_of(disk.id, member))?;
            path = publication.and_then(|publication| publication.path_for(&request.holder));
        }
        Ok(OperationView {
            wait,
            path,
            ..OperationView::bare(operation)
        })
    }

    /// Work that no operation waits for, as one with the intent's id.
    pub fn background(&self, tx: &impl Read, intent: &Intent) -> Result<OperationView> {
        let kind = match &intent.work {
            Work::Publish(_) => "REPAIR_MOUNT",
            Work::Unpublish(_) | Work::Evict(_) | Work::Detach(_) => "CLEAN_UP_MOUNT",
            _ => "CLEAN_UP",
        };
        let key = Caller::Operator.key(OperationId::generated(intent.id.0));
        let operation = Operation {
            requested_by: Some(Text::new("diskward")),
            site: Some(intent.site.clone()),
            member: intent.pinned_to.clone(),
            asset: rules::subject(tx, intent),
            attempts: intent.progress.failures,
            last_error: intent.progress.last_error.clone(),
            ..Operation::new(key, None, intent.created_at)
        };
        Ok(OperationView {
            wait: Some(self.wait(tx, intent)?),
            background: Some(kind),
            ..OperationView::bare(operation.into())
        })
    }

    /// A final leftover is not reported until it is due.
    pub fn leftover(&self, tx: &impl Read, intent: Intent) -> Result<Option<LeftoverView>> {
        let Some(leftover) = intent.reported_leftover(self.now).cloned() else {
            return Ok(None);
        };
        Ok(Some(LeftoverView {
            subject: rules::subject(tx, &intent),
            wait: self.wait(tx, &intent)?,
            id: intent.id,
            plugin: intent.site.plugin,
            is_parked: matches!(intent.progress.next_attempt, NextAttempt::Parked),
            failures: intent.progress.failures,
            last_error: intent.progress.last_error,
            leftover,
        }))
    }

    fn wait_for_step(
        &self,
        tx: &impl Read,
        whole: &Operation,
        sequence: &Sequence,
    ) -> Result<Wait> {
        let member = tx.get::<Member>(sequence.member.as_str())?;
        if let Some(member) =
            member.filter(|it| it.state != MemberState::Active && sequence.needs_its_member())
        {
            let text = format!(
                "member {} to return; its state is {}",
                member.name, member.state
            );
            return Ok(Wait::new(text, member.seen_at));
        }
        let Some(step) = procedure::step(tx, sequence)? else {
            let obstacle = sequence
                .procedure
                .as_ref()
                .and_then(|it| it.waits_for.clone());
            return Ok(Wait {
                obstacle,
                ..Wait::new("its next step", whole.touched_at)
            });
        };
        let intent = step
            .intent
            .map(|id| tx.get::<Intent>(&id.key()))
            .transpose()?
            .flatten();
        let Some((intent, request)) = intent.zip(step.request) else {
            return Ok(Wait::new("its copy", step.submitted_at));
        };
        let wait = self.wait(tx, &intent)?;
        let undo = if sequence.failure().is_some() {
            " and so undo it"
        } else {
            ""
        };
        Ok(Wait {
            on: format!("{}, to {request}{undo}", wait.on),
            obstacle: wait.obstacle.or(step.last_error),
            calling: None,
            ..wait
        })
    }

    fn wait(&self, tx: &impl Read, intent: &Intent) -> Result<Wait> {
        let (site, progress) = (&intent.site, &intent.progress);
        let since = progress.failing_since.unwrap_or(intent.created_at);
        if let Some(name) = &intent.pinned_to
            && let Some(member) = tx.get::<Member>(name.as_str())?
            && member.state != MemberState::Active
        {
            let text = format!("member {name} to return; its state is {}", member.state);
            return Ok(Wait::new(text, member.seen_at));
        }
        if let Some(flight) = progress.flight {
            let text = format!("plugin {site} to answer {}", flight.step.method());
            return Ok(Wait {
                calling: Some(progress.failures > 0),
                ..Wait::new(text, flight.since)
            });
        }
        if let Some(head) = rules::queue::ahead(tx, intent)? {
            let ahead = self.wait(tx, &head)?;
            let what = head.operation.map_or_else(
                || "earlier work on the disk".into(),
                |key| format!("operation {key}"),
            );
            let text = format!("{what}, which waits for {}", ahead.on);
            return Ok(Wait {
                next_attempt_at: ahead.next_attempt_at,
                obstacle: head.progress.last_error.or(ahead.obstacle),
                ..Wait::new(text, intent.created_at)
            });
        }
        if let Some(what) = &progress.waits_for {
            return Ok(Wait {
                next_attempt_at: match progress.next_attempt {
                    NextAttempt::At(due) => Some(due),
                    NextAttempt::Now | NextAttempt::Parked => None,
                },
                ..Wait::new(what.to_string(), since)
            });
        }
        if let Some(Intent { progress, .. }) = rules::call_ahead(tx, intent)?
            && let Some(flight) = progress.flight
        {
            let text = format!("a {} of the same disk to end", flight.step.method());
            return Ok(Wait::new(text, flight.since));
        }
        if let Some(until) = progress.not_before {
            let text = "an unanswered attempt at its create, which could land after the delete";
            return Ok(Wait {
                next_attempt_at: Some(until),
                ..Wait::new(text, since)
            });
        }
        if progress.next_attempt == NextAttempt::Parked {
            let text = "an operator to put the cause right and ask for a retry";
            return Ok(Wait::new(text, since));
        }
        if let Some(Pause { why, since, .. }) = tx.get(&site.key())? {
            let text = format!("`diskward plugin resume {}`, because {why}", site.plugin);
            return Ok(Wait::new(text, since));
        }
        match &self.setup {
            Some(setup) => wait_for_runner(tx, setup, intent, since),
            None => Ok(Wait::new("the sidecar to start", since)),
        }
    }
}

/// For an intent that is free to run, and so waits for a member or its plugin.
fn wait_for_runner(tx: &impl Read, setup: &Setup, intent: &Intent, since: Time) -> Result<Wait> {
    let site = &intent.site;
    let runner = (intent.pinned_to.as_ref())
        .or(intent.owner.as_ref().map(|owner| &owner.member))
        .or(setup.ring.proposes(&site.plugin, intent.id));
    if let Some(member) = runner
        && let Some(eviction) = rules::queue::eviction_ahead(tx, member, intent)?
    {
        let text = format!("member {member} to take down its stale mounts");
        return Ok(Wait {
            obstacle: eviction.progress.waits_for.or(eviction.progress.last_error),
            ..Wait::new(text, eviction.created_at)
        });
    }
    if runner.is_none() && setup.config.cluster.is_some() {
        let text = format!("plugin {site} to be up on a member that is not drained");
        return Ok(Wait::new(text, since));
    }
    let elsewhere = runner.filter(|member| **member != setup.joined.me.member);
    if elsewhere.is_none() {
        let Some(plugin) = setup.plugin(&site.plugin) else {
            let text = format!("plugin {site} to be put back into the configuration");
            return Ok(Wait::new(text, since));
        };
        let health = plugin.health().borrow().clone();
        if let Err(down) = health.facts {
            return Ok(Wait {
                obstacle: Some(down.why),
                ..Wait::new(format!("plugin {site} to come up"), health.since.into())
            });
        }
    }
    if let NextAttempt::At(due) = intent.progress.next_attempt {
        return Ok(Wait {
            next_attempt_at: Some(due),
            ..Wait::new("its next attempt", since)
        });
    }
    let text = match elsewhere {
        Some(member) => format!("member {member}"),
        None if intent.work.is_publish() || intent.work.is_unpublish() => {
            format!("a check of its mounts, or its turn among the calls to plugin {site}")
        }
        None => format!("its turn among the calls to plugin {site}"),
    };
    Ok(Wait::new(text, since))
}
