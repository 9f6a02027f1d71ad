//! One blocking connection. Every wait is bounded, so a cut link is an error and not a hang.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tokio::{
    runtime::{Builder, Runtime},
    sync::mpsc,
    time::timeout,
};
use tokio_postgres::{
    Client, Error, Notification, Row, SimpleQueryMessage, Statement,
    error::SqlState,
    types::{ToSql, Type},
};

use super::{OpenError, dial::Dialler, signals};
use crate::{
    ledger::{
        connection::{Access, Connection, Fault},
        restore_check::ORIGIN,
    },
    model::{FORMAT, Format, Signal, Text, Time},
};

/// Scans name their limits, which callers choose.
const MAX_STATEMENTS: usize = 128;

/// The advisory lock of whoever changes the schema or the format.
pub const SCHEMA_LOCK: &str = "hashtext('diskward')";
/// For one statement of such a change, which may index a whole table.
const LONG_PATIENCE: Duration = Duration::from_hours(1);
const MIGRATION_POLL: Duration = Duration::from_millis(50);

pub struct Link {
    dialler: Arc<Dialler>,
    access: Access,
    patience: Duration,
    /// As the last transaction found it.
    format: Cell<Option<u32>>,
    /// Absent once it has timed out, since nobody knows what state it is in.
    session: RefCell<Option<Session>>,
    /// Its own, so that the calling thread drives the socket, and a busy engine cannot
    /// hold up a lease. Absent only while it is dropped.
    runtime: Option<Runtime>,
}

struct Session {
    client: Client,
    statements: HashMap<String, Statement>,
    /// The connection ends when this is dropped.
    _notifications: mpsc::UnboundedReceiver<Notification>,
}

/// How a request failed, and whether that was only a lost race.
struct Failed(OpenError, bool);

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
        let silent = || Failed(self.dialler.silent(self.patience), false);
        let mut session = self.session.take().ok_or_else(silent)?;
        let runtime = self.runtime().map_err(|error| Failed(error, false))?;
        let answer =
            runtime.block_on(async { timeout(self.patience, request(&mut session)).await });
        let answer = answer.map_err(|_| silent())?;
        self.session.replace(Some(session));
        answer.map_err(|error| {
            let races = [
                SqlState::T_R_SERIALIZATION_FAILURE,
                SqlState::T_R_DEADLOCK_DETECTED,
                SqlState::LOCK_NOT_AVAILABLE,
            ];
            let is_conflict = error.code().is_some_and(|code| races.contains(code));
            Failed(self.dialler.explain(&error), is_conflict)
        })
    }

    fn batch(&self, sql: &str) -> Result<(), Failed> {
        self.wait(async |session| session.client.batch_execute(sql).await)
    }

    fn rows(&self, sql: &str, values: &[Option<&str>]) -> Result<Vec<Row>, Failed> {
        self.wait(async |session| {
            let (client, statements) = (&session.client, &mut session.statements);
            let statement = match statements.get(sql) {
                Some(statement) => statement.clone(),
                None => {
                    if statements.len() >= MAX_STATEMENTS {
                        statements.clear();
                    }
                    let types = vec![Type::TEXT; values.len()];
                    let statement = client.prepare_typed(sql, &types).await?;
                    statements.insert(sql.to_owned(), statement.clone());
                    statement
                }
            };
            let values: Vec<_> = values.iter().map(|it| it as &(dyn ToSql + Sync)).collect();
            client.query(&statement, &values).await
        })
    }

    /// Begins a transaction. It reads the format in its own snapshot, so it cannot use the
    /// wrong layout. The server may have restarted since the connection was last used.
    fn start(&self, sql: &str) -> Result<(), Fault> {
        let (asked, sql) = (Instant::now(), format!("{sql};"));
        if self.access == Access::Write {
            self.wait_out_migration()?;
        }
        let format = match self.ask_format(&sql) {
            Ok(format) => format,
            Err(_) if asked.elapsed() >= self.patience => {
                return Err(self.dialler.silent(self.patience).into());
            }
            Err(_) => {
                self.dial()?;
                self.ask_format(&sql)?
            }
        };
        self.format.set(format);
        Ok(())
    }

    /// Runs some statements, and reads the ledger's format in the same round trip.
    fn ask_format(&self, before: &str) -> Result<Option<u32>, Failed> {
        let sql = format!(
            "{before} SELECT body FROM formats WHERE key = '{}'",
            Format::KEY
        );
        let answer = self.wait(async |session| session.client.simple_query(&sql).await)?;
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
        Err(Failed(OpenError::Unusable(Text::new(why)), false))
    }

    pub fn format_after(&self, statements: &str) -> Result<Option<u32>, OpenError> {
        self.ask_format(statements).map_err(|failed| failed.0)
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
        let rows = self.rows(sql, &[]).map_err(|failed| failed.0)?;
        let value = rows.first().and_then(|row| row.try_get(0).ok());
        value.ok_or_else(|| away(format!("the database has no answer to {sql}")))
    }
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
            // Waiting for a row nearly always ends in a conflict, or in a deadlock.
            Access::Write => {
                "BEGIN ISOLATION LEVEL SERIALIZABLE; LOCK TABLE turns IN ROW SHARE MODE; SET LOCAL lock_timeout = 50"
            }
        })
    }

    fn begin_again(&self) -> Result<(), Fault> {
        match self.access {
            Access::Read | Access::Lease => self.begin(),
            Access::Write => {
                self.start("BEGIN ISOLATION LEVEL SERIALIZABLE; LOCK TABLE turns IN EXCLUSIVE MODE")
            }
        }
    }

    fn is_in_format_1(&self) -> bool {
        self.format.get() == Some(1)
    }

    fn commit(&self, signals: &[Signal]) -> Result<(), Fault> {
        for payload in signals::encode(self.dialler.sender, signals) {
            let values = [Some(signals::CHANNEL), Some(&payload)];
            self.rows("SELECT pg_notify($1, $2)", &values)?;
        }
        Ok(self.batch("SET LOCAL lock_timeout = 0; COMMIT")?)
    }

    fn rollback(&self) -> Result<(), Fault> {
        Ok(self.batch("ROLLBACK")?)
    }

    /// A restore writes the row in a transaction of its own, and mostly into another table or
    /// server. A restart or a standby keeps all three.
    fn place(&self) -> Result<Option<String>, Fault> {
        let may_ask = "SELECT has_function_privilege('pg_control_system()', 'EXECUTE')::text";
        let server = match self.value(may_ask)?.as_str() {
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
        let micros = self.value(sql)?.parse();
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
        visit: &mut dyn FnMut(&str, &str),
    ) -> Result<(), Fault> {
        let values: Vec<_> = parameters.iter().copied().map(Some).collect();
        for row in self.rows(sql, &values)? {
            let text = |column: usize| row.try_get(column).map_err(|it| self.dialler.explain(&it));
            visit(text(0)?, text(1)?);
        }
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
    fn from(Failed(error, is_conflict): Failed) -> Self {
        Self {
            is_conflict,
            ..error.into()
        }
    }
}
