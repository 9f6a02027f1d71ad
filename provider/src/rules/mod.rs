//! Every decision, free of I/O, clocks and randomness.
//!
//! A rule is a function of one transaction and an [`Env`]. The engine and the
//! simulator drive the same three: [`accept()`] records a request, [`begin`] records
//! that a call is about to be made, and [`conclude`] records how it ended.
//!
//! Nothing is called that `begin` has not first made durable, so after a crash an
//! attempt is found under way and is concluded as one whose answer was lost.
//!
//! Where a decision rests on what is mounted, or on who uses it, `begin` asks for a look
//! instead of a call, and [`looked`] goes on with the answer.

mod accept;
mod adopt;
mod adopt_snapshot;
mod annotations;
mod attachment;
mod bring_up;
mod cancel;
mod claims;
mod create;
mod deletion;
mod destroy;
mod detach;
pub mod directories;
mod drive;
mod fenced;
pub mod findings;
mod forecast;
pub mod frameworks;
mod import;
mod job;
pub mod leases;
mod leftover;
mod leftover_repair;
mod lookup;
pub mod members;
mod modify;
mod mount;
pub mod mounts;
mod needs;
mod order;
pub mod plugins;
pub mod recovery;
mod repair;
pub mod replay;
mod resize;
pub mod restoration;
pub mod retention;
mod ring;
pub mod roster;
mod safety;
pub mod scope;
pub mod secrets;
mod sources;
mod spec;
pub mod spellings;
mod start;
pub mod takeover;
mod turns;
pub mod unheard;
mod unmount;
mod users;
mod verdict;
pub mod worker;

use std::sync::Arc;

use uuid::Uuid;

pub use self::{
    accept::{Accepted, accept},
    annotations::remove_annotations,
    cancel::{cancel, retry},
    detach::eviction_ahead,
    drive::{Next, Plan},
    forecast::describe,
    import::import,
    lookup::{
        asset, by_id, by_name, lane_head, listed, name, named, operation, publications, ready,
        source, subject,
    },
    ring::Ring,
    turns::ahead as call_ahead,
};
use crate::model::{Catalog, Facts, Incarnation, Intent, PluginName, Policy, Site, Time};

/// Everything a rule knows beyond the ledger.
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

    /// Reserves room for one call, if there is any.
    fn admit(&self, plugin: &PluginName) -> bool;

    /// Whether this member should do an intent that any member could.
    fn proposes_me(&self, intent: &Intent) -> bool;
}

impl Env<'_> {
    fn policy(&self, site: &Site) -> Policy {
        self.catalog
            .plugins
            .get(&site.plugin)
            .map_or_else(Policy::default, |offer| offer.policy)
    }

    /// When a create that stalled can no longer land.
    fn window_end(&self, site: &Site, stalled_at: Time) -> Time {
        self.at_the_latest(stalled_at) + self.policy(site).settle_window
    }

    /// Further ids, for a rule that needs more than the nonce.
    fn derive_id(&self, purpose: &str) -> Uuid {
        Uuid::new_v5(&self.nonce, purpose.as_bytes())
    }

    /// A stored past time, moved later if the clock's having been set could shorten a window.
    fn at_the_latest(&self, past: Time) -> Time {
        past.max(self.clock_steady_since).min(self.now)
    }
}
