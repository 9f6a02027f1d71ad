//! Pruning settled history. Records enter the settlement index only when nothing depends on them.

use std::time::Duration;

use crate::model::{
    Alias, BY_SETTLEMENT, Claim, KeyPart, Operation, Range, Read, Record, Result, Time, Update,
    Write,
};

const BATCH: usize = 200;

/// Prunes a bounded number of records, and says whether more are due.
pub fn prune(tx: &mut impl Write, now: Time, retention: Duration) -> Result<bool> {
    let cutoff = now - retention;
    // Aliases go first, so that none outlives its operation.
    Ok(aliases(tx, now, cutoff)?
        || (table::<Operation>(tx, cutoff)?
            | table::<Update>(tx, cutoff)?
            | table::<Claim>(tx, cutoff)?))
}

/// An alias lasts for the retention after its operation was delivered, but not for the life of
/// a disk, which a script may ask for again every minute.
fn aliases(tx: &mut impl Write, now: Time, cutoff: Time) -> Result<bool> {
    let due = due::<Alias>(tx, cutoff)?;
    let more = due.len() == BATCH;
    for alias in due {
        let at = match tx.get::<Operation>(&alias.joined.key())? {
            Some(joined) if !joined.is_delivered() => now,
            Some(joined) if joined.touched_at >= cutoff => joined.touched_at,
            Some(_) | None => {
                tx.delete::<Alias>(&alias.key())?;
                continue;
            }
        };
        tx.put(&Alias { at, ..alias })?;
    }
    Ok(more)
}

fn table<R: Record>(tx: &mut impl Write, cutoff: Time) -> Result<bool> {
    let due = due::<R>(tx, cutoff)?;
    for record in &due {
        tx.delete::<R>(&record.key())?;
    }
    Ok(due.len() == BATCH)
}

fn due<R: Record>(tx: &impl Read, cutoff: Time) -> Result<Vec<R>> {
    let cutoff = cutoff.key();
    let oldest = tx.scan::<R>(Range::of(BY_SETTLEMENT, "").limit(BATCH))?;
    let due = oldest.into_iter().filter(|(settled, _)| *settled < cutoff);
    Ok(due.map(|(_, record)| record).collect())
}
