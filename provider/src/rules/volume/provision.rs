//! Accepting a request for a new disk or snapshot. Its calls are in `create`.

use std::collections::BTreeSet;

use super::{group, names, order, parameters, record, sources, spec};
use crate::{
    model::{
        Asset, AssetKind, AssetName, CreateDisk, CsiName, Item, Map, Order, Placement, Read,
        Reason, Result, Source, Spec, Work, Write, Zones, check_labels, refuse,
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
    let source = from.as_ref().map(|it| source(cx, it)).transpose()?;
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
    asset.protected = profile.is_some_and(|it| it.protect) && !asset.scratch && !asset.is_draft();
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
        source: source(cx, &disk)?,
    };
    let parameters = snapshot_parameters(cx, &disk, extra)?;
    let mut asset = record::new(
        cx,
        AssetKind::Snapshot,
        name,
        disk.site.clone(),
        Spec::default(),
    );
    asset.describe_as_snapshot_of(&disk);
    begin(cx, asset, parameters, item)
}

/// Bounds the group's record, and the plugin's reply.
const MAX_GROUP: usize = 100;

pub fn group(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    disks: &BTreeSet<AssetName>,
    extra: &Map,
) -> Result<Start> {
    if let Some(earlier) = record::same_name(cx, AssetKind::Snapshot, name)? {
        return Ok(earlier);
    }
    let find = |name| lookup::owned(cx.tx, cx.caller, AssetKind::Disk, name);
    let disks = disks.iter().map(find).collect::<Result<Vec<_>>>()?;
    let (Some(first), 2..=MAX_GROUP) = (disks.first(), disks.len()) else {
        refuse!(
            Reason::InvalidArgument,
            "a group takes 2 to {MAX_GROUP} different disks"
        );
    };
    let parameters = snapshot_parameters(cx, first, extra)?;
    for disk in &disks {
        let (a, b) = (&first.at, &disk.at);
        if disk.site != first.site {
            refuse!(
                Reason::Unsupported,
                "{a} is in plugin {} and {b} in {}, and no driver can snapshot another's volumes at the same instant",
                first.site,
                disk.site
            );
        }
        if disk.spec.secrets != first.spec.secrets
            || snapshot_parameters(cx, disk, extra)? != parameters
        {
            refuse!(
                Reason::Unsupported,
                "{a} and {b} differ in their secrets or their snapshot_parameters, and a group is one call"
            );
        }
        names::check_free(
            cx.tx,
            AssetKind::Snapshot,
            &group::member_name(name, &b.name)?,
        )?;
    }
    let sources = disks
        .iter()
        .map(|it| source(cx, it))
        .collect::<Result<_>>()?;
    cx.operation.others = disks.iter().map(|it| it.at.clone()).collect();
    let asset = record::new(
        cx,
        AssetKind::Group,
        name,
        first.site.clone(),
        first.spec.clone(),
    );
    begin(cx, asset, parameters, Item::Group { sources })
}

fn snapshot_parameters<T>(cx: &Admission<'_, T>, disk: &Asset, extra: &Map) -> Result<Map> {
    let profile = (disk.spec.profile.as_ref()).and_then(|it| cx.env.catalog.profiles.get(it));
    let mut parameters = profile
        .map(|profile| profile.snapshot_parameters.clone())
        .unwrap_or_default();
    parameters.extend(extra.clone());
    parameters::check_map("parameters", &parameters).map(|()| parameters)
}

fn source(cx: &Admission<'_, impl Read>, asset: &Asset) -> Result<Source> {
    if asset.is_draft() {
        lookup::check_unreserved(asset, cx.operation)?;
    }
    let id = lookup::ready(asset)?.clone();
    if asset.at.kind == AssetKind::Group {
        let members = group::members(cx.tx, asset)?;
        refuse!(
            Reason::InvalidArgument,
            "{} is a group; name one of its snapshots: {}",
            asset.at,
            lookup::listed(members.iter().map(|it| &it.at.name))
        );
    }
    Ok(Source {
        asset: asset.at.key(),
        id,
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
