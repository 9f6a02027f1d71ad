//! Accepting a request for a new disk or snapshot. Its calls are in `create`.

use super::{order, parameters, record, sources, spec};
use crate::{
    model::{
        Asset, AssetKind, AssetName, Caller, CreateDisk, CsiName, Item, Map, Operation, Order,
        Placement, Reason, Result, Source, Work, Write, refuse,
    },
    rules::core::{Env, Job, Start, lookup},
};

pub fn disk(
    tx: &mut impl Write,
    env: &Env<'_>,
    caller: &Caller,
    operation: &mut Operation,
    request: &CreateDisk,
) -> Result<Start> {
    if let Some(earlier) = record::same_name(tx, operation, AssetKind::Disk, &request.name)? {
        return Ok(earlier);
    }
    let from = request
        .source
        .as_ref()
        .map(|(kind, name)| lookup::owned(tx, caller, *kind, name))
        .transpose()?;
    let source = from.as_ref().map(source).transpose()?;
    let (site, spec, profile) =
        spec::resolve(env, &request.choice, &request.parameters, from.as_ref())?;
    parameters::check_map("parameters", &spec.parameters)?;

    let size = match (&from, request.size) {
        (Some(from), asked) => {
            let size = spec::size_of_copy(tx, from, asked)?;
            sources::check_not_growing(tx, from, size)?;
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
        .and_then(|profile| profile.topology.clone())
        .map_or(Placement::ThisNode, Placement::Within);
    let item = Item::Volume {
        size,
        access: spec.access.clone(),
        placement,
        source,
    };
    let parameters = spec.parameters.clone();
    let asset = Asset {
        size: Some(size),
        annotations: request.annotations.clone(),
        node_expansion_due: from.as_ref().is_some_and(|it| it.node_expansion_due),
        node_expansion_guessed: from.is_some_and(|it| it.node_expansion_guessed),
        ..record::new(env, operation, AssetKind::Disk, &request.name, site, spec)
    };
    begin(tx, env, operation, asset, parameters, item)
}

pub fn snapshot(
    tx: &mut impl Write,
    env: &Env<'_>,
    caller: &Caller,
    operation: &mut Operation,
    name: &AssetName,
    disk: &AssetName,
    extra: &Map,
) -> Result<Start> {
    if let Some(earlier) = record::same_name(tx, operation, AssetKind::Snapshot, name)? {
        return Ok(earlier);
    }
    let disk = lookup::owned(tx, caller, AssetKind::Disk, disk)?;
    let item = Item::Snapshot {
        source: source(&disk)?,
    };
    let profile = disk
        .spec
        .profile
        .as_ref()
        .and_then(|name| env.catalog.profiles.get(name));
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
        ..record::new(
            env,
            operation,
            AssetKind::Snapshot,
            name,
            disk.site,
            disk.spec,
        )
    };
    begin(tx, env, operation, asset, parameters, item)
}

fn source(asset: &Asset) -> Result<Source> {
    Ok(Source {
        asset: asset.at.key(),
        id: lookup::ready(asset)?.clone(),
    })
}

fn begin(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    mut asset: Asset,
    parameters: Map,
    item: Item,
) -> Result<Start> {
    let mut order = Order::new(CsiName::generated(env.nonce), parameters, item);
    let quirks = lookup::quirks(tx, env, &asset.site)?;
    order::fit(env, quirks, &mut order, &mut asset)?;
    // "This node" is the one that was asked, even if another member makes the call.
    if let Some(facts) = env
        .host
        .facts(&asset.site.plugin)
        .filter(|_| asset.site.member.is_none())
    {
        order::place(&mut order, &facts);
    }
    asset.source = order.source().map(|source| source.asset);
    operation.csi_name = asset.csi_name.clone();
    tx.put(&asset)?;
    Ok(Job::first(env, &asset, Work::Create(order)).into())
}
