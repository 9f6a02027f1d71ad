//! Making connections, each with the settings that the promises rest on.

use std::{error::Error as _, fs, future::poll_fn, io, time::Duration};

use tokio::{sync::mpsc, time::timeout};
use tokio_postgres::{AsyncMessage, Client, Notification, config::TargetSessionAttrs};
use uuid::Uuid;

use super::{OpenError, tls::Tls};
use crate::{config::Database, model::Text};

/// However short the lease, a statement may take this long.
const LEAST_PATIENCE: Duration = Duration::from_secs(3);

pub struct Dialler {
    database: Database,
    pub location: String,
    pub lease: Duration,
    /// Tells this process's notifications from its peers'.
    pub sender: Uuid,
}

impl Dialler {
    pub fn new(database: &Database, lease: Duration) -> Self {
        Self {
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
    pub async fn dial(
        &self,
        patience: Duration,
    ) -> Result<(Client, mpsc::UnboundedReceiver<Notification>), OpenError> {
        let mut config = self.database.connection.clone();
        if let Some(password) = self.password()? {
            config.password(password);
        }
        if config.get_application_name().is_none() {
            config.application_name("diskward");
        }
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        if config.get_connect_timeout().is_none() {
            // A dead host must leave time for the next one in the URL.
            let hosts = u32::try_from(config.get_hosts().len()).unwrap_or(u32::MAX);
            config.connect_timeout(patience / hosts.max(1));
        }
        let tls = Tls::new(&self.database.trust).map_err(|why| self.unusable(&why))?;
        let dial = async {
            let (client, mut connection) = config.connect(tls).await?;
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
            client.batch_execute(&self.settings()).await?;
            Ok((client, notifications))
        };
        match timeout(patience, dial).await {
            Ok(dialled) => dialled.map_err(|error| self.explain(&error)),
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
             SELECT set_config('synchronous_commit', 'on', false)
                 WHERE current_setting('synchronous_commit') <> 'remote_apply'"
        )
    }

    fn password(&self) -> Result<Option<String>, OpenError> {
        let Some(file) = &self.database.password_file else {
            let in_url = self.database.connection.get_password().is_some();
            return Ok(std::env::var("PGPASSWORD").ok().filter(|_| !in_url));
        };
        match fs::read_to_string(file) {
            Ok(text) => Ok(Some(text.trim_end_matches(['\r', '\n']).to_owned())),
            Err(error) => Err(self.unusable(&format!("password_file {}: {error}", file.display()))),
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
