//! Moving a standalone sidecar's records into a cluster, under its name there.

use super::lookup;
use crate::model::{
    Alias, Asset, Catalog, Claim, Driver, Finding, Framework, Intent, KEY, Member, MemberName,
    MemberState, MesosRecord, Operation, Pause, Publication, Read, Reason, Record, Result, Signal,
    Site, Update, Work, Write, refuse,
};

/// Copies every record, or refuses. Returns how many, or `None` if an earlier run copied them.
pub fn import(
    from: &impl Read,
    to: &mut impl Write,
    name: &MemberName,
    catalog: &Catalog,
) -> Result<Option<u64>> {
    let Some(local) = from.get::<Member>(MemberName::standalone().as_str())? else {
        return Ok(Some(0));
    };
    let earlier = to.get::<Member>(name.as_str())?;
    match &earlier {
        Some(member) if member.imported == Some(local.seen_at) => return Ok(None),
        Some(member) if member.state == MemberState::Active => refuse!(
            Reason::NameTaken,
            "member {name} is active in the cluster; stop it, or choose another name"
        ),
        Some(_) | None => {}
    }
    // A plugin that has left the configuration had the default scope, for all that we know.
    let place = |site: &mut Site| {
        let offer = catalog.plugins.get(&site.plugin);
        site.member = offer.map_or(Some(name.clone()), |offer| offer.site.member.clone());
    };
    let rename = |member: &mut MemberName| *member = name.clone();

    let mut count = copy(from, to, |asset: &mut Asset| place(&mut asset.site))?;
    count += copy(from, to, |operation: &mut Operation| {
        operation.site.iter_mut().for_each(place);
        operation.member.iter_mut().for_each(rename);
    })?;
    count += copy(from, to, |intent: &mut Intent| {
        place(&mut intent.site);
        let pinned = intent.pinned_to.as_ref().map(|_| name);
        intent.pinned_to = pinned.or(intent.site.member.as_ref()).cloned();
        intent
            .owner
            .iter_mut()
            .for_each(|it| rename(&mut it.member));
        if let Work::Delete(deletion) = &mut intent.work {
            place(&mut deletion.object.site);
        }
    })?;
    count += copy(from, to, |it: &mut Claim| place(&mut it.object.site))?;
    count += copy(from, to, |it: &mut Publication| rename(&mut it.member))?;
    count += copy(from, to, |it: &mut MesosRecord| rename(&mut it.member))?;
    count += copy(from, to, |_: &mut Alias| ())?;
    count += copy(from, to, |_: &mut Framework| ())?;
    count += copy(from, to, |_: &mut Update| ())?;
    // What is known of a shared plugin, the cluster may know too.
    for mut driver in from.all::<Driver>(KEY, "")? {
        place(&mut driver.site);
        match to.get::<Driver>(&driver.key())? {
            Some(known) if known.name != driver.name => refuse!(
                Reason::NameTaken,
                "plugin {} is driver {} in the cluster, but {} here; make it node-scoped",
                driver.site,
                known.name,
                driver.name
            ),
            Some(_) | None => to.put(&driver)?,
        }
    }
    from.each(KEY, "", |mut pause: Pause| {
        place(&mut pause.site);
        to.put(&pause)
    })?;
    from.each(KEY, "", |mut finding: Finding| {
        place(&mut finding.object.site);
        match to.get::<Claim>(&finding.key())? {
            // The cluster has a record of what this sidecar did not.
            Some(_) if finding.difference.asset().is_none() => Ok(()),
            Some(_) | None => to.put(&finding),
        }
    })?;

    to.put(&Member {
        name: name.clone(),
        incarnation: (local.incarnation).max(earlier.map_or(0, |member| member.incarnation)),
        state: MemberState::Left,
        imported: Some(local.seen_at),
        ..local
    })?;
    to.signal(Signal::Members);
    Ok(Some(count))
}

fn copy<R: Record>(from: &impl Read, to: &mut impl Write, adapt: impl Fn(&mut R)) -> Result<u64> {
    let (mut count, mut clashes) = (0, Vec::new());
    from.each(KEY, "", |mut record: R| {
        adapt(&mut record);
        count += 1;
        if to.get::<R>(&record.key())?.is_none() {
            return to.put(&record);
        }
        clashes.push(record.key());
        Ok(())
    })?;
    if !clashes.is_empty() {
        refuse!(
            Reason::NameTaken,
            "the cluster already has {} of these {}, such as {}; nothing was moved, so free the names on one side, or import into an empty database",
            clashes.len(),
            R::TABLE,
            lookup::listed(clashes.iter().take(5))
        );
    }
    Ok(count)
}
