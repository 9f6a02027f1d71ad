//! One blocking connection. Every wait is bounded, so a cut link is an error and not a hang.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use futures_util::future::{OptionFuture, join_all, join3};
use tokio::{
    runtime::{Builder, Runtime},
    sync::mpsc,
    time::timeout,
};
use tokio_postgres::{Client, Error, Notification, Row, SimpleQueryMessage, error::SqlState};

use super::{
    OpenError,
    dial::Dialler,
    signals,
    statements::{self, Statement, When},
};
use crate::{
    ledger::{
        changes::Changes,
        connection::{Access, Connection, Fault, FaultKind},
        restore_check::ORIGIN,
        row::{self, Found, Guess, Lookup},
    },
    model::{FORMAT, Format, Signal, Text, Time},
};

/// A statement names the tables that its batch uses, and the limits of its scans.
const MAX_STATEMENTS: usize = 256;

/// The advisory lock of whoever changes the schema or the format.
pub const SCHEMA_LOCK: &str = "hashtext('diskward')";
/// For one statement of such a change, which may index a whole table.
const LONG_PATIENCE: Duration = Duration::from_hours(1);
const MIGRATION_POLL: Duration = Duration::from_millis(50);
/// How long a writer goes on taking turns after it has lost a race. While several are busy, any
/// two of their transactions meet on the last pages of an index.
const TURNS_FOR: Duration = Duration::from_secs(1);
/// A connection that has been idle for longer may have been closed, which must not be found out
/// with a commit.
const SURELY_OPEN_FOR: Duration = Duration::from_millis(100);
const COMMIT: &str = "SET LOCAL lock_timeout = 0; COMMIT";

pub struct Link {
    dialler: Arc<Dialler>,
    access: Access,
    patience: Duration,
    /// As the last transaction found it.
    format: Cell<Option<u32>>,
    /// What begins the transaction, until it goes out with the first statements.
    opening: Cell<Option<&'static str>>,
    lost_race_at: Cell<Option<Instant>>,
    answered_at: Cell<Instant>,
    /// Absent once it has timed out, since nobody knows what state it is in.
    session: RefCell<Option<Session>>,
    /// Its own, so that the calling thread drives the socket, and a busy engine cannot
    /// hold up a lease. Absent only while it is dropped.
    runtime: Option<Runtime>,
}

struct Session {
    client: Client,
    statements: HashMap<String, tokio_postgres::Statement>,
    /// The connection ends when this is dropped.
    _notifications: mpsc::UnboundedReceiver<Notification>,
}

impl Session {
    async fn prepare(
        &mut self,
        statement: &Statement<'_>,
    ) -> Result<tokio_postgres::Statement, Error> {
        if let Some(prepared) = self.statements.get(&statement.sql) {
            return Ok(prepared.clone());
        }
        if self.statements.len() >= MAX_STATEMENTS {
            self.statements.clear();
        }
        let prepared = self
            .client
            .prepare_typed(&statement.sql, &statement.types())
            .await?;
        self.statements
            .insert(statement.sql.clone(), prepared.clone());
        Ok(prepared)
    }
}

struct Failed(OpenError, FaultKind);

impl Failed {
    /// For a statement of many jobs. Unless it is an outage, the cause may be one job's.
    fn batched(self) -> Self {
        match self {
            Self(why @ OpenError::Unusable(_), _) => Self(why, FaultKind::Batched),
            outage => outage,
        }
    }
}

