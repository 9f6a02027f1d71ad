//! Records joined with what they wait for, since whatever waits must say on what.

use std::{path::PathBuf, sync::Arc};

use super::{Engine, Setup};
use crate::{
    model::{
        Asset, AssetRef, Intent, IntentId, KeyPart, Leftover, Member, MemberState, NextAttempt,
        Operation, OperationState, Pause, PluginName, Publication, Read, Request, Result, Text,
        Time,
    },
    rules,
};

pub struct OperationView {
    pub operation: Arc<Operation>,
    /// While it is pending.
    pub wait: Option<Wait>,
    /// Where a publish put its disk, if the disk is there now.
    pub path: Option<PathBuf>,
}

impl OperationView {
    pub(super) fn bare(operation: Arc<Operation>) -> Self {
        Self {
            operation,
            wait: None,
            path: None,
        }
    }
}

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

pub struct DiskView {
    pub disk: Asset,
    pub source: Option<AssetRef>,
    pub publications: Vec<Publication>,
}

/// What explaining a wait needs to know beyond the ledger.
pub struct Viewer {
    /// Absent when no sidecar runs.
    setup: Option<Arc<Setup>>,
    now: Time,
}

impl Engine {
    pub(super) fn viewer(&self) -> Viewer {
        Viewer {
            setup: Some(self.setup()),
            now: self.clock.now(),
        }
    }

    pub(super) async fn view(&self, operation: Arc<Operation>) -> Result<OperationView> {
        if !operation.is_pending() && !matches!(operation.request, Some(Request::PublishDisk(_))) {
            return Ok(OperationView::bare(operation));
        }
        let viewer = self.viewer();
        // Read afresh, so that the operation and its intent are of one moment.
        self.read(move |tx| viewer.operation(tx, rules::operation(tx, &operation.key)?.into()))
            .await
    }
}

impl Viewer {
    pub fn offline(now: Time) -> Self {
        Self { setup: None, now }
    }

    pub fn operation(&self, tx: &impl Read, operation: Arc<Operation>) -> Result<OperationView> {
        let intent = operation
            .intent
            .map(|id| tx.get::<Intent>(&id.key()))
            .transpose()?
            .flatten();
        let mut wait = intent
            .as_ref()
            .map(|intent| self.wait(tx, intent))
            .transpose()?;
        if let (Some(wait), Some(Intent { work, progress, .. })) = (&mut wait, &intent)
            && work.is_create()
            && operation.backend_id.is_some()
            && progress.last_error.is_none()
            && wait.next_attempt_at.is_some()
        {
            wait.on = "the snapshot to become ready to use".into();
        }
        let mut path = None;
        if let (
            Some(Request::PublishDisk(request)),
            Some(disk),
            Some(member),
            OperationState::Finished,
        ) = (
            &operation.request,
            &operation.asset,
            &operation.member,
            operation.state,
        ) {
            let publication = tx.get::<Publication>(&Publication::key_of(disk.id, member))?;
            path = publication.and_then(|publication| publication.path_for(&request.holder));
        }
        Ok(OperationView {
            operation,
            wait,
            path,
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

    fn wait(&self, tx: &impl Read, intent: &Intent) -> Result<Wait> {
        let (site, progress) = (&intent.site, &intent.progress);
        let since = progress.failing_since.unwrap_or(intent.created_at);
        let on = |on: String, since| Wait {
            on,
            since,
            next_attempt_at: None,
            calling: None,
            obstacle: None,
        };
        if let Some(name) = &intent.pinned_to
            && let Some(member) = tx.get::<Member>(name.as_str())?
            && member.state != MemberState::Active
        {
            let text = format!("member {name} to return; its state is {}", member.state);
            return Ok(on(text, member.seen_at));
        }
        if let Some(flight) = progress.flight {
            return Ok(Wait {
                calling: Some(progress.failures > 0),
                ..on(
                    format!("plugin {site} to answer {}", flight.step.method()),
                    flight.since,
                )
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
                ..on(text, intent.created_at)
            });
        }
        if let Some(what) = &progress.waits_for {
            return Ok(Wait {
                next_attempt_at: match progress.next_attempt {
                    NextAttempt::At(due) => Some(due),
                    NextAttempt::Now | NextAttempt::Parked => None,
                },
                ..on(what.to_string(), since)
            });
        }
        if let Some(Intent { progress, .. }) = rules::call_ahead(tx, intent)?
            && let Some(flight) = progress.flight
        {
            let text = format!("a {} of the same disk to end", flight.step.method());
            return Ok(on(text, flight.since));
        }
        if let Some(until) = progress.not_before {
            let text = "an unanswered attempt at its create, which could land after the delete";
            return Ok(Wait {
                next_attempt_at: Some(until),
                ..on(text.into(), since)
            });
        }
        if progress.next_attempt == NextAttempt::Parked {
            return Ok(on(
                "an operator to put the cause right and ask for a retry".into(),
                since,
            ));
        }
        if let Some(pause) = tx.get::<Pause>(&site.key())? {
            return Ok(on(
                format!(
                    "`diskward plugin resume {}`, because {}",
                    site.plugin, pause.why
                ),
                pause.since,
            ));
        }
        let Some(setup) = &self.setup else {
            return Ok(on("the sidecar to start".into(), since));
        };
        let runner = (intent.pinned_to.as_ref())
            .or(intent.owner.as_ref().map(|owner| &owner.member))
            .or(setup.ring.proposes(&site.plugin, intent.id));
        if let Some(member) = runner
            && let Some(eviction) = rules::queue::eviction_ahead(tx, member, intent)?
        {
            return Ok(Wait {
                obstacle: eviction.progress.waits_for.or(eviction.progress.last_error),
                ..on(
                    format!("member {member} to take down its stale mounts"),
                    eviction.created_at,
                )
            });
        }
        if runner.is_none() && setup.config.cluster.is_some() {
            return Ok(on(
                format!("plugin {site} to be up on a member that is not drained"),
                since,
            ));
        }
        let elsewhere = runner.filter(|member| **member != setup.joined.me.member);
        let health = setup
            .plugins
            .get(&site.plugin)
            .map(|hosted| hosted.plugin.health().borrow().clone());
        Ok(
            match (
                elsewhere,
                health.map(|health| (health.facts.map_err(|it| it.why), health.since)),
                progress.next_attempt,
            ) {
                (None, None, _) => on(
                    format!("plugin {site} to be put back into the configuration"),
                    since,
                ),
                (None, Some((Err(why), down_since)), _) => Wait {
                    obstacle: Some(why),
                    ..on(format!("plugin {site} to come up"), down_since.into())
                },
                (.., NextAttempt::At(due)) => Wait {
                    next_attempt_at: Some(due),
                    ..on("its next attempt".into(), since)
                },
                (Some(member), ..) => on(format!("member {member}"), since),
                (None, ..) if intent.work.is_publish() || intent.work.is_unpublish() => on(
                    format!("a check of its mounts, or its turn among the calls to plugin {site}"),
                    since,
                ),
                (None, ..) => on(format!("its turn among the calls to plugin {site}"), since),
            },
        )
    }
}
