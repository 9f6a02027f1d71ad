//! Messages from callers, checked and converted to the model's types.

use std::str::FromStr;

use crate::{
    engine::{CopyReport, PluginAction},
    model::{
        AdoptDisk, AdoptSnapshot, AssetKind, BackendId, Caller, Choice, CopyProgress, CreateDisk,
        HoldKind, Leader, Map, MoveDisk, Ownership, Paging, ProcessId, PublishDisk, Reason,
        Refusal, Release, Request, Size, Terms, Text, Untracked, refuse,
    },
    proto::{self, create_disk::Source, submit_request::Request as Wire},
};

const MAX_PAGE: usize = 5000;
const MAX_ID_BYTES: usize = 64 << 10;

type Result<T> = std::result::Result<T, Refusal>;

/// proto3 says "absent" with the empty string.
pub fn optional<T: FromStr<Err = Refusal>>(text: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| text.parse()).transpose()
}

pub fn leader(leader: Option<&proto::Leader>) -> Result<Leader> {
    match leader {
        Some(leader) => Ok(Leader {
            framework: leader.framework.parse()?,
            epoch: leader.epoch,
        }),
        None => refuse!(
            Reason::InvalidArgument,
            "this call needs a leader: a framework and its epoch"
        ),
    }
}

pub fn caller(named: Option<&proto::Leader>) -> Result<Caller> {
    named.map_or(Ok(Caller::Operator), |named| {
        leader(Some(named)).map(Caller::Framework)
    })
}

pub fn paging(page: Option<proto::PageRequest>) -> Result<Paging> {
    let page = page.unwrap_or_default();
    if page.page_token.contains('\0') {
        refuse!(
            Reason::InvalidArgument,
            "the page token is not one of ours; pass next_page_token back unchanged"
        );
    }
    let size = match page.page_size {
        0 => Paging::default().size,
        size => (size as usize).min(MAX_PAGE),
    };
    Ok(Paging {
        after: Some(page.page_token).filter(|token| !token.is_empty()),
        size,
    })
}

fn size(bytes: u64) -> Result<Size> {
    Size::from_bytes(bytes).ok_or_else(|| {
        Reason::InvalidArgument.because(format!(
            "{bytes} bytes is not a valid size; give more than zero and less than 8EiB"
        ))
    })
}

/// proto3 says "absent" with zero.
fn optional_size(bytes: u64) -> Result<Option<Size>> {
    (bytes != 0).then(|| size(bytes)).transpose()
}

fn backend_id(id: &str) -> Result<BackendId> {
    let id = BackendId::new(id).filter(|_| id.len() <= MAX_ID_BYTES);
    id.ok_or_else(|| {
        Reason::InvalidArgument.because(
            "the volume id is empty or over 64 KiB; give it as `diskward reconcile` shows it",
        )
    })
}

fn choice(plugin: &str, profile: &str, block: bool) -> Result<Choice> {
    Ok(Choice {
        plugin: optional(plugin)?,
        profile: optional(profile)?,
        block,
    })
}

fn untracked(wire: &proto::Untracked) -> Result<Untracked> {
    let kind = if wire.snapshot {
        AssetKind::Snapshot
    } else {
        AssetKind::Disk
    };
    Ok(Untracked {
        plugin: optional(&wire.plugin)?,
        kind,
        id: backend_id(&wire.id)?,
    })
}

fn create(wire: proto::CreateDisk) -> Result<CreateDisk> {
    let source = match &wire.source {
        Some(Source::FromSnapshot(name)) => Some((AssetKind::Snapshot, name.parse()?)),
        Some(Source::FromDisk(name)) => Some((AssetKind::Disk, name.parse()?)),
        None => None,
    };
    Ok(CreateDisk {
        name: wire.name.parse()?,
        size: optional_size(wire.size_bytes)?,
        choice: choice(&wire.plugin, &wire.profile, wire.block)?,
        parameters: wire.parameters,
        source,
        annotations: Map::new(),
        labels: wire.labels,
    })
}

