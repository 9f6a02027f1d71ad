//! What a rule knows beyond the ledger.

use std::sync::Arc;

use uuid::Uuid;

use crate::model::{Catalog, Facts, Incarnation, Intent, PluginName, Policy, Site, Time};

pub struct Env<'a> {
    pub now: Time,
    /// See [`crate::model::Member::clock_steady_since`].
    pub clock_steady_since: Time,
    pub me: &'a Incarnation,
    pub catalog: &'a Catalog,
    pub host: &'a dyn Host,
    /// Never seen before. New ids are derived from it; a new intent's id is this.
    pub nonce: Uuid,
    /// Uniform in `0..1`.
    pub jitter: f64,
}

/// What the process that runs the rules can do just now.
pub trait Host {
    /// What the plugin says of itself, if it is up.
    fn facts(&self, plugin: &PluginName) -> Option<Arc<Facts>>;

    /// Reserves a permit for one call, if one is free.
    fn admit(&self, plugin: &PluginName) -> bool;

    /// Whether this member should do an intent that any member could.
    fn proposes_me(&self, intent: &Intent) -> bool;
}

impl Env<'_> {
    pub fn policy(&self, site: &Site) -> Policy {
        self.catalog
            .plugins
            .get(&site.plugin)
            .map_or_else(Policy::default, |offer| offer.policy)
    }

    /// When a create that stalled can no longer land.
    pub fn window_end(&self, site: &Site, stalled_at: Time) -> Time {
        self.at_the_latest(stalled_at) + self.policy(site).settle_window
    }

    /// Further ids, for a rule that needs more than the nonce.
    pub fn derive_id(&self, purpose: &str) -> Uuid {
        Uuid::new_v5(&self.nonce, purpose.as_bytes())
    }

    /// A stored past time, moved later if the clock's having been set could shorten a window.
    pub fn at_the_latest(&self, past: Time) -> Time {
        past.max(self.clock_steady_since).min(self.now)
    }
}
