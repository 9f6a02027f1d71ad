//! Running a rule: this is where it gets its time, its randomness and its view of the plugins.

use std::sync::{Arc, Mutex};

use uuid::Uuid;

use super::{Clock, Engine, Setup};
use crate::{
    ledger::Tx,
    model::{Facts, Intent, IntentId, PluginName, Result},
    plugin::{Permit, Plugin},
    rules::{self, Env, Host},
    support::sync::lock,
};

/// The right to make one call to one plugin.
pub struct CallPermit {
    pub plugin: Arc<Plugin>,
    pub _permit: Permit,
}

/// The process, as one transaction sees it.
pub struct Context {
    setup: Arc<Setup>,
    clock: Clock,
    nonce: Uuid,
    permit: Mutex<Option<CallPermit>>,
}

impl Context {
    pub(super) fn new(
        setup: Arc<Setup>,
        clock: &Clock,
        nonce: Uuid,
        permit: Option<CallPermit>,
    ) -> Self {
        Self {
            setup,
            clock: clock.clone(),
            nonce,
            permit: Mutex::new(permit),
        }
    }

    pub fn run<T>(&self, rule: impl FnOnce(&Env<'_>) -> T) -> T {
        rule(&Env {
            now: self.clock.now(),
            clock_steady_since: self.setup.joined.clock_steady_since,
            me: &self.setup.joined.me,
            catalog: &self.setup.config.catalog,
            host: self,
            nonce: self.nonce,
            jitter: crate::support::backoff::jitter(),
        })
    }

    /// The permit that the rule reserved.
    pub fn take_permit(&self) -> Option<CallPermit> {
        lock(&self.permit).take()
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
        self.setup.plugin(plugin)?.facts()
    }

    fn admit(&self, plugin: &PluginName) -> bool {
        let Some(plugin) = self.setup.plugin(plugin) else {
            return false;
        };
        let mut permit = lock(&self.permit);
        let is_for_plugin = |permit: &CallPermit| Arc::ptr_eq(&permit.plugin, plugin);
        if !permit.as_ref().is_some_and(is_for_plugin) {
            *permit = plugin.try_permit().map(|_permit| CallPermit {
                plugin: plugin.clone(),
                _permit,
            });
        }
        permit.is_some()
    }

    fn proposes_me(&self, intent: &Intent) -> bool {
        self.setup.proposes_me(&intent.site.plugin, intent.id)
    }
}

impl Engine {
    pub(super) fn context(&self, nonce: Uuid, permit: Option<CallPermit>) -> Arc<Context> {
        Arc::new(Context::new(self.setup(), &self.clock, nonce, permit))
    }

    /// Commits a rule that makes no call, unless this member has been fenced.
    pub async fn transact<T: Send + 'static>(
        &self,
        mut rule: impl FnMut(&mut Tx<'_>, &Env<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.guard.check()?;
        let fenced = self.context(Uuid::now_v7(), None).bind(move |tx, env| {
            rules::check_live(tx, env)?;
            rule(tx, env)
        });
        self.count_fenced(self.ledger.write(fenced).await)
    }

    /// Runs a rule and undoes it.
    pub(super) async fn rehearse<T: Send + 'static>(
        &self,
        rule: impl FnMut(&mut Tx<'_>, &Env<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let rule = self.context(Uuid::now_v7(), None).bind(rule);
        self.ledger.rehearse(rule).await
    }

    /// Runs a rule that only reads, beside the writer.
    pub(super) async fn consult<T: Send + 'static>(
        &self,
        rule: impl FnOnce(&Tx<'_>, &Env<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.context(Uuid::now_v7(), None);
        self.read(move |tx| context.run(|env| rule(tx, env))).await
    }

    /// Reads one consistent view of the ledger.
    pub async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.guard.check()?;
        self.ledger.read(query).await
    }
}

impl Setup {
    /// Whether the ring gives this member an intent that any member could do.
    pub fn proposes_me(&self, plugin: &PluginName, intent: IntentId) -> bool {
        self.config.cluster.is_none()
            || self.ring.proposes(plugin, intent) == Some(&self.joined.me.member)
    }

    /// Whether this member has the intent, or should have.
    pub fn concerns_me(&self, intent: &Intent) -> bool {
        let me = &self.joined.me;
        match &intent.pinned_to {
            Some(member) => *member == me.member,
            None => {
                intent.owner.as_ref() == Some(me)
                    || self.proposes_me(&intent.site.plugin, intent.id)
            }
        }
    }
}
