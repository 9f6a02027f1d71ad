//! The sidecars that use a ledger. A standalone sidecar is a cluster of one, so
//! recovery after a restart and takeover from a dead peer are the same thing.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{KeyPart, Map, MemberName, PluginName, Record, Text, Time, is_default};

/// The version of what is stored. Once a format is released, any new table, field or variant
/// needs the next one, and is not written until the ledger has that: see
/// [`super::Request::needs_format_2`]. A format rises only when every member can read it, and every
/// transaction refuses a newer one. So no member meets a field that it would drop, or a request
/// that it would take for damage.
pub const FORMAT: u32 = 2;

/// One run of one member.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub member: MemberName,
    pub number: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MemberState {
    Active,
    Unreachable,
    Left,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub name: MemberName,
    /// Rises at each join.
    pub incarnation: u64,
    pub state: MemberState,
    pub boot: Boot,
    /// When it joined, or last made sure that it can write.
    pub seen_at: Time,
    /// Times stored before this were read off a clock that may since have been set.
    pub clock_steady_since: Time,
    /// The newest format that it can read.
    pub format: u32,
    /// The shared plugins that are up on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub plugins: BTreeSet<PluginName>,
    /// Digests of the settings that every member should share, by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings: Map,
    /// It has given the records of earlier releases their reference to their secrets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_recorded_secrets: bool,
    /// It tells the others of its stray mounts, which earlier releases do not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reports_mounts: bool,
    /// An operator has taken it out of the ring. This outlasts a restart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub draining: bool,
    /// The row stays, so that the name never has the same incarnation twice.
    #[serde(default, skip_serializing_if = "is_default")]
    pub removed: bool,
    /// Identifies the standalone ledger that it brought, by that ledger's `seen_at`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub imported: Option<Time>,
}

impl Member {
    /// One that has never joined.
    pub fn new(name: MemberName, boot: Boot) -> Self {
        Self {
            name,
            incarnation: 0,
            state: MemberState::Left,
            boot,
            seen_at: Time::default(),
            clock_steady_since: Time::default(),
            format: FORMAT,
            plugins: BTreeSet::new(),
            settings: Map::new(),
            has_recorded_secrets: false,
            reports_mounts: false,
            draining: false,
            removed: false,
            imported: None,
        }
    }

    /// Whether the ledger cannot rise to this format because of it. One that is down may return.
    pub fn holds_back(&self, format: u32) -> bool {
        !self.removed && self.format < format
    }

    /// Whether an operator removed it before this ledger had ever seen it.
    pub fn is_only_a_name(&self) -> bool {
        self.removed && self.incarnation == 0 && self.imported.is_none()
    }
}

/// One boot of a machine.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    /// When it was, by today's clock. If this moves while the id stays, the clock was set.
    pub at: Time,
}

impl Record for Member {
    const TABLE: &'static str = "members";

    fn key(&self) -> String {
        self.name.key()
    }
}

/// An active member's lease in a cluster. It is written often, so it is kept apart from
/// the member's own row, which every transaction reads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub holder: Incarnation,
    /// The boot and the state directory. One process at a time can lock that, so a
    /// process in the same seat need not wait for the lease to end.
    pub seat: Text,
    pub length: Duration,
    pub renewed_at: Time,
    /// Since when it has been renewed with no long gap.
    pub unbroken_since: Time,
}

impl Lease {
    pub fn expires_at(&self) -> Time {
        self.renewed_at + self.length
    }
}

impl Record for Lease {
    const TABLE: &'static str = "leases";

    fn key(&self) -> String {
        self.holder.member.key()
    }
}

/// The format that a cluster's ledger is in, which may be older than its members'.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Format {
    pub version: u32,
}

impl Format {
    pub const KEY: &str = "ledger";
}

impl Record for Format {
    const TABLE: &'static str = "formats";

    fn key(&self) -> String {
        Self::KEY.to_owned()
    }
}
