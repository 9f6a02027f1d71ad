//! What follows from a look at a mounted disk: findings, and growth.

use crate::{
    model::{
        Asset, AssetId, Caller, Catalog, EventKind, Growth, Publication, Reading, Request, Result,
        Space, Submission, Text, Trouble, TroubleKind, VolumeHealth, Write,
    },
    rules::{
        core::{Env, events, lookup},
        volume::growth::{self, Need},
    },
};

#[derive(Clone, Debug)]
pub struct Checkup {
    /// As it was before the reading was taken.
    pub disk: Asset,
    pub reading: Reading,
    /// Other members show its figures, so they go on record.
    pub is_shared: bool,
}

impl Checkup {
    /// Whether [`record`] may have anything to do.
    pub fn is_news(&self, catalog: &Catalog, here: &Publication) -> bool {
        let abnormal = here.troubles.get(&TroubleKind::Abnormal);
        let has_changed = match &self.reading.health {
            VolumeHealth::Normal => abnormal.is_some(),
            VolumeHealth::Abnormal(message) => abnormal.is_none_or(|it| it.detail != says(message)),
            VolumeHealth::Unknown(_) => false,
        };
        let growing = catalog
            .auto_expand(&self.disk.site, &self.disk.spec)
            .zip(self.reading.space);
        has_changed
            || self.space_to_share(here).is_some()
            || here.troubles.keys().any(|it| *it != TroubleKind::Abnormal)
            || growing
                .is_some_and(|(policy, space)| growth::is_at_stake(&policy, &self.disk, &space))
    }

    fn space_to_share(&self, here: &Publication) -> Option<Space> {
        let outline = |it: &Space| (it.total, it.percent_used());
        let is_new = |now: &Space| here.space.as_ref().map(outline) != Some(outline(now));
        self.reading.space.filter(|it| self.is_shared && is_new(it))
    }
}

pub fn says(message: &Text) -> Text {
    Text::new(format!("its driver says:  {message}"))
}

/// Returns the expansion to submit, if one is due.
pub fn record(tx: &mut impl Write, env: &Env<'_>, seen: &Checkup) -> Result<Option<Submission>> {
    use TroubleKind::{Abnormal, AtCap, CannotGrow};
    let Some((disk, was)) = load(tx, env, seen.disk.at.id)? else {
        return Ok(None);
    };
    let mut here = was.clone();
    here.space = seen.space_to_share(&was).or(was.space);
    let need = growth::decide(
        tx,
        env,
        (&disk, &seen.disk),
        &was,
        seen.reading.space.as_ref(),
    )?;
    let mut changes = match &need {
        Need::Nothing => vec![(AtCap, None), (CannotGrow, None)],
        Need::NoNews => Vec::new(),
        Need::Expansion(_) => vec![(AtCap, None)],
        Need::AtCap(why) => vec![(AtCap, Some(Text::new(why))), (CannotGrow, None)],
        Need::CannotGrow(why) => vec![(AtCap, None), (CannotGrow, Some(Text::new(why)))],
    };
    match &seen.reading.health {
        VolumeHealth::Normal => changes.push((Abnormal, None)),
        VolumeHealth::Abnormal(message) => changes.push((Abnormal, Some(says(message)))),
        VolumeHealth::Unknown(_) => {}
    }
    for (kind, detail) in changes {
        set(tx, env, &disk, &mut here, kind, detail)?;
    }
    if here != was {
        tx.put(&here)?;
    }
    Ok(match need {
        Need::Expansion(growth) => Some(submission(&disk, growth)),
        _ => None,
    })
}

/// The expansion that [`record`] returned was refused.
pub fn refused(tx: &mut impl Write, env: &Env<'_>, disk: AssetId, why: &Text) -> Result<()> {
    let Some((disk, was)) = load(tx, env, disk)? else {
        return Ok(());
    };
    let (mut here, detail) = (was.clone(), format!("it is due to grow, and cannot: {why}"));
    set(
        tx,
        env,
        &disk,
        &mut here,
        TroubleKind::CannotGrow,
        Some(Text::new(detail)),
    )?;
    if here == was { Ok(()) } else { tx.put(&here) }
}

fn load(tx: &impl Write, env: &Env<'_>, disk: AssetId) -> Result<Option<(Asset, Publication)>> {
    let here = tx.get::<Publication>(&Publication::key_of(disk, &env.me.member))?;
    Ok(lookup::asset(tx, disk)?.zip(here))
}

fn set(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    here: &mut Publication,
    kind: TroubleKind,
    detail: Option<Text>,
) -> Result<()> {
    let (earlier, word) = (here.troubles.remove(&kind), <&str>::from(kind));
    let news = match (&earlier, &detail) {
        (None, Some(detail)) => Some(format!("{} has the finding {word}: {detail}", disk.at)),
        (Some(_), None) => Some(format!("{} no longer has the finding {word}", disk.at)),
        (Some(_), Some(_)) | (None, None) => None,
    };
    let since = earlier.map_or(env.now, |it| it.since);
    here.troubles
        .extend(detail.map(|detail| (kind, Trouble { detail, since })));
    news.map_or(Ok(()), |it| {
        events::about(tx, env, EventKind::Finding, disk, it)
    })
}

fn submission(disk: &Asset, growth: Growth) -> Submission {
    Submission {
        caller: Caller::Operator,
        id: growth.operation,
        request: Request::ExpandDisk {
            name: disk.at.name.clone(),
            size: growth.to,
            is_relative: false,
        },
        requested_by: Text::new("auto_expand"),
    }
}
