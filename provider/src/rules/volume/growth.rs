//! When a disk with `auto_expand` grows.
//!
//! Each size of a disk is grown from once. The decision is a record on the disk, which every member
//! and every later run sees, and which names the operation that is to carry it out.

use crate::{
    model::{
        Asset, AutoExpand, Caller, Growth, Operation, OperationId, Publication, Read, Result, Size,
        Space, Write,
    },
    rules::core::{Env, queue},
};

/// After a failure, it waits this many times the plugin's `retry_max`.
const PAUSE: u32 = 5;
/// Drivers round a volume's size up, and some do not say so.
const ROUNDING_BYTES: u64 = 64 << 20;

pub enum Need {
    Nothing,
    /// What was last found still holds.
    NoNews,
    /// The engine submits this expansion. Doing so again is harmless.
    Expansion(Growth),
    AtCap(String),
    CannotGrow(String),
}

/// Whether [`decide`] could come to anything but [`Need::Nothing`].
pub fn is_at_stake(policy: &AutoExpand, disk: &Asset, space: &Space) -> bool {
    // An expansion by hand since then is an answer to the cap.
    let has_grown_to_cap = (disk.growth.as_ref()).is_some_and(|it| {
        disk.asked_size.or(disk.size) == Some(it.to) && disk.size >= Some(policy.up_to)
    });
    policy.is_crossed(space) || has_grown_to_cap
}

/// `before` is the disk as it was read before `space` was measured.
pub fn decide(
    tx: &mut impl Write,
    env: &Env<'_>,
    (disk, before): (&Asset, &Asset),
    here: &Publication,
    space: Option<&Space>,
) -> Result<Need> {
    let is_written = here.targets.values().any(|it| !it.read_only) && disk.reservation.is_none();
    let policy = env.catalog.auto_expand(&disk.site, &disk.spec);
    let (Some(policy), Some(size), true) = (policy, disk.size, is_written) else {
        return Ok(Need::Nothing);
    };
    let state = |it: &Asset| (it.size, it.changed_at, it.node_expansion_due);
    let is_growing = (queue::of(tx, disk.at.id)?.iter()).any(|it| it.work.is_expand());
    let Some(space) = space.filter(|_| state(disk) == state(before) && !is_growing) else {
        return Ok(Need::NoNews);
    };
    if !is_at_stake(&policy, disk, space) {
        return Ok(Need::Nothing);
    }
    let is_behind = disk.node_expansion_due || here.must_grow;
    if size >= policy.up_to && !(is_behind && policy.is_crossed(space)) {
        let cap = policy.up_to;
        return Ok(Need::AtCap(format!(
            "it has reached the cap of its auto_expand, {cap}, and grows no further; raise up_to, or expand it by hand"
        )));
    }
    let is_full = format!("it is over {}% full", policy.at_percent);
    if space.total > (size.bytes() / 4 * 5).saturating_add(ROUNDING_BYTES) {
        return Ok(Need::CannotGrow(format!(
            "{is_full}, but those figures are of a larger file system than its own {size}, so growing it would not help; make room in the storage behind it"
        )));
    }
    let last = disk
        .growth
        .as_deref()
        .filter(|it| it.to <= policy.up_to.max(size));
    let to = match last {
        Some(last) if size < last.to || is_behind => match operation_of(tx, last)? {
            None if size < last.to => return Ok(Need::Expansion(last.clone())),
            Some(ended) if !has_rested(env, disk, &ended) => {
                let why = ended
                    .failure()
                    .unwrap_or("its file system did not follow".into());
                return Ok(Need::CannotGrow(format!(
                    "{is_full}, and its expansion to {} is tried again later: {why}",
                    last.to
                )));
            }
            Some(_) | None => size.max(last.to),
        },
        Some(last) if space.total <= last.capacity => {
            return Ok(Need::CannotGrow(format!(
                "{is_full}, and its volume has grown to {size}, but its file system has not; unpublish it and publish it again, which may grow that too"
            )));
        }
        _ if is_behind => size,
        Some(_) | None => policy.size_after(size),
    };
    begin(tx, env, disk, to, space).map(Need::Expansion)
}

fn operation_of(tx: &impl Read, growth: &Growth) -> Result<Option<Operation>> {
    tx.get(&Caller::Operator.key(growth.operation.clone()).key())
}

fn has_rested(env: &Env<'_>, disk: &Asset, operation: &Operation) -> bool {
    let pause = env.policy(&disk.site).retry_max.saturating_mul(PAUSE);
    // A time in the future was stored before the clock was set back.
    (operation.ended_at).is_some_and(|at| at > env.now || env.now >= at + pause)
}

fn begin(
    tx: &mut impl Write,
    env: &Env<'_>,
    disk: &Asset,
    to: Size,
    space: &Space,
) -> Result<Growth> {
    let growth = Growth {
        operation: OperationId::generated(env.derive_id("growth")),
        to,
        capacity: space.total,
    };
    tx.put(&Asset {
        growth: Some(growth.clone().into()),
        ..disk.clone()
    })?;
    Ok(growth)
}
