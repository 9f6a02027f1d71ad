//! A transaction's steps, each of which is at most one round trip.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_postgres::Row;

use super::{Failed, Link, away};
use crate::{
    ledger::{
        changes::Changes,
        connection::{Access, Connection, Fault},
        postgres::{
            signals,
            statements::{self, When},
        },
        restore_check::ORIGIN,
        row::{self, Found, Guess, Lookup},
    },
    model::{FORMAT, Format, Signal, Time},
};

/// How long a writer goes on taking turns after it has lost a race. While several are busy, any
/// two of their transactions meet on the last pages of an index.
const TURNS_FOR: Duration = Duration::from_secs(1);
/// A connection that has been idle for longer may have been closed, which must not be found out
/// with a commit.
const SURELY_OPEN_FOR: Duration = Duration::from_millis(100);

impl Link {
    fn takes_turns(&self) -> bool {
        (self.lost_race_at.get()).is_some_and(|it| it.elapsed() < TURNS_FOR)
    }
}

/// Writers share a lock on the empty table `turns`, and one that has lost a race takes it
/// alone. `LOCK` comes before the snapshot, so it then sees all that it waited for.
impl Connection for Link {
    fn begin(&self) -> Result<(), Fault> {
        self.start(match self.access {
            Access::Read => "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
            Access::Lease => "BEGIN ISOLATION LEVEL SERIALIZABLE",
            Access::Write if self.takes_turns() => {
                "BEGIN ISOLATION LEVEL SERIALIZABLE; LOCK TABLE turns IN EXCLUSIVE MODE"
            }
            // Waiting for a row nearly always ends in a conflict, or in a deadlock.
            Access::Write => {
                "BEGIN ISOLATION LEVEL SERIALIZABLE; LOCK TABLE turns IN ROW SHARE MODE; SET LOCAL lock_timeout = 50"
            }
        })
    }

    fn begin_again(&self) -> Result<(), Fault> {
        self.lost_race_at.set(Some(Instant::now()));
        self.begin()
    }

    fn is_remote(&self) -> bool {
        self.format.get() == Some(FORMAT)
    }

    fn is_in_format_1(&self) -> bool {
        self.format.get() == Some(1)
    }

    fn commit(&self, signals: &[Signal]) -> Result<(), Fault> {
        self.write_and_commit(&Changes::default(), signals)
    }

    fn write(&self, changes: &Changes) -> Result<(), Fault> {
        Ok(self
            .send(&statements::write(changes, &[], When::Always))
            .map(drop)?)
    }

    fn write_and_commit(&self, changes: &Changes, signals: &[Signal]) -> Result<(), Fault> {
        // What may be sent twice must not commit.
        if self.opening.get().is_some() {
            self.send(&[])?;
        }
        let payloads = signals::encode(self.dialler.sender, signals);
        let statements = statements::write(changes, &payloads, When::Always);
        Ok(self.round_trip(None, &statements, true).map(drop)?)
    }

    fn holds_up_others(&self) -> bool {
        self.takes_turns() && self.answered_at.get().elapsed() < SURELY_OPEN_FOR
    }

    /// However late this arrives, it cannot commit after a later transaction of this member's has:
    /// the member's count of commits is among the guesses.
    fn commit_if(
        &self,
        guesses: &[Guess],
        changes: &Changes,
        signals: &[Signal],
    ) -> Result<bool, Fault> {
        // The commit goes out before we have seen the format.
        let format = row::Row::of(Format::KEY, &Format { version: FORMAT });
        let format = Guess {
            lookup: Lookup::of::<Format>(Format::KEY.into()),
            rows: Vec::from_iter(format.ok().map(Arc::new)),
        };
        let payloads = signals::encode(self.dialler.sender, signals);
        let mut statements = vec![statements::check(&Vec::from_iter(
            guesses.iter().chain([&format]),
        ))];
        statements.extend(statements::write(changes, &payloads, When::GuessedRight));
        let opening = self.opening.take();
        let answers = self.round_trip(opening, &statements, true)?;
        match answers.iter().flatten().next().map(texts) {
            Some(["true", ..]) => Ok(true),
            Some(["false", ..]) => {
                self.opening.set(opening);
                Ok(false)
            }
            _ => Err(Fault::new(
                "the database does not say whether it has committed",
            )),
        }
    }

    fn rollback(&self) -> Result<(), Fault> {
        match self.opening.take() {
            Some(_never_sent) => Ok(()),
            None => Ok(self.batch("ROLLBACK")?),
        }
    }

    fn find_all(&self, lookups: &[&Lookup]) -> Result<Vec<Vec<Found>>, Fault> {
        let mut found = vec![Vec::new(); lookups.len()];
        if lookups.is_empty() {
            return Ok(found);
        }
        let answers = self.send(&[statements::read(lookups)]);
        for row in answers.map_err(Failed::batched)?.iter().flatten() {
            let place = row.try_get::<_, i32>("place").ok();
            let own = place.and_then(|it| found.get_mut(usize::try_from(it).ok()?));
            let own =
                own.ok_or_else(|| Fault::new("the database gave a row that nobody asked for"))?;
            own.push(Found::new(texts(row)));
        }
        found
            .iter_mut()
            .for_each(|rows| rows.sort_by(|a, b| a.at.cmp(&b.at)));
        Ok(found)
    }

    /// A restore writes the row in a transaction of its own, and mostly into another table or
    /// server. A restart or a standby keeps all three.
    fn place(&self) -> Result<Option<String>, Fault> {
        let may_ask = "SELECT has_function_privilege('pg_control_system()', 'EXECUTE')::text";
        let server = match self.text(may_ask)?.as_str() {
            "true" => "(SELECT system_identifier FROM pg_control_system())",
            _ => "0",
        };
        let sql = format!(
            "SELECT concat_ws('/', {server}, tableoid, xmin) FROM formats WHERE key = '{ORIGIN}'"
        );
        let rows = self.rows(&sql, &[])?;
        Ok(rows.first().and_then(|row| row.try_get(0).ok()))
    }

    fn clock(&self) -> Result<Time, Fault> {
        let sql = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint::text";
        let micros = self.text(sql)?.parse();
        Ok(Time(micros.map_err(|_| {
            away("the database's clock is before 1970")
        })?))
    }

    fn execute(&self, sql: &str, parameters: &[Option<&str>]) -> Result<(), Fault> {
        Ok(self.rows(sql, parameters).map(drop)?)
    }

    fn query(
        &self,
        sql: &str,
        parameters: &[&str],
        visit: &mut dyn FnMut([&str; 3]),
    ) -> Result<(), Fault> {
        let values: Vec<_> = parameters.iter().copied().map(Some).collect();
        self.rows(sql, &values)?.iter().map(texts).for_each(visit);
        Ok(())
    }
}

/// The first three columns, as far as they are text.
fn texts(row: &Row) -> [&str; 3] {
    [0, 1, 2].map(|column| row.try_get(column).unwrap_or_default())
}
