//! What a request needs of its plugin, checked before anything is sent.

use super::{Env, lookup, resize};
use crate::model::{
    AccessMode, AssetKind, Capabilities, Capability, Driver, Intent, Item, KeyPart, Map, NodeFacts,
    Order, Placement, Publication, Read, Reason, Result, Side, Work, refuse,
};

/// CSI's limit for a map.
const MAX_MAP_BYTES: usize = 4096;

pub fn check_map(what: &str, map: &Map) -> Result<()> {
    let bytes: usize = map.iter().map(|(key, value)| key.len() + value.len()).sum();
    if bytes > MAX_MAP_BYTES {
        refuse!(
            Reason::InvalidArgument,
            "the {what} come to {bytes} bytes, and CSI allows {MAX_MAP_BYTES}"
        );
    }
    if map.contains_key("") {
        refuse!(
            Reason::InvalidArgument,
            "one of the {what} has no key; write KEY=VALUE"
        );
    }
    Ok(())
}

/// Checks against what the plugin says now or, if it is down, what it last said.
pub fn check_known(tx: &impl Read, env: &Env<'_>, intent: &Intent) -> Result<()> {
    let here = intent
        .pinned_to
        .as_ref()
        .is_none_or(|member| *member == env.me.member);
    if let Some(facts) = env.host.facts(&intent.site.plugin).filter(|_| here) {
        return check(tx, intent, &facts.capabilities, facts.node.as_ref());
    }
    match tx.get::<Driver>(&intent.site.key())? {
        Some(driver) => check(tx, intent, &driver.capabilities, None),
        None => Ok(()),
    }
}

pub fn check(
    tx: &impl Read,
    intent: &Intent,
    advertised: &Capabilities,
    node: Option<&NodeFacts>,
) -> Result<()> {
    let site = &intent.site;
    let has = |capability| advertised.contains(&capability);
    let need = |capability: Capability| match has(capability) {
        true => Ok(()),
        false => refuse!(
            Reason::Unsupported,
            "plugin {site} does not advertise {capability}, which this request needs"
        ),
    };
    match &intent.work {
        Work::Create(order) => for_order(order).into_iter().try_for_each(need),
        Work::Delete(deletion) => need(to_make(deletion.object.kind)),
        Work::Adopt { .. } => need(Capability::ControllerService),
        Work::Modify { .. } => need(Capability::ModifyVolume),
        Work::Mount(_) => {
            if !has(Capability::NodeService) {
                refuse!(
                    Reason::Unsupported,
                    "plugin {site} has no Node service, so it cannot mount; run the driver's node plugin, and name its socket in node_endpoint"
                );
            }
            let disk = lookup::asset_of(tx, intent)?;
            match node {
                Some(node) if !reaches(&node.topology, &disk.topology) => refuse!(
                    Reason::WrongState,
                    "{} can be reached from {}, but this node is in {}; publish it on a node there",
                    disk.at,
                    lookup::listed(disk.topology.iter().map(spelled)),
                    spelled(&node.topology)
                ),
                Some(_) | None => Ok(()),
            }
        }
        Work::Expand {
            on: Side::Controller,
            ..
        } if has(Capability::ExpandVolume) => {
            // Holders who come after it is accepted wait behind it, and are no obstacle.
            if has(Capability::OnlineExpansion) || intent.owner.is_some() {
                return Ok(());
            }
            let disk = lookup::asset_of(tx, intent)?;
            let publications = lookup::publications(tx, disk.at.id)?;
            let holds = publications.iter().flat_map(Publication::active);
            resize::check_offline(&disk, holds.map(|(holder, _)| holder))
        }
        Work::Expand { .. } if has(Capability::NodeExpandVolume) => Ok(()),
        Work::Expand { .. } => need(Capability::ExpandVolume),
        Work::Settle(_) | Work::Unmount { .. } | Work::Detach { .. } | Work::Evict(_) => Ok(()),
    }
}

fn to_make(kind: AssetKind) -> Capability {
    match kind {
        AssetKind::Disk => Capability::CreateDeleteVolume,
        AssetKind::Snapshot => Capability::CreateDeleteSnapshot,
    }
}

fn for_order(order: &Order) -> Vec<Capability> {
    let mut needs = vec![to_make(order.kind())];
    if let Item::Volume {
        access,
        placement,
        source,
        ..
    } = &order.item
    {
        needs.extend(source.as_ref().map(|source| match source.asset.kind {
            AssetKind::Disk => Capability::CloneVolume,
            AssetKind::Snapshot => Capability::CreateDeleteSnapshot,
        }));
        if matches!(placement, Placement::Within(_)) {
            needs.push(Capability::VolumeAccessibilityConstraints);
        }
        if matches!(
            access.mode,
            AccessMode::SingleNodeSingleWriter | AccessMode::SingleNodeMultiWriter
        ) {
            needs.push(Capability::SingleNodeMultiWriter);
        }
    }
    needs
}

fn spelled(topology: &Map) -> String {
    let segments: Vec<_> = (topology.iter().map(|(key, value)| format!("{key}={value}"))).collect();
    segments.join(" ")
}

/// Whether a node lies within one of a volume's topologies. Keys ignore case.
fn reaches(node: &Map, volume: &[Map]) -> bool {
    let has = |(key, value): (&String, &String)| {
        node.iter()
            .any(|(k, v)| k.eq_ignore_ascii_case(key) && v == value)
    };
    volume.is_empty() || node.is_empty() || volume.iter().any(|topology| topology.iter().all(has))
}
