//! Creating, deleting, validating and modifying volumes.

use std::{path::PathBuf, time::Instant};

use csi_proto::{self as csi, volume_content_source::Type as SourceType};
use tonic::Status;

use super::{
    Context, Reply,
    checks::{self, Sizes, Use, missing, required},
    context::not_found,
    directories, listing, snapshots,
};
use crate::{
    Access, Capability, Deleter, Quirk, Source, Volume, backend::Change, script::quirk_value,
    state::Map,
};

/// For the quirk `size-from-context`.
pub(super) const SIZE_KEY: &str = "volumeCapacity";

pub(super) fn create(
    cx: &mut Context<'_>,
    request: &csi::CreateVolumeRequest,
) -> Reply<csi::CreateVolumeResponse> {
    checks::name(&request.name)?;
    checks::mutable_parameters(cx, &request.mutable_parameters)?;
    if let Some(key) =
        quirk_value!(cx.quirks, AbortParameter).filter(|it| request.parameters.contains_key(it))
    {
        return Err(Status::aborted(format!(
            "could not create the volume: {key} is not allowed"
        )));
    }
    let sizes = Sizes::of(request.capacity_range)?;
    let mut wanted = Volume {
        name: request.name.clone(),
        access: access(cx, &request.volume_capabilities)?,
        parameters: request.parameters.clone(),
        mutable_parameters: request.mutable_parameters.clone(),
        source: source(cx, request)?,
        account: cx.account(),
        ..Volume::default()
    };
    let requirement = request.accessibility_requirements.as_ref();

    let mut volume = if let Some(id) = cx.wrong_id(&cx.backend.volumes, &request.name)? {
        wanted.id = id;
        wanted.capacity_bytes = sizes.pick(None)?;
        listing::describe(cx, &wanted)
    } else if cx.has_directories() {
        wanted.capacity_bytes = sizes.pick(None)?;
        wanted.node_capacity_bytes = wanted.capacity_bytes;
        directories::create(cx, wanted)?
    } else {
        let volume = match cx.replayed(&cx.backend.volumes, &request.name)? {
            Some(existing) => check_replay(cx, existing, &wanted, sizes, requirement)?,
            None => {
                wanted.topology = place(cx, requirement)?;
                if cx.quirks.has(&Quirk::Regional) {
                    wanted.replica = second_place(&wanted.topology, requirement)?;
                }
                make(cx, wanted, sizes)?
            }
        };
        let mut described = listing::describe(cx, &volume);
        described.volume_id = cx.announce(volume.id);
        described
    };
    if cx.quirks.has(&Quirk::ForgetOnRestart) {
        cx.backend.memory.created.insert(volume.volume_id.clone());
    }
    if cx.quirks.has(&Quirk::SizeFromContext) {
        (volume.volume_context).insert(SIZE_KEY.into(), volume.capacity_bytes.to_string());
    }
    if cx.quirks.has(&Quirk::IgnoreSource) {
        volume.content_source = None;
    }
    Ok(csi::CreateVolumeResponse {
        volume: Some(volume),
    })
}

fn access(cx: &Context<'_>, capabilities: &[csi::VolumeCapability]) -> Reply<Access> {
    let access = Use::of(cx, capabilities.first())?.access;
    for capability in capabilities {
        if Use::of(cx, Some(capability))?.access != access {
            return Err(Status::invalid_argument(
                "a volume cannot be both mount and block",
            ));
        }
    }
    Ok(access)
}

