//! The ledger's format, and keeping what an older member could not read out of it.

use super::lookup;
use crate::model::{FORMAT, Format, KEY, Member, MemberName, Read, Reason, Result, refuse};

/// The format that the ledger is in. Only a cluster's can be older than this program's.
pub fn current(tx: &impl Read) -> Result<u32> {
    Ok(tx
        .get::<Format>(Format::KEY)?
        .map_or(FORMAT, |it| it.version))
}

/// The members that cannot read this format, and so keep the ledger from rising to it.
pub fn older_than(tx: &impl Read, format: u32) -> Result<Vec<MemberName>> {
    let members = tx.all::<Member>(KEY, "")?.into_iter();
    let older = members.filter(|it| it.holds_back(format));
    Ok(older.map(|it| it.name).collect())
}

/// Refuses what needs format 2, if some member could not read it.
pub fn check(tx: &impl Read, what: Option<&str>) -> Result<()> {
    let (Some(kind), needed) = (what, 2) else {
        return Ok(());
    };
    if current(tx)? >= needed {
        return Ok(());
    }
    let older = older_than(tx, needed)?;
    if older.is_empty() {
        refuse!(
            Reason::Busy,
            "{kind} needs ledger format {needed}, and the ledger is about to be migrated to it; try again shortly"
        );
    }
    refuse!(
        Reason::Unsupported,
        "{kind} needs ledger format {needed}, which these members cannot read: {}; upgrade them, or use `diskward cluster remove` for any that is gone",
        lookup::listed(older)
    )
}
