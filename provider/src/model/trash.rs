//! The trash: disks and snapshots that have lost their names, and are yet to be deleted.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AssetName, Moment, Text, Time};

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trash {
    /// The one that it had. Its record now goes by its id.
    pub name: AssetName,
    pub cause: TrashCause,
    pub since: Moment,
    /// `None` keeps it until an operator purges it.
    pub keep_for: Option<Duration>,
    pub setback: Option<Setback>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TrashCause {
    Destroyed,
    /// A restore or a move has given its disk another volume.
    Replaced,
    /// It is a draft that its operation has left behind.
    Unfinished,
    /// Its schedule has no use for it.
    Pruned,
}

/// Why something that we do unasked has failed, and when it is tried again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setback {
    pub why: Text,
    pub since: Time,
    /// In a row.
    pub count: u32,
    pub retry_at: Time,
}

impl Setback {
    const LONGEST_PAUSE: Duration = Duration::from_hours(1);

    /// The pause doubles with each failure.
    pub fn after(earlier: Option<&Self>, why: Text, now: Time, first_pause: Duration) -> Self {
        let before = earlier.map_or(0, |it| it.count);
        let pause = first_pause.saturating_mul(2u32.saturating_pow(before));
        Self {
            why,
            since: earlier.map_or(now, |it| it.since),
            count: before.saturating_add(1),
            retry_at: now + pause.min(Self::LONGEST_PAUSE),
        }
    }

    /// One that lies further ahead than any pause was stored before the clock was set back.
    pub fn is_over(&self, now: Time) -> bool {
        self.retry_at <= now || self.retry_at > now + Self::LONGEST_PAUSE
    }
}

impl Trash {
    /// By the date alone, which is never too late but may be too early.
    pub fn earliest_purge(&self) -> Option<Time> {
        let due = self.since.at + self.keep_for?;
        Some(self.setback.as_ref().map_or(due, |it| it.retry_at))
    }
}
