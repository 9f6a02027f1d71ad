//! One blocking connection. Every wait is bounded, so a cut link is an error and not a hang.

mod transactions;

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

use super::{OpenError, dial::Dialler, statements::Statement};
use crate::{
    ledger::connection::{Access, Fault, FaultKind},
    model::{FORMAT, Format, Text},
};

/// A statement names the tables that its batch uses, and the limits of its scans.
const MAX_STATEMENTS: usize = 256;

/// The advisory lock of whoever changes the schema or the format.
pub const SCHEMA_LOCK: &str = "hashtext('diskward')";
/// For one statement of such a change, which may index a whole table.
const LONG_PATIENCE: Duration = Duration::from_hours(1);
const MIGRATION_POLL: Duration = Duration::from_millis(50);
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

fn away(why: impl AsRef<str>) -> OpenError {
    OpenError::Away(Text::new(why))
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
