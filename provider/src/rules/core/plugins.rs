//! Pausing a plugin, and making sure that it is the one our records came from.

use std::collections::BTreeMap;

use super::{
    formats, lookup,
    operations::Ending,
    start::{Admission, Start},
};
use crate::model::{
    Asset, Capability, Driver, Facts, Halt, Intent, KEY, KeyPart, Pause, PluginName, Read, Reason,
    Result, Sequence, SequenceState, Signal, Site, Text, Time, Write, refuse,
};

const REVIEW: &str = "review its pending work first";

pub fn pause(cx: &mut Admission<'_, impl Write>, name: &PluginName) -> Result<Start> {
    let site = &lookup::offer(cx.env, Some(name))?.site;
    cx.operation.site = Some(site.clone());
    put_pause(cx.tx, site, "an operator paused it", cx.env.now)?;
    Ok(Start::Done(Ending::FINISHED))
}

pub fn resume(cx: &mut Admission<'_, impl Write>, name: &PluginName) -> Result<Start> {
    let site = &lookup::offer(cx.env, Some(name))?.site;
    cx.operation.site = Some(site.clone());
    cx.tx.delete::<Pause>(&site.key())?;
    cx.tx.signal(Signal::Plugin(name.clone()));
    Ok(Start::Done(Ending::FINISHED))
}

fn put_pause(tx: &mut impl Write, site: &Site, why: &str, since: Time) -> Result<()> {
    tx.signal(Signal::Plugin(site.plugin.clone()));
    tx.put(&Pause {
        site: site.clone(),
        why: Text::new(why),
        since,
    })
}

/// Prepares a backup. Its destroys and leftovers will be stale when it is restored,
/// so it opens with every plugin paused.
pub fn pause_for_backup(tx: &mut impl Write, configured: &[Site], now: Time) -> Result<()> {
    let why = format!("the ledger was restored from a backup taken at {now}; {REVIEW}");
    let sites = every_site(tx, configured)?;
    (sites.values()).try_for_each(|site| put_pause(tx, site, &why, now))
}

/// Does the same for a ledger that turns out to be old. A backup keeps its own words.
pub fn pause_restored(
    tx: &mut impl Write,
    configured: &[Site],
    how: &str,
    now: Time,
) -> Result<()> {
    halt_procedures(tx)?;
    for (key, site) in every_site(tx, configured)? {
        let earlier = tx.get::<Pause>(&key).ok().flatten();
        if !earlier.is_some_and(|pause| pause.why.as_str().ends_with(REVIEW)) {
            put_pause(tx, &site, &format!("{how}; {REVIEW}"), now)?;
        }
    }
    Ok(())
}

/// One that went on after the copy was taken would write over a disk that is in use by now.
/// A SQLite ledger of format 1 has no table for them.
pub fn halt_procedures(tx: &mut impl Write) -> Result<()> {
    let mut running = Vec::new();
    tx.each_intact(|mut it: Sequence| {
        if let Some(procedure) = it
            .procedure
            .as_mut()
            .filter(|_| it.state == SequenceState::Running)
        {
            procedure.halt.get_or_insert(Halt::Stale);
            running.push(it);
        }
    })?;
    running.iter().try_for_each(|it| tx.put(it))
}

/// Those of every member, by key.
fn every_site(tx: &impl Read, configured: &[Site]) -> Result<BTreeMap<String, Site>> {
    let mut sites = BTreeMap::new();
    let mut add = |site: Site| drop(sites.insert(site.key(), site));
    configured.iter().cloned().for_each(&mut add);
    tx.each_intact(|driver: Driver| add(driver.site))?;
    tx.each_intact(|intent: Intent| add(intent.site))?;
    Ok(sites)
}

/// Records what a plugin says of itself, if it passes [`check_driver`].
pub fn record_driver(
    tx: &mut impl Write,
    site: &Site,
    facts: &Facts,
    confirmed: bool,
) -> Result<()> {
    check_driver(tx, site, facts, confirmed)?;
    let mut driver = Driver {
        site: site.clone(),
        name: facts.driver.clone(),
        capabilities: facts.capabilities.clone(),
    };
    // A member of format 1 cannot read a record with a capability that it does not know.
    if formats::current(tx)? < 2 {
        (driver.capabilities).remove(&Capability::CreateDeleteGetVolumeGroupSnapshot);
    }
    if tx.get::<Driver>(&site.key())?.as_ref() == Some(&driver) {
        Ok(())
    } else {
        tx.put(&driver)
    }
}

/// Refuses a driver while records from another depend on the site. `confirmed`
/// means that the configuration names this one.
pub fn check_driver(tx: &impl Read, site: &Site, facts: &Facts, confirmed: bool) -> Result<()> {
    let new = &facts.driver;
    let Some(known) = tx
        .get::<Driver>(&site.key())?
        .filter(|known| known.name != *new && !confirmed)
    else {
        return Ok(());
    };
    let check = |of: &Site| match of == site {
        true => refuse!(
            Reason::Forbidden,
            "it answers as driver {new}, but our records came from {}; if the driver was only renamed, set driver = \"{new}\" in its configuration",
            known.name
        ),
        false => Ok(()),
    };
    tx.each(KEY, "", |intent: Intent| check(&intent.site))?;
    tx.each(KEY, "", |asset: Asset| check(&asset.site))
}
