//! Finding records, with the refusal to give when they are not there.

use super::env::Env;
use crate::model::{
    Alias, Asset, AssetId, AssetKey, AssetKind, AssetName, AssetRef, AssetState, BackendId, Caller,
    Driver, Error, Incarnation, Intent, InventoryEntry, KEY, KeyPart, Member, MemberName,
    MemberState, Noted, Offer, Operation, OperationKey, PluginName, Publication, Quirks, Read,
    Reason, Request, Restoration, Result, Site, Size, Text, Time, Volume, refuse,
};
use bytesize::ByteSize;

/// The operation with this id, or the one that the id joined.
pub fn by_id(tx: &impl Read, key: &OperationKey) -> Result<Option<Operation>> {
    let mut found = tx.get(&key.key())?;
    if found.is_none()
        && let Some(alias) = tx.get::<Alias>(&key.key())?
    {
        found = tx.get(&alias.joined.key())?;
    }
    Ok(found)
}

pub fn operation(tx: &impl Read, key: &OperationKey) -> Result<Operation> {
    match by_id(tx, key)? {
        Some(operation) => Ok(operation),
        None => refuse!(
            Reason::NotFound,
            "there is no operation {key}; `diskward op list` shows those on record, and a framework's needs --framework"
        ),
    }
}

/// What is in the trash has its id for a name.
pub fn by_name(tx: &impl Read, kind: AssetKind, name: &AssetName) -> Result<Option<Asset>> {
    match tx.find(Asset::BY_NAME, &Asset::name_key(kind, name))? {
        None => Ok(trashed(tx, name)?.filter(|it| it.at.kind == kind)),
        found => Ok(found),
    }
}

pub fn trashed(tx: &impl Read, id: &AssetName) -> Result<Option<Asset>> {
    let found = id.as_str().parse().ok().map(|id| asset(tx, AssetId(id)));
    Ok(found.transpose()?.flatten().filter(|it| it.trash.is_some()))
}

/// What purging a site's trash would free, for a message.
pub fn trash_holds(tx: &impl Read, site: &Site) -> Result<Option<String>> {
    let (mut count, mut bytes) = (0, 0u64);
    tx.each(Asset::BY_PURGE, "", |it: Asset| {
        if it.site == *site && it.at.kind == AssetKind::Disk {
            count += 1;
            bytes = bytes.saturating_add(it.size.map_or(0, Size::bytes));
        }
        Ok(())
    })?;
    let (size, s) = (ByteSize(bytes), if count == 1 { "" } else { "s" });
    Ok((count > 0).then(|| format!(
        "the trash holds {size} of plugin {site} in {count} disk{s}; `diskward trash list` shows what, and `diskward trash purge` frees it"
    )))
}

pub fn named(tx: &impl Read, kind: AssetKind, name: &AssetName) -> Result<Asset> {
    match by_name(tx, kind, name)? {
        Some(asset) => Ok(asset),
        None => refuse!(
            Reason::NotFound,
            "there is no {kind} {name}; `diskward {kind} list` shows those on record"
        ),
    }
}

/// The named asset, if the caller may touch it.
pub fn owned(tx: &impl Read, caller: &Caller, kind: AssetKind, name: &AssetName) -> Result<Asset> {
    let asset = named(tx, kind, name)?;
    check_owner(caller, &asset).map(|()| asset)
}

pub fn check_owner(caller: &Caller, asset: &Asset) -> Result<()> {
    if *caller == Caller::Operator || caller.framework() == asset.framework() {
        return Ok(());
    }
    match asset.framework() {
        Some(owner) => refuse!(
            Reason::Forbidden,
            "{} belongs to framework {owner}",
            asset.at
        ),
        None => refuse!(
            Reason::Forbidden,
            "{} belongs to no framework, so no framework may use it",
            asset.at
        ),
    }
}

pub fn asset(tx: &impl Read, id: AssetId) -> Result<Option<Asset>> {
    tx.get(&id.key())
}

