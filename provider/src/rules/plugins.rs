//! Pausing a plugin, and making sure that it is the one our records came from.

use super::{Env, job::Ending, lookup, start::Start};
use crate::model::{
    Asset, Driver, Facts, Intent, KEY, KeyPart, Operation, Pause, PluginName, Read, Reason, Result,
    Signal, Site, Text, Time, Write, refuse,
};

pub(super) fn pause(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    name: &PluginName,
) -> Result<Start> {
    let site = &lookup::offer(env, Some(name))?.site;
    operation.site = Some(site.clone());
    put_pause(tx, site, "an operator paused it", env.now)?;
    Ok(Start::Done(Ending::FINISHED))
}

pub(super) fn resume(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    name: &PluginName,
) -> Result<Start> {
    let site = &lookup::offer(env, Some(name))?.site;
    operation.site = Some(site.clone());
    tx.delete::<Pause>(&site.key())?;
    tx.signal(Signal::Plugin(name.clone()));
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
    let why = format!(
        "the ledger was restored from a backup taken at {now}; review its pending work first"
    );
    let seen = tx.all::<Driver>(KEY, "")?;
    let mut sites = configured
        .iter()
        .chain(seen.iter().map(|driver| &driver.site));
    sites.try_for_each(|site| put_pause(tx, site, &why, now))
}

/// Records what a plugin says of itself, if it passes [`check_driver`].
pub fn greet(tx: &mut impl Write, site: &Site, facts: &Facts, confirmed: bool) -> Result<()> {
    check_driver(tx, site, facts, confirmed)?;
    let driver = Driver {
        site: site.clone(),
        name: facts.driver.clone(),
        capabilities: facts.capabilities.clone(),
    };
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
