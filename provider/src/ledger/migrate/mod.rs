//! Taking a ledger from format 1 to format 2, in either store.
//!
//! [`extend`] adds what format 2 has to the schema, and a release that knows only format 1 does
//! not notice. [`rewrite`] then changes the rows. A cluster may wait between the two for as long
//! as it has such a member, and is used through [`mixed`] meanwhile.

mod lost_fields;
pub(super) mod mixed;
mod rows;

use std::{
    fmt::Write as _,
    time::{Duration, Instant},
};

use super::{
    SCHEMA,
    connection::{Connection, Fault},
    sql::{self, Verb},
};
use crate::model::FORMAT;

/// Is told how a migration goes, and ends it by failing.
pub type Progress<'a> = &'a dyn Fn(&str) -> Result<(), Fault>;

/// The tables whose rows differ between the formats, in the order of their migration. Mesos's
/// rows come before the assets that they look up by name.
const TABLES: [&str; 9] = [
    "mesos",
    "assets",
    "claims",
    "findings",
    "intents",
    "publications",
    "operations",
    "aliases",
    "members",
];

const PAGE: usize = 200;
const REPORT_EVERY: Duration = Duration::from_secs(2);

/// The statements that add whatever a ledger of format 1 lacks of the schema.
pub(super) fn extend() -> String {
    let lacking = SCHEMA
        .replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS")
        .replace("UNIQUE INDEX", "UNIQUE INDEX IF NOT EXISTS");
    format!(
        "ALTER TABLE assets ADD COLUMN name TEXT; ALTER TABLE assets ADD COLUMN purge TEXT; {lacking}"
    )
}

/// Upgrades every row, a page at a time, in the caller's transaction. A damaged row stays as it is.
/// `is_mixed` says whether the ledger has been [prepared](mixed::prepare) for two releases.
pub(super) fn rewrite(
    db: &dyn Connection,
    is_mixed: bool,
    progress: Progress<'_>,
) -> Result<(), Fault> {
    let report = |done: &str| progress(&format!("migrating the ledger to format {FORMAT}: {done}"));
    report("counting its records")?;
    let mut total = 0;
    for table in TABLES {
        let count = sql::spell(table, &[], Verb::Count);
        db.query(&count, &[], &mut |[it, ..]| {
            total += it.parse().unwrap_or(0)
        })?;
    }
    let (mut done, mut reported) = (0, Instant::now());
    for table in TABLES {
        let mut after = String::new();
        while let Some((last, count)) = rewrite_page(db, table, is_mixed, &after)? {
            (after, done) = (last, done + count);
            if reported.elapsed() >= REPORT_EVERY {
                report(&format!("{done} of {total} records"))?;
                reported = Instant::now();
            }
        }
    }
    report(&format!("{done} of {total} records"))
}

/// Returns the page's last key and its number of records, or `None` at the end of the table.
fn rewrite_page(
    db: &dyn Connection,
    table: &str,
    is_mixed: bool,
    after: &str,
) -> Result<Option<(String, usize)>, Fault> {
    let body = if is_mixed { mixed::BODIES } else { "body" };
    let select =
        format!("SELECT key, {body} FROM {table} WHERE key > $1 ORDER BY key LIMIT {PAGE}");
    let mut page = select_all(db, &select, &[after])?;
    let Some(last) = page.last().map(|(key, _)| key.clone()) else {
        return Ok(None);
    };
    let is_asset = table == "assets";
    // An asset's new key may lie further on.
    page.retain(|(key, _)| !is_asset || key.contains('/'));
    let mut changes = Vec::new();
    for (key, stored) in &page {
        let (body, kept) = mixed::split(stored, is_mixed);
        let upgraded = mixed::read(db, table, body, kept)?;
        let id = upgraded.as_ref().filter(|_| is_asset).and_then(rows::id);
        let upgraded = upgraded.as_ref().map(ToString::to_string);
        if is_asset || upgraded.is_some() {
            // Only a member's row can change meanwhile, since marking one takes no turn.
            let expected = (table == "members").then(|| body.to_owned());
            changes.push([Some(key.clone()), id.map(str::to_owned), upgraded, expected]);
        }
    }
    if !changes.is_empty() {
        let values: Vec<_> = changes.iter().flatten().map(Option::as_deref).collect();
        db.execute(&update(table, changes.len()), &values)?;
    }
    Ok(Some((last, page.len())))
}

/// Takes four values for each row: its key, its id, its new body, and the body that it must have.
fn update(table: &str, rows: usize) -> String {
    let mut values = String::new();
    for n in (0..rows).map(|row| row * 4) {
        let comma = if n == 0 { "" } else { ", " };
        let _ = write!(
            values,
            "{comma}(${}, ${}, ${}, ${})",
            n + 1,
            n + 2,
            n + 3,
            n + 4
        );
    }
    let keys = match table {
        "assets" => "name = key, key = COALESCE(page.column2, key),",
        _ => "",
    };
    format!(
        "UPDATE {table} SET {keys} body = COALESCE(page.column3, body) FROM (VALUES {values}) AS page \
         WHERE key = page.column1 AND (page.column4 IS NULL OR body = page.column4)"
    )
}

fn select_all(
    db: &dyn Connection,
    sql: &str,
    parameters: &[&str],
) -> Result<Vec<(String, String)>, Fault> {
    let mut rows = Vec::new();
    let mut keep = |[key, body, _]: [&str; 3]| rows.push((key.to_owned(), body.to_owned()));
    db.query(sql, parameters, &mut keep)?;
    Ok(rows)
}
