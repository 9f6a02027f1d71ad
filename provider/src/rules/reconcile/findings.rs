//! Comparing what a plugin showed with the records.
//!
//! A listing is no snapshot: creates and destroys race it. So an observation speaks
//! only of a record that has not changed since the observation began, and it is
//! judged again in the transaction that applies it.

use crate::{
    model::{
        Asset, AssetKind, AssetState, Catalog, Choice, ClaimState, Difference, EventKind, Finding,
        Form, Intent, Object, Read, Result, Size, Time, Write,
    },
    rules::core::{Env, claims, events, lookup, queue},
};

#[derive(Clone, Debug)]
pub struct Observation {
    pub object: Object,
    pub evidence: Evidence,
    /// When we began and finished asking.
    pub from: Time,
    pub until: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Present(Option<Size>),
    /// Denied by id or, where the plugin allows no better, absent from a complete listing.
    Absent,
    /// It seems absent, but the plugin could say the same of a good volume.
    Doubted,
    /// Nothing that the plugin says of it means anything.
    Unknowable,
}

#[derive(Debug)]
pub struct Judgement {
    pub finding: Option<Finding>,
    /// Whether [`apply`] would write anything.
    pub is_news: bool,
    corrected: Option<Asset>,
}

pub fn judge(
    tx: &impl Read,
    catalog: &Catalog,
    seen: &Observation,
    now: Time,
) -> Result<Judgement> {
    let stored = tx.get::<Finding>(&seen.object.key())?;
    let earlier = stored.as_ref().map(|finding| &finding.difference);
    // A time in the future was stored before the clock was set back.
    let raced = |changed: Time| (seen.from..=now).contains(&changed);
    let state = claims::get(tx, &seen.object)?.map(|claim| claim.state);

    // Weak evidence does not undo what was once proved.
    let evidence = match (seen.evidence, earlier) {
        (Evidence::Doubted, Some(Difference::Missing { proven: true, .. })) => Evidence::Absent,
        (evidence, _) => evidence,
    };

    let mut corrected = None;
    let difference = match (state, evidence) {
        (Some(ClaimState::Held(at)), evidence) => match lookup::asset(tx, at.id)? {
            Some(asset) if !raced(asset.changed_at) && asset.state != AssetState::Creating => {
                corrected = correction(&asset, evidence, now);
                held(tx, &asset, evidence)?
            }
            Some(_) | None => earlier.cloned(),
        },
        (Some(ClaimState::Deleting(_) | ClaimState::Ignored), _)
        | (_, Evidence::Absent | Evidence::Doubted | Evidence::Unknowable) => None,
        _ if claims::stranded(tx, catalog, &seen.object)?.is_some() => None,
        (Some(ClaimState::Deleted(at)), _) if raced(at) => None,
        (Some(ClaimState::Released), Evidence::Present(size)) => {
            Some(Difference::Untracked { size })
        }
        (state @ (Some(ClaimState::Deleted(_)) | None), Evidence::Present(size)) => {
            // What was there while nothing was unsettled cannot be from a later create.
            let known = matches!(
                earlier,
                Some(Difference::Untracked { .. } | Difference::Undeleted)
            );
            Some(match state {
                _ if !known && may_be_ours(tx, seen)? => Difference::Unsettled { size },
                Some(_) => Difference::Undeleted,
                None => Difference::Untracked { size },
            })
        }
    };
    let finding = difference.map(|difference| {
        let same_kind = |old: &&Finding| {
            std::mem::discriminant(&old.difference) == std::mem::discriminant(&difference)
        };
        let since = stored
            .as_ref()
            .filter(same_kind)
            .map_or(now, |old| old.since);
        Finding {
            object: seen.object.clone(),
            difference,
            since,
        }
    });
    Ok(Judgement {
        is_news: finding != stored || corrected.is_some(),
        finding,
        corrected,
    })
}

