//! Moving a plugin's records to its present name and scope, while work goes on.

use super::{
    place::{self, Sited, Tally},
    settings, stranded,
};
use crate::{
    model::{
        Asset, Catalog, Claim, Detachment, Driver, Facts, Finding, Intent, IntentId, KEY, KeyPart,
        Member, MemberName, MemberState, MesosRecord, Origin, Pause, PluginName, Publication,
        Range, Read, Reason, Record, Result, Site, StepState, Work, Write, refuse,
    },
    rules::{
        core::{Env, Job, Then, lookup},
        publish::teardown,
        volume::order,
    },
};

/// The sites whose records would move. Refuses one that a running member still has, since
/// that member would go on making disks there, and would want the others back.
pub fn origins(
    tx: &impl Read,
    catalog: &Catalog,
    me: &MemberName,
    to: &Site,
    from: Option<&Origin>,
) -> Result<Vec<Site>> {
    let name = from.map_or(&to.plugin, |from| &from.plugin);
    let others = settings::others(tx, me)?;
    let mut sites = stranded::sites(tx)?;
    sites.retain(|site| site.plugin == *name && site != to);
    sites.retain(|site| match from.and_then(|from| from.member.as_ref()) {
        Some(named) => site.member.as_ref() == Some(named),
        None => stranded::is_for(me, &others, site, to),
    });
    for site in &sites {
        if catalog.plugins.values().any(|offer| offer.site == *site) {
            refuse!(
                Reason::WrongState,
                "plugin {name} is still in the configuration; take it out and reload first"
            );
        }
        if let Some(driver) = tx.get::<Driver>(&site.key())? {
            place::check_driver(tx, &driver, to)?;
        }
        let is_running = |member: &&Member| member.state == MemberState::Active;
        let running = others.iter().filter(is_running);
        let users: Vec<_> = running.filter(|it| settings::has(it, site)).collect();
        if !users.is_empty() {
            refuse!(
                Reason::WrongState,
                "plugin {name} still has the scope {} on {}; change the configuration there and reload first",
                settings::scope(site),
                lookup::listed(users.iter().map(|member| &member.name))
            );
        }
        if let (Some(home), Some(_)) = (site.member.as_ref().filter(|it| *it != me), &to.member) {
            refuse!(
                Reason::WrongState,
                "these disks live on member {home}, and plugin {} is not shared; if every member reaches their storage, set scope = \"shared\" first",
                to.plugin
            );
        }
    }
    Ok(sites.into_iter().collect())
}

/// Moves every record of the [`origins`], or refuses. No volume is touched.
pub fn move_records(
    tx: &mut impl Write,
    env: &Env<'_>,
    plugin: &PluginName,
    from: Option<&Origin>,
    has_mesos: bool,
) -> Result<Tally> {
    let to = &lookup::offer(env, Some(plugin))?.site;
    let mut tally = Tally::default();
    for from in &origins(tx, env.catalog, &env.me.member, to, from)? {
        let Some(facts) = env.host.facts(plugin) else {
            refuse!(
                Reason::WrongState,
                "plugin {plugin} is down, so it cannot be told whether these records are its own; `diskward status` shows why"
            );
        };
        carry::<Driver, _>(tx, from, to)?;
        each(tx, "", |tx, mut asset: Asset| {
            if asset.site != *from {
                return Ok(());
            }
            check_published_nowhere_else(tx, &asset, to)?;
            tally.add_asset(&asset);
            asset.set_site(to.clone());
            asset.merge(tx)
        })?;
        each(tx, "", |tx, intent: Intent| {
            if intent.site != *from {
                return Ok(());
            }
            tally.add_intent(&intent, env.now);
            move_intent(tx, env, intent, to, &facts)
        })?;
        carry::<Claim, _>(tx, from, to)?;
        carry::<Finding, _>(tx, from, to)?;
        carry::<Pause, _>(tx, from, to)?;
        if from.plugin != to.plugin {
            move_mesos_records(tx, env, from, to, has_mesos)?;
        }
    }
    Ok(tally)
}

/// As [`Read::each`], for a visitor that writes.
fn each<R: Record, W: Write>(
    tx: &mut W,
    prefix: &str,
    mut visit: impl FnMut(&mut W, R) -> Result<()>,
) -> Result<()> {
    let mut after = None;
    loop {
        let page = tx.page(Range::of(KEY, prefix).after(after.as_deref()))?;
        (page.items.into_iter()).try_for_each(|record| visit(tx, record))?;
        after = page.next;
        if after.is_none() {
            return Ok(());
        }
    }
}

/// Moves the records whose keys start with their site.
fn carry<R: Sited, W: Write>(tx: &mut W, from: &Site, to: &Site) -> Result<()> {
    each(tx, &from.key(), |tx, mut record: R| {
        // Another site's name may start with this one's.
        if record.site() != from {
            return Ok(());
        }
        tx.delete::<R>(&record.key())?;
        record.set_site(to.clone());
        record.merge(tx)
    })
}

fn check_published_nowhere_else(tx: &impl Read, asset: &Asset, to: &Site) -> Result<()> {
    let Some(home) = &to.member else {
        return Ok(());
    };
    let publications = lookup::publications(tx, asset.at.id)?;
    match publications.iter().find(|it| it.member != *home) {
        Some(Publication { member, holds, .. }) => refuse!(
            Reason::Held,
            "{} is published on member {member} (holders: {}), and the scope node would tie it to {home}; unpublish it first, or keep the scope shared",
            asset.at,
            lookup::listed(holds.keys())
        ),
        None => Ok(()),
    }
}

