//! Between the model and CSI's messages.

use std::path::Path;

use csi_proto::{
    self as csi,
    volume_capability::{self as capability, AccessType, access_mode::Mode},
    volume_content_source::{self as content, SnapshotSource, VolumeSource},
};

use crate::model::{
    Access, AccessMode, AssetKind, BackendId, Description, Failure, Form, Map, Size, Source, Text,
};

pub(super) fn capability(access: &Access) -> csi::VolumeCapability {
    let mode = match access.mode {
        AccessMode::SingleNodeWriter => Mode::SingleNodeWriter,
        AccessMode::SingleNodeReaderOnly => Mode::SingleNodeReaderOnly,
        AccessMode::MultiNodeReaderOnly => Mode::MultiNodeReaderOnly,
        AccessMode::MultiNodeSingleWriter => Mode::MultiNodeSingleWriter,
        AccessMode::MultiNodeMultiWriter => Mode::MultiNodeMultiWriter,
        AccessMode::SingleNodeSingleWriter => Mode::SingleNodeSingleWriter,
        AccessMode::SingleNodeMultiWriter => Mode::SingleNodeMultiWriter,
    };
    let access_type = match &access.form {
        Form::Block => AccessType::Block(capability::BlockVolume {}),
        Form::Mount { fs_type, flags } => AccessType::Mount(capability::MountVolume {
            fs_type: fs_type.clone().unwrap_or_default(),
            mount_flags: flags.0.clone(),
            volume_mount_group: String::new(),
        }),
    };
    csi::VolumeCapability {
        access_mode: Some(capability::AccessMode { mode: mode.into() }),
        access_type: Some(access_type),
    }
}

/// Some plugins confirm only the mode, so what they leave out is not held against them.
pub(super) fn confirms(confirmed: &csi::VolumeCapability, asked: &csi::VolumeCapability) -> bool {
    let same_form = match (&confirmed.access_type, &asked.access_type) {
        (Some(AccessType::Mount(a)), Some(AccessType::Mount(b))) => {
            a.fs_type.is_empty() || b.fs_type.is_empty() || a.fs_type == b.fs_type
        }
        (form, asked) => form.is_none() || form == asked,
    };
    same_form && confirmed.access_mode == asked.access_mode
}

pub(super) fn at_least(size: Size) -> csi::CapacityRange {
    csi::CapacityRange {
        required_bytes: size.to_wire(),
        limit_bytes: 0,
    }
}

pub(super) fn topology(segments: &Map) -> Option<csi::Topology> {
    (!segments.is_empty()).then(|| csi::Topology {
        segments: segments.clone(),
    })
}

pub(super) fn content_source(source: &Source) -> csi::VolumeContentSource {
    let id = source.id.as_str().to_owned();
    csi::VolumeContentSource {
        r#type: Some(match source.asset.kind {
            AssetKind::Disk => content::Type::Volume(VolumeSource { volume_id: id }),
            AssetKind::Snapshot | AssetKind::Group => {
                content::Type::Snapshot(SnapshotSource { snapshot_id: id })
            }
        }),
    }
}

pub(super) fn path(path: &Path) -> Result<String, Failure> {
    path.to_str().map(str::to_owned).ok_or_else(|| {
        let why = format!(
            "CSI cannot carry {}, which is not UTF-8; change mount_root",
            path.display()
        );
        Failure::NotSent(Text::new(why))
    })
}

pub(super) fn optional_path(given: Option<&Path>) -> Result<String, Failure> {
    given.map_or(Ok(String::new()), path)
}

/// `None` if it has no id.
pub(super) fn volume(volume: csi::Volume) -> Option<Description> {
    let source = match volume.content_source.and_then(|source| source.r#type) {
        Some(content::Type::Volume(source)) => BackendId::new(&source.volume_id),
        Some(content::Type::Snapshot(source)) => BackendId::new(&source.snapshot_id),
        None => None,
    };
    Some(Description {
        id: BackendId::new(&volume.volume_id)?,
        size: Size::from_wire(volume.capacity_bytes),
        context: volume.volume_context,
        topology: volume
            .accessible_topology
            .into_iter()
            .map(|place| place.segments)
            .collect(),
        source,
        ready: true,
        unproven: false,
        members: Vec::new(),
    })
}

/// `None` if it has no id.
pub(super) fn snapshot(snapshot: csi::Snapshot) -> Option<Description> {
    Some(Description {
        size: Size::from_wire(snapshot.size_bytes),
        source: BackendId::new(&snapshot.source_volume_id),
        ready: snapshot.ready_to_use,
        ..Description::of(BackendId::new(&snapshot.snapshot_id)?)
    })
}

/// `None` if it has no id.
pub(super) fn group(group: csi::VolumeGroupSnapshot) -> Option<Description> {
    Some(Description {
        ready: group.ready_to_use,
        members: group.snapshots.into_iter().filter_map(snapshot).collect(),
        ..Description::of(BackendId::new(&group.group_snapshot_id)?)
    })
}
