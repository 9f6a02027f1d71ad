//! Making connections, each with the settings that the promises rest on.

use std::{
    env,
    error::Error as _,
    fs,
    future::poll_fn,
    io,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{sync::mpsc, time::timeout};
use tokio_postgres::{
    AsyncMessage, Client, Config, Notification,
    config::{Host, TargetSessionAttrs},
};
use uuid::Uuid;

use super::{OpenError, hosts, passfile, tls::Tls};
use crate::{
    config::{Database, file::Document},
    model::Text,
    support::sync::lock,
};

/// However short the lease, a statement may take this long.
const LEAST_PATIENCE: Duration = Duration::from_secs(3);
/// The longest that one host is tried before the next is tried too.
const HEAD_START: Duration = Duration::from_millis(250);

type Dialled = (Client, mpsc::UnboundedReceiver<Notification>);

pub struct Dialler {
    /// The host and port that last took writes, which are tried first.
    primary: Mutex<Option<(Vec<Host>, Vec<u16>)>>,
    database: Database,
    pub location: String,
    pub lease: Duration,
    /// Tells this process's notifications from its peers'.
    pub sender: Uuid,
}

impl Dialler {
    pub fn new(database: &Database, lease: Duration) -> Self {
        Self {
            primary: Mutex::default(),
            location: database.to_string(),
            database: database.clone(),
            lease,
            sender: Uuid::new_v4(),
        }
    }

    /// How long the database may take to answer before the link counts as cut.
    pub fn patience(&self) -> Duration {
        self.lease.max(LEAST_PATIENCE)
    }

    /// Files are read each time, so that a new password or certificate needs no restart.
    pub async fn dial(&self, patience: Duration) -> Result<Dialled, OpenError> {
        let mut config = self.database.connection.clone();
        if let Some(password) = self.password()? {
            config.password(password);
        }
        if config.get_application_name().is_none() {
            config.application_name("diskward");
        }
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        let tls = Tls::new(&self.database.trust).map_err(|why| self.unusable(&why))?;
        let settings: Arc<str> = self.settings().into();

        let name = |host: &Config| (host.get_hosts().to_vec(), host.get_ports().to_vec());
        let (mut each, primary) = (hosts::split(&config), lock(&self.primary).clone());
        if config.get_password().is_none() {
            let passwords = self.passfile()?;
            for host in &mut each {
                if let Some(password) = passfile::find(&passwords, host) {
                    host.password(password);
                }
            }
        }
        each.sort_by_key(|host| Some(name(host)) != primary);
        let count = u32::try_from(each.len()).unwrap_or(u32::MAX);
        let head_start = HEAD_START.min(patience / count.saturating_add(1));
        let attempts = each.into_iter().map(move |host| {
            let (tls, settings, name) = (tls.clone(), settings.clone(), name(&host));
            async move {
                let addresses = hosts::resolve(host).await.into_iter();
                let attempts = addresses.map(move |it| connect(it, tls.clone(), settings.clone()));
                Ok((name, hosts::race(attempts, head_start).await?))
            }
        });
        match timeout(patience, hosts::race(attempts, head_start)).await {
            Ok(Ok((name, dialled))) => {
                *lock(&self.primary) = Some(name);
                Ok(dialled)
            }
            Ok(Err(errors)) => {
                // A host that refuses us says more than one that is down.
                let errors = errors.iter().map(|error| self.explain(error));
                let worst = errors.max_by_key(|it| matches!(it, OpenError::Unusable(_)));
                Err(worst.unwrap_or_else(|| self.silent(patience)))
            }
            Err(_) => Err(self.silent(patience)),
        }
    }

    /// The server ends a frozen member's session, and so frees its locks, within half a lease,
    /// whether it stopped between statements or while it read a result. Scans are ruled out
    /// because that of a small table would conflict with every write to it.
    fn settings(&self) -> String {
        let (frozen, patience) = ((self.lease / 2).as_millis(), self.patience().as_millis());
        format!(
            "SET idle_in_transaction_session_timeout = {frozen}; SET tcp_user_timeout = {frozen};
             SET statement_timeout = {patience}; SET client_min_messages = error;
             SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;
             SET plan_cache_mode = force_generic_plan;
             SELECT set_config('synchronous_commit', 'on', false)
                 WHERE current_setting('synchronous_commit') <> 'remote_apply'"
        )
    }

    fn password(&self) -> Result<Option<String>, OpenError> {
        let Some(file) = &self.database.password_file else {
            let in_url = self.database.connection.get_password().is_some();
            return Ok(env::var("PGPASSWORD").ok().filter(|_| !in_url));
        };
        match fs::read_to_string(file) {
            Ok(text) => Ok(Some(text.trim_end_matches(['\r', '\n']).to_owned())),
            Err(error) => Err(self.unusable(&format!("password_file {}: {error}", file.display()))),
        }
    }

    /// Empty if none is named and the user has no `~/.pgpass`.
    fn passfile(&self) -> Result<String, OpenError> {
        let read = |file: &Path| Document::read(file).map(|it| it.text().to_owned());
        let named = self.database.passfile.clone();
        match named.or_else(|| Some(env::var_os("PGPASSFILE")?.into())) {
            Some(file) => read(&file).map_err(|why| self.unusable(&format!("passfile {why}"))),
            None => Ok(env::home_dir()
                .and_then(|home| read(&home.join(".pgpass")).ok())
                .unwrap_or_default()),
        }
    }

    pub fn silent(&self, patience: Duration) -> OpenError {
        let location = &self.location;
        OpenError::Away(Text::new(format!(
            "{location} has not answered in {patience:?}; check the server and the network"
        )))
    }

    /// Tells an outage from what only an operator can put right.
    pub fn explain(&self, error: &tokio_postgres::Error) -> OpenError {
        let why = match (error.as_db_error(), error.source()) {
            (Some(said), _) => said.message().to_owned(),
            (None, Some(cause)) => format!("{error}: {cause}"),
            (None, None) => error.to_string(),
        };
        let io = error.source().and_then(|it| it.downcast_ref::<io::Error>());
        let is_outage = match (error.code(), io) {
            // Connection, transaction, resource, lock and shutdown errors.
            (Some(code), _) => ["08", "25", "40", "53", "55", "57", "58"]
                .iter()
                .any(|class| code.code().starts_with(class)),
            // A certificate that was refused is invalid data.
            (None, Some(io)) => io.kind() != io::ErrorKind::InvalidData,
            (None, None) => error.is_closed(),
        };
        if !is_outage {
            return self.unusable(&why);
        }
        OpenError::Away(Text::new(format!("{}: {why}", self.location)))
    }

    fn unusable(&self, why: &str) -> OpenError {
        OpenError::Unusable(Text::new(format!(
            "cannot use {}: {why}; check [cluster], and the role's password and rights",
            self.location
        )))
    }
}

async fn connect(
    config: Config,
    tls: Tls,
    settings: Arc<str>,
) -> Result<Dialled, Vec<tokio_postgres::Error>> {
    let (client, mut connection) = config.connect(tls).await.map_err(|error| vec![error])?;
    let (notify, notifications) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let pump = async {
            while let Some(Ok(message)) = poll_fn(|cx| connection.poll_message(cx)).await {
                if let AsyncMessage::Notification(notification) = message {
                    let _ = notify.send(notification);
                }
            }
        };
        // On a cut link, a connection with a request outstanding would never end.
        tokio::select! { () = pump => {}, () = notify.closed() => {} }
    });
    let set = client.batch_execute(&settings).await;
    set.map_err(|error| vec![error])?;
    Ok((client, notifications))
}
