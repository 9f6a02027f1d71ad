//! Listing and looking up volumes and snapshots.

use std::{borrow::Cow, collections::BTreeMap, ops::Bound};

use csi_proto::{self as csi, volume_content_source as content};
use tonic::{Code, Status};

use super::{Context, Reply, snapshots};
use crate::{
    Capability, Quirk, Source, Volume,
    backend::{Catalog, Record},
    script::quirk_value,
    state::Map,
};

/// A token is this, followed by the last id that was listed.
const AFTER: &str = "after:";

pub(super) fn topology(cx: &Context<'_>, segments: &Map) -> Option<csi::Topology> {
    let shown = !segments.is_empty() && cx.has(Capability::VolumeAccessibilityConstraints);
    shown.then(|| csi::Topology {
        segments: segments.clone(),
    })
}

pub(super) fn describe(cx: &Context<'_>, volume: &Volume) -> csi::Volume {
    let source = volume.source.clone().map(|source| match source {
        Source::Snapshot(snapshot_id) => {
            content::Type::Snapshot(content::SnapshotSource { snapshot_id })
        }
        Source::Volume(volume_id) => content::Type::Volume(content::VolumeSource { volume_id }),
    });
    let unknown = cx.quirks.has(&Quirk::UnknownCapacity);
    csi::Volume {
        capacity_bytes: if unknown { 0 } else { volume.capacity_bytes },
        volume_id: volume.id.clone(),
        volume_context: cx.settings.volume_context.clone(),
        content_source: source.map(|it| csi::VolumeContentSource { r#type: Some(it) }),
        accessible_topology: [&volume.topology, &volume.replica]
            .into_iter()
            .filter_map(|it| topology(cx, it))
            .collect(),
    }
}

pub(super) fn condition(cx: &Context<'_>, problem: Option<&str>) -> Option<csi::VolumeCondition> {
    let shown = problem.is_some() || cx.has(Capability::VolumeCondition);
    shown.then(|| csi::VolumeCondition {
        abnormal: problem.is_some(),
        message: problem.unwrap_or("healthy").into(),
    })
}

fn attached_nodes(cx: &Context<'_>, volume_id: &str) -> Vec<String> {
    let usage = cx.backend.usages.get(volume_id);
    let usage = usage.filter(|_| cx.has(Capability::ListVolumesPublishedNodes));
    let attachments = usage.into_iter().flat_map(|it| &it.attachments);
    attachments.map(|it| it.node.clone()).collect()
}

/// One page of the records that `wanted` accepts, and the next token.
fn page<T: Record, E>(
    cx: &Context<'_>,
    catalog: &Catalog<T>,
    (max_entries, token): (i32, &str),
    wanted: impl Fn(&T) -> bool,
    entry: impl Fn(&T) -> E,
) -> Reply<(Vec<E>, String)> {
    let has = |quirk| cx.quirks.has(&quirk);
    let asked = usize::try_from(max_entries)
        .map_err(|_| Status::invalid_argument("max_entries is negative"))?;
    let asked = Some(asked).filter(|asked| *asked > 0 && !has(Quirk::IgnoreMaxEntries));
    let limit = asked.into_iter().chain(quirk_value!(cx.quirks, PageSize));
    let limit = limit.min().unwrap_or(usize::MAX);
    let after = match token.strip_prefix(AFTER) {
        _ if token.is_empty() => "",
        Some(id) if !has(Quirk::RejectTokens) => id,
        Some(_) | None => return Err(Status::aborted("starting_token is not valid")),
    };

    let mut records: Cow<'_, BTreeMap<_, _>> = Cow::Borrowed(&catalog.live);
    if has(Quirk::ListDeleted) {
        let deleted = catalog.deleted.iter();
        (records.to_mut())
            .extend(deleted.map(|(id, it)| (id.clone(), Box::new(it.record.clone()))));
    }
    let omitted = |id: &str| {
        cx.quirks
            .iter()
            .any(|it| matches!(it, Quirk::Omit(it) if it == id))
    };
    let mut rest = records
        .range::<str, _>((Bound::Excluded(after), Bound::Unbounded))
        .map(|(_, record)| record.as_ref())
        .filter(|record| wanted(record) && !omitted(record.id()));
    let listed: Vec<&T> = rest.by_ref().take(limit).collect();
    let next_token = match rest.next() {
        _ if has(Quirk::NoToken) => String::new(),
        Some(_) => format!("{AFTER}{}", listed.last().map_or(after, |it| it.id())),
        None if has(Quirk::LoopTokens) => AFTER.into(),
        None => String::new(),
    };
    let listed = listed.repeat(1 + usize::from(has(Quirk::RepeatEntries)));
    Ok((listed.into_iter().map(entry).collect(), next_token))
}

pub(super) fn volumes(
    cx: &mut Context<'_>,
    request: &csi::ListVolumesRequest,
) -> Reply<csi::ListVolumesResponse> {
    use csi::list_volumes_response::{Entry, VolumeStatus};
    let problem = quirk_value!(cx.quirks, ListedUnhealthy);
    let entry = |volume: &Volume| Entry {
        volume: Some(describe(cx, volume)),
        status: Some(VolumeStatus {
            published_node_ids: attached_nodes(cx, &volume.id),
            volume_condition: condition(cx, problem.as_deref()),
        }),
    };
    let position = (request.max_entries, request.starting_token.as_str());
    let (entries, next_token) = page(cx, &cx.backend.volumes, position, |_| true, entry)?;
    Ok(csi::ListVolumesResponse {
        entries,
        next_token,
    })
}

pub(super) fn snapshots(
    cx: &mut Context<'_>,
    request: &csi::ListSnapshotsRequest,
) -> Reply<csi::ListSnapshotsResponse> {
    let fits = |filter: &str, value: &str| filter.is_empty() || filter == value;
    let (entries, next_token) = page(
        cx,
        &cx.backend.snapshots,
        (request.max_entries, &request.starting_token),
        |it| {
            cx.sees(it)
                && fits(&request.snapshot_id, &it.id)
                && fits(&request.source_volume_id, &it.source_volume_id)
        },
        |it| csi::list_snapshots_response::Entry {
            snapshot: Some(snapshots::describe(it)),
        },
    )?;
    if let Some(polled) = cx.backend.snapshots.get(&request.snapshot_id).cloned() {
        snapshots::poll(cx, polled)?;
    }
    Ok(csi::ListSnapshotsResponse {
        entries,
        next_token,
    })
}

pub(super) fn volume(
    cx: &mut Context<'_>,
    request: &csi::ControllerGetVolumeRequest,
) -> Reply<csi::ControllerGetVolumeResponse> {
    let id = &request.volume_id;
    let bare = || csi::Volume {
        volume_id: id.clone(),
        ..Default::default()
    };
    let (volume, problem) = match cx.look_up(id) {
        Ok(found) => (found.map_or_else(bare, |it| describe(cx, &it)), None),
        Err(error)
            if error.code() == Code::NotFound && cx.quirks.has(&Quirk::MissingIsAbnormal) =>
        {
            (bare(), Some("the volume does not exist"))
        }
        Err(error) => return Err(error),
    };
    Ok(csi::ControllerGetVolumeResponse {
        volume: Some(volume),
        status: Some(csi::controller_get_volume_response::VolumeStatus {
            published_node_ids: attached_nodes(cx, id),
            volume_condition: condition(cx, problem),
        }),
    })
}
