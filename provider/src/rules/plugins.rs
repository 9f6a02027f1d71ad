//! Pausing a plugin, and making sure that it is the one our records came from.

use super::{Env, accept::Start, job::Ending, lookup};
use crate::model::{
    Asset, Driver, Facts, Intent, KEY, Operation, Pause, PluginName, Read, Reason, Result, Signal,
    Site, Text, Time, Write, refuse,
};

pub(super) fn pause(
    tx: &mut impl Write,
    env: &Env<'_>,
    operation: &mut Operation,
    name: &PluginName,
) -> Result<Start> {
    let site = &lookup::offer(env, Some(name))?.site;
    operation.site = Some(site.clone());
    hold(tx, site, "an operator paused it", env.now)?;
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
    tx.delete::<Pause>(&site.to_string())?;
    tx.signal(Signal::Plugin(name.clone()));
    Ok(Start::Done(Ending::FINISHED))
}

fn hold(tx: &mut impl Write, site: &Site, why: &str, since: Time) -> Result<()> {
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
    sites.try_for_each(|site| hold(tx, site, &why, now))
}

/// Records what a plugin says of itself, unless records from another driver depend
/// on the site. `confirmed` means that the configuration names this driver.
pub fn greet(tx: &mut impl Write, site: &Site, facts: &Facts, confirmed: bool) -> Result<()> {
    let driver = Driver {
        site: site.clone(),
        name: facts.driver.clone(),
        capabilities: facts.capabilities.clone(),
    };
    match tx.get::<Driver>(&site.to_string())? {
        Some(known) if known == driver => return Ok(()),
        Some(known) if known.name != driver.name && !confirmed => {
            let refusal = || {
                refuse!(
                    Reason::Forbidden,
                    "it answers as driver {new}, but our records came from {}; if the driver was only renamed, set driver = \"{new}\" in its configuration",
                    known.name,
                    new = driver.name
                )
            };
            for_each_record(tx, site, refusal)?;
        }
        Some(_) | None => {}
    }
    tx.put(&driver)
}

fn for_each_record(tx: &impl Read, site: &Site, visit: impl Fn() -> Result<()>) -> Result<()> {
    tx.each(KEY, "", |intent: Intent| {
        if intent.site == *site {
            visit()
        } else {
            Ok(())
        }
    })?;
    tx.each(
        KEY,
        "",
        |asset: Asset| if asset.site == *site { visit() } else { Ok(()) },
    )
}
