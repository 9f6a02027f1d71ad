//! Asking plugins how much is used, and how much is left.

use std::sync::Arc;

use tokio::task::JoinSet;

use crate::{
    engine::{DiskView, Engine},
    model::{Access, Capability, Map, PluginName, ProfileName, Result, StepState, Text},
    plugin::{Capacity, Plugin, Usage},
};

/// What a profile has left.
pub struct Pool {
    pub plugin: PluginName,
    pub profile: Option<ProfileName>,
    pub capacity: Result<Capacity, Text>,
}

impl Engine {
    /// Asks the plugin, if the disk is published here and the plugin can tell.
    pub async fn usage(&self, view: &DiskView) -> Option<Usage> {
        let setup = self.setup();
        let plugin = &setup.plugins.get(&view.disk.site.plugin)?.plugin;
        plugin
            .facts()
            .filter(|facts| facts.has(Capability::GetVolumeStats))?;
        let here = view
            .publications
            .iter()
            .find(|publication| publication.member == setup.joined.me.member)?;
        let (slot, _) = here
            .targets
            .iter()
            .find(|(_, target)| target.mark == StepState::Up)?;
        let usage = plugin
            .usage(
                view.disk.backend_id.as_ref()?,
                &here.target_path(*slot),
                here.staged_at().as_deref(),
            )
            .await;
        Some(usage.unwrap_or_else(|failure| Usage {
            condition: Some(Text::new(format!("usage is unknown: {failure}"))),
            ..Usage::default()
        }))
    }

    /// Of one plugin, or of all.
    pub async fn pools(&self, only: Option<&PluginName>) -> Vec<Pool> {
        let setup = self.setup();
        let mut asking = JoinSet::new();
        for (name, hosted) in &setup.plugins {
            if only.is_some_and(|only| only != name) {
                continue;
            }
            let profiles = setup
                .config
                .catalog
                .profiles
                .iter()
                .filter(|(_, profile)| profile.plugin == *name);
            let mut shapes: Vec<_> = profiles
                .map(|(name, p)| {
                    (
                        Some(name.clone()),
                        p.access.clone(),
                        p.parameters.clone(),
                        p.topology.clone(),
                    )
                })
                .collect();
            if shapes.is_empty() {
                shapes.push(Default::default());
            }
            for (profile, access, parameters, topology) in shapes {
                let (name, plugin) = (name.clone(), hosted.plugin.clone());
                asking.spawn(async move {
                    Pool {
                        plugin: name,
                        profile,
                        capacity: capacity(plugin, access, parameters, topology).await,
                    }
                });
            }
        }
        let mut pools = asking.join_all().await;
        pools.sort_by(|a, b| (&a.plugin, &a.profile).cmp(&(&b.plugin, &b.profile)));
        pools
    }
}

async fn capacity(
    plugin: Arc<Plugin>,
    access: Access,
    parameters: Map,
    topology: Option<Map>,
) -> Result<Capacity, Text> {
    let facts = plugin
        .health()
        .borrow()
        .facts
        .clone()
        .map_err(|it| it.why)?;
    if !facts.has(Capability::GetCapacity) {
        return Err(Text::new(format!(
            "the plugin does not advertise {}",
            Capability::GetCapacity
        )));
    }
    let topology = topology.as_ref().or(facts.home());
    plugin
        .capacity(&access, &parameters, topology)
        .await
        .map_err(|failure| Text::new(format!("GetCapacity: {failure}")))
}
