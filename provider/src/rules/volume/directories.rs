//! Drivers whose volumes are directories. They take over a directory that exists, and erase
//! whichever one an id names, so only we can keep one volume's delete from another's data.

use super::parameters;
use crate::{
    model::{
        Asset, AssetKey, AssetKind, AssetRef, BackendId, Claim, ClaimState, CsiName, Directory,
        Driver, Intent, KEY, KeyPart, Layout, Map, Object, OnDelete, Order, Quirks, Read, Reason,
        Result, Site, refuse,
    },
    rules::core::lookup,
};

/// Refuses a create unless its directory has the volume's own name in it, which is new.
pub fn check_order(quirks: &Quirks, order: &Order) -> Result<()> {
    let parameters = &order.parameters;
    for (key, value) in parameters {
        let is_in_id = quirks.layout.is_some_and(|layout| layout.has_key(key));
        if is_in_id && Layout::garbles(&parameters::filled(value, parameters)) {
            refuse!(
                Reason::InvalidArgument,
                "the parameter {key} has `#` or `..` in it, so the driver would delete another directory than it made; choose another {key}"
            );
        }
    }
    if let Some((key, instead)) = quirks.refused_parameter
        && order.kind() == AssetKind::Disk
        && parameters::values(parameters, key).any(|it| !it.is_empty())
    {
        refuse!(
            Reason::InvalidArgument,
            "with the parameter {key}, disks would share one directory, and deleting any of them would erase all that is there; write {instead} in its place, and use `diskward disk adopt` for data that exists"
        );
    }
    let Some(key) = quirks.location_parameter else {
        return Ok(());
    };
    let is_shared = |value: &&String| {
        !value.is_empty()
            && !order
                .csi_name
                .occurs_in(&parameters::filled(value, parameters))
    };
    match parameters::values(parameters, key).find(is_shared) {
        Some(value) if order.kind() == AssetKind::Disk => {
            let stem = value.trim_matches(['/', '.']);
            let dash = if stem.is_empty() { "" } else { "-" };
            let harm = match quirks.deletes_nothing {
                true => "overwrite each other's files",
                false => "deleting any of them would erase all that is there",
            };
            refuse!(
                Reason::InvalidArgument,
                "with {key} = {value:?}, disks would share one place, and {harm}; write {key} = \"{stem}{dash}{}\" or leave it out, and use `diskward disk adopt` for data that exists",
                parameters::PV_TEMPLATE
            )
        }
        Some(_) | None => Ok(()),
    }
}

/// Refuses a new directory within another record's. It would show in that one, and the
/// driver removes that one too when it has become empty.
pub fn check_not_nested(tx: &impl Read, quirks: &Quirks, site: &Site, order: &Order) -> Result<()> {
    let parameters = &order.parameters;
    let value_of = |key: &str| {
        let value = parameters::values(parameters, key).next();
        value.map_or_else(String::new, |value| parameters::filled(value, parameters))
    };
    let (Some(layout), Some(key)) = (quirks.layout, quirks.location_parameter) else {
        return Ok(());
    };
    let Some(id) = layout.id(value_of).filter(|_| value_of(key).contains('/')) else {
        return Ok(());
    };
    let object = Object::new(site, order.kind(), id);
    match overlapping(tx, layout, &object, Hosts::AsWritten, |ours, theirs| {
        // The very same one has this volume's name, so an earlier attempt made it.
        theirs != ours && theirs.contains(ours)
    })? {
        Some(other) => refuse!(
            Reason::InUse,
            "the directory {:?} would lie within that of {other}; choose a {key} outside it",
            value_of(key)
        ),
        None => Ok(()),
    }
}