/// The asset of work that cannot outlive it.
pub fn asset_of(tx: &impl Read, intent: &Intent) -> Result<Asset> {
    let found = intent.asset.map(|at| asset(tx, at.id)).transpose()?;
    found
        .flatten()
        .ok_or_else(|| lacks(intent, "disk or snapshot"))
}

/// With its name, for a message. The id stands in for that of a record that is gone or damaged.
pub fn name(tx: &impl Read, key: AssetKey) -> AssetRef {
    name_or(tx, key, || None)
}

fn name_or(tx: &impl Read, key: AssetKey, former: impl FnOnce() -> Option<AssetName>) -> AssetRef {
    let AssetKey { kind, id } = key;
    let name = asset(tx, id).ok().flatten().map(|it| it.at.name);
    let name = name.or_else(former).unwrap_or_else(|| id.into());
    AssetRef { kind, name, id }
}

/// What an intent works on. A leftover outlives it, and has the name that its create had.
pub fn subject(tx: &impl Read, intent: &Intent) -> Option<AssetRef> {
    if let Some(it) = intent.eviction() {
        return Some(name_or(tx, it.publication.disk, || Some(it.name.clone())));
    }
    Some(name_or(tx, intent.asset?, || {
        let origin = tx.get::<Operation>(&intent.leftover()?.origin.key());
        Some(origin.ok()??.asset?.name)
    }))
}

/// The inventory's entry for a record.
pub fn entry(tx: &impl Read, asset: Asset) -> Result<Option<InventoryEntry>> {
    let origin = tx.get::<Operation>(&asset.created_by.key())?;
    let (request, restored_at) = (origin.and_then(|it| it.request), restored_at(tx)?);
    Ok(InventoryEntry::new(asset, request, restored_at))
}

/// What the note beside a disk's mounts on one member should say.
pub fn noted(tx: &impl Read, disk: AssetId, member: &MemberName) -> Result<Option<Noted>> {
    let publication = tx.get(&Publication::key_of(disk, member))?;
    let entry = asset(tx, disk)?.map(|it| entry(tx, it)).transpose()?;
    Ok(entry.flatten().map(|entry| Noted { entry, publication }))
}

/// What an asset was made from. If that is gone, it has the name that the request gave.
pub fn source(tx: &impl Read, of: &Asset) -> Option<AssetRef> {
    if let Ok(Some(source)) = asset(tx, of.source?.id) {
        return Some(source.as_known());
    }
    Some(name_or(tx, of.source?, || {
        let origin = tx.get::<Operation>(&of.created_by.key());
        let origin = origin.ok()??;
        let own = origin.request.as_ref().and_then(Request::source);
        let among = origin.others.iter().find(|it| Some(it.key()) == of.source);
        own.or(among.map(|it| &it.name)).cloned()
    }))
}

pub fn volume_of(intent: &Intent, disk: &Asset) -> Result<Volume> {
    let id = disk
        .backend_id
        .clone()
        .ok_or_else(|| lacks(intent, "volume id"))?;
    Ok(disk.volume(id))
}

pub fn lacks(intent: &Intent, what: &str) -> Error {
    Error::Store(Text::new(format!(
        "the ledger is inconsistent: intent {} has no {what}",
        intent.id
    )))
}

/// The backend id of an asset that is ready, or else why it is not.
pub fn ready(asset: &Asset) -> Result<&BackendId> {
    let at = &asset.at;
    if asset.trash.is_some() {
        refuse!(
            Reason::WrongState,
            "{} is in the trash; `diskward trash restore {}` takes it out",
            asset.as_known(),
            at.name
        );
    }
    match (asset.state, &asset.backend_id) {
        (AssetState::Ready, Some(id)) => Ok(id),
        (AssetState::Creating | AssetState::Ready, _) => refuse!(
            Reason::WrongState,
            "{at} is still being created; wait with `diskward op wait {}`",
            asset.created_by.arguments(false)
        ),
        (AssetState::Destroying, _) => refuse!(Reason::WrongState, "{at} is being destroyed"),
        (AssetState::Missing, _) => {
            refuse!(
                Reason::WrongState,
                "{at} is missing from plugin {}; see `diskward reconcile`",
                asset.site
            )
        }
    }
}

