//! Pruning old history. Records enter the index by age only when nothing depends on them.

use crate::model::{
    Alias, BY_AGE, Claim, Event, KEY, KeyPart, Operation, Range, Read, Record, Result, Time,
    Update, Write,
};

const BATCH: usize = 200;

/// Prunes a bounded number of the records ended before `cutoff`, and says whether more are due.
pub fn prune(tx: &mut impl Write, now: Time, cutoff: Time) -> Result<bool> {
    // Aliases go first, so that none outlives its operation.
    Ok(aliases(tx, now, cutoff)?
        || (table::<Operation>(tx, cutoff)?
            | table::<Update>(tx, cutoff)?
            | table::<Claim>(tx, cutoff)?
            | events(tx, cutoff)?))
}

/// An alias lasts for the retention after its operation was delivered, but not for the life of
/// a disk, which a script may ask for again every minute.
fn aliases(tx: &mut impl Write, now: Time, cutoff: Time) -> Result<bool> {
    let due = due::<Alias>(tx, cutoff)?;
    let more = due.len() == BATCH;
    for (key, alias) in due {
        let Ok(alias) = alias else {
            tx.delete::<Alias>(&key)?;
            continue;
        };
        let at = match tx.get::<Operation>(&alias.joined.key()) {
            Ok(Some(joined)) if !joined.is_delivered() => now,
            Ok(Some(joined)) if joined.touched_at >= cutoff => joined.touched_at,
            // A damaged operation may not have been delivered.
            Err(_) => now,
            Ok(Some(_) | None) => {
                tx.delete::<Alias>(&key)?;
                continue;
            }
        };
        tx.put(&Alias { at, ..alias })?;
    }
    Ok(more)
}

/// An event's key starts with its date.
fn events(tx: &mut impl Write, cutoff: Time) -> Result<bool> {
    let (mut due, cutoff) = (
        tx.scan_each::<Event>(Range::of(KEY, "").limit(BATCH))?,
        cutoff.key(),
    );
    due.retain(|(key, _)| *key < cutoff);
    due.iter()
        .try_for_each(|(key, _)| tx.delete::<Event>(key))?;
    Ok(due.len() == BATCH)
}

fn table<R: Record>(tx: &mut impl Write, cutoff: Time) -> Result<bool> {
    let due = due::<R>(tx, cutoff)?;
    for (key, _) in &due {
        tx.delete::<R>(key)?;
    }
    Ok(due.len() == BATCH)
}

/// The index has each one's date and key, so a damaged record is pruned like any other.
fn due<R: Record>(tx: &impl Read, cutoff: Time) -> Result<Vec<(String, Result<R>)>> {
    let cutoff = cutoff.key();
    let oldest = tx.scan_each::<R>(Range::of(BY_AGE, "").limit(BATCH))?;
    let due = oldest.into_iter().filter(|(age, _)| *age < cutoff);
    let keyed = |(age, record): (String, _)| Some((age.split_once('/')?.1.into(), record));
    Ok(due.filter_map(keyed).collect())
}
