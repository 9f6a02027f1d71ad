//! Destroying disks and snapshots.

use super::{
    create, deletion, directories, group, leftover, order,
    sources::{self, LateCreate},
    trash,
};
use crate::{
    model::{
        Asset, AssetKind, AssetName, AssetRef, AssetState, BackendId, Call, ClaimState, Deletion,
        Facts, Finding, Intent, NextAttempt, OperationState, Quirks, Read, Reason, Record, Result,
        Step, Text, TrashCause, Unpublishing, Work, Write, refuse,
    },
    rules::core::{
        Abilities, Admission, Cx, Ending, Env, FailedCall, Job, Kind, Start, Success, Then,
        Verdict, check_new, claims, formats, lookup, queue,
    },
};
use std::time::Duration;

pub fn start(
    cx: &mut Admission<'_, impl Write>,
    kind: AssetKind,
    name: &AssetName,
    expected: Option<&BackendId>,
    now: bool,
) -> Result<Start> {
    let asset = cx.subject(kind, name)?;
    let at = asset.at.clone();
    if let Some(expected) = expected.filter(|id| asset.backend_id.as_ref() != Some(id)) {
        let actual = asset
            .backend_id
            .as_ref()
            .map_or("no volume yet".to_owned(), |id| format!("volume {id}"));
        refuse!(
            Reason::VolumeMismatch,
            "{at} holds {actual}, not {expected}"
        );
    }
    if asset.state == AssetState::Creating {
        return interrupt(cx, asset);
    }
    if asset.trash.is_some() && !now {
        return purge(cx, name, false);
    }
    // A volume that is missing may only be out of reach.
    let is_worth_keeping =
        kind == AssetKind::Disk && asset.state != AssetState::Destroying && !asset.scratch;
    match cx
        .env
        .catalog
        .trash_for
        .filter(|_| is_worth_keeping && !now)
    {
        Some(span) => put_in_trash(cx, asset, span),
        None => delete(cx, asset),
    }
}

/// It is refused whenever its delete would be, and not later when nobody is looking.
fn put_in_trash(cx: &mut Admission<'_, impl Write>, disk: Asset, span: Duration) -> Result<Start> {
    formats::check(cx.tx, Some("the trash"))
        .map_err(|it| it.advise("--now deletes the disk at once"))?;
    let (job, deletion) = plan(cx, &disk)?;
    check_new(&deletion, cx.tx, cx.env, &job.intent)?;
    let (name, until) = (disk.at.name.clone(), cx.env.now + span);
    trash::put(cx.tx, cx.env, disk, TrashCause::Destroyed, Some(span))?;
    Ok(Start::finished(format!(
        "it is in the trash until {until}; `diskward trash restore {name}` brings it back"
    )))
}

/// Deletes what is in the trash.
pub fn purge(cx: &mut Admission<'_, impl Write>, name: &AssetName, if_due: bool) -> Result<Start> {
    let asset = trash::subject(cx, name, None)?;
    if asset.state != AssetState::Destroying {
        trash::check_purge(cx.tx, cx.env, &asset, if_due)?;
    }
    delete(cx, asset)
}

fn delete(cx: &mut Admission<'_, impl Write>, mut asset: Asset) -> Result<Start> {
    let at = &asset.at;
    if asset.state == AssetState::Destroying {
        let destroy = queue::of(cx.tx, at.id)?.into_iter().rfind(is_destroy);
        return match destroy.and_then(|intent| intent.operation) {
            Some(key) if key.framework == cx.operation.key.framework => Ok(Start::Join(key)),
            Some(key) => refuse!(
                Reason::WrongState,
                "{at} is being destroyed by operation {key}"
            ),
            None => refuse!(Reason::WrongState, "{at} is being destroyed"),
        };
    }
    let (job, Deletion { object, .. }) = plan(cx, &asset)?;
    // Drivers refuse to delete what is attached, so loose attachments are checked first.
    for loose in queue::loose_attachments(cx.tx, at.id)? {
        Job::load(cx.tx, loose)?.retry_now(cx.tx)?;
    }
    let (deleting, members) = (
        ClaimState::Deleting(job.intent.id),
        group::members(cx.tx, &asset)?,
    );
    if !members.is_empty() {
        cx.operation.others = members.iter().map(|it| it.at.clone()).collect();
        group::note_members(cx.tx, &object, &members)?;
        group::set_members_state(cx.tx, cx.env, &asset, Some(deleting.clone()))?;
    }
    claims::set(cx.tx, &object, deleting)?;
    asset.set_state(AssetState::Destroying, cx.env.now);
    cx.tx.put(&asset)?;
    Ok(job.into())
}

