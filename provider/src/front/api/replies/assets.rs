//! Disks, snapshots and pools.

use std::collections::BTreeSet;

use super::{name_if, raw, text, timestamp};
use crate::{
    engine::{DiskView, Pool, SnapshotView},
    front::docker::MAKER,
    model::{
        Asset, AssetKind, AssetState, Catalog, Flaw, Form, Profile, ProfileName, Publication,
        Reading, Size, VolumeHealth,
    },
    proto,
};

pub fn asset_state(state: AssetState) -> proto::AssetState {
    match state {
        AssetState::Creating => proto::AssetState::Creating,
        AssetState::Ready => proto::AssetState::Ready,
        AssetState::Destroying => proto::AssetState::Destroying,
        AssetState::Missing => proto::AssetState::Missing,
    }
}

/// A draft's volume is ready long before its data is.
pub fn shown_state(asset: &Asset) -> proto::AssetState {
    match asset.state {
        AssetState::Ready if asset.is_draft() => proto::AssetState::Creating,
        state => asset_state(state),
    }
}

pub fn disk(view: DiskView, reading: Option<Reading>, catalog: &Catalog) -> proto::Disk {
    let (disk, source) = (view.disk, view.source);
    let flags = catalog.flags_now(&disk.site.plugin, &disk.spec);
    let differ = |it: &Publication| it.flags.as_ref().or(disk.spec.access.flags()) != flags;
    let holds = (view.publications.iter())
        .flat_map(|it| holds(it, differ(it), view.absent.contains(&it.member)));
    let holds: Vec<_> = holds.collect();
    let holders: BTreeSet<_> = holds.iter().map(|hold| hold.holder.clone()).collect();
    let (block, fs_type) = form(&disk.spec.access.form);
    proto::Disk {
        name: disk.at.name.to_string(),
        state: shown_state(&disk).into(),
        reserved_by: text(disk.reservation.as_ref().map(|it| &it.by.id)),
        plugin: disk.site.plugin.to_string(),
        volume_id: raw(disk.backend_id.as_ref()),
        size_bytes: disk.size.map_or(0, Size::bytes),
        holders: holders.into_iter().collect(),
        holds,
        profile: text(disk.spec.profile.as_ref()),
        block,
        access_mode: disk.spec.access.mode.to_string(),
        fs_type,
        protected: disk.protected,
        scratch: disk.scratch,
        framework: text(disk.framework()),
        csi_name: text(disk.csi_name.as_ref()),
        from_snapshot: name_if(AssetKind::Snapshot, source.as_ref()),
        from_disk: name_if(AssetKind::Disk, source.as_ref()),
        operation: disk.created_by.id.to_string(),
        created_at: timestamp(disk.created_at),
        usage: reading.map(usage),
        requested_size_bytes: disk.asked_size.map(Size::bytes),
        auto_expand: text(catalog.auto_expand(&disk.site, &disk.spec).as_ref()),
        snapshots: Vec::new(),
        member: text(disk.site.member.as_ref()),
        made_by: disk.annotations.get(MAKER).cloned(),
        parameters: disk.spec.parameters,
        mutable_parameters: disk.mutable_parameters,
        labels: disk.labels,
    }
}

fn form(form: &Form) -> (bool, Option<String>) {
    match form {
        Form::Mount { fs_type, .. } => (false, fs_type.clone()),
        Form::Block => (true, None),
    }
}

pub fn profile((name, profile): (&ProfileName, &Profile)) -> proto::Profile {
    let (block, fs_type) = form(&profile.access.form);
    proto::Profile {
        name: name.to_string(),
        plugin: profile.plugin.to_string(),
        block,
        fs_type,
        access_mode: profile.access.mode.to_string(),
        parameters: profile.parameters.clone(),
        protect: profile.protect,
        auto_expand: text(profile.auto_expand.as_ref()),
    }
}

fn holds(
    publication: &Publication,
    flags_differ: bool,
    is_absent: bool,
) -> impl Iterator<Item = proto::Hold> {
    publication.holds.iter().map(move |(holder, hold)| {
        let path = publication.path_for(holder).filter(|_| !is_absent);
        let fault = publication.fault_of(hold).map(|(_, fault)| fault);
        let state = match (&path, hold.count) {
            (Some(_), _) => "published",
            (None, 0) => "releasing",
            (None, _) if is_absent => "unreachable",
            (None, _) if fault.is_some_and(|it| it.flaw != Flaw::Lost) => "broken",
            (None, _) => "publishing",
        };
        proto::Hold {
            holder: holder.to_string(),
            member: publication.member.to_string(),
            state: state.to_owned(),
            mount_flags_differ: flags_differ && path.is_some(),
            path: path.map(|path| path.display().to_string()),
            read_only: publication.is_read_only(hold.slot),
            count: hold.count,
            since: timestamp(hold.since),
            at: text(hold.terms.at.as_ref()),
            owner: text(hold.terms.owner.as_ref()),
            mode: text(hold.terms.ownership.mode.as_ref()),
        }
    })
}

fn usage(reading: Reading) -> proto::Usage {
    let (space, inodes) = (reading.space, reading.space.and_then(|it| it.inodes));
    proto::Usage {
        total_bytes: space.map(|it| it.total).or(reading.device_bytes),
        used_bytes: space.map(|it| it.used),
        available_bytes: space.map(|it| it.available),
        total_inodes: inodes.map(|it| it.total),
        used_inodes: inodes.map(|it| it.used),
        condition: match reading.health {
            VolumeHealth::Normal => None,
            VolumeHealth::Abnormal(message) => Some(message.to_string()),
            VolumeHealth::Unknown(why) => Some(format!("its health is unknown: {why}")),
        },
    }
}

pub fn snapshot(view: SnapshotView) -> proto::Snapshot {
    let (snapshot, source, namesake) = (view.snapshot, view.source, view.namesake);
    let disk = name_if(AssetKind::Disk, source.as_ref());
    let is_gone = namesake != source;
    proto::Snapshot {
        name: snapshot.at.name.to_string(),
        former_disk: disk.clone().filter(|_| is_gone),
        disk: disk
            .filter(|_| !is_gone || namesake.is_none())
            .unwrap_or_default(),
        disk_size_bytes: snapshot.disk_size.map_or(0, Size::bytes),
        state: asset_state(snapshot.state).into(),
        snapshot_id: raw(snapshot.backend_id.as_ref()),
        plugin: snapshot.site.plugin.to_string(),
        size_bytes: snapshot.size.map_or(0, Size::bytes),
        framework: text(snapshot.framework()),
        operation: snapshot.created_by.id.to_string(),
        created_at: timestamp(snapshot.created_at),
        scratch: snapshot.scratch,
        protected: snapshot.protected,
        schedule: text(snapshot.scheduled.as_ref().map(|it| &it.by)),
        group: text(view.group.as_ref()),
        members: view.members.iter().map(ToString::to_string).collect(),
        profile: text(snapshot.spec.profile.as_ref()),
    }
}

pub fn pool(pool: Pool) -> proto::Pool {
    let known = pool.capacity.as_ref().ok();
    proto::Pool {
        profile: text(pool.profile.as_ref()),
        plugin: pool.plugin.to_string(),
        available_bytes: known.map(|capacity| capacity.available),
        maximum_disk_bytes: known.and_then(|capacity| capacity.maximum).map(Size::bytes),
        error: text(pool.capacity.as_ref().err()),
    }
}
