//! Pruning settled history. Records enter the settlement index only when nothing depends on them.

use std::time::Duration;

use crate::model::{
    Alias, BY_SETTLEMENT, Claim, Operation, Range, Record, Result, Time, Update, Write,
};

/// Prunes a bounded number of records, and says whether more are due.
pub fn prune(tx: &mut impl Write, now: Time, retention: Duration) -> Result<bool> {
    let cutoff = (now - retention).key();
    Ok(table::<Operation>(tx, &cutoff)?
        | table::<Alias>(tx, &cutoff)?
        | table::<Update>(tx, &cutoff)?
        | table::<Claim>(tx, &cutoff)?)
}

fn table<R: Record>(tx: &mut impl Write, cutoff: &str) -> Result<bool> {
    let range = Range::of(BY_SETTLEMENT, "").limit(200);
    let mut due = tx.scan::<R>(range)?;
    due.retain(|(settled, _)| settled.as_str() < cutoff);
    for (_, record) in &due {
        tx.delete::<R>(&record.key())?;
    }
    Ok(due.len() == range.limit)
}
