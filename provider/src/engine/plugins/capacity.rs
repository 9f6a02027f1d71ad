//! Asking plugins how much is left.

use tokio::task::JoinSet;

use crate::{
    engine::Engine,
    model::{Access, Capability, Map, PluginName, Profile, ProfileName, Result, Text},
    plugin::{Capacity, Plugin},
    support::sync::lock,
};

/// What a profile has left.
pub struct Pool {
    pub plugin: PluginName,
    pub profile: Option<ProfileName>,
    pub capacity: Result<Capacity, Text>,
}

impl Engine {
    /// What is left for disks of one profile. Those who ask together share one call.
    pub(in crate::engine) async fn capacity(
        &self,
        plugin: &PluginName,
        profile: Option<&ProfileName>,
    ) -> Result<Capacity, Text> {
        let setup = self.setup();
        let hosted = setup.plugins.get(plugin);
        let hosted = hosted.ok_or_else(|| Text::new("this member lacks the plugin"))?;
        let (plugin, profile) = (hosted.plugin.clone(), profile.cloned());
        let question = lock(&hosted.capacities)
            .entry(profile.clone())
            .or_default()
            .clone();
        let answer = question.get(move || async move {
            capacity(
                &plugin,
                profile.and_then(|it| setup.config.catalog.profiles.get(&it)),
            )
            .await
        });
        answer
            .await
            .unwrap_or_else(|| Err(Text::new("asking met a bug in diskward")))
    }

    /// Of one plugin, or of all.
    pub async fn pools(&self, only: Option<&PluginName>) -> Vec<Pool> {
        let setup = self.setup();
        let mut asking = JoinSet::new();
        for (name, hosted) in &setup.plugins {
            if only.is_some_and(|only| only != name) {
                continue;
            }
            let profiles = setup.config.catalog.profiles.iter();
            let mut profiles: Vec<_> = (profiles.filter(|(_, it)| it.plugin == *name))
                .map(|(name, profile)| Some((name.clone(), profile.clone())))
                .collect();
            if profiles.is_empty() {
                profiles.push(None);
            }
            for profile in profiles {
                let (name, plugin) = (name.clone(), hosted.plugin.clone());
                asking.spawn(async move {
                    Pool {
                        plugin: name,
                        capacity: capacity(&plugin, profile.as_ref().map(|it| &it.1)).await,
                        profile: profile.map(|it| it.0),
                    }
                });
            }
        }
        let mut pools = asking.join_all().await;
        pools.sort_by(|a, b| (&a.plugin, &a.profile).cmp(&(&b.plugin, &b.profile)));
        pools
    }
}

async fn capacity(plugin: &Plugin, profile: Option<&Profile>) -> Result<Capacity, Text> {
    let facts = plugin.health().borrow().facts.clone();
    let (facts, needed) = (facts.map_err(|it| it.why)?, Capability::GetCapacity);
    if !facts.has(needed) {
        return Err(Text::new(format!("the plugin does not advertise {needed}")));
    }
    let (access, parameters, topology) = match profile {
        Some(it) => (
            &it.access,
            &it.parameters,
            it.topology
                .as_ref()
                .and_then(|it| it.preferred.first().or(it.required.first())),
        ),
        None => (&Access::default(), &Map::new(), None),
    };
    let capacity = plugin.capacity(access, parameters, topology.or(facts.home()));
    (capacity.await).map_err(|failure| Text::new(format!("GetCapacity: {failure}")))
}