fn source(cx: &Context<'_>, request: &csi::CreateVolumeRequest) -> Reply<Option<Source>> {
    let source = request.volume_content_source.as_ref();
    match source
        .filter(|_| !cx.quirks.has(&Quirk::IgnoreSource))
        .map(|it| &it.r#type)
    {
        None => Ok(None),
        Some(None) => Err(missing("the type of volume_content_source")),
        Some(Some(SourceType::Snapshot(it))) => {
            cx.demand(Capability::CreateDeleteSnapshot, "a snapshot source")?;
            Ok(Some(Source::Snapshot(it.snapshot_id.clone())))
        }
        Some(Some(SourceType::Volume(it))) => {
            cx.demand(Capability::CloneVolume, "a volume source")?;
            Ok(Some(Source::Volume(it.volume_id.clone())))
        }
    }
}

fn check_replay(
    cx: &Context<'_>,
    existing: Volume,
    wanted: &Volume,
    sizes: Sizes,
    requirement: Option<&csi::TopologyRequirement>,
) -> Reply<Volume> {
    let requisite = requirement.map_or(&[][..], |it| &it.requisite);
    let scripted_size = quirk_value!(cx.quirks, Capacity).is_some();
    let is_clone = matches!(existing.source, Some(Source::Volume(_)));
    let difference = if !sizes.contain(existing.capacity_bytes) && !scripted_size {
        "size"
    } else if existing.access != wanted.access {
        "access type"
    } else if existing.parameters != wanted.parameters {
        "set of parameters"
    } else if !requisite.is_empty() && !requisite.iter().any(|it| it.segments == existing.topology)
    {
        "topology"
    } else if existing.source != wanted.source
        || (is_clone && cx.quirks.has(&Quirk::RefuseCloneReplay))
    {
        "source"
    } else {
        return Ok(existing);
    };
    let message = format!("{} exists with another {difference}", existing.name);
    Err(Status::already_exists(message))
}

fn place(cx: &Context<'_>, requirement: Option<&csi::TopologyRequirement>) -> Reply<Map> {
    let Some(csi::TopologyRequirement {
        requisite,
        preferred,
    }) = requirement
    else {
        let constrained = cx.has(Capability::VolumeAccessibilityConstraints);
        return Ok(if constrained {
            cx.node.topology.clone()
        } else {
            Map::new()
        });
    };
    cx.demand(
        Capability::VolumeAccessibilityConstraints,
        "accessibility_requirements",
    )?;
    if !requisite.is_empty() && !preferred.iter().all(|it| requisite.contains(it)) {
        return Err(Status::invalid_argument(
            "preferred must be a subset of requisite",
        ));
    }
    let mut places = preferred.iter().chain(requisite).map(|it| &it.segments);
    (places.find(|place| cx.nodes.iter().any(|node| node.is_in(place))))
        .or(requisite.is_empty().then_some(&cx.node.topology))
        .cloned()
        .ok_or_else(|| Status::resource_exhausted("there is no storage in the requisite topology"))
}

fn second_place(first: &Map, requirement: Option<&csi::TopologyRequirement>) -> Reply<Map> {
    let offered = requirement
        .into_iter()
        .flat_map(|it| it.preferred.iter().chain(&it.requisite));
    let second = offered.map(|it| &it.segments).find(|it| *it != first);
    (second.cloned())
        .ok_or_else(|| Status::invalid_argument("a regional volume needs two topologies"))
}

/// What a copy takes from its source.
pub(super) struct Content {
    access: Access,
    bytes: i64,
    fs_type: Option<String>,
    pub data_path: Option<PathBuf>,
}

pub(super) fn content(cx: &mut Context<'_>, source: &Source) -> Reply<Content> {
    match source {
        Source::Volume(id) => cx.volume(id).map(|it| Content {
            access: it.access,
            bytes: it.capacity_bytes,
            fs_type: it.fs_type,
            data_path: it.data_path,
        }),
        Source::Snapshot(id) => {
            let snapshot = cx.find(&cx.backend.snapshots, id);
            let snapshot = snapshot.ok_or_else(|| not_found("snapshot", id))?;
            if snapshot.polls_until_ready > 0 {
                cx.out_of_order(format!("snapshot {id} is not ready to use"))?;
            }
            Ok(Content {
                access: snapshot.access,
                bytes: snapshot.size_bytes,
                fs_type: snapshot.fs_type,
                data_path: snapshot.data_path,
            })
        }
    }
}

fn make(cx: &mut Context<'_>, mut volume: Volume, sizes: Sizes) -> Reply<Volume> {
    let content = volume
        .source
        .as_ref()
        .map(|it| content(cx, it))
        .transpose()?;
    if let Some(Content { access, bytes, .. }) = content {
        if access != volume.access {
            return Err(Status::invalid_argument(format!(
                "the source has {access:?} access"
            )));
        }
        if (1..bytes).contains(&sizes.least) {
            return Err(Status::out_of_range(format!(
                "the source has {bytes} bytes"
            )));
        }
    }
    let bytes = sizes.pick(content.as_ref().map(|it| it.bytes))?;
    volume.capacity_bytes = quirk_value!(cx.quirks, Capacity).unwrap_or(bytes);
    volume.node_capacity_bytes = volume.capacity_bytes;
    cx.check_room(volume.capacity_bytes)?;

    let generated = cx.backend.new_id("vol");
    volume.data_path = cx.data.path(&generated);
    volume.id = if !cx.quirks.has(&Quirk::NameAsId) {
        cx.chosen_id(&cx.backend.volumes, generated)?
    } else if cx.backend.volumes.get(&volume.name).is_none() {
        volume.name.clone()
    } else {
        return Err(Status::internal(format!(
            "name-as-id: {} is taken",
            volume.name
        )));
    };
    volume.fs_type = content.as_ref().and_then(|it| it.fs_type.clone());
    let from = content.and_then(|it| it.data_path);
    (cx.data.copy(&from, &volume.data_path))
        .and_then(|()| cx.data.provide(&volume))
        .inspect_err(|_| cx.data.remove(&volume.data_path))?;
    cx.commit(Change::Volume(volume.clone()))?;
    Ok(volume)
}

pub(super) fn delete(
    cx: &mut Context<'_>,
    request: &csi::DeleteVolumeRequest,
) -> Reply<csi::DeleteVolumeResponse> {
    let id = &request.volume_id;
    required("volume_id", id)?;
    let memory = quirk_value!(cx.quirks, RememberDeletes);
    let remembered = memory.zip(cx.backend.memory.deleted.get(id));
    let ignored = remembered.is_some_and(|(memory, since)| since.elapsed() < memory)
        || cx.quirks.has(&Quirk::DeleteNothing)
        || (cx.quirks.has(&Quirk::DeleteOnlyPvcIds) && !contains_pvc_uuid(id));
    if !ignored {
        erase(cx, id)?;
        if memory.is_some() {
            cx.backend.memory.deleted.insert(id.clone(), Instant::now());
        }
    }
    Ok(csi::DeleteVolumeResponse {})
}

fn contains_pvc_uuid(id: &str) -> bool {
    const SHAPE: &[u8] = b"pvc-????????-????-????-????-????????????";
    let fits = |(wanted, byte): (&u8, &u8)| match wanted {
        b'?' => byte.is_ascii_alphanumeric() || *byte == b'_',
        _ => wanted == byte,
    };
    (id.as_bytes().windows(SHAPE.len())).any(|part| SHAPE.iter().zip(part).all(fits))
}

fn erase(cx: &mut Context<'_>, id: &str) -> Reply<()> {
    let Ok(volume) = cx.volume(id) else {
        return cx.already_gone("volume", id);
    };
    if let Some(usage) = cx.backend.usage(id).describe() {
        cx.out_of_order(format!("{id} is still {usage}"))?;
    }
    let own = |cx: &Context<'_>| snapshots::matching(cx, |it| it.source_volume_id == id);
    if cx.quirks.has(&Quirk::SnapshotsHoldSource) && !own(cx).is_empty() {
        return Err(Status::failed_precondition(format!("{id} has snapshots")));
    }
    if cx.quirks.has(&Quirk::SnapshotsGoWithSource) {
        snapshots::erase(cx, &own(cx))?;
    }
    if cx.has_directories() {
        return directories::delete(cx, id);
    }
    cx.commit(Change::VolumeDeleted(id.into(), Deleter::Host))?;
    cx.data.remove(&volume.data_path);
    Ok(())
}

pub(super) fn validate(
    cx: &mut Context<'_>,
    request: &csi::ValidateVolumeCapabilitiesRequest,
) -> Reply<csi::ValidateVolumeCapabilitiesResponse> {
    if request.volume_capabilities.is_empty() {
        return Err(missing("volume_capabilities"));
    }
    let volume = cx.look_up(&request.volume_id)?;
    let verdict = request
        .volume_capabilities
        .iter()
        .try_for_each(|capability| {
            let wanted = Use::of(cx, Some(capability))?;
            let mode = capability.access_mode.unwrap_or_default().mode();
            if cx.quirks.has(&Quirk::ConfirmOnlySingleWriter)
                && mode != csi::volume_capability::access_mode::Mode::SingleNodeWriter
            {
                return Err(Status::invalid_argument(""));
            }
            volume.iter().try_for_each(|it| wanted.suits(it))
        });
    let confirmed = || csi::validate_volume_capabilities_response::Confirmed {
        volume_context: request.volume_context.clone(),
        volume_capabilities: request.volume_capabilities.clone(),
        parameters: request.parameters.clone(),
        mutable_parameters: request.mutable_parameters.clone(),
    };
    Ok(csi::ValidateVolumeCapabilitiesResponse {
        confirmed: verdict.is_ok().then(confirmed),
        message: verdict
            .err()
            .map(|it| it.message().into())
            .unwrap_or_default(),
    })
}

pub(super) fn modify(
    cx: &mut Context<'_>,
    request: &csi::ControllerModifyVolumeRequest,
) -> Reply<csi::ControllerModifyVolumeResponse> {
    let mut volume = cx.volume(&request.volume_id)?;
    checks::mutable_parameters(cx, &request.mutable_parameters)?;
    (volume.mutable_parameters).extend(request.mutable_parameters.clone());
    cx.commit(Change::Volume(volume))?;
    Ok(csi::ControllerModifyVolumeResponse {})
}
