//! Findings that are worked out when somebody asks, and are not stored.

use crate::{
    engine::Engine,
    model::{AssetName, BackendId, PluginName, Result, Time},
    support::sync::lock,
};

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

impl Engine {
    /// `status` and every scrape ask for these, so no source may read every disk.
    pub(in crate::engine) async fn notices(&self) -> Result<Vec<Notice>> {
        let mut notices = self.unrecovered().await?;
        notices.extend(self.stray_mounts().await?);
        notices.extend(self.broken_mounts().await?);
        notices.extend(self.configuration_differences().await?);
        for hosted in self.setup().plugins.values() {
            let round = lock(&hosted.last_round);
            notices.extend(round.iter().flat_map(|it| it.notices.clone()));
        }
        Ok(notices)
    }
}
