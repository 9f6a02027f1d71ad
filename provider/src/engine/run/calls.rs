//! Making the call that a worker asks for.

use std::sync::Arc;

use tokio_retry::{RetryIf, strategy::FibonacciBackoff};
use tracing::field::display;

use crate::{
    engine::{Engine, crash, transact::CallPermit},
    model::{AssetKind, AssetRef, Code, Failure, Intent, Method, Outcome, Text},
    plugin::Plugin,
    rules::{replay, worker::PlannedCall},
};

impl Engine {
    pub(super) async fn call(
        self: &Arc<Self>,
        planned: &PlannedCall,
        permit: Option<&CallPermit>,
    ) -> Outcome {
        let (intent, step) = (&planned.intent, planned.flight.step);
        let busy = || Failure::NotSent(Text::new("the plugin had too many calls under way"));
        let permit = permit.ok_or_else(busy)?;
        if intent.progress.last_error.is_some() {
            self.metrics.retry(&intent.site.plugin);
        }
        let send = || self.send(&permit.plugin, planned);
        let first = send().await?;
        if !replay::is_due(intent, &first) {
            return Ok(first);
        }
        // A driver may answer before it lets go of its lock on the volume.
        let is_locked = |it: &Failure| matches!(it, Failure::Plugin(Code::Aborted, _));
        let second = RetryIf::start(FibonacciBackoff::from_millis(100).take(6), send, is_locked);
        let (second, intent) = (Box::pin(second).await, intent.clone());
        self.transact(move |tx, env| replay::judge(tx, env, &intent, step, &first, &second))
            .await
            .map_err(replay::unanswered)?
    }

    async fn send(self: &Arc<Self>, plugin: &Plugin, planned: &PlannedCall) -> Outcome {
        let PlannedCall { intent, call, .. } = planned;
        let (subject, method) = (planned.subject.as_ref(), planned.flight.step.method());
        let (config, mut sent) = (self.config(), false);
        crash::point(format_args!("before:{method}"));
        let calling = async {
            sent = true;
            let (name, profile) = (&intent.site.plugin, intent.profile.as_ref());
            let secrets = config.catalog.secrets_for(&intent.secrets, name, profile);
            // Boxed, so that a task which only waits does not carry the state of a call.
            Box::pin(plugin.call(call, &secrets)).await
        };
        let calling = Box::pin(self.guarded(planned, calling));
        let owner = intent.owner.clone().unwrap_or_else(|| self.me());
        let answer = self.guard.within(&owner, calling).await;
        let outcome = answer.unwrap_or_else(|| {
            let why = Text::new("this member could not renew its lease");
            Err(match sent {
                true => Failure::Transport(Code::Cancelled, why),
                false => Failure::NotSent(why),
            })
        });
        crash::point(format_args!("after:{method}"));
        log_call(intent, subject, method, &outcome);
        outcome
    }
}

fn log_call(intent: &Intent, subject: Option<&AssetRef>, method: Method, outcome: &Outcome) {
    let name_of = |kind| subject?.name_if(kind).map(display);
    let origin = intent.leftover().map(|leftover| &leftover.origin);
    macro_rules! log {
        ($level:ident, $($rest:tt)*) => {
            tracing::$level!(
                operation = intent.operation.as_ref().or(origin).map(|key| display(&key.id)),
                disk = name_of(AssetKind::Disk),
                snapshot = name_of(AssetKind::Snapshot),
                plugin = %intent.site.plugin,
                leftover = origin.map(|_| display(intent.id)),
                $($rest)*
            )
        };
    }
    let attempt = intent.progress.failures.saturating_add(1);
    match outcome {
        Ok(_) if intent.operation.is_some() => log!(debug, "{method}: OK"),
        Ok(_) => log!(info, "{method}: OK"),
        Err(failure) => log!(warn, attempt, "{method}: {failure}"),
    }
}