fn move_intent(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut intent: Intent,
    to: &Site,
    facts: &Facts,
) -> Result<()> {
    let home = intent.site.member.clone();
    intent.set_site(to.clone());
    match (&home, &to.member) {
        (None, Some(new_home)) => check_runs_nowhere_else(tx, &intent, new_home)?,
        (Some(home), None) => {
            // A create that has yet to be sent is for the node that was asked, whoever sends it.
            let is_asked = *home == env.me.member;
            if let Some(order) = intent.work.as_create_mut().filter(|_| is_asked) {
                order::place(order, facts);
            }
            detach_evicted(tx, env, &intent)?;
        }
        (None, None) | (Some(_), Some(_)) => {}
    }
    let mut job = Job::load(tx, intent)?;
    if let Some(operation) = job.operation() {
        operation.site = Some(to.clone());
    }
    job.note(env, format!("moved to plugin {to}"));
    job.hand_back(tx, Then::Continue)
}

/// With the scope `node`, what another member's plugin answers says nothing of this one's.
fn check_runs_nowhere_else(tx: &impl Read, intent: &Intent, home: &MemberName) -> Result<()> {
    if let Some(member) = intent.pinned_to.as_ref().filter(|it| *it != home) {
        refuse!(
            Reason::Held,
            "member {member} has mounts of plugin {} to finish with, and the scope node would tie their disks to {home}; let it finish, or remove it if it is gone",
            intent.site.plugin
        );
    }
    match (&intent.owner, intent.progress.flight) {
        (Some(owner), Some(flight)) if owner.member != *home && lookup::is_live(tx, owner)? => {
            refuse!(
                Reason::Busy,
                "member {} has had {} under way since {}; try again when it ends",
                owner.member,
                flight.step.method(),
                flight.since
            )
        }
        _ => Ok(()),
    }
}

/// `disk detach` left a node-scoped disk attached until its member should return, since nobody
/// else could call its plugin. Now anybody can, and must before the disk goes to another node.
fn detach_evicted(tx: &mut impl Write, env: &Env<'_>, intent: &Intent) -> Result<()> {
    let Some(eviction) = intent.eviction() else {
        return Ok(());
    };
    let stale = &eviction.publication;
    let Some(disk) = lookup::asset(tx, stale.disk.id)? else {
        return Ok(());
    };
    if eviction.is_loose
        || stale.attach == StepState::Down
        || tx.get::<Publication>(&stale.key())?.is_some()
    {
        return Ok(());
    }
    tx.put(&Publication {
        attach: StepState::Unknown,
        stage: StepState::Down,
        targets: Default::default(),
        holds: Default::default(),
        binds: Default::default(),
        ..stale.clone()
    })?;
    let (member, force) = (stale.member.clone(), false);
    let mut job = Job::queued(tx, env, &disk, Work::Detach(Detachment { member, force }))?;
    job.intent.id = IntentId(env.derive_id(&intent.id.to_string()));
    teardown::keep_delete_last(tx, &mut job)?;
    job.hand_back(tx, Then::Continue)
}

/// What a Mesos provider has told its agent is kept under the plugin's name too. A provider
/// that runs has its own copy, so the records cannot be changed under it.
fn move_mesos_records(
    tx: &mut impl Write,
    env: &Env<'_>,
    from: &Site,
    to: &Site,
    has_mesos: bool,
) -> Result<()> {
    for member in tx.all::<Member>(KEY, "")? {
        let (name, is_me) = (&member.name, member.name == env.me.member);
        let keeps_the_name = match is_me {
            true => env.catalog.plugins.contains_key(&from.plugin),
            false => settings::site(&member, &from.plugin).is_some_and(|site| site != *from),
        };
        if keeps_the_name || from.member.as_ref().is_some_and(|home| home != name) {
            continue;
        }
        let mesos_records =
            |plugin| tx.all::<MesosRecord>(KEY, &MesosRecord::key_of(name, plugin, ""));
        let (old, new) = (mesos_records(&from.plugin)?, mesos_records(&to.plugin)?);
        // One record is the provider's own. Any others are its disks and operations.
        let (is_needed, is_taken) = (old.len() > 1, new.len() > 1);
        let is_running = match is_me {
            true => has_mesos,
            false => member.state == MemberState::Active && settings::has_mesos(&member),
        };
        if is_needed && is_taken {
            refuse!(
                Reason::InUse,
                "Mesos has disks of both {} and {} on member {name}, and two providers cannot become one; destroy the disks of one of them first",
                from.plugin,
                to.plugin
            );
        }
        if is_needed && is_running {
            refuse!(
                Reason::InUse,
                "Mesos has disks of plugin {0} on member {name}; run that sidecar without [mesos] for the move, and then with name = \"{0}\", or whatever the provider was called, in [mesos.providers.{1}]",
                from.plugin,
                to.plugin
            );
        }
        if old.is_empty() || is_taken || is_running {
            continue;
        }
        for record in old.iter().chain(&new) {
            tx.delete::<MesosRecord>(&record.key())?;
        }
        for record in old {
            let plugin = to.plugin.clone();
            tx.put(&MesosRecord { plugin, ..record })?;
        }
    }
    Ok(())
}