pub fn check_unprotected(asset: &Asset, from: &str) -> Result<()> {
    let AssetRef { kind, name, .. } = &asset.at;
    if asset.protected {
        refuse!(
            Reason::Protected,
            "{kind} {name} is protected; `diskward {kind} unprotect {name}` allows {from} it"
        );
    }
    Ok(())
}

/// The work of deleting it, if nothing is in the way. This writes nothing.
fn plan(cx: &Admission<'_, impl Read>, asset: &Asset) -> Result<(Job, Deletion)> {
    let at = &asset.at;
    group::check_alone(cx.tx, asset)?;
    for part in [asset].into_iter().chain(&group::members(cx.tx, asset)?) {
        check_unprotected(part, "destroying")?;
        check_unheld(cx.tx, part)?;
        sources::check_unread(cx.tx, part)?;
    }

    let Some(object) = asset.object() else {
        refuse!(
            Reason::WrongState,
            "{at} has no id on record; forget it instead"
        );
    };
    let (stall, not_before) = match asset.stall.clone() {
        None => (None, None),
        Some(stall) => match sources::late_create(cx.tx, &asset.site, &stall.order)? {
            LateCreate::Replayable if !deletion::id_returns(&stall.order.csi_name, &object.id) => {
                (Some(stall), None)
            }
            LateCreate::Replayable | LateCreate::MayLand => {
                (None, Some(cx.env.window_end(&asset.site, stall.at)))
            }
            LateCreate::CannotLand => (None, None),
        },
    };
    let deletion = Deletion {
        object,
        stall,
        was_missing: asset.state == AssetState::Missing,
        was: None,
    };
    let mut job = Job::queued(cx.tx, cx.env, asset, Work::Delete(deletion.clone()))?;
    job.intent.progress.not_before = not_before;
    Ok((job, deletion))
}

fn is_destroy(intent: &Intent) -> bool {
    intent.work.is_delete() || intent.work.is_leftover()
}

/// Destroys an asset still being created: replay, learn the id, delete.
fn interrupt(cx: &mut Admission<'_, impl Write>, mut asset: Asset) -> Result<Start> {
    let Some(intent) = queue::head(cx.tx, asset.at.id)? else {
        refuse!(
            Reason::WrongState,
            "{} has no create under way; forget it instead",
            asset.at
        );
    };
    if !intent.work.is_create() {
        refuse!(
            Reason::WrongState,
            "{} is being adopted; `diskward op cancel {}` stops that",
            asset.at,
            asset.created_by.arguments(true)
        );
    }
    let mut job = Job::load(cx.tx, intent)?;
    let why = format!("destroyed by operation {}", cx.operation.key);
    let ending = Ending::new(OperationState::Cancelled, why);
    if create::abandon(&mut Cx::new(cx.tx, cx.env, &mut job), &asset, ending)? == Then::Close {
        job.hand_back(cx.tx, Then::Close)?;
        return Ok(Start::finished("nothing had been made"));
    }
    job.intent.progress.next_attempt = NextAttempt::Now;
    asset.set_state(AssetState::Destroying, cx.env.now);
    cx.tx.put(&asset)?;
    Ok(Start::Follow(Box::new(job)))
}

/// A teardown that is going well only delays the delete, which queues behind it.
fn check_unheld(tx: &impl Read, asset: &Asset) -> Result<()> {
    let at = &asset.at;
    let publications = lookup::publications(tx, at.id)?;
    let holds = publications.iter().flat_map(|it| it.active());
    let holders: Vec<_> = holds.map(|(holder, _)| holder).collect();
    if !holders.is_empty() {
        refuse!(
            Reason::Held,
            "{at} is held by {}; unpublish it first",
            lookup::listed(holders)
        );
    }
    for intent in queue::of(tx, at.id)? {
        if let Some(Unpublishing {
            holder,
            force: false,
        }) = intent.work.as_unpublish()
            && let Some(error) = &intent.progress.last_error
        {
            refuse!(
                Reason::Held,
                "{at} is still held by {holder}, whose unpublish is failing ({error}); `diskward disk unpublish {} --holder {holder} --force` overrides it",
                at.name
            );
        }
    }
    Ok(())
}

