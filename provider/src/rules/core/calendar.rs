//! How much time has really passed.
//!
//! A record's date does not prove its age, since a start may have had the wrong date. So the
//! ledger counts the time that its sidecars have watched pass, and notes the date now and then.
//! What is dated before a note is pruned once the count has gone on for the retention.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::env::Env;
use crate::model::{FORMAT, Format, Moment, Read, Record, Result, Time, Write};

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

pub fn moment(tx: &impl Read, env: &Env<'_>) -> Moment {
    Moment {
        at: env.now,
        watched: Calendar::at(tx, env.now).passed,
    }
}

/// When `span` will surely have passed since `start`: by the date, as far as the clock has been
/// steady, or else by the count, which may have lagged by a round.
pub fn end_of(tx: &impl Read, env: &Env<'_>, start: Moment, span: Duration) -> Time {
    let by_date = env.at_the_latest(start.at) + span;
    if by_date <= env.now {
        return by_date;
    }
    let needed = start
        .watched
        .saturating_add(span)
        .saturating_add(LONGEST_ROUND);
    let by_count = env.now + needed.saturating_sub(moment(tx, env).watched);
    by_date.min(by_count.max(start.at + span))
}
