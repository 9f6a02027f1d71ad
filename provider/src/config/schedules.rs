//! The `[schedules.NAME]` tables.

use std::{collections::BTreeSet, time::Duration};

use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::TimeZone;

use super::{Error, Table, Value};
use crate::model::{Hooks, Schedule, Selection, Time, Timing, check_labels};

pub(super) const KEYS: &[&str] = &[
    "every",
    "cron",
    "time_zone",
    "keep",
    "disks",
    "labels",
    "before",
    "after",
    "timeout",
];
const MAX_KEEP: usize = 10_000;
const DEFAULT_TIMEOUT: Duration = Duration::from_mins(5);

pub(super) fn read(value: &Value<'_>) -> Result<Schedule, Error> {
    let table = value.table(KEYS)?;
    let keep = table.get("keep", |it| it.count(MAX_KEEP))?;
    Ok(Schedule {
        timing: timing(&table)?,
        keep: keep.ok_or_else(|| {
            table.error(
                "keep",
                "say how many snapshots of each disk to keep, as in keep = 7",
            )
        })?,
        selection: selection(&table)?,
        hooks: hooks(&table, value)?,
    })
}

fn timing(table: &Table<'_>) -> Result<Timing, Error> {
    let zone = table.get("time_zone", time_zone)?;
    match (
        table.get("every", Value::duration)?,
        table.get("cron", cron)?,
        zone,
    ) {
        (Some(_), Some(_), _) => Err(table.error("cron", "give every or cron, not both")),
        (None, None, _) => Err(table.error(
            "every",
            "say when, as in every = \"24h\" or cron = \"30 2 * * *\"",
        )),
        (Some(_), None, Some(_)) => Err(table.error(
            "time_zone",
            "it means nothing to every; remove it, or use cron",
        )),
        (Some(period), None, None) => Ok(Timing::Every(period)),
        (None, Some(cron), zone) => {
            // As for cron itself.
            let timing = Timing::Cron(cron.into(), zone.unwrap_or_else(TimeZone::system));
            match timing.next_after(Time::default()) {
                Some(_) => Ok(timing),
                None => Err(table.error("cron", "there is no such day")),
            }
        }
    }
}

fn cron(value: &Value<'_>) -> Result<croner::Cron, Error> {
    // A sixth field is the second to some, and the year to others.
    let parser = CronParser::builder()
        .seconds(Seconds::Disallowed)
        .year(Year::Disallowed)
        .sloppy_ranges(true);
    parser.build().parse(&value.word()?).map_err(|why| {
        value.error(format!(
            "{why}; give minute, hour, day, month and weekday, as in \"30 2 * * *\""
        ))
    })
}

fn time_zone(value: &Value<'_>) -> Result<TimeZone, Error> {
    let name = value.word()?;
    TimeZone::get(&name).map_err(|_| {
        value.error(format!("this machine knows no zone {name:?}; give one like \"Europe/Berlin\" or \"UTC\", and check that tzdata is installed"))
    })
}

fn selection(table: &Table<'_>) -> Result<Selection, Error> {
    let names = |it: &Value<'_>| {
        it.items()
            .iter()
            .map(Value::parse)
            .collect::<Result<BTreeSet<_>, _>>()
    };
    match (table.get("disks", names)?, table.get("labels", Value::map)?) {
        (Some(_), Some(_)) => Err(table.error("labels", "give disks or labels, not both")),
        (Some(names), None) if !names.is_empty() => Ok(Selection::Disks(names)),
        (None, Some(labels)) if !labels.is_empty() => {
            check_labels(&labels).map_err(|why| table.error("labels", why))?;
            Ok(Selection::Labels(labels))
        }
        _ => Err(table.error(
            "disks",
            "say which disks, as in disks = [\"db\"] or labels = { backup = \"yes\" }",
        )),
    }
}

fn hooks(table: &Table<'_>, whole: &Value<'_>) -> Result<Option<Hooks>, Error> {
    let (before, after) = (
        table.get_or_default("before", command)?,
        table.get_or_default("after", command)?,
    );
    let timeout = table.get("timeout", Value::duration)?;
    match (before.is_empty() && after.is_empty(), timeout) {
        (true, Some(_)) => Err(table.error(
            "timeout",
            "it is for before and after; remove it, or give one of them",
        )),
        (true, None) => Ok(None),
        (false, _) => Ok(Some(Hooks {
            before,
            after,
            dir: whole.resolve(".")?,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        })),
    }
}

/// A list is a program and its arguments, and a string is a line for the shell.
fn command(value: &Value<'_>) -> Result<Vec<String>, Error> {
    match value.is_list() {
        true => value.strings(),
        false => Ok(vec!["/bin/sh".into(), "-c".into(), value.word()?]),
    }
}
