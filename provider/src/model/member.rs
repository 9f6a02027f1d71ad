//! The sidecars that use a ledger. A standalone sidecar is a cluster of one, so
//! recovery after a restart and takeover from a dead peer are the same thing.

use serde::{Deserialize, Serialize};

use super::{MemberName, Record, Time};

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
}

/// One boot of a machine.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    /// When it was, by today's clock. If this moves while the id stays, the clock was set.
    pub at: Time,
}

impl Record for Member {
    const TABLE: &'static str = "members";

    fn key(&self) -> String {
        self.name.to_string()
    }
}
