//! A replay needs its source as the first attempt found it, so what a snapshot, restore or
//! clone reads is neither destroyed nor outgrown until that has finished.

use crate::{
    model::{
        Asset, AssetState, ClaimState, Intent, Object, Order, Read, Reason, Result, Site, Size,
        Source, refuse,
    },
    rules::core::{claims, lookup, queue},
};

const READERS_NAMED: usize = 10;

pub fn check_unread(tx: &impl Read, source: &Asset) -> Result<()> {
    check(tx, source, "work that has", |_| true)
}

pub fn check_may_grow(tx: &impl Read, source: &Asset, to: Size) -> Result<()> {
    let outgrown = |order: &Order| order.is_outgrown_at(to);
    check(tx, source, "a smaller clone that has", outgrown)
}

/// As [`check_may_grow`], for a clone that is asked for after the expansion.
pub fn check_not_growing(tx: &impl Read, source: &Asset, past: Size) -> Result<()> {
    match growing_to(tx, source)?.filter(|size| *size > past) {
        Some(size) => refuse!(
            Reason::InUse,
            "{} is being expanded to {size}; wait for that, or ask for at least that size",
            source.at
        ),
        None => Ok(()),
    }
}

fn growing_to(tx: &impl Read, source: &Asset) -> Result<Option<Size>> {
    let queue = queue::of(tx, source.at.id)?.into_iter();
    let sizes = queue.filter_map(|intent| Some(intent.work.as_expand()?.size));
    Ok(sizes.max())
}

/// What can still come of a create that has finished, and so has let go of its source.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum LateCreate {
    Replayable,
    /// A replay would be refused, but a stalled attempt may have got further.
    MayLand,
    CannotLand,
}

pub fn late_create(tx: &impl Read, site: &Site, order: &Order) -> Result<LateCreate> {
    let worst = |so_far: LateCreate, source| Ok(so_far.max(as_to(tx, site, order, source)?));
    order
        .sources()
        .iter()
        .try_fold(LateCreate::Replayable, worst)
}

fn as_to(tx: &impl Read, site: &Site, order: &Order, source: &Source) -> Result<LateCreate> {
    // Its disk may have been given another volume since.
    let has_it = |it: &Asset| it.backend_id.as_ref() == Some(&source.id) && it.site == *site;
    if let Some(record) = lookup::asset(tx, source.asset.id)?.filter(has_it) {
        let least = record.size.max(growing_to(tx, &record)?);
        let is_outgrown = least.is_some_and(|least| order.is_outgrown_at(least));
        return Ok(match record.state == AssetState::Ready && !is_outgrown {
            true => LateCreate::Replayable,
            false => LateCreate::MayLand,
        });
    }
    let object = Object::new(site, source.asset.kind, source.id.clone());
    // Only the claim of something deleted is ever pruned.
    let state = claims::get(tx, &object)?.map(|claim| claim.state);
    // A source with a final leftover of its own could yet come back.
    let is_gone = matches!(state, None | Some(ClaimState::Deleted(_)))
        && queue::of(tx, source.asset.id)?.is_empty();
    Ok(match is_gone {
        true => LateCreate::CannotLand,
        false => LateCreate::MayLand,
    })
}

fn check(
    tx: &impl Read,
    source: &Asset,
    what: &str,
    matters: impl Fn(&Order) -> bool,
) -> Result<()> {
    let (mut names, mut unnamed) = (Vec::new(), 0);
    queue::each_reader(tx, &source.site, source.at.id, |reader| {
        match reader.work.order().is_some_and(&matters) {
            true if names.len() < READERS_NAMED => names.push(name(&reader)),
            true => unnamed += 1,
            false => {}
        }
    })?;
    if names.is_empty() {
        return Ok(());
    }
    names.extend((unnamed > 0).then(|| format!("{unnamed} more")));
    refuse!(
        Reason::InUse,
        "{} is the source of {what} not finished:  {}",
        source.at,
        lookup::listed(names)
    )
}

fn name(reader: &Intent) -> String {
    match (reader.leftover(), &reader.operation) {
        (None, Some(key)) => format!("operation {key}"),
        (Some(leftover), _) if leftover.is_final => {
            format!("leftover {} (due {})", reader.id, leftover.since)
        }
        _ => format!("leftover {}", reader.id),
    }
}
