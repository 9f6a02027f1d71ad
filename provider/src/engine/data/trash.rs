//! Purging the trash, and showing what is in it.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use crate::{
    engine::{Engine, Mode, Notice},
    model::{
        Asset, AssetKind, AssetState, Error, Operation, Page, Paging, Range, Read, Request, Result,
        Time,
    },
    rules::trash::{self, Dependents},
};

/// What waits for its plugin or its snapshots, or was put there by another member, is noticed by then.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const SOON: Duration = Duration::from_secs(1);
/// It rests this many times as long as it has read.
const REST: u32 = 20;
/// So many failures in a row are no passing fault.
const FAILURES: u32 = 3;

pub struct TrashView {
    pub asset: Asset,
    /// `None` if it stays until it is purged.
    pub purge_at: Option<Time>,
    pub waiting_on: Option<String>,
}

impl Engine {
    pub(in crate::engine) async fn purge_trash(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            let pause = self.purge_due().await.unwrap_or(SOON);
            let rest = (began.elapsed() * REST).min(SOON);
            sleep(rest).await;
            let _ = timeout(pause.saturating_sub(rest), self.purge_due.notified()).await;
        }
    }

    /// Has the trash looked at if an operation may have added to it, or freed something in it.
    pub(in crate::engine) fn review_trash(&self, ended: &Operation) {
        use Request::{DestroyDisk, DestroySnapshot, ForgetSnapshot, PurgeTrash, ResumePlugin};
        match &ended.request {
            Some(DestroyDisk { .. }) if self.config().catalog.trash_for.is_none() => {}
            Some(
                DestroyDisk { .. }
                | DestroySnapshot { .. }
                | ForgetSnapshot { .. }
                | PurgeTrash { .. }
                | ResumePlugin { .. },
            ) => self.purge_due.notify_one(),
            Some(it) if it.has_steps() => self.purge_due.notify_one(),
            Some(_) | None => {}
        }
    }

    /// Returns how long it is until there may be more.
    async fn purge_due(self: &Arc<Self>) -> Result<Duration> {
        let is_up = self
            .setup()
            .plugins
            .values()
            .all(|it| it.plugin.facts().is_some());
        let (mut after, mut pause) = (None::<String>, if is_up { LONGEST_PAUSE } else { SOON });
        loop {
            let (page, soonest) = self
                .consult(move |tx, env| trash::due(tx, env, after.as_deref()))
                .await?;
            pause = soonest.map_or(pause, |at| at.since(self.clock.now()).min(pause));
            for (id, purge) in page.items {
                match self.submit(purge, Mode::Wait(Duration::ZERO)).await {
                    Err(Error::Refused(why)) if why.reason.retry_after().is_none() => {
                        self.transact(move |tx, env| trash::refused(tx, env, &id, &why.message))
                            .await?;
                        pause = Duration::ZERO;
                    }
                    submitted => drop(submitted?),
                }
            }
            after = page.next;
            if after.is_none() {
                return Ok(pause);
            }
        }
    }

    /// The first to be purged first.
    pub async fn trash(
        &self,
        paging: Paging,
        wanted: impl Fn(&Asset) -> bool + Send + 'static,
    ) -> Result<Page<TrashView>> {
        self.consult(move |tx, env| {
            let mut dependents = Dependents::default();
            tx.page::<Asset>(paging.range(Asset::BY_PURGE, ""))?
                .filter_map(|asset| {
                    let Some(entry) = asset.trash.as_ref().filter(|_| wanted(&asset)) else {
                        return Ok(None);
                    };
                    let setback = entry
                        .setback
                        .as_ref()
                        .map(|it| format!("another attempt, after {}", it.why));
                    let waiting_on = match asset.state {
                        AssetState::Destroying => Some("its delete".to_owned()),
                        _ => dependents.of(tx, env, &asset)?.or(setback),
                    };
                    Ok(Some(TrashView {
                        purge_at: trash::purge_at(tx, env, entry),
                        waiting_on,
                        asset,
                    }))
                })
        })
        .await
    }

    /// Those whose purge keeps failing. They are among the first in the index.
    pub(in crate::engine) async fn unpurged(&self) -> Result<Vec<Notice>> {
        let rows = self
            .read(|tx| tx.scan_each::<Asset>(Range::of(Asset::BY_PURGE, "")))
            .await?;
        let notice = |asset: Asset| {
            let setback = asset
                .trash
                .as_ref()?
                .setback
                .as_ref()
                .filter(|it| it.count >= FAILURES)?;
            let (was, count) = (asset.as_known(), setback.count);
            let detail = format!(
                "{was} is due to leave the trash, and its purge has failed {count} times: {}",
                setback.why
            );
            let repair = format!("diskward trash purge {}", asset.at.name);
            Some(Notice {
                volume_id: asset
                    .backend_id
                    .clone()
                    .filter(|_| was.kind == AssetKind::Disk),
                ..Notice::new(
                    "unpurged",
                    &asset.site.plugin,
                    setback.since,
                    detail,
                    &repair,
                )
            })
        };
        Ok(rows
            .into_iter()
            .filter_map(|it| notice(it.1.ok()?))
            .collect())
    }
}