/// Refuses to destroy an asset in a way that its own parameters rule out.
pub fn check_parameters(quirks: &Quirks, asset: &Asset, object: &Object) -> Result<()> {
    let parameters = &asset.spec.parameters;
    let location = (quirks.location_parameter).or(quirks.refused_parameter.map(|it| it.0));
    match (asset.at.kind, quirks.layout, location) {
        // The driver goes by the id, which an operator who adopts a disk writes by hand.
        (AssetKind::Disk, Some(layout), _) => {
            let mut asked =
                parameters::values(parameters, "onDelete").filter_map(|it| it.parse().ok());
            if let Some(asked) = asked.find(|it: &OnDelete| *it != OnDelete::Erase)
                && layout.on_delete(&object.id) == OnDelete::Erase
            {
                refuse!(
                    Reason::WrongState,
                    "its profile says to {asked} the directory, but the id of {object} would have it erased; the id for that is {:?}",
                    layout.with_on_delete(&object.id, asked)
                );
            }
        }
        // Its ids say too little, so the request that made it must do.
        (AssetKind::Disk, None, Some(key))
            if asset.csi_name.is_some() && !quirks.deletes_nothing =>
        {
            let mut values = parameters::values(parameters, key);
            if let Some(value) = values.find(|it| !it.is_empty() && !parameters::is_unique(it)) {
                refuse!(
                    Reason::InUse,
                    "{object} was made with {key} = {value:?}, and deleting it would erase all that is there"
                );
            }
        }
        _ => {}
    }
    Ok(())
}

/// Refuses a delete that would erase more than was asked for. `made_as` is the name that we
/// created it under, and `None` for what an operator has adopted or named.
pub fn check_delete(
    tx: &impl Read,
    layout: Layout,
    object: &Object,
    made_as: Option<&CsiName>,
) -> Result<()> {
    let is_harmless = match object.kind {
        AssetKind::Disk => layout.on_delete(&object.id) == OnDelete::Retain,
        // No parameter chooses a snapshot's directory, so it is always its own.
        AssetKind::Snapshot | AssetKind::Group => made_as.is_some(),
    };
    if is_harmless {
        return Ok(());
    }
    let own = subdirectory(layout, object)?;
    let is_ours = made_as.is_some_and(|name| name.occurs_in(own));
    // What we made is ours to delete, even within a directory that somebody has adopted.
    let at_risk = |ours: &Directory, theirs: &Directory| {
        ours.contains(theirs) || (!is_ours && theirs.contains(ours))
    };
    if let Some(other) = overlapping(tx, layout, object, Hosts::Any, at_risk)? {
        refuse!(
            Reason::InUse,
            "{object} shares its directory with {other}, so deleting it could erase that one's data"
        );
    }
    if made_as.is_some() && !is_ours {
        refuse!(
            Reason::InUse,
            "the directory {own:?} was not made for {object} alone, and may hold other files, so diskward does not erase it"
        );
    }
    Ok(())
}

/// Refuses to adopt the whole share, another record's directory, or an id whose context
/// would mount another directory than a delete would erase.
pub fn check_adoption(
    tx: &impl Read,
    layout: Layout,
    object: &Object,
    context: &Map,
) -> Result<()> {
    subdirectory(layout, object)?;
    for (key, in_id) in layout.context(&object.id) {
        let mut given = parameters::values(context, &key);
        if let Some(given) = given.find(|given| !Layout::is_same_value(given, &in_id)) {
            refuse!(
                Reason::InvalidArgument,
                "{object} has the {key} {in_id:?}, not {given:?}; leave {key} out of the context"
            );
        }
    }
    let overlaps =
        |ours: &Directory, theirs: &Directory| ours.contains(theirs) || theirs.contains(ours);
    match overlapping(tx, layout, object, Hosts::AsWritten, overlaps)? {
        Some(other) => refuse!(
            Reason::VolumeTaken,
            "{object} shares its directory with {other}"
        ),
        None => Ok(()),
    }
}

fn subdirectory(layout: Layout, object: &Object) -> Result<&str> {
    match layout.subdirectory(&object.id) {
        Some(own) => Ok(own),
        None => refuse!(
            Reason::InvalidArgument,
            "{object} names no directory within a share; this driver's ids start with {}",
            layout.pattern()
        ),
    }
}

