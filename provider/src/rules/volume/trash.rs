//! The trash. What is in it keeps its record and its claim, so it is still reconciled, and no other
//! volume can be given its directory. A purge is an ordinary delete.

use std::{collections::BTreeMap, time::Duration};

use super::names;
use crate::{
    model::{
        Asset, AssetId, AssetKind, AssetName, AssetState, Caller, KeyPart, OperationId, Page,
        Pause, Range, Read, Reason, Request, Result, Setback, Submission, Text, Time, Trash,
        TrashCause, Write, refuse,
    },
    rules::core::{Admission, Ending, Env, Start, calendar, lookup, start},
};

const SNAPSHOTS_NAMED: usize = 5;

pub fn put(
    tx: &mut impl Write,
    env: &Env<'_>,
    mut asset: Asset,
    cause: TrashCause,
    keep_for: Option<Duration>,
) -> Result<()> {
    let name = std::mem::replace(&mut asset.at.name, asset.at.id.into());
    let since = calendar::moment(tx, env);
    asset.trash = Some(Box::new(Trash {
        name,
        cause,
        since,
        keep_for,
        setback: None,
    }));
    (asset.reservation, asset.scheduled) = (None, None);
    tx.put(&asset)
}

/// By its id, or by the name that it had if only one had that, or only one for the preferred cause.
pub fn find(tx: &impl Read, name: &AssetName, preferred: Option<TrashCause>) -> Result<Asset> {
    if let Some(found) = lookup::trashed(tx, name)? {
        return Ok(found);
    }
    let mut found = Vec::new();
    tx.each(Asset::BY_PURGE, "", |it: Asset| {
        found.extend(Some(it).filter(|it| it.as_known().name == *name));
        Ok(())
    })?;
    let is_preferred = |it: &Asset| it.trash.as_ref().map(|it| it.cause) == preferred;
    if found.iter().filter(|it| is_preferred(it)).count() == 1 {
        found.retain(is_preferred);
    }
    if found.len() > 1 {
        let since = |it: &Asset| it.trash.as_ref().map(|it| it.since.at).unwrap_or_default();
        found.sort_by_key(since);
        let each = found.iter().rev().map(|it| {
            let cause = lookup::listed(it.trash.iter().map(|it| it.cause));
            format!("{} ({cause} at {})", it.at.id, since(it))
        });
        refuse!(
            Reason::WrongState,
            "the trash has {} that were called {name}; give the id of the one that you mean: {}",
            found.len(),
            lookup::listed(each)
        );
    }
    match found.pop() {
        Some(found) => Ok(found),
        None => refuse!(
            Reason::NotFound,
            "there is no {name} in the trash; `diskward trash list` shows what is"
        ),
    }
}

pub fn subject(
    cx: &mut Admission<'_, impl Read>,
    name: &AssetName,
    preferred: Option<TrashCause>,
) -> Result<Asset> {
    let asset = find(cx.tx, name, preferred)?;
    lookup::check_owner(cx.caller, &asset)?;
    start::bind(cx.operation, &asset);
    Ok(asset)
}

pub fn restore(
    cx: &mut Admission<'_, impl Write>,
    name: &AssetName,
    new_name: Option<&AssetName>,
) -> Result<Start> {
    let mut asset = subject(cx, name, Some(TrashCause::Destroyed))?;
    let was = asset.as_known();
    if asset.state == AssetState::Destroying {
        refuse!(
            Reason::TooLate,
            "{was} is being purged; `diskward op cancel` stops that, unless its delete has been sent"
        );
    }
    let cause = asset.trash.take().map(|it| it.cause);
    names::give(cx, asset, new_name.unwrap_or(&was.name))
        .map_err(|it| it.advise("--as gives this one another"))?;
    Ok(Start::Done(match cause {
        Some(TrashCause::Unfinished) => Ending::finished(
            "the copy that it was made for may not have finished, so it may lack data",
        ),
        _ => Ending::FINISHED,
    }))
}

/// When it may be purged unasked, as far as time goes.
pub fn purge_at(tx: &impl Read, env: &Env<'_>, trash: &Trash) -> Option<Time> {
    let due = calendar::end_of(tx, env, trash.since, trash.keep_for?);
    let retry = trash.setback.as_ref().filter(|it| !it.is_over(env.now));
    Some(retry.map_or(due, |it| it.retry_at.max(due)))
}

/// The snapshots that may not outlive their volumes. It reads them all, once and only if asked.
#[derive(Default)]
pub struct Dependents(Option<BTreeMap<AssetId, Vec<AssetName>>>);

