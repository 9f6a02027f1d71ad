//! Accepting a restore, a move, an export or an import: what is checked, and which steps follow.

use super::{drafts, steps::Steps};
use crate::{
    model::{
        Asset, AssetKind, AssetName, Capability, Choice, Copier, CreateDisk, Driver, Form, KeyPart,
        Map, MoveDisk, ProcessId, Read, Reason, Request, Result, Text, Write, refuse,
    },
    rules::{
        core::{Admission, Start, lookup},
        volume::{destroy, group, names, parameters, record, sources, spec},
    },
};

pub fn restore(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    snapshot: &AssetName,
) -> Result<Start> {
    let disk = cx.own_subject(AssetKind::Disk, name)?;
    record::check_settled(&disk)?;
    let snapshot = snapshot_for(cx, &disk, snapshot)?;
    // A schedule's snapshots are no framework's, but their data is the disk's.
    if snapshot.source != Some(disk.at.key()) {
        lookup::check_owner(cx.caller, &snapshot)?;
    }
    check_replaceable(cx.tx, &disk, "restoring")?;
    cx.operation.source_disk = lookup::source(cx.tx, &snapshot).map(|it| it.name);
    if snapshot.site != disk.site {
        refuse!(
            Reason::InvalidArgument,
            "{} is in plugin {}, and {} in {}; `diskward disk create --from-snapshot` makes a disk of it there",
            snapshot.at,
            snapshot.site,
            disk.at,
            disk.site
        );
    }
    if is_block(&snapshot) != is_block(&disk) {
        refuse!(
            Reason::InvalidArgument,
            "only one of {} and {} is of a block device",
            snapshot.at,
            disk.at
        );
    }
    // Without a profile it is made as the snapshot's disk was, which needs no configuration.
    let profile = disk
        .spec
        .profile
        .clone()
        .filter(|_| snapshot.spec.profile != disk.spec.profile);
    let mut steps = Steps::new(cx.env, "restore")?;
    let draft = steps.draft.clone();
    let size = spec::size_of_copy(cx.tx, &snapshot, None)
        .ok()
        .or(disk.size);
    steps.create(CreateDisk {
        size,
        choice: Choice {
            plugin: None,
            profile,
            block: is_block(&disk),
        },
        source: Some((AssetKind::Snapshot, snapshot.at.name)),
        ..CreateDisk::named(draft.clone())
    })?;
    // Some drivers restore only to the snapshot's own size, and others leave the file system at that.
    if let Some(size) = disk.size.filter(|it| Some(*it) > size) {
        steps.if_supported(Request::ExpandDisk {
            name: draft.clone(),
            size,
            is_relative: false,
        })?;
    }
    steps.modify_like(&disk)?;
    drafts::reserve(cx, disk)?;
    steps.switch(cx.env, name)
}

/// Of a group, the one that was taken of this disk.
fn snapshot_for(cx: &Admission<'_, impl Read>, disk: &Asset, name: &AssetName) -> Result<Asset> {
    let named = lookup::named(cx.tx, AssetKind::Snapshot, name)?;
    lookup::ready(&named)?;
    if named.at.kind != AssetKind::Group {
        return Ok(named);
    }
    let mut members = group::members(cx.tx, &named)?;
    match members
        .iter()
        .position(|it| it.source == Some(disk.at.key()))
    {
        Some(its) => Ok(members.swap_remove(its)),
        None => refuse!(
            Reason::InvalidArgument,
            "the group {name} has no snapshot of {}; name one of those that it has: {}",
            disk.at,
            lookup::listed(members.iter().map(|it| &it.at.name))
        ),
    }
}

pub fn move_disk(cx: &mut Admission<'_, impl Write>, request: &MoveDisk) -> Result<Start> {
    let disk = cx.own_subject(AssetKind::Disk, &request.name)?;
    lookup::ready(&disk)?;
    check_here(cx, &disk)?;
    check_replaceable(cx.tx, &disk, "moving")?;
    let (choice, parameters) = settings_after(&disk, request)?;
    let (site, new, _) = spec::resolve(cx.env, &choice, &parameters, None)?;
    let (at, size) = (&disk.at, request.size.or(disk.size.max(disk.may_hold)));
    if site == disk.site
        && (new.profile.is_none() || new.profile == disk.spec.profile)
        && request.parameters.is_empty()
        && request.size.is_none()
    {
        refuse!(
            Reason::WrongState,
            "{at} is in plugin {site} already; name another plugin or profile"
        );
    }
    if new.access.form == Form::Block && !is_block(&disk) {
        refuse!(
            Reason::InvalidArgument,
            "{at} has files, and that profile makes block devices; choose another"
        );
    }
    if is_block(&disk) && size < disk.size {
        refuse!(
            Reason::InvalidArgument,
            "{at} is a block device, which cannot move to a smaller one"
        );
    }
    if new.access.mode.is_read_only() {
        refuse!(
            Reason::InvalidArgument,
            "that profile's disks are {}, so nothing can be copied to one",
            new.access.mode
        );
    }
    if let Some(profile) = disk.spec.profile.as_ref().filter(|_| new.profile.is_none()) {
        cx.operation.message = Some(Text::new(format!(
            "it has none of the settings of profile {profile}, which is for plugin {}",
            disk.site
        )));
    }
    let mut steps = Steps::new(cx.env, "move")?;
    let draft = steps.draft.clone();
    steps.create(CreateDisk {
        size,
        choice,
        parameters,
        ..CreateDisk::named(draft.clone())
    })?;
    if site == disk.site && request.profile.is_none() {
        steps.modify_like(&disk)?;
    }
    // In this order an undo frees the disk first, whatever has become of the other plugin.
    steps.publish(&draft, false)?;
    steps.publish(&at.name, true)?;
    steps.copy(&at.name, Copier::Sidecar { to: draft.clone() })?;
    steps.unpublish(&at.name)?;
    steps.unpublish(&draft)?;
    drafts::reserve(cx, disk)?;
    steps.switch(cx.env, &request.name)
}