impl<T: Write> Kind<T> for Deletion {
    fn check_plugin(&self, _: &T, _: &Intent, plugin: &Abilities<'_>) -> Result<()> {
        plugin.need(order::to_make(self.object.kind))
    }

    fn check_safety(&self, tx: &T, env: &Env<'_>, intent: &Intent, quirks: &Quirks) -> Result<()> {
        let object = &self.object;
        deletion::check_account(env, intent)?;
        if intent.asset.is_none() {
            deletion::check_replay(quirks, intent, object)?;
            return deletion::check(tx, quirks, object, None);
        }
        let asset = lookup::asset_of(tx, intent)?;
        let at = &asset.at;
        let check = || {
            deletion::check_replay(quirks, intent, object)?;
            deletion::check(tx, quirks, object, asset.csi_name.as_ref())?;
            if at.kind == AssetKind::Disk {
                deletion::check_flags(quirks, &asset.spec.access.form)?;
            }
            directories::check_parameters(quirks, &asset, object)
        };
        let advice = format!(
            "`diskward {} forget {}` drops the record, and leaves the data for you to remove",
            at.kind, at.name
        );
        check().map_err(|error| error.advise(advice))
    }

    fn call(&self, cx: &mut Cx<'_, T>, _: &Facts) -> Result<Option<(Step, Call)>> {
        deletion::call(cx.tx, &self.object).map(Some)
    }

    fn succeeded(&self, cx: &mut Cx<'_, T>, _: Success) -> Result<Then> {
        let Deletion { object, stall, .. } = self.clone();
        let mut origin = None;
        if cx.job.intent.asset.is_some() {
            let asset = cx.asset()?;
            cx.tx.delete::<Asset>(&asset.key())?;
            group::drop_members(cx.tx, &asset)?;
            origin = Some(asset.created_by);
        }
        let from = cx.job.intent.created_at;
        leftover::after_delete(cx, &object, from, origin, stall.map(|it| *it))
    }

    /// A delete that may have taken effect cannot be called off: the volume may be gone.
    fn failed(&self, cx: &mut Cx<'_, T>, failure: &FailedCall) -> Result<Then> {
        match failure.verdict {
            Verdict::Fail => self.retry_or_withdraw(cx, failure),
            _ => Ok(cx.persist(failure.class)),
        }
    }

    /// Calls off a delete. If it has a record, no attempt can have carried it out.
    fn withdraw(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        let (object, was) = (self.object.clone(), self.was.clone());
        if cx.job.intent.asset.is_some() {
            let mut asset = cx.asset()?;
            let state = match self.was_missing {
                true => AssetState::Missing,
                false => AssetState::Ready,
            };
            asset.set_state(state, cx.env.now);
            trash::put_off(cx.env, &mut asset, ending.message.clone());
            cx.tx.put(&asset)?;
            group::set_members_state(cx.tx, cx.env, &asset, None)?;
            claims::set(cx.tx, &object, ClaimState::Held(asset.at.key()))?;
            if self.was_missing {
                cx.tx.put(&Finding::missing(&object, &asset, cx.env.now))?;
            }
        } else {
            claims::drop_delete(cx.tx, cx.job, &object, was.unwrap_or(ClaimState::Released))?;
        }
        let outcome = match cx.job.may_have_taken_effect(cx.tx)? {
            true => format!("an earlier attempt may have deleted {object}"),
            false => format!("{object} was not deleted"),
        };
        cx.close(ending.and(outcome))
    }

    fn cancel(&self, cx: &mut Cx<'_, T>, ending: Ending) -> Result<Then> {
        if cx.job.may_have_taken_effect(cx.tx)? {
            return cx
                .job
                .refuse_cancel("its delete may already have taken effect");
        }
        self.withdraw(cx, ending)
    }

    fn refused(&self, cx: &mut Cx<'_, T>, why: Text) -> Result<Then> {
        // Its record stays until the operator forgets it, since the volume may be gone.
        if cx.job.intent.asset.is_some() && cx.job.may_have_taken_effect(cx.tx)? {
            return Ok(cx.park(why));
        }
        self.withdraw(cx, Ending::failed(why.as_str()))
    }

    fn inherit(&self, cx: &mut Cx<'_, T>) {
        leftover::correct_for_clock(cx);
    }
}