impl Dependents {
    /// Why the volume must stay, if it must.
    pub fn of(&mut self, tx: &impl Read, env: &Env<'_>, disk: &Asset) -> Result<Option<String>> {
        let site = &disk.site;
        let configured = env
            .catalog
            .plugins
            .get(&site.plugin)
            .and_then(|it| it.snapshots_outlive_volumes);
        let known = lookup::quirks(tx, env, site)?.is_some_and(|it| it.snapshots_outlive_volumes);
        if configured.unwrap_or(known)
            || disk.at.kind != AssetKind::Disk
            || disk.state == AssetState::Missing
        {
            return Ok(None);
        }
        if self.0.is_none() {
            self.0 = Some(by_volume(tx)?);
        }
        Ok(self.0.as_ref().and_then(|it| it.get(&disk.at.id)).map(|names| {
            let more = if names.len() > SNAPSHOTS_NAMED { " and more" } else { "" };
            format!("its snapshots ({}{more}) to be destroyed, since plugin {site} may delete them with it", lookup::listed(names.iter().take(SNAPSHOTS_NAMED)))
        }))
    }
}

fn by_volume(tx: &impl Read) -> Result<BTreeMap<AssetId, Vec<AssetName>>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    let mut add = |it: Asset| {
        if let Some(volume) = it.volume_record() {
            all.entry(volume).or_default().push(it.at.name);
        }
        Ok(())
    };
    tx.each(Asset::BY_NAME, &AssetKind::Snapshot.prefix(), &mut add)?;
    tx.each(Asset::BY_PURGE, "", &mut add)?;
    Ok(all)
}

pub fn check_purge(tx: &impl Read, env: &Env<'_>, asset: &Asset, if_due: bool) -> Result<()> {
    let (was, due) = (
        asset.as_known(),
        asset.trash.as_ref().and_then(|it| purge_at(tx, env, it)),
    );
    if if_due && due.is_none_or(|at| at > env.now) {
        refuse!(Reason::WrongState, "{was} is not due to be purged");
    }
    match Dependents::default().of(tx, env, asset)? {
        Some(why) => refuse!(
            Reason::InUse,
            "{was} waits for {why}; if it does not, set snapshots_outlive_volumes = true for the plugin"
        ),
        None => Ok(()),
    }
}

/// Has a purge that came to nothing tried again later. The caller writes the asset.
pub fn put_off(env: &Env<'_>, asset: &mut Asset, why: Option<Text>) {
    let pause = env.policy(&asset.site).retry_max;
    // One that an operator asked for early leaves its time as it was.
    let is_due = |it: &&mut Box<Trash>| it.earliest_purge().is_some_and(|at| at <= env.now);
    if let Some((trash, why)) = asset.trash.as_mut().filter(is_due).zip(why) {
        trash.setback = Some(Setback::after(trash.setback.as_ref(), why, env.now, pause));
    }
}

/// Records that a purge from [`due`] was refused.
pub fn refused(tx: &mut impl Write, env: &Env<'_>, id: &AssetName, why: &Text) -> Result<()> {
    let Some(mut asset) = lookup::trashed(tx, id)? else {
        return Ok(());
    };
    put_off(env, &mut asset, Some(why.clone()));
    tx.put(&asset)
}

/// With the name that its subject goes by.
pub type Purge = (AssetName, Submission);

/// A page of the purges that this member should submit now, and when the next may be due.
pub fn due(
    tx: &impl Read,
    env: &Env<'_>,
    after: Option<&str>,
) -> Result<(Page<Purge>, Option<Time>)> {
    let rows = tx.scan_each::<Asset>(Range::of(Asset::BY_PURGE, "").after(after))?;
    let mut page = Page {
        items: Vec::new(),
        next: rows.last().map(|it| it.0.clone()),
    };
    let (mut dependents, mut soonest) = (Dependents::default(), None::<Time>);
    for asset in rows.into_iter().flat_map(|it| it.1) {
        let Some(trash) = &asset.trash else { continue };
        let at = purge_at(tx, env, trash);
        soonest = soonest
            .into_iter()
            .chain(at.filter(|it| *it > env.now))
            .min();
        if trash.earliest_purge().is_none_or(|it| it > env.now) {
            page.next = None;
            break;
        }
        let is_ours = env.catalog.plugins.values().any(|it| it.site == asset.site);
        // Once accepted, it could not be taken out of the trash while it waits for the plugin.
        let can_call = env.host.facts(&asset.site.plugin).is_some()
            && tx.get::<Pause>(&asset.site.key())?.is_none();
        if at.is_some_and(|it| it <= env.now)
            && asset.state != AssetState::Destroying
            && is_ours
            && can_call
            && dependents.of(tx, env, &asset)?.is_none()
        {
            let name = asset.at.name;
            let submission = Submission {
                caller: Caller::Operator,
                id: OperationId::generated(env.derive_id(name.as_str())),
                request: Request::PurgeTrash {
                    name: name.clone(),
                    if_due: true,
                },
                requested_by: Text::new("trash"),
            };
            page.items.push((name, submission));
        }
    }
    Ok((page, soonest))
}
