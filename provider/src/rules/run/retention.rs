//! Pruning old history. Records enter the index by age only when nothing depends on them.
//!
//! A record's date does not prove its age, since a start may have had the wrong date. So the
//! ledger counts the time that its sidecars have watched pass, and notes the date now and then.
//! What is dated before a note is pruned once the count has gone on for the retention.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{
    Alias, BY_AGE, Claim, Event, FORMAT, Format, KEY, KeyPart, Operation, Range, Read, Record,
    Result, Time, Update, Write,
};

const BATCH: usize = 200;
/// About how many notes span the retention.
const NOTES: u32 = 32;
const SHORTEST_ROUND: Duration = Duration::from_millis(100);
pub const LONGEST_ROUND: Duration = Duration::from_hours(1);

/// It lies beside the [`Format`], and has its field, so that it reads as one.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Calendar {
    version: u32,
    passed: Duration,
    /// Oldest first.
    notes: Vec<Note>,
}

/// Every record that is dated before `date` was there when the count was `at`.
#[derive(Clone, Serialize, Deserialize)]
struct Note {
    at: Duration,
    date: Time,
}

impl Record for Calendar {
    const TABLE: &'static str = Format::TABLE;

    fn key(&self) -> String {
        Self::KEY.to_owned()
    }
}

impl Calendar {
    const KEY: &str = "calendar";

    /// As a process must see it that dates records from `now` on. A damaged one starts again.
    fn at(tx: &impl Read, now: Time) -> Self {
        let mut calendar: Self = tx.get(Self::KEY).ok().flatten().unwrap_or_default();
        calendar.version = FORMAT;
        for note in &mut calendar.notes {
            note.date = note.date.min(now);
        }
        calendar
    }
}

/// What one process has seen pass since its last round, which left the count at `from`.
#[derive(Clone, Copy, Debug)]
pub struct Watched {
    pub from: Duration,
    pub span: Duration,
}

pub struct Age {
    pub passed: Duration,
    /// Whatever ended before this date has surely been kept for the retention.
    pub cutoff: Option<Time>,
}

/// The longest pause between one process's rounds.
pub fn round(retention: Duration) -> Duration {
    (retention / 10).clamp(SHORTEST_ROUND, LONGEST_ROUND)
}

/// For a process that joins, and will date records from `now` on.
pub fn note_date(tx: &mut impl Write, now: Time) -> Result<()> {
    let mut calendar = Calendar::at(tx, now);
    if calendar.notes.is_empty() {
        let at = calendar.passed;
        calendar.notes.push(Note { at, date: now });
    }
    tx.put(&calendar)
}

/// Starts a round. A process's first only reads the count.
pub fn count_time(
    tx: &mut impl Write,
    now: Time,
    watched: Option<Watched>,
    retention: Duration,
) -> Result<Age> {
    let (mut calendar, round) = (Calendar::at(tx, now), round(retention));
    if let Some(Watched { from, span }) = watched {
        // Members watch the same time pass, so their spans overlap and are not added up.
        let mine = from.min(calendar.passed).saturating_add(span.min(round));
        calendar.passed = calendar.passed.max(mine);
    }
    let Calendar { passed, notes, .. } = &mut calendar;
    let (passed, age) = (*passed, |note: &Note| passed.saturating_sub(note.at));
    if notes
        .last()
        .is_none_or(|last| age(last) >= retention / NOTES)
    {
        let at = passed;
        notes.push(Note { at, date: now });
    }
    // The count may have lagged by a round, and a member whose clock is behind takes
    // another to correct the note.
    let ripe = retention.saturating_add(round * 2);
    let newest_ripe = notes.iter().rposition(|note| age(note) >= ripe);
    notes.drain(..newest_ripe.unwrap_or(0));
    let cutoff = newest_ripe.and(notes.first()).map(|note| note.date);
    if watched.is_some() {
        tx.put(&calendar)?;
    }
    Ok(Age { passed, cutoff })
}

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
