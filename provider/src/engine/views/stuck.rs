//! Operations that a plugin keeps putting off.
//!
//! ABORTED and UNAVAILABLE mean "ask again", so they are retried without limit. Some drivers
//! also give them for what will never succeed, and only a person can tell which it is.

use std::time::Duration;

use super::Notice;
use crate::{
    engine::Engine,
    model::{AssetKind, Code, Intent, KEY, Read, Result},
    rules,
};

/// Or `give_up_after`, if that is shorter.
const PATIENCE: Duration = Duration::from_secs(20);
const LEAST_ATTEMPTS: u32 = 3;
const MOST_SHOWN: usize = 100;

impl Engine {
    pub(super) async fn stuck_operations(&self) -> Result<Vec<Notice>> {
        let (now, config) = (self.clock.now(), self.config());
        self.read(move |tx| {
            let mut notices = Vec::new();
            tx.each(KEY, "", |intent: Intent| {
                let (progress, plugin) = (&intent.progress, &intent.site.plugin);
                if let (Some(key), Some(since)) = (&intent.operation, progress.failing_since)
                    && let Some(error) = progress.last_answer(&[Code::Aborted, Code::Unavailable])
                    && let Some(offer) = config.catalog.plugins.get(plugin)
                    && offer.site == intent.site
                    && now.since(since) >= PATIENCE.min(offer.policy.give_up_after)
                    && progress.failures >= LEAST_ATTEMPTS
                    && notices.len() < MOST_SHOWN
                {
                    let attempts = progress.failures;
                    let (remedy, command) = match intent.work.is_create() {
                        true => (
                            "correct the request and make it anew, after you cancel this one; its leftover needs `diskward leftover dismiss` if the plugin made nothing",
                            "cancel",
                        ),
                        false => ("put it right, and the operation goes on", "retry"),
                    };
                    let detail = format!(
                        "operation {key} is still pending after {attempts} attempts, and its last answer was {error}; if that is a lasting fault, {remedy}"
                    );
                    let repair = format!("diskward op {command} {}", key.arguments(true));
                    let subject = rules::subject(tx, &intent);
                    notices.push(Notice {
                        disk: subject.and_then(|it| it.name_if(AssetKind::Disk).cloned()),
                        ..Notice::new(Notice::STUCK, plugin, since, detail, &repair)
                    });
                }
                Ok(())
            })?;
            Ok(notices)
        })
        .await
    }
}
