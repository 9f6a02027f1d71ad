//! Reading the history, and adding to it what no transaction of the rules knows of.

use std::{collections::BTreeSet, sync::Arc};

use super::{Engine, Hosted, Notice};
use crate::{
    model::{
        AssetName, Event, EventKind, KEY, KeyPart, Page, Paging, PluginName, Read, Result, Text,
        Time, Write,
    },
    rules,
    support::sync::lock,
};

#[derive(Clone)]
pub struct EventFilter {
    pub disk: Option<AssetName>,
    pub since: Time,
}

impl Engine {
    /// Oldest first.
    pub async fn events(&self, filter: EventFilter, paging: Paging) -> Result<Page<Event>> {
        self.read(move |tx| {
            let (index, prefix) = match &filter.disk {
                Some(disk) => (Event::BY_DISK, disk.prefix()),
                None => (KEY, String::new()),
            };
            let after = paging
                .after
                .clone()
                .max(Some(prefix.clone() + &filter.since.key()));
            let rows =
                tx.scan_each::<Event>(paging.range(index, &prefix).after(after.as_deref()))?;
            let next = rows.last().filter(|_| rows.len() == paging.size);
            Ok(Page {
                next: next.map(|(at, _)| at.clone()),
                // One that is damaged hides no other.
                items: rows.into_iter().flat_map(|(_, event)| event).collect(),
            })
        })
        .await
    }

    /// Nothing waits for this. While the ledger is away, the log alone has it.
    pub(super) fn add_event(
        self: &Arc<Self>,
        kind: EventKind,
        plugin: &PluginName,
        text: String,
        adapt: impl FnOnce(&mut Event),
    ) {
        let event = Event::new(self.clock.now(), &self.member(), kind, Text::new(text), "");
        let (engine, mut event) = (self.clone(), event.about(plugin, None));
        adapt(&mut event);
        if self.ledger_fault().is_none() {
            self.spawn(async move {
                // The date is that of the write, so that whoever follows the history meets it.
                let put = move |tx: &mut crate::ledger::Tx<'_>, env: &rules::Env<'_>| {
                    tx.put(&Event {
                        at: env.now,
                        ..event.clone()
                    })
                };
                let _ = engine.transact(put).await;
            });
        }
    }

    /// Records each restart of a plugin, and each time that it goes down and comes back.
    pub(super) async fn chronicle(self: &Arc<Self>, hosted: &Hosted) {
        let (mut health, mut restarts) = (hosted.plugin.health(), hosted.plugin.watch_restarts());
        let (name, mut was_up) = (&hosted.site.plugin, None);
        health.mark_changed();
        loop {
            let (kind, text) = tokio::select! {
                biased;
                Ok(()) = health.changed() => {
                    let now = health.borrow_and_update().facts.clone();
                    let before = was_up;
                    // Its first start is no news.
                    was_up = (now.is_ok() || before.is_some()).then_some(now.is_ok());
                    match (before, now) {
                        (Some(true), Err(down)) => (EventKind::PluginDown, format!("went down: {}", down.why)),
                        (Some(false), Ok(_)) => (EventKind::PluginUp, "is up again".to_owned()),
                        _ => continue,
                    }
                }
                Ok(()) = restarts.changed() => {
                    let why = rules::listed(&restarts.borrow_and_update().1);
                    (EventKind::PluginRestart, format!("was restarted, since {why}"))
                }
                else => return,
            };
            self.add_event(kind, name, format!("plugin {name} {text}"), |_| ());
        }
    }

    /// Records the findings that are not stored, as they first show in this run. The rules tell
    /// of the others, and of the state of each mount.
    pub(super) async fn announce_notices(self: &Arc<Self>, hosted: &Hosted) {
        let Ok(mut notices) = self.unstored_notices().await else {
            return;
        };
        notices.retain(|it| it.plugin == hosted.site.plugin);
        let identity =
            |it: &Notice| format!("{} {:?} {:?} {}", it.kind, it.disk, it.volume_id, it.repair);
        let now = BTreeSet::from_iter(notices.iter().map(identity));
        let before = std::mem::replace(&mut *lock(&hosted.announced), now);
        for notice in notices
            .into_iter()
            .filter(|it| !before.contains(&identity(it)))
        {
            let text = format!("there is the finding {}: {}", notice.kind, notice.detail);
            self.add_event(EventKind::Finding, &notice.plugin, text, |it| {
                it.disk = notice.disk
            });
        }
    }
}
