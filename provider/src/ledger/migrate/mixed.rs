//! Using a PostgreSQL ledger that is still in format 1, beside members that know no other.
//!
//! Rows are upgraded as they are read, and downgraded as they are written. Each write also goes
//! to the column `kept`, which those members never touch, so what they drop can be put back.

use serde_json::Value;

use super::{TABLES, lost_fields, rows, select_all};
use crate::{
    ledger::{
        changes::Changes,
        connection::{Connection, Fault},
        row::{Found, Lookup},
        sql::{self, Verb},
    },
    model::KEY,
};

/// An asset's id, in a table that is keyed by name. A cast to `json` would fail on `\u0000`.
const ID: &str = r#"substring(body from '"at":\{[^}]*"id":"([^"]*)"')"#;
/// The index on [`ID`]. It is needed only between [`prepare`] and the migration.
pub const ID_INDEX: &str = "assets_format_1_id";
/// A row's body, a line break, and what was kept if that differs. JSON has no raw line break.
pub(super) const BODIES: &str = "body || chr(10) || COALESCE(NULLIF(kept, body), '')";

/// The statements that this module needs to have run. The slow one comes before those that
/// lock readers out.
pub fn prepare() -> String {
    let kept = TABLES.map(|table| format!("ALTER TABLE {table} ADD COLUMN kept TEXT;"));
    let (extend, kept) = (super::extend(), kept.concat());
    format!("CREATE INDEX {ID_INDEX} ON assets (({ID})); {extend} {kept}")
}

pub fn differs(table: &str) -> bool {
    TABLES.contains(&table)
}

pub(super) fn split(stored: &str, has_kept: bool) -> (&str, &str) {
    let both = stored.rsplit_once('\n').filter(|_| has_kept);
    both.unwrap_or((stored, ""))
}

/// The row in format 2. `None` if the body will do as it is, or is damaged.
pub(super) fn read(
    db: &dyn Connection,
    table: &str,
    body: &str,
    kept: &str,
) -> Result<Option<Value>, Fault> {
    let Ok(mut row) = serde_json::from_str::<Value>(body) else {
        return Ok(None);
    };
    if let Ok(kept) = serde_json::from_str(kept) {
        lost_fields::restore(table, &mut row, &kept);
    }
    let id_of_disk = |name: &str| {
        let asset = stored(db, "assets", "key", &format!("disk/{name}"))?;
        Ok(rows::id(&asset).map(str::to_owned))
    };
    let changed = rows::upgrade(table, &mut row, &id_of_disk)?;
    Ok((changed || !kept.is_empty() || table == "assets").then_some(row))
}

/// Null for a row that is absent or damaged.
fn stored(db: &dyn Connection, table: &str, column: &str, value: &str) -> Result<Value, Fault> {
    let sql = format!("SELECT key, body FROM {table} WHERE {column} = $1");
    let row = select_all(db, &sql, &[value])?.pop();
    let row = row.and_then(|(_, body)| serde_json::from_str(&body).ok());
    Ok(row.unwrap_or_default())
}

/// What format 1 has in place of one of format 2's columns.
fn column<'a>(table: &str, name: &'a str) -> &'a str {
    match (table, name) {
        ("assets", KEY) => ID,
        ("assets", "name") => "key",
        _ => name,
    }
}

/// The rows have no keys, which only changes that are held back would need.
pub fn find(db: &dyn Connection, lookup: &Lookup) -> Result<Vec<Found>, Fault> {
    let table = lookup.table();
    let sql = match lookup {
        Lookup::Key(..) => sql::get(table, column(table, KEY), BODIES),
        Lookup::Span(it) => sql::scan(table, column(table, it.index), BODIES, it.limit),
    };
    let upgrade = |(at, stored): (String, String)| {
        let (body, kept) = split(&stored, true);
        let upgraded = read(db, table, body, kept)?.map(|it| it.to_string());
        Ok(Found::new([&at, upgraded.as_deref().unwrap_or(body), ""]))
    };
    let rows = select_all(db, &sql, &sql::of(lookup).1)?;
    rows.into_iter().map(upgrade).collect()
}

pub fn write(db: &dyn Connection, changes: &Changes) -> Result<(), Fault> {
    changes.one_by_one(|table, verb, parameters| match differs(table.name) {
        true => execute(db, table.name, table.indexes, verb, parameters),
        false => db.execute(&sql::text(table.name, table.indexes, verb), parameters),
    })
}

fn execute(
    db: &dyn Connection,
    table: &str,
    indexes: &[&str],
    verb: Verb,
    parameters: &[Option<&str>],
) -> Result<(), Fault> {
    let by_key = column(table, KEY);
    let (key, body, values) = match (verb, parameters) {
        (Verb::Put, [Some(key), Some(body), values @ ..]) => (*key, *body, values),
        (Verb::Rewrite, [Some(body), Some(key)]) => (*key, *body, &[][..]),
        _ => {
            return db.execute(
                &format!("DELETE FROM {table} WHERE {by_key} = $1"),
                parameters,
            );
        }
    };
    let mut row = serde_json::from_str(body).map_err(|error| Fault::new(error.to_string()))?;
    let earlier = stored(db, table, by_key, key)?;
    let is_new = earlier.is_null();
    let name_of = |id: &str| {
        let asset = stored(db, "assets", ID, id)?;
        Ok(asset["at"]["name"].as_str().map(str::to_owned))
    };
    rows::downgrade(table, &mut row, earlier, &name_of)?;
    let body = row.to_string();
    match (table, values) {
        // Not an upsert, which would replace another asset of the same name.
        ("assets", [name, ..]) if is_new => {
            let insert = "INSERT INTO assets (key, body) VALUES ($1, $2)";
            db.execute(insert, &[*name, Some(&body)])?;
        }
        ("assets", _) => {}
        _ if verb == Verb::Put => {
            let parameters = [&[Some(key), Some(&body)], values].concat();
            db.execute(&sql::spell(table, indexes, verb), &parameters)?;
        }
        _ => {}
    }
    let keep = format!("UPDATE {table} SET body = $1, kept = $1 WHERE {by_key} = $2");
    db.execute(&keep, &[Some(&body), Some(key)])
}