/// Refuses what an operation has reserved, unless it is that operation's step that asks.
pub fn check_unreserved(asset: &Asset, asking: &Operation) -> Result<()> {
    match &asset.reservation {
        Some(it) if Some(&it.by) != asking.part_of.as_ref() => refuse!(
            Reason::InUse,
            "{} is reserved by operation {}; `diskward op wait {}` waits for that, and `diskward op cancel` stops it",
            asset.at,
            it.by,
            it.by.arguments(false)
        ),
        Some(_) | None => Ok(()),
    }
}

pub fn publications(tx: &impl Read, disk: AssetId) -> Result<Vec<Publication>> {
    tx.all(KEY, &disk.prefix())
}

/// The named plugin, or the only one.
pub fn offer<'a>(env: &Env<'a>, name: Option<&PluginName>) -> Result<&'a Offer> {
    let plugins = &env.catalog.plugins;
    let only = || plugins.values().next().filter(|_| plugins.len() == 1);
    if let Some(offer) = name.map_or_else(only, |name| plugins.get(name)) {
        return Ok(offer);
    }
    let known = listed(plugins.keys());
    match name {
        Some(name) => refuse!(
            Reason::InvalidArgument,
            "there is no plugin {name}; the configuration has: {known}"
        ),
        None => refuse!(
            Reason::InvalidArgument,
            "name a profile or a plugin; the plugins are: {known}"
        ),
    }
}

/// What the site's driver needs of us. `None` if it has never answered.
pub fn quirks(tx: &impl Read, env: &Env<'_>, site: &Site) -> Result<Option<&'static Quirks>> {
    let is_here = site.member.as_ref().is_none_or(|it| *it == env.me.member);
    if let Some(facts) = env.host.facts(&site.plugin).filter(|_| is_here) {
        return Ok(Some(facts.quirks()));
    }
    let driver = tx.get::<Driver>(&site.key())?;
    Ok(driver.map(|driver| Quirks::of(driver.name.as_str())))
}

/// Names for a message.
pub fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    let names: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if names.is_empty() {
        "none".to_owned()
    } else {
        names.join(", ")
    }
}

/// The publication on the intent's node.
pub fn publication(tx: &impl Read, intent: &Intent) -> Result<Option<Publication>> {
    match (&intent.asset, &intent.pinned_to) {
        (Some(disk), Some(member)) => tx.get(&Publication::key_of(disk.id, member)),
        _ => Ok(None),
    }
}

/// The volume, with the flags that its mounts on this node are made with.
pub fn mounted_volume(intent: &Intent, disk: &Asset, publication: &Publication) -> Result<Volume> {
    let mut volume = volume_of(intent, disk)?;
    volume.access.set_flags(publication.flags.as_ref());
    Ok(volume)
}

pub fn member(tx: &impl Read, name: &MemberName) -> Result<Member> {
    match tx.get::<Member>(name.as_str())? {
        Some(member) if !member.removed => Ok(member),
        _ => refuse!(
            Reason::NotFound,
            "there is no member {name}; `diskward cluster members` shows those on record"
        ),
    }
}

pub fn is_live(tx: &impl Read, incarnation: &Incarnation) -> Result<bool> {
    let member = tx.get::<Member>(incarnation.member.as_str())?;
    Ok(member.is_some_and(|member| {
        member.incarnation == incarnation.number && member.state == MemberState::Active
    }))
}

/// This member's own record.
pub fn me(tx: &impl Read, env: &Env<'_>) -> Result<Member> {
    tx.get(env.me.member.as_str())?.ok_or(Error::Fenced)
}

/// Keeps a process that has been superseded from writing.
pub fn check_live(tx: &impl Read, env: &Env<'_>) -> Result<()> {
    is_live(tx, env.me)?.then_some(()).ok_or(Error::Fenced)
}

/// When the ledger was last found to be a restored copy.
pub fn restored_at(tx: &impl Read) -> Result<Option<Time>> {
    Ok(tx.get::<Restoration>(Restoration::KEY)?.map(|it| it.at))
}
