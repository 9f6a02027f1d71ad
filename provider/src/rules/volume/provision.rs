//! Accepting a request for a new disk or snapshot. Its calls are in `create`.

use super::{order, parameters, record, sources, spec};
use crate::{
    model::{
        Asset, AssetKind, AssetName, CreateDisk, CsiName, Item, Map, Order, Placement, Reason,
        Result, Source, Work, Write, Zones, check_labels, refuse,
    },
    rules::core::{Admission, Job, Start, lookup},
};

pub fn disk(cx: &mut Admission<'_, impl Write>, request: &CreateDisk) -> Result<Start> {
    if let Some(earlier) = record::same_name(cx, AssetKind::Disk, &request.name)? {
        return Ok(earlier);
    }
    let from = (request.source.as_ref())
        .map(|(kind, name)| lookup::owned(cx.tx, cx.caller, *kind, name))
        .transpose()?;
    let source = from.as_ref().map(source).transpose()?;
    let (site, spec, profile) =
        spec::resolve(cx.env, &request.choice, &request.parameters, from.as_ref())?;
    parameters::check_map("parameters", &spec.parameters)?;
    check_labels(&request.labels)?;

    let size = match (&from, request.size) {
        (Some(from), asked) => {
            let size = spec::size_of_copy(cx.tx, from, asked)?;
            sources::check_not_growing(cx.tx, from, size)?;
            size
        }
        (None, Some(size)) => size,
        (None, None) => refuse!(
            Reason::InvalidArgument,
            "disk {} needs a size, such as 10GiB",
            request.name
        ),
    };
    let placement = profile
        .and_then(|profile| profile.topology.as_ref())
        .map_or(Placement::ThisNode, Zones::placement);
    let item = Item::Volume {
        size,
        access: spec.access.clone(),
        placement,
        source,
    };
    let parameters = spec.parameters.clone();

    let mut asset = Asset {
        size: Some(size),
        annotations: request.annotations.clone(),
        labels: request.labels.clone(),
        node_expansion_due: from.as_ref().is_some_and(|it| it.node_expansion_due),
        node_expansion_guessed: from.is_some_and(|it| it.node_expansion_guessed),
        ..record::new(cx, AssetKind::Disk, &request.name, site, spec)
    };
    asset.protected = profile.is_some_and(|it| it.protect) && !asset.scratch;
    begin(cx, asset, parameters, item)
}

pub fn snapshot(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    disk: &AssetName,
    extra: &Map,
) -> Result<Start> {
    if let Some(earlier) = record::same_name(cx, AssetKind::Snapshot, name)? {
        return Ok(earlier);
    }
    let disk = lookup::owned(cx.tx, cx.caller, AssetKind::Disk, disk)?;
    let item = Item::Snapshot {
        source: source(&disk)?,
    };
    let profile = (disk.spec.profile.as_ref()).and_then(|it| cx.env.catalog.profiles.get(it));
    let mut parameters = profile
        .map(|profile| profile.snapshot_parameters.clone())
        .unwrap_or_default();
    parameters.extend(extra.clone());
    parameters::check_map("parameters", &parameters)?;
    let asset = Asset {
        size: disk.size,
        may_hold: disk.may_hold,
        disk_size: disk.size,
        scratch: disk.scratch,
        node_expansion_due: disk.node_expansion_due,
        node_expansion_guessed: disk.node_expansion_guessed,
        ..record::new(cx, AssetKind::Snapshot, name, disk.site, disk.spec)
    };
    begin(cx, asset, parameters, item)
}

fn source(asset: &Asset) -> Result<Source> {
    Ok(Source {
        asset: asset.at.key(),
        id: lookup::ready(asset)?.clone(),
    })
}

fn begin(
    cx: &mut Admission<'_, impl Write>,
    mut asset: Asset,
    parameters: Map,
    item: Item,
) -> Result<Start> {
    let mut order = Order::new(CsiName::generated(cx.env.nonce), parameters, item);
    let quirks = lookup::quirks(cx.tx, cx.env, &asset.site)?;
    order::fit(cx.env, quirks, &mut order, &mut asset)?;
    // "This node" is the one that was asked, even if another member makes the call.
    let facts = cx.env.host.facts(&asset.site.plugin);
    if let Some(facts) = facts.filter(|_| asset.site.member.is_none()) {
        order::place(&mut order, &facts);
    }
    asset.source = order.source().map(|source| source.asset);
    cx.operation.csi_name = asset.csi_name.clone();
    cx.tx.put(&asset)?;
    Ok(Job::first(cx.env, &asset, Work::Create(order)).into())
}