pub fn apply(tx: &mut impl Write, env: &Env<'_>, seen: &Observation) -> Result<Judgement> {
    let judgement = judge(tx, env.catalog, seen, env.now)?;
    if judgement.is_news {
        let stored = tx.get::<Finding>(&seen.object.key())?;
        announce(tx, env, stored.as_ref(), judgement.finding.as_ref())?;
    }
    if let Some(asset) = &judgement.corrected {
        tx.put(asset)?;
    }
    match &judgement.finding {
        _ if !judgement.is_news => {}
        Some(finding) => tx.put(finding)?,
        None => tx.delete::<Finding>(&seen.object.key())?,
    }
    Ok(judgement)
}

/// Adds to the history that a finding has come or gone.
fn announce(
    tx: &mut impl Write,
    env: &Env<'_>,
    was: Option<&Finding>,
    now: Option<&Finding>,
) -> Result<()> {
    // That one only waits for a create to end.
    let is_told = |it: &&Finding| !matches!(it.difference, Difference::Unsettled { .. });
    let word = |it: &Finding| <&'static str>::from(&it.difference);
    let (finding, verb) = match (was.filter(is_told), now.filter(is_told)) {
        (was, Some(now)) if was.map(word) != Some(word(now)) => (now, "is"),
        (Some(was), None) => (was, "is no longer"),
        _ => return Ok(()),
    };
    let (object, asset) = (
        &finding.object,
        finding.difference.asset().map(|it| lookup::name(tx, it)),
    );
    let whose = asset
        .as_ref()
        .map(|it| format!(", of {it},"))
        .unwrap_or_default();
    let text = format!("{object}{whose} {verb} {}", word(finding));
    let event = events::new(env, EventKind::Finding, text, &object.key());
    tx.put(&event.about(&object.site.plugin, asset.as_ref()))
}

/// Whether a create that began before the observation ended is still open.
fn may_be_ours(tx: &impl Read, seen: &Observation) -> Result<bool> {
    let Object { site, kind, .. } = &seen.object;
    let is_open = |kind| {
        let oldest = tx.first::<Intent>(Intent::BY_OPEN_CREATE, &Object::prefix(site, kind));
        oldest.map(|it| it.is_some_and(|intent| intent.created_at <= seen.until))
    };
    Ok(is_open(*kind)? || (*kind == AssetKind::Snapshot && is_open(AssetKind::Group)?))
}

fn held(tx: &impl Read, asset: &Asset, evidence: Evidence) -> Result<Option<Difference>> {
    let at = asset.at.key();
    Ok(match (evidence, asset.size) {
        (Evidence::Absent | Evidence::Doubted, _) => Some(Difference::Missing {
            asset: at,
            proven: evidence == Evidence::Absent,
        }),
        (Evidence::Present(Some(listed)), Some(recorded))
            if listed != recorded && at.kind == AssetKind::Disk =>
        {
            let queue = queue::of(tx, at.id)?;
            let expanding = queue.iter().any(|intent| intent.work.is_expand());
            (!expanding).then_some(Difference::Resized {
                asset: at,
                recorded,
                listed,
                choice: Choice {
                    plugin: None,
                    profile: asset.spec.profile.clone(),
                    block: asset.spec.access.form == Form::Block,
                },
            })
        }
        (Evidence::Present(_) | Evidence::Unknowable, _) => None,
    })
}

/// A volume that is gone makes its disk missing, and one that returns makes it ready again.
fn correction(asset: &Asset, evidence: Evidence, now: Time) -> Option<Asset> {
    let (state, size) = match evidence {
        Evidence::Present(size) => (AssetState::Ready, asset.size.or(size)),
        Evidence::Doubted | Evidence::Unknowable => (AssetState::Ready, asset.size),
        Evidence::Absent => (AssetState::Missing, asset.size),
    };
    let may_hold = match (evidence, asset.at.kind) {
        (Evidence::Present(listed @ Some(_)), AssetKind::Disk) => listed.filter(|_| listed > size),
        _ => asset.may_hold,
    };
    ((state, size, may_hold) != (asset.state, asset.size, asset.may_hold)).then(|| Asset {
        state,
        size,
        may_hold,
        changed_at: now,
        ..asset.clone()
    })
}
