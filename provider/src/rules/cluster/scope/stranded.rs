//! Finding the sites that have records, and that no configuration has any more.

use std::collections::BTreeSet;

use super::{place, settings};
use crate::model::{
    Catalog, Claim, Driver, Intent, KEY, KeyPart, Member, MemberName, Pause, Range, Read, Result,
    Site, Text,
};

#[derive(Debug)]
pub struct Stranded {
    pub site: Site,
    /// The sites here that it may have become: that of its name, or else those of its driver.
    pub successors: Vec<Site>,
}

/// Reads no disk, and of each stranded site only as many claims as it takes to find one in use.
pub fn stranded(tx: &impl Read, catalog: &Catalog, me: &MemberName) -> Result<Vec<Stranded>> {
    let ours = || catalog.plugins.values().map(|offer| &offer.site);
    let mut candidates = sites(tx)?;
    candidates.retain(|site| !ours().any(|ours| ours == site));
    if candidates.is_empty() {
        return Ok(Vec::new());
    }
    let others = settings::others(tx, me)?;
    let driver = |site: &Site| -> Result<Option<Text>> {
        Ok(tx.get::<Driver>(&site.key())?.map(|driver| driver.name))
    };
    let mut found = Vec::new();
    for site in candidates {
        // A member that is down counts, or its plugins would look renamed at each restart.
        if others.iter().any(|member| settings::has(member, &site)) {
            continue;
        }
        let namesake = catalog.plugins.get(&site.plugin);
        let mut successors: Vec<_> = namesake.iter().map(|it| it.site.clone()).collect();
        if let (None, known @ Some(_)) = (namesake, driver(&site)?) {
            for candidate in ours() {
                successors.extend((driver(candidate)? == known).then(|| candidate.clone()));
            }
        }
        successors.retain(|to| is_for(me, &others, &site, to));
        let is_anothers = site.member.as_ref().is_some_and(|home| home != me);
        if is_anothers && successors.is_empty() {
            continue;
        }
        // `plugin resume` no longer reaches the pause of the old scope.
        let is_paused = namesake.is_some() && tx.get::<Pause>(&site.key())?.is_some();
        if is_paused || is_in_use(tx, &site)? {
            found.push(Stranded { site, successors });
        }
    }
    Ok(found)
}

/// Whether this member may move records unless told otherwise. Another member's own are
/// included only once that member, too, says that the storage is shared.
pub(super) fn is_for(me: &MemberName, others: &[Member], from: &Site, to: &Site) -> bool {
    let Some(home) = from.member.as_ref().filter(|home| *home != me) else {
        return true;
    };
    others.iter().any(|member| {
        member.name == *home
            && !settings::has(member, from)
            && settings::site(member, &to.plugin).as_ref() == Some(to)
    })
}

/// Every site on record. A create can be accepted for a plugin that has never been up.
pub(super) fn sites(tx: &impl Read) -> Result<BTreeSet<Site>> {
    let mut sites = BTreeSet::new();
    sites.extend(tx.all::<Driver>(KEY, "")?.into_iter().map(|it| it.site));
    sites.extend(tx.all::<Pause>(KEY, "")?.into_iter().map(|it| it.site));
    let mut after = None;
    loop {
        let range = Range::of(Intent::BY_OPEN_CREATE, "").after(after.as_deref());
        let Some((_, Intent { site, .. })) = tx.scan(range.limit(1))?.pop() else {
            return Ok(sites);
        };
        // A kind follows the site in this index, and none sorts after `~`.
        after = Some(site.prefix() + "~");
        sites.insert(site);
    }
}

fn is_in_use(tx: &impl Read, site: &Site) -> Result<bool> {
    let (prefix, mut after) = (site.prefix(), None);
    loop {
        let page = tx.page::<Claim>(Range::of(KEY, &prefix).after(after.as_deref()).limit(32))?;
        if page.items.iter().any(place::is_used) {
            return Ok(true);
        }
        after = page.next;
        if after.is_none() {
            return Ok(tx
                .first::<Intent>(Intent::BY_OPEN_CREATE, &prefix)?
                .is_some());
        }
    }
}
