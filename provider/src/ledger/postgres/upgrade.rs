//! Bringing a database's schema, and later its rows, to this release's format.

use super::{
    OpenError,
    link::{Link, SCHEMA_LOCK},
};
use crate::{
    ledger::{
        SCHEMA, Tx,
        connection::{Connection, Fault},
        migrate::{self, Progress, mixed},
    },
    model::{FORMAT, Format, KEY, Member, Read, Result, Write},
};

/// `None` for a database with no ledger.
pub fn format(link: &Link) -> Result<Option<u32>, OpenError> {
    match exists(link, "formats")? {
        true => link.format_after(""),
        false => Ok(None),
    }
}

fn exists(link: &Link, relation: &str) -> Result<bool, OpenError> {
    let sql = format!("SELECT (to_regclass('{relation}') IS NOT NULL)::text");
    Ok(link.value(&sql)? == "true")
}

/// Gives the database the schema that this release needs, whatever format its rows are in.
pub fn prepare(mut link: Link) -> Result<(), OpenError> {
    let lacking = |link: &Link| {
        Ok::<_, OpenError>(match format(link)? {
            None => Some(SCHEMA.to_owned()),
            Some(1) if !exists(link, mixed::ID_INDEX)? => Some(mixed::prepare()),
            Some(_) => None,
        })
    };
    if lacking(&link)?.is_none() {
        return Ok(());
    }
    link.begin_long()?;
    link.set_up(&format!("SELECT pg_advisory_xact_lock({SCHEMA_LOCK})"))?;
    link.set_up("CREATE TABLE IF NOT EXISTS turns (); LOCK TABLE turns IN EXCLUSIVE MODE")?;
    if let Some(sql) = lacking(&link)? {
        // Waiting out a dump would hold up the other members, so the start tries again instead.
        link.set_up("SET LOCAL lock_timeout = '2s'")?;
        let bytewise = sql.replace(" TEXT", " TEXT COLLATE \"C\"");
        link.set_up(&bytewise.replace(" WITHOUT ROWID", ""))?;
    }
    if format(&link)?.is_none() {
        Tx::new(&link).put(&Format { version: FORMAT })?;
    }
    Ok(link.commit(&[])?)
}

/// Only rows change, so reads and leases go on. Other writers wait.
pub fn migrate(mut link: Link, progress: Progress<'_>) -> Result<()> {
    let may_begin = |link: &mut Link| {
        link.begin_long()?;
        let lock = format!("SELECT pg_try_advisory_xact_lock({SCHEMA_LOCK})::text");
        Ok::<_, OpenError>(
            link.value(&lock)? == "true"
                && link.format_after("LOCK TABLE turns IN EXCLUSIVE MODE;")? == Some(1),
        )
    };
    if !may_begin(&mut link).map_err(Fault::from)? {
        return Ok(());
    }
    // A join takes a turn too, so no older member can come in after this.
    let mut tx = Tx::new(&link);
    let members = tx.all::<Member>(KEY, "")?;
    if members.iter().any(|it| it.holds_back(FORMAT)) {
        return Ok(());
    }
    migrate::rewrite(&link, true, progress)?;
    tx.put(&Format { version: FORMAT })?;
    link.commit(&[])?;
    tracing::info!("the ledger is now in format {FORMAT}");
    // A plain drop would wait for any dump, and hold up every read. The index does no harm if it stays.
    let _ = link.set_up(&format!("DROP INDEX CONCURRENTLY {}", mixed::ID_INDEX));
    Ok(())
}