impl Link {
    pub fn open(dialler: Arc<Dialler>, access: Access) -> Result<Self, OpenError> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| away(format!("cannot connect: {error}")))?;
        let link = Self {
            // A renewal that hangs must leave time for another.
            patience: match access {
                Access::Lease => dialler.lease / 2,
                Access::Read | Access::Write => dialler.patience(),
            },
            dialler,
            access,
            format: Cell::new(None),
            opening: Cell::new(None),
            lost_race_at: Cell::new(None),
            answered_at: Cell::new(Instant::now()),
            session: RefCell::new(None),
            runtime: Some(runtime),
        };
        link.dial().map(|()| link)
    }

    fn dial(&self) -> Result<(), OpenError> {
        let (client, _notifications) =
            self.runtime()?.block_on(self.dialler.dial(self.patience))?;
        self.session.replace(Some(Session {
            client,
            statements: HashMap::new(),
            _notifications,
        }));
        Ok(())
    }

    fn runtime(&self) -> Result<&Runtime, OpenError> {
        let runtime = self.runtime.as_ref();
        runtime.ok_or_else(|| away("the connection is closed"))
    }

    fn wait<T>(
        &self,
        request: impl AsyncFnOnce(&mut Session) -> Result<T, Error>,
    ) -> Result<T, Failed> {
        let silent = || Failed(self.dialler.silent(self.patience), FaultKind::Other);
        let mut session = self.session.take().ok_or_else(silent)?;
        let runtime = self
            .runtime()
            .map_err(|error| Failed(error, FaultKind::Other))?;
        let answer =
            runtime.block_on(async { timeout(self.patience, request(&mut session)).await });
        let answer = answer.map_err(|_| silent())?;
        self.session.replace(Some(session));
        self.answered_at.set(Instant::now());
        answer.map_err(|error| self.failed(&error))
    }

    fn failed(&self, error: &Error) -> Failed {
        let races = [
            SqlState::T_R_SERIALIZATION_FAILURE,
            SqlState::T_R_DEADLOCK_DETECTED,
            SqlState::LOCK_NOT_AVAILABLE,
        ];
        let kind = match error.code().is_some_and(|code| races.contains(code)) {
            true => FaultKind::Conflict,
            false => FaultKind::Other,
        };
        Failed(self.dialler.explain(error), kind)
    }

    fn batch(&self, sql: &str) -> Result<(), Failed> {
        self.wait(async |session| session.client.batch_execute(sql).await)
    }

    fn rows(&self, sql: &str, values: &[Option<&str>]) -> Result<Vec<Row>, Failed> {
        let mut answers = self.send(&[Statement::new(sql, values)])?;
        Ok(answers.pop().unwrap_or_default())
    }

    /// The server may have restarted since the last transaction, so the first try of each may fail.
    fn send(&self, statements: &[Statement<'_>]) -> Result<Vec<Vec<Row>>, Failed> {
        let (opening, asked) = (self.opening.take(), Instant::now());
        match self.round_trip(opening, statements, false) {
            Err(Failed(_, FaultKind::Other)) if opening.is_some() => {
                let other = |error| Failed(error, FaultKind::Other);
                if asked.elapsed() >= self.patience {
                    return Err(other(self.dialler.silent(self.patience)));
                }
                self.dial().map_err(other)?;
                // The statements may be those of a layout that the ledger no longer has.
                (self.round_trip(opening, statements, false)).inspect_err(|_| self.format.set(None))
            }
            answers => answers,
        }
    }

    /// Sends everything before it waits for any answer. After a failed statement the server
    /// runs no other, and takes a commit for a rollback.
    fn round_trip(
        &self,
        opening: Option<&str>,
        statements: &[Statement<'_>],
        commits: bool,
    ) -> Result<Vec<Vec<Row>>, Failed> {
        let opening = opening.map(|it| with_format(&format!("{it};")));
        let (opened, answers, committed) = self.wait(async |session| {
            let mut prepared = Vec::new();
            for statement in statements {
                prepared.push((session.prepare(statement).await?, statement.values()));
            }
            let client = &session.client;
            Ok(join3(
                OptionFuture::from(opening.as_ref().map(|it| client.simple_query(it))),
                join_all(prepared.iter().map(|(it, values)| client.query(it, values))),
                OptionFuture::from(commits.then(|| client.batch_execute(COMMIT))),
            )
            .await)
        })?;
        if let Some(opened) = opened {
            let format = self.format_in(&opened.map_err(|it| self.failed(&it))?)?;
            if self.format.replace(format) == Some(FORMAT) && format != Some(FORMAT) {
                let why = away("the ledger has gone back to an earlier format");
                return Err(Failed(why, FaultKind::Conflict));
            }
        }
        let answers = answers.into_iter().collect::<Result<_, _>>();
        let answers = answers.map_err(|error| match commits && error.code().is_some() {
            true => self.failed(&error).batched(),
            false => self.failed(&error),
        })?;
        committed.transpose().map_err(|it| self.failed(&it))?;
        Ok(answers)
    }

    /// Begins a transaction. It reads the format in its own snapshot, so it cannot use the
    /// wrong layout. Only if that may be an old one does it wait to be told.
    fn start(&self, opening: &'static str) -> Result<(), Fault> {
        if self.access == Access::Write {
            self.wait_out_migration()?;
        }
        self.opening.set(Some(opening));
        match self.format.get() {
            Some(FORMAT) => Ok(()),
            _ => Ok(self.send(&[]).map(drop)?),
        }
    }

    fn takes_turns(&self) -> bool {
        (self.lost_race_at.get()).is_some_and(|it| it.elapsed() < TURNS_FOR)
    }

    fn format_in(&self, answer: &[SimpleQueryMessage]) -> Result<Option<u32>, Failed> {
        let body = answer.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0),
            _ => None,
        });
        let location = &self.dialler.location;
        let why = match body.map(serde_json::from_str).transpose() {
            Ok(Some(Format { version })) if version > FORMAT => format!(
                "the ledger in {location} has format {version}, from a newer diskward; this one reads up to format {FORMAT}, so upgrade it"
            ),
            Ok(format) => return Ok(format.map(|it| it.version)),
            Err(error) => format!("the format of the ledger in {location} is damaged: {error}"),
        };
        Err(Failed(
            OpenError::Unusable(Text::new(why)),
            FaultKind::Other,
        ))
    }

    /// Runs some statements, and reads the ledger's format in the same round trip.
    pub fn format_after(&self, statements: &str) -> Result<Option<u32>, OpenError> {
        let sql = with_format(statements);
        let answer = self.wait(async |session| session.client.simple_query(&sql).await);
        answer
            .and_then(|it| self.format_in(&it))
            .map_err(|failed| failed.0)
    }

    /// Says why a write cannot begin, where waiting for its turn would only time out.
    fn wait_out_migration(&self) -> Result<(), Fault> {
        let (asked, is_over) = (
            Instant::now(),
            format!("SELECT pg_try_advisory_xact_lock_shared({SCHEMA_LOCK})::text"),
        );
        // Any failure is left for the transaction to meet.
        while self.format.get() != Some(FORMAT)
            && self.value(&is_over).is_ok_and(|it| it == "false")
        {
            if asked.elapsed() >= self.patience / 2 {
                return Err(Fault::new(format!(
                    "a member is migrating it to format {FORMAT}, and changes wait until that is done"
                )));
            }
            thread::sleep(MIGRATION_POLL);
        }
        Ok(())
    }

    /// Begins a change of the schema or the format. It is not serializable, since each statement
    /// must see what the last holder of a lock did.
    pub fn begin_long(&mut self) -> Result<(), OpenError> {
        self.patience = LONG_PATIENCE;
        self.set_up(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0;
             SET LOCAL idle_in_transaction_session_timeout = '1min'",
        )
    }

    /// Runs statements that open the ledger.
    pub fn set_up(&self, sql: &str) -> Result<(), OpenError> {
        self.batch(sql).map_err(|failed| failed.0)
    }

    /// The one text that a query selects.
    pub fn value(&self, sql: &str) -> Result<String, OpenError> {
        self.text(sql).map_err(|failed| failed.0)
    }

    fn text(&self, sql: &str) -> Result<String, Failed> {
        let rows = self.rows(sql, &[])?;
        let value = rows.first().and_then(|row| row.try_get(0).ok());
        value.ok_or_else(|| {
            Failed(
                away(format!("the database has no answer to {sql}")),
                FaultKind::Other,
            )
        })
    }
}

fn with_format(statements: &str) -> String {
    format!(
        "{statements} SELECT body FROM formats WHERE key = '{}'",
        Format::KEY
    )
}

/// The first three columns, as far as they are text.
fn texts(row: &Row) -> [&str; 3] {
    [0, 1, 2].map(|column| row.try_get(column).unwrap_or_default())
}

fn away(why: impl AsRef<str>) -> OpenError {
    OpenError::Away(Text::new(why))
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

impl Drop for Link {
    /// A runtime that is simply dropped blocks, which an async caller may not.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl From<Failed> for Fault {
    fn from(Failed(error, kind): Failed) -> Self {
        Self {
            kind,
            ..error.into()
        }
    }
}
