//! Changes made behind the host's back.

use jiff::Timestamp;

use crate::{Access, Deleter, Error, Snapshot, Volume, backend::Change, plugin::Plugin};

fn unknown(id: &str) -> Error {
    Error::Refused(format!("there is no volume or snapshot {id}"))
}

fn positive(bytes: i64) -> Result<i64, Error> {
    (bytes > 0)
        .then_some(bytes)
        .ok_or_else(|| Error::refused("a size must be positive"))
}

fn blank_volume(plugin: &Plugin, key: &str, name: String, bytes: i64) -> Result<Volume, Error> {
    Ok(Volume {
        id: key.into(),
        name,
        capacity_bytes: positive(bytes)?,
        node_capacity_bytes: bytes,
        data_path: plugin.data.path(key),
        ..Volume::default()
    })
}

pub(super) fn create_volume(
    plugin: &Plugin,
    name: String,
    bytes: i64,
    access: Access,
) -> Result<Volume, Error> {
    let mut backend = plugin.backend();
    let mut volume = blank_volume(plugin, &backend.new_id("vol"), name, bytes)?;
    volume.access = access;
    plugin.data.provide(&volume)?;
    backend.commit(Change::Volume(volume.clone()))?;
    Ok(volume)
}

pub(super) fn seed(plugin: &Plugin, prefix: &str, count: u64, bytes: i64) -> Result<(), Error> {
    let mut backend = plugin.backend();
    for number in 0..count {
        let id = format!("{prefix}{number}");
        if backend.volumes.get(&id).is_none() {
            let volume = blank_volume(plugin, &backend.new_id("vol"), id.clone(), bytes)?;
            backend.commit(Change::Volume(Volume { id, ..volume }))?;
        }
    }
    Ok(())
}

pub(super) fn create_snapshot(
    plugin: &Plugin,
    name: String,
    volume_id: &str,
) -> Result<Snapshot, Error> {
    let mut backend = plugin.backend();
    let id = backend.new_id("snap");
    let source = backend
        .volumes
        .get(volume_id)
        .ok_or_else(|| unknown(volume_id))?;
    let snapshot = Snapshot {
        data_path: plugin.data.path(&id),
        id,
        name,
        source_volume_id: volume_id.into(),
        access: source.access,
        size_bytes: source.capacity_bytes,
        parameters: Default::default(),
        created_at: Timestamp::now(),
        polls_until_ready: 0,
        group_id: None,
        fs_type: source.fs_type.clone(),
        account: source.account.clone(),
    };
    plugin.data.copy(&source.data_path, &snapshot.data_path)?;
    backend.commit(Change::Snapshot(snapshot.clone()))?;
    Ok(snapshot)
}

pub(super) fn remove(plugin: &Plugin, id: String) -> Result<(), Error> {
    let mut backend = plugin.backend();
    if let Some(volume) = backend.volumes.get(&id) {
        if let Some(path) = (volume.data_path.as_ref()).filter(|it| plugin.data.is_in_share(it)) {
            let advice = format!("{id} is only a directory: remove {}", path.display());
            return Err(Error::Refused(advice));
        }
        backend.commit(Change::VolumeDeleted(id, Deleter::Control))
    } else if backend.snapshots.get(&id).is_some() {
        backend.commit(Change::SnapshotDeleted(id, Deleter::Control))
    } else {
        Err(unknown(&id))
    }
}

pub(super) fn restore(plugin: &Plugin, id: &str) -> Result<(), Error> {
    let mut backend = plugin.backend();
    if let Some(volume) = backend.volumes.get_even_deleted(id).cloned() {
        plugin.data.provide(&volume)?;
        backend.commit(Change::Volume(volume))
    } else if let Some(snapshot) = backend.snapshots.get_even_deleted(id).cloned() {
        plugin.data.provide_snapshot(&snapshot)?;
        backend.commit(Change::Snapshot(snapshot))
    } else {
        Err(unknown(id))
    }
}

pub(super) fn resize(plugin: &Plugin, id: &str, bytes: i64) -> Result<(), Error> {
    let mut backend = plugin.backend();
    if let Some(mut volume) = backend.volumes.get(id).cloned() {
        volume.capacity_bytes = positive(bytes)?;
        volume.node_capacity_bytes = bytes;
        plugin.data.provide(&volume)?;
        plugin.mounter.refresh_size(&volume)?;
        backend.commit(Change::Volume(volume))
    } else if let Some(mut snapshot) = backend.snapshots.get(id).cloned() {
        snapshot.size_bytes = positive(bytes)?;
        plugin.data.provide_snapshot(&snapshot)?;
        backend.commit(Change::Snapshot(snapshot))
    } else {
        Err(unknown(id))
    }
}

/// What a node loses beside its mounts and loop devices.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    MountsOnly,
    Records,
    Attachments,
}

/// Drops the mounts of one node, or of all.
pub(super) fn reboot(plugin: &Plugin, node: Option<&str>, detach: bool) -> Result<(), Error> {
    let loss = if detach {
        Loss::Attachments
    } else {
        Loss::Records
    };
    lose(plugin, None, node, loss)
}

pub(super) fn lose_mounts(plugin: &Plugin, id: &str, node: Option<&str>) -> Result<(), Error> {
    lose(plugin, Some(id), node, Loss::MountsOnly)
}

pub(super) fn detach(plugin: &Plugin, id: &str, node: Option<&str>) -> Result<(), Error> {
    lose(plugin, Some(id), node, Loss::Attachments)
}

pub(super) fn rename_node(plugin: &Plugin, old: String, new: String) -> Result<(), Error> {
    if plugin.is_in_memory() {
        return Err(Error::refused("with --in-memory, a restart keeps nothing"));
    }
    check_node(plugin, Some(&old))?;
    plugin.backend().commit(Change::NodeRenamed(old, new))
}

fn check_node(plugin: &Plugin, node: Option<&str>) -> Result<(), Error> {
    match node {
        // A stopped plugin does not know its nodes.
        Some(node) if !plugin.nodes.is_empty() && !plugin.nodes.iter().any(|it| it.id == node) => {
            Err(Error::Refused(format!("there is no node {node}")))
        }
        Some(_) | None => Ok(()),
    }
}

fn lose(plugin: &Plugin, only: Option<&str>, node: Option<&str>, loss: Loss) -> Result<(), Error> {
    check_node(plugin, node)?;
    let meant = |other: &str| node.is_none_or(|node| node == other);
    let mut backend = plugin.backend();
    let usages = match only {
        None => backend.usages.clone(),
        Some(id) if backend.usages.contains_key(id) || backend.volumes.get(id).is_some() => {
            [(id.to_owned(), backend.usage(id))].into()
        }
        Some(id) => return Err(unknown(id)),
    };
    for (id, mut usage) in usages {
        // The quirk `directories` publishes under any id.
        let unrecorded = Volume::default();
        let volume = backend.volumes.get_even_deleted(&id).unwrap_or(&unrecorded);
        for publication in usage.publications.extract_if(.., |it| meant(&it.node)) {
            plugin.mounter.lose(&publication.path, volume.access)?;
        }

        for staging in usage.stagings.extract_if(.., |it| meant(&it.node)) {
            plugin.mounter.lose(&staging.point(), Access::Mount)?;
            usage.lost_stagings.push(staging);
        }
        plugin.mounter.free_devices(volume, &usage)?;
        if loss == Loss::Attachments {
            usage.attachments.retain(|it| !meant(&it.node));
        }
        if loss != Loss::MountsOnly {
            backend.commit(Change::Usage(id, usage))?;
        }
    }
    Ok(())
}
