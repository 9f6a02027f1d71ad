//! What needs an operator's attention: findings, notices and leftovers.

use super::LeftoverView;
use crate::{
    engine::Engine,
    model::{
        Asset, AssetName, AssetRef, BackendId, Finding, KEY, Page, Paging, PluginName, Read,
        Result, Time, TroubleKind,
    },
    rules,
    support::sync::lock,
};

/// No finding's key starts with this, so it can mark the pages that hold leftovers.
const LEFTOVER_PAGES: &str = "/";

/// Something for an operator to look at.
#[expect(clippy::large_enum_variant, reason = "short-lived")]
pub enum Problem {
    /// With the record that it is about, if any.
    Finding(Option<AssetRef>, Finding),
    Notice(Notice),
    Leftover(LeftoverView),
}

impl Problem {
    pub(in crate::engine) fn found(tx: &impl Read, finding: Finding) -> Self {
        let asset = finding.difference.asset().map(|it| rules::name(tx, it));
        Self::Finding(asset, finding)
    }
}

/// A finding that is worked out when somebody asks, and is not stored.
#[derive(Clone, Debug)]
pub struct Notice {
    /// The finding's kind, as reports and metrics spell it.
    pub kind: &'static str,
    pub plugin: PluginName,
    pub disk: Option<AssetName>,
    pub volume_id: Option<BackendId>,
    pub since: Time,
    pub detail: String,
    /// The command that repairs it.
    pub repair: String,
}

impl Notice {
    pub(in crate::engine) const BROKEN_MOUNT: &str = "broken_mount";
    pub(in crate::engine) const STUCK: &str = "stuck";

    /// One about a whole plugin, rather than a disk.
    pub(in crate::engine) fn new(
        kind: &'static str,
        plugin: &PluginName,
        since: Time,
        detail: String,
        repair: &str,
    ) -> Self {
        Self {
            kind,
            plugin: plugin.clone(),
            disk: None,
            volume_id: None,
            since,
            detail,
            repair: repair.to_owned(),
        }
    }

    pub(in crate::engine) fn of_trouble(
        kind: TroubleKind,
        disk: Asset,
        since: Time,
        detail: String,
    ) -> Self {
        let name = disk.at.name;
        let repair = match kind {
            TroubleKind::AtCap => format!("diskward disk expand {name} --size +SIZE"),
            // No one command repairs these, and the history has the cause.
            TroubleKind::Abnormal | TroubleKind::CannotGrow => {
                format!("diskward events --disk {name}")
            }
        };
        Self {
            disk: Some(name),
            volume_id: disk.backend_id,
            ..Self::new(kind.into(), &disk.site.plugin, since, detail, &repair)
        }
    }
}

impl Engine {
    /// The notices, the stored findings, and then the leftovers.
    pub async fn problems(&self, paging: Paging) -> Result<Page<Problem>> {
        let token = paging.after.as_deref();
        if let Some(after) = token.and_then(|it| it.strip_prefix(LEFTOVER_PAGES)) {
            let after = Some(after.to_owned());
            let Page { items, next } = self.leftovers(Paging { after, ..paging }).await?;
            return Ok(Page {
                items: items.into_iter().map(Problem::Leftover).collect(),
                next: next.map(|next| format!("{LEFTOVER_PAGES}{next}")),
            });
        }
        let notices = match token {
            None => self.notices().await?,
            Some(_) => Vec::new(),
        };
        // A plugin that is removed, or on another node, cannot be repaired from here.
        let sites = self.setup().sites();
        let stored = self.read(move |tx| {
            let is_here = |finding: &Finding| sites.contains(&finding.object.site);
            tx.page::<Finding>(paging.range(KEY, ""))?
                .filter_map(|it| Ok(is_here(&it).then(|| Problem::found(tx, it))))
        });
        let Page { items, next } = stored.await?;
        Ok(Page {
            items: (notices.into_iter().map(Problem::Notice).chain(items)).collect(),
            next: next.or(Some(LEFTOVER_PAGES.into())),
        })
    }

    /// `status` and every scrape ask for these, so no source may read every disk.
    pub(in crate::engine) async fn notices(&self) -> Result<Vec<Notice>> {
        let (mut notices, of_mounts) =
            (self.unstored_notices().await?, self.mount_notices().await?);
        // The controller and the node may say the same.
        notices.retain(|it| {
            !of_mounts
                .iter()
                .any(|of| (of.kind, &of.disk) == (it.kind, &it.disk))
        });
        notices.extend(of_mounts);
        Ok(notices)
    }

    /// Those of which the ledger keeps no trace.
    pub(in crate::engine) async fn unstored_notices(&self) -> Result<Vec<Notice>> {
        let mut notices = self.unrecovered().await?;
        notices.extend(self.stray_mounts().await?);
        notices.extend(self.stuck_operations().await?);
        notices.extend(self.failing_schedules().await?);
        notices.extend(self.unpurged().await?);
        notices.extend(self.configuration_differences().await?);
        for hosted in self.setup().plugins.values() {
            let round = lock(&hosted.last_round);
            notices.extend(round.iter().flat_map(|it| it.notices.clone()));
        }
        Ok(notices)
    }
}

/// What to say of a record that only the inventory has, or has in a later state.
pub fn is_lost(record: &AssetRef) -> String {
    format!(
        "the inventory has {record}, which the ledger lacks or has only as it was earlier; `diskward recover` brings it back, and `diskward recover --afresh` gives up what the ledger lacks"
    )
}
