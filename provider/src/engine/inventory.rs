//! Listing what is on record. A filter applies to one page, so every call is bounded.

use std::sync::Arc;

use tokio::task::JoinSet;

use super::{DiskView, Engine, LeftoverView, OperationView};
use crate::{
    model::{
        Access, Asset, AssetKind, AssetName, Capability, Finding, Framework, FrameworkName, Intent,
        KEY, Map, Mark, Operation, Page, Paging, PluginName, ProfileName, Read, Result, Text,
    },
    plugin::{Capacity, Plugin, Usage},
    rules,
};

/// Something for an operator to look at.
#[expect(clippy::large_enum_variant, reason = "short-lived")]
pub enum Problem {
    Finding(Finding),
    Leftover(LeftoverView),
}

/// What a profile has left.
pub struct Pool {
    pub plugin: PluginName,
    pub profile: Option<ProfileName>,
    pub capacity: Result<Capacity, Text>,
}

/// No finding's key starts with this, so it can mark the pages that hold leftovers.
const LEFTOVER_PAGES: &str = "/";

impl Engine {
    /// Newest first, or by id within one framework.
    pub async fn operations(
        &self,
        framework: Option<FrameworkName>,
        paging: Paging,
        wanted: impl Fn(&Operation) -> bool + Send + 'static,
    ) -> Result<Page<OperationView>> {
        let viewer = self.viewer();
        self.read(move |tx| {
            let (index, prefix) = framework
                .map_or((Operation::BY_RECENCY, String::new()), |name| {
                    (KEY, format!("{name}/"))
                });
            let page = tx.page::<Operation>(paging.range(index, &prefix))?;
            page.filter_map(|operation| {
                wanted(&operation)
                    .then(|| viewer.operation(tx, operation.into()))
                    .transpose()
            })
        })
        .await
    }

    pub async fn disks(
        &self,
        paging: Paging,
        wanted: impl Fn(&Asset) -> bool + Send + 'static,
    ) -> Result<Page<DiskView>> {
        self.read(move |tx| {
            assets(tx, AssetKind::Disk, &paging)?
                .filter_map(|disk| wanted(&disk).then(|| held(tx, disk)).transpose())
        })
        .await
    }

    pub async fn snapshots(
        &self,
        paging: Paging,
        wanted: impl Fn(&Asset) -> bool + Send + 'static,
    ) -> Result<Page<Asset>> {
        self.read(move |tx| {
            assets(tx, AssetKind::Snapshot, &paging)?
                .filter_map(|asset| Ok(wanted(&asset).then_some(asset)))
        })
        .await
    }

    /// From the ledger alone.
    pub async fn disk(&self, name: AssetName) -> Result<DiskView> {
        self.read(move |tx| held(tx, rules::named(tx, AssetKind::Disk, &name)?))
            .await
    }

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
            .find(|publication| publication.node == setup.joined.me.member)?;
        let (slot, _) = here
            .targets
            .iter()
            .find(|(_, target)| target.mark == Mark::Up)?;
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

    pub async fn leftovers(&self, paging: Paging) -> Result<Page<LeftoverView>> {
        let viewer = self.viewer();
        self.read(move |tx| {
            tx.page::<Intent>(paging.range(KEY, ""))?
                .filter_map(|intent| viewer.leftover(tx, intent))
        })
        .await
    }

    /// The findings, and then the leftovers.
    pub async fn problems(&self, paging: Paging) -> Result<Page<Problem>> {
        if let Some(after) = paging
            .after
            .as_deref()
            .and_then(|after| after.strip_prefix(LEFTOVER_PAGES))
        {
            let Page { items, next } = self
                .leftovers(Paging {
                    after: Some(after.to_owned()),
                    ..paging
                })
                .await?;
            let next = next.map(|next| format!("{LEFTOVER_PAGES}{next}"));
            return Ok(Page {
                items: items.into_iter().map(Problem::Leftover).collect(),
                next,
            });
        }
        let Page { items, next } = self
            .read(move |tx| tx.page::<Finding>(paging.range(KEY, "")))
            .await?;
        // Another member's node-scoped plugin, or one that has been removed, cannot be repaired from here.
        let setup = self.setup();
        let is_here = |finding: &Finding| {
            setup
                .plugins
                .values()
                .any(|hosted| hosted.site == finding.object.site)
        };
        Ok(Page {
            items: items
                .into_iter()
                .filter(is_here)
                .map(Problem::Finding)
                .collect(),
            next: next.or(Some(LEFTOVER_PAGES.into())),
        })
    }

    /// Each with whether it has a subscription here.
    pub async fn frameworks(&self, paging: Paging) -> Result<Page<(Framework, bool)>> {
        let page = self
            .read(move |tx| tx.page::<Framework>(paging.range(KEY, "")))
            .await?;
        page.filter_map(|framework| {
            let subscribed = self.frameworks.is_watched(&framework.name);
            Ok(Some((framework, subscribed)))
        })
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

fn assets(tx: &impl Read, kind: AssetKind, paging: &Paging) -> Result<Page<Asset>> {
    tx.page(paging.range(KEY, &format!("{kind}/")))
}

fn held(tx: &impl Read, disk: Asset) -> Result<DiskView> {
    Ok(DiskView {
        publications: rules::publications(tx, disk.at.id)?,
        disk,
    })
}

async fn capacity(
    plugin: Arc<Plugin>,
    access: Access,
    parameters: Map,
    topology: Option<Map>,
) -> Result<Capacity, Text> {
    let facts = plugin.health().borrow().facts.clone()?;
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