/// Within its plugin a disk keeps its settings, unless it is given a profile. No other plugin knows them.
fn settings_after(disk: &Asset, request: &MoveDisk) -> Result<(Choice, Map)> {
    let mut choice = Choice {
        plugin: request.plugin.clone(),
        profile: request.profile.clone(),
        block: is_block(disk),
    };
    let mut kept = disk.spec.parameters.clone();
    let is_encrypted = |(key, value): (&String, &String)| {
        key.to_lowercase().contains("encrypt") && value != "false"
    };
    match (&request.profile, &request.plugin) {
        (None, plugin) if plugin.as_ref().is_none_or(|it| *it == disk.site.plugin) => {
            (choice.plugin, choice.profile) =
                (Some(disk.site.plugin.clone()), disk.spec.profile.clone());
            kept.retain(|key, _| !parameters::is_metadata(key));
        }
        (None, _) if request.parameters.is_empty() && kept.iter().any(is_encrypted) => refuse!(
            Reason::InvalidArgument,
            "{} is encrypted, and its new volume might not be; choose that one's settings with --profile or --param",
            disk.at
        ),
        _ => kept.clear(),
    }
    kept.extend(request.parameters.clone());
    Ok((choice, kept))
}

pub fn export(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    is_live: bool,
    process: Option<ProcessId>,
) -> Result<Start> {
    let (disk, by) = (cx.disk(name)?, copier(process)?);
    lookup::ready(&disk)?;
    check_here(cx, &disk)?;
    let publications = lookup::publications(cx.tx, disk.at.id)?;
    let mut steps = Steps::new(cx.env, "export")?;
    if publications.is_empty() {
        steps.publish(name, true)?;
        steps.copy(name, by)?;
        drafts::reserve(cx, disk)?;
    } else if is_live {
        // Most disks have one path on a node, which the holders share as it is.
        let here = publications
            .iter()
            .filter(|it| it.member == cx.env.me.member);
        let is_written = here
            .flat_map(|it| it.targets.values())
            .any(|it| !it.read_only);
        steps.publish(
            name,
            !is_written || disk.spec.access.mode.allows_several_targets(),
        )?;
        steps.copy(name, by)?;
        cx.operation.message = Some(Text::new(
            "it was copied live, so its files may be from different moments",
        ));
    } else {
        check_can_snapshot(cx, &disk)?;
        let draft = steps.draft.clone();
        steps.snapshot(name)?;
        steps.create(CreateDisk {
            source: Some((AssetKind::Snapshot, draft.clone())),
            ..CreateDisk::named(draft.clone())
        })?;
        // Its journal may have to be replayed.
        steps.publish(&draft, false)?;
        steps.copy(&draft, by)?;
    }
    steps.tidy_up()
}

fn check_can_snapshot(cx: &Admission<'_, impl Read>, disk: &Asset) -> Result<()> {
    let driver = cx.tx.get::<Driver>(&disk.site.key())?;
    if driver.is_some_and(|it| !it.capabilities.contains(&Capability::CreateDeleteSnapshot)) {
        refuse!(
            Reason::Unsupported,
            "{} is held, and plugin {} takes no snapshots; unpublish it first, or pass --live to accept a copy whose files may be from different moments",
            disk.at,
            disk.site
        );
    }
    Ok(())
}

pub fn import(
    cx: &mut Admission<'_, impl Write>,
    disk: &CreateDisk,
    process: Option<ProcessId>,
) -> Result<Start> {
    let (name, by) = (&disk.name, copier(process)?);
    names::check_free(cx.tx, AssetKind::Disk, name)?;
    if disk.source.is_some() {
        refuse!(
            Reason::InvalidArgument,
            "an import starts from an empty disk; leave out the source"
        );
    }
    let mut steps = Steps::new(cx.env, "import")?;
    steps.create(disk.clone())?;
    steps.publish(name, false)?;
    steps.copy(name, by)?;
    steps.unpublish(name)?;
    steps.then(Request::CommitDraft {
        draft: name.clone(),
        onto: None,
    })?;
    Ok(steps.done())
}

fn copier(process: Option<ProcessId>) -> Result<Copier> {
    match process {
        Some(process) => Ok(Copier::Caller(process)),
        None => refuse!(
            Reason::Unsupported,
            "only a process on the sidecar's machine can make the copy"
        ),
    }
}

fn is_block(asset: &Asset) -> bool {
    asset.spec.access.form == Form::Block
}

fn check_here<T>(cx: &mut Admission<'_, T>, disk: &Asset) -> Result<()> {
    let me = &cx.env.me.member;
    cx.operation.member = Some(me.clone());
    match &disk.site.member {
        Some(home) if home != me => refuse!(
            Reason::WrongState,
            "{} lives on member {home}; run this there",
            disk.at
        ),
        Some(_) | None => Ok(()),
    }
}

fn check_replaceable(tx: &impl Read, disk: &Asset, doing: &str) -> Result<()> {
    destroy::check_unprotected(disk, doing)?;
    drafts::check_unused(tx, disk)?;
    sources::check_unread(tx, disk)
}