/// What the intent's copy or snapshot made, if an operator has since adopted, forgotten or
/// ignored it. A replay would copy the source over whatever it holds by now.
pub fn taken_over(tx: &impl Read, quirks: &Quirks, intent: &Intent) -> Result<Option<Object>> {
    let copies = |order: &&Order| quirks.layout.is_some() && order.source().is_some();
    let Some(order) = intent.work.order().filter(copies) else {
        return Ok(None);
    };
    let (ours, mut found) = (intent.asset.map(ClaimState::Held), None);
    each_claim(tx, &intent.site, |claim| {
        if claim.spared
            && claim.object.kind == order.kind()
            && order.csi_name.occurs_in(claim.object.id.as_str())
            && Some(claim.state) != ours
        {
            found = Some(claim.object);
        }
        Ok(())
    })?;
    Ok(found)
}

/// Visits the claims of every plugin and member that has this site's driver, since they
/// may all reach one server.
fn each_claim(
    tx: &impl Read,
    site: &Site,
    mut visit: impl FnMut(Claim) -> Result<()>,
) -> Result<()> {
    let drivers = tx.all::<Driver>(KEY, "")?;
    let ours = drivers
        .iter()
        .find(|it| it.site == *site)
        .map(|it| &it.name);
    for driver in drivers.iter().filter(|it| Some(&it.name) == ours) {
        tx.each(KEY, &driver.site.prefix(), &mut visit)?;
    }
    Ok(())
}

fn each_held(
    tx: &impl Read,
    site: &Site,
    mut visit: impl FnMut(Object, AssetKey) -> Result<()>,
) -> Result<()> {
    each_claim(tx, site, |claim| match claim.state {
        ClaimState::Held(at) => visit(claim.object, at),
        _ => Ok(()),
    })
}

/// A server has many names, so two hosts may be one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hosts {
    /// For a delete, where a refusal costs less than a wrong guess.
    Any,
    /// Another name is another server, unless the directory is named after its volume.
    AsWritten,
}

/// Another record whose directory stands in this relation to the object's.
fn overlapping(
    tx: &impl Read,
    layout: Layout,
    object: &Object,
    hosts: Hosts,
    related: impl Fn(&Directory, &Directory) -> bool,
) -> Result<Option<AssetRef>> {
    let (ours, mut found) = (layout.directory(&object.id), None);
    each_held(tx, &object.site, |other, at| {
        let theirs = layout.directory(&other.id);
        if found.is_some() || other == *object || !related(&ours, &theirs) {
            return Ok(());
        }
        let name = lookup::asset(tx, at.id)?.and_then(|asset| asset.csi_name);
        if hosts == Hosts::Any
            || theirs.host == ours.host
            || name.is_some_and(|name| name.occurs_in(&theirs.path))
        {
            found = Some(lookup::name(tx, at));
        }
        Ok(())
    })?;
    Ok(found)
}

/// A disk whose directory is, holds or lies in another's.
pub struct Sharing {
    pub disk: AssetRef,
    pub id: BackendId,
    pub with: AssetRef,
}

/// The site's disks that share a directory.
pub fn shared(tx: &impl Read, layout: Layout, site: &Site) -> Result<Vec<Sharing>> {
    let mut disks = Vec::new();
    each_held(tx, site, |object, at| {
        if object.kind == AssetKind::Disk {
            disks.push((layout.directory(&object.id), object, at));
        }
        Ok(())
    })?;
    // In this order, all that a directory holds comes straight after it.
    disks.sort_by(|a, b| a.0.cmp(&b.0));
    let mut found = Vec::new();
    let mut rest = disks.as_slice();
    while let Some(((top, ..), others)) = rest.split_first() {
        let within = (others.iter()).take_while(|(it, ..)| it.host == top.host && top.contains(it));
        let (group, after) = rest.split_at(1 + within.count());
        for (n, (_, object, disk)) in group.iter().enumerate() {
            let other = group.get(usize::from(n == 0));
            found.extend(
                other
                    .filter(|_| object.site == *site)
                    .map(|(.., with)| Sharing {
                        disk: lookup::name(tx, *disk),
                        id: object.id.clone(),
                        with: lookup::name(tx, *with),
                    }),
            );
        }
        rest = after;
    }
    Ok(found)
}