/// The caller's [identity](super::identity) adds the owner's numbers and the process.
fn terms(wire: &proto::PublishDisk) -> Result<Terms> {
    Ok(Terms {
        at: optional(&wire.at)?,
        owner: (!wire.owner.is_empty()).then(|| Text::new(&wire.owner)),
        ownership: Ownership {
            mode: optional(&wire.mode)?,
            ..Ownership::default()
        },
        process: None,
    })
}

pub fn request(wire: Option<Wire>) -> Result<Request> {
    let Some(wire) = wire else {
        refuse!(
            Reason::InvalidArgument,
            "the submission holds no request that this version knows, such as create_disk"
        );
    };
    Ok(match wire {
        Wire::CreateDisk(r) => Request::CreateDisk(create(r)?),
        Wire::CreateScratchDisk(r) => Request::CreateScratchDisk(create(r)?),
        Wire::DestroyDisk(r) => Request::DestroyDisk {
            name: r.name.parse()?,
            if_volume_id: BackendId::new(&r.if_volume_id),
            now: r.now,
        },
        Wire::RenameDisk(r) => Request::RenameDisk {
            name: r.name.parse()?,
            new_name: r.new_name.parse()?,
        },
        Wire::RenameSnapshot(r) => Request::RenameSnapshot {
            name: r.name.parse()?,
            new_name: r.new_name.parse()?,
        },
        Wire::RestoreDisk(r) => Request::RestoreDisk {
            name: r.name.parse()?,
            snapshot: r.snapshot.parse()?,
        },
        Wire::MoveDisk(r) => Request::MoveDisk(MoveDisk {
            name: r.name.parse()?,
            plugin: optional(&r.plugin)?,
            profile: optional(&r.profile)?,
            size: optional_size(r.size_bytes)?,
            parameters: r.parameters,
        }),
        Wire::ExportDisk(r) => Request::ExportDisk {
            name: r.name.parse()?,
            is_live: r.live,
            process: None,
        },
        Wire::ImportDisk(r) => Request::ImportDisk {
            disk: create(r)?,
            process: None,
        },
        Wire::RestoreTrash(r) => Request::RestoreTrash {
            name: r.name.parse()?,
            new_name: optional(&r.new_name)?,
        },
        Wire::PurgeTrash(r) => Request::PurgeTrash {
            name: r.name.parse()?,
            if_due: false,
        },
        Wire::CreateGroupSnapshot(r) => Request::CreateGroupSnapshot {
            name: r.name.parse()?,
            disks: r.disks.iter().map(|it| it.parse()).collect::<Result<_>>()?,
            parameters: r.parameters,
        },
        Wire::PublishDisk(r) => Request::PublishDisk(PublishDisk {
            name: r.name.parse()?,
            holder: r.holder.parse()?,
            read_only: r.read_only,
            hold_kind: match r.until_exit {
                true => HoldKind::Counted,
                false => HoldKind::Lasting,
            },
            dir: None,
            terms: terms(&r)?,
        }),
        Wire::UnpublishDisk(r) => Request::UnpublishDisk {
            name: r.name.parse()?,
            holder: r.holder.parse()?,
            release: match r.force {
                true => Release::Force,
                false => Release::All,
            },
            member: optional(&r.member)?,
        },
        Wire::ExpandDisk(r) if r.size_bytes > 0 && r.add_bytes > 0 => refuse!(
            Reason::InvalidArgument,
            "give size_bytes or add_bytes, not both"
        ),
        Wire::ExpandDisk(r) => Request::ExpandDisk {
            name: r.name.parse()?,
            size: size(r.size_bytes.max(r.add_bytes))?,
            is_relative: r.add_bytes > 0,
        },
        Wire::LabelDisk(r) => Request::LabelDisk {
            name: r.name.parse()?,
            set: r.set,
            remove: r.remove.into_iter().collect(),
        },
        Wire::ProtectSnapshot(r) => Request::ProtectSnapshot {
            name: r.name.parse()?,
        },
        Wire::UnprotectSnapshot(r) => Request::UnprotectSnapshot {
            name: r.name.parse()?,
        },
        Wire::ModifyDisk(r) => Request::ModifyDisk {
            name: r.name.parse()?,
            parameters: r.parameters,
        },
        Wire::CreateSnapshot(r) => Request::CreateSnapshot {
            name: r.name.parse()?,
            disk: r.disk.parse()?,
            parameters: r.parameters,
        },
        Wire::DestroySnapshot(r) => Request::DestroySnapshot {
            name: r.name.parse()?,
        },
        Wire::ProtectDisk(r) => Request::ProtectDisk {
            name: r.name.parse()?,
        },
        Wire::UnprotectDisk(r) => Request::UnprotectDisk {
            name: r.name.parse()?,
        },
        Wire::AdoptDisk(r) => Request::AdoptDisk(AdoptDisk {
            name: r.name.parse()?,
            volume_id: backend_id(&r.volume_id)?,
            choice: choice(&r.plugin, &r.profile, r.block)?,
            context: r.context,
        }),
        Wire::AdoptSnapshot(r) => Request::AdoptSnapshot(AdoptSnapshot {
            name: r.name.parse()?,
            snapshot_id: backend_id(&r.snapshot_id)?,
            choice: choice(&r.plugin, &r.profile, r.block)?,
            disk: optional(&r.disk)?,
            size: optional_size(r.size_bytes)?,
        }),
        Wire::ForgetDisk(r) => Request::ForgetDisk {
            name: r.name.parse()?,
        },
        Wire::ForgetSnapshot(r) => Request::ForgetSnapshot {
            name: r.name.parse()?,
        },
        Wire::DeleteUntracked(r) => Request::DeleteUntracked(untracked(&r)?),
        Wire::IgnoreUntracked(r) => Request::IgnoreUntracked(untracked(&r)?),
        Wire::RetryLeftover(r) => Request::RetryLeftover { id: r.id.parse()? },
        Wire::SettleLeftover(r) => Request::SettleLeftover {
            id: r.id.parse()?,
            found: backend_id(&r.volume_id)?,
        },
        Wire::DismissLeftover(r) => Request::DismissLeftover { id: r.id.parse()? },
        Wire::PausePlugin(r) => Request::PausePlugin {
            name: r.name.parse()?,
        },
        Wire::ResumePlugin(r) => Request::ResumePlugin {
            name: r.name.parse()?,
        },
        Wire::DetachDisk(r) => Request::DetachDisk {
            name: r.name.parse()?,
            member: r.member.parse()?,
            force: r.force,
        },
        Wire::DrainMember(r) => Request::DrainMember {
            name: r.name.parse()?,
        },
        Wire::UndrainMember(r) => Request::UndrainMember {
            name: r.name.parse()?,
        },
        Wire::RemoveMember(r) => Request::RemoveMember {
            name: r.name.parse()?,
        },
        Wire::RetireFramework(r) => Request::RetireFramework {
            name: r.name.parse()?,
        },
    })
}

pub fn plugin_action(action: proto::PluginAction) -> Result<PluginAction> {
    match action {
        proto::PluginAction::Start => Ok(PluginAction::Start),
        proto::PluginAction::Stop => Ok(PluginAction::Stop),
        proto::PluginAction::Restart => Ok(PluginAction::Restart),
        proto::PluginAction::Unspecified => refuse!(
            Reason::InvalidArgument,
            "the action is missing; give start, stop or restart"
        ),
    }
}

pub fn copy_report(wire: &proto::ReportCopyRequest, process: ProcessId) -> CopyReport {
    CopyReport {
        process,
        progress: wire.progress.map(|it| CopyProgress {
            is_verifying: it.verifying,
            bytes: it.bytes,
            total_bytes: it.total_bytes,
            bytes_per_second: it.bytes_per_second,
        }),
        ended: wire
            .ended
            .then(|| (!wire.error.is_empty()).then(|| Text::new(&wire.error))),
    }
}
