//! The one write that a fenced member may make.
//!
//! A process can freeze between checking its lease and sending a call, so its create can
//! reach the plugin after the next owner has finished, and even after the volume's delete.
//! Nobody else can know of that.

use crate::{
    model::{
        Asset, AssetId, AssetKey, AssetKind, AssetState, Failure, Intent, Leftover, NextAttempt,
        Order, Outcome, Progress, Read, Result, Signal, Stall, Step, Work, Write,
    },
    rules::core::{Env, Job, Then, lookup, operations, queue},
};

/// Records the doubt about a call whose conclusion was fenced. `sent` is the intent as it
/// was when the call began. Nothing of the answer is used, and a repeat is harmless.
///
/// While the disk is wanted the doubt goes on its record, to become a final leftover if
/// it is deleted soon: a leftover now would replay a ready disk.
pub fn record_doubt(
    tx: &mut impl Write,
    env: &Env<'_>,
    sent: &Intent,
    outcome: &Outcome,
) -> Result<()> {
    let step = sent.progress.flight.map(|flight| flight.step);
    let origin = sent.leftover().map(|leftover| &leftover.origin);
    let (Some(Step::Create(_)), Some(order), Some(at), Some(origin)) = (
        step,
        sent.work.order(),
        &sent.asset,
        origin.or(sent.operation.as_ref()),
    ) else {
        return Ok(());
    };
    if matches!(outcome, Err(Failure::NotSent(_))) {
        return Ok(());
    }
    let stall = || {
        let (order, at) = (order.clone(), env.now);
        Some(Box::new(Stall { order, at }))
    };
    let at = &holder(tx, env, *at, order)?;
    let mut is_recorded = false;
    if let Some(mut asset) = lookup::asset(tx, at.id)?.filter(|it| it.state != AssetState::Creating)
    {
        asset.stall = stall();
        tx.put(&asset)?;
        is_recorded = true;
    }
    let queue = queue::of(tx, at.id)?;
    let position = queue.last().map_or(0, |last| last.position + 1);
    for mut intent in queue {
        let progress = &mut intent.progress;
        let was_tried =
            progress.not_before.is_none() && (progress.doubt || progress.flight.is_some());
        match &mut intent.work {
            Work::Delete(_) if progress.not_before.is_some() => {
                progress.not_before = Some(env.window_end(&sent.site, env.now));
            }
            Work::Delete(deletion) => {
                deletion.stall = stall();
                progress.may_be_remade |= was_tried;
            }
            Work::Create(_) => (progress.doubt, progress.stalled_at) = (true, Some(env.now)),
            Work::Leftover(leftover) => {
                progress.doubt |= leftover.found.is_none();
                progress.may_be_remade |= was_tried && leftover.found.is_some();
                progress.stalled_at = Some(env.now);
                // This doubt is newer than the one that it was the last check for.
                if std::mem::take(&mut leftover.is_final) {
                    (leftover.since, progress.next_attempt) = (env.now, NextAttempt::Now);
                }
            }
            _ => continue,
        }
        tx.put(&intent)?;
        tx.signal(Signal::Intent(intent.id));
        is_recorded = true;
    }
    let me = &env.me.member;
    let note = format!("member {me} may have sent its create after losing its lease");
    // A record or a leftover that has the doubt already keeps its own origin.
    operations::annotate(tx, env, origin, (!is_recorded).then_some(true), note)?;
    if is_recorded {
        return Ok(());
    }
    let leftover = Intent {
        asset: Some(*at),
        position,
        operation: None,
        owner: None,
        work: Work::Leftover(Leftover::new(order.clone(), origin.clone(), env.now)),
        progress: Progress {
            doubt: true,
            stalled_at: Some(env.now),
            ..Progress::default()
        },
        ..sent.clone()
    };
    Job::load(tx, leftover)?.hand_back(tx, Then::Continue)
}

/// The record that has what the order makes. A restore or a move may have passed that on.
fn holder(tx: &impl Read, env: &Env<'_>, made_for: AssetKey, order: &Order) -> Result<AssetKey> {
    let has_it = |it: &Asset| it.csi_name.as_ref() == Some(&order.csi_name);
    let own = lookup::asset(tx, made_for.id)?;
    if own.as_ref().is_some_and(has_it) || made_for.kind != AssetKind::Disk {
        return Ok(made_for);
    }
    let mut found = None;
    tx.each_intact(|it: Asset| found = found.or(has_it(&it).then_some(it.at.key())))?;
    let is_its_work = |it: &Intent| {
        it.work
            .order()
            .is_some_and(|it| it.csi_name == order.csi_name)
    };
    tx.each_intact(|it: Intent| found = found.or(it.asset.filter(|_| is_its_work(&it))))?;
    // A leftover must not be put in the queue of a record that has another volume.
    let is_taken = own.is_some() || queue::head(tx, made_for.id)?.is_some();
    let nobody = AssetKey::disk(AssetId(env.derive_id("nobody")));
    Ok(found.unwrap_or(if is_taken { nobody } else { made_for }))
}
