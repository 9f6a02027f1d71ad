//! Running a rule: this is where it gets its time, its randomness and its view of the plugins.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use uuid::Uuid;

use super::{Clock, Engine, Setup};
use crate::{
    config::Config,
    ledger::{Ledger, Tx},
    model::{Facts, Intent, MemberName, PluginName, Result},
    plugin::{Permit, Plugin},
    rules::{self, Env, Host, members::Joined},
    sync::lock,
};

/// Room for one call to one plugin.
pub struct Room {
    pub plugin: Arc<Plugin>,
    pub _permit: Permit,
}

/// The process, as one transaction sees it.
pub struct Context {
    setup: Arc<Setup>,
    clock: Clock,
    nonce: Uuid,
    room: Mutex<Option<Room>>,
}

impl Context {
    fn run<T>(&self, rule: impl FnOnce(&Env<'_>) -> T) -> T {
        rule(&Env {
            now: self.clock.now(),
            clock_steady_since: self.setup.joined.clock_steady_since,
            me: &self.setup.joined.me,
            catalog: &self.setup.config.catalog,
            host: self,
            nonce: self.nonce,
            jitter: tokio_retry::strategy::jitter(Duration::from_secs(1)).as_secs_f64(),
        })
    }

    /// The room that the rule reserved.
    pub fn take_room(&self) -> Option<Room> {
        lock(&self.room).take()
    }

    /// Makes a ledger transaction of a rule.
    pub fn bind<T, F>(
        self: &Arc<Self>,
        mut rule: F,
    ) -> impl FnMut(&mut Tx<'_>) -> Result<T> + Send + use<T, F>
    where
        F: FnMut(&mut Tx<'_>, &Env<'_>) -> Result<T> + Send,
    {
        let context = self.clone();
        move |tx| context.run(|env| rule(tx, env))
    }
}

impl Host for Context {
    fn facts(&self, plugin: &PluginName) -> Option<Arc<Facts>> {
        self.setup.plugins.get(plugin)?.plugin.facts()
    }

    fn admit(&self, plugin: &PluginName) -> bool {
        let Some(plugin) = self.setup.plugins.get(plugin).map(|hosted| &hosted.plugin) else {
            return false;
        };
        let mut room = lock(&self.room);
        if !room
            .as_ref()
            .is_some_and(|room| Arc::ptr_eq(&room.plugin, plugin))
        {
            *room = plugin.try_permit().map(|permit| Room {
                plugin: plugin.clone(),
                _permit: permit,
            });
        }
        room.is_some()
    }

    fn proposes_me(&self, _: &Intent) -> bool {
        true
    }
}

impl Engine {
    pub(super) fn context(&self, nonce: Uuid, room: Option<Room>) -> Arc<Context> {
        Arc::new(Context {
            setup: self.setup(),
            clock: self.clock,
            nonce,
            room: Mutex::new(room),
        })
    }

    /// Commits a rule that makes no call.
    pub async fn transact<T: Send + 'static>(
        &self,
        rule: impl FnMut(&mut Tx<'_>, &Env<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.ledger
            .write(self.context(Uuid::now_v7(), None).bind(rule))
            .await
    }

    /// Reads one consistent view of the ledger.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.ledger.read(query).await
    }
}

/// Starts this process's incarnation. After a reboot, no path is on record as
/// published by the time that anybody can ask for one.
pub async fn join(
    ledger: &Ledger,
    clock: Clock,
    name: MemberName,
    config: Arc<Config>,
) -> Result<Joined> {
    let boot = clock.boot()?;
    let join = move |tx: &mut Tx<'_>| {
        let joined = rules::members::join(tx, &name, &boot, clock.now())?;
        if joined.rebooted {
            let setup = Arc::new(Setup {
                joined: joined.clone(),
                config: config.clone(),
                plugins: Default::default(),
            });
            let context = Context {
                setup,
                clock,
                nonce: Uuid::now_v7(),
                room: Mutex::default(),
            };
            context.run(|env| rules::members::remount(tx, env))?;
        }
        Ok(joined)
    };
    let joined = ledger.write(join).await?;
    if joined.rebooted {
        tracing::info!("the machine has rebooted; every held disk will be published again");
    }
    Ok(joined)
}
