//! Snapshots on a schedule: what is configured, and how far it has got.

use std::{collections::BTreeSet, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    AssetId, AssetName, Incarnation, Map, Moment, OperationId, Record, ScheduleName, Setback, Text,
    Time, join_key, pairs,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Schedule {
    pub timing: Timing,
    /// For each disk.
    pub keep: usize,
    pub selection: Selection,
    pub hooks: Option<Hooks>,
}

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
pub enum Timing {
    #[display("every {:#}", jiff::SignedDuration::try_from(*_0).unwrap_or_default())]
    Every(Duration),
    #[display("{} {}", _0.as_str(), _1.iana_name().unwrap_or("local time"))]
    Cron(Box<croner::Cron>, jiff::tz::TimeZone),
}

impl Timing {
    /// `None` if there is no such time.
    pub fn next_after(&self, time: Time) -> Option<Time> {
        match self {
            Self::Every(period) => Some(time + *period),
            Self::Cron(cron, zone) => {
                let whole_second = Time(time.0 - time.0 % 1_000_000).timestamp();
                let next =
                    cron.find_next_occurrence(&whole_second.to_zoned_datetime(zone.clone()), false);
                Some(Time(
                    next.ok()?.timestamp().as_microsecond().try_into().ok()?,
                ))
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
pub enum Selection {
    #[display("{}", Vec::from_iter(_0.iter().map(AssetName::as_str)).join(", "))]
    Disks(BTreeSet<AssetName>),
    #[display("{}", pairs(_0))]
    Labels(Map),
}

/// The commands that quiesce an application. One that is empty is not run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hooks {
    pub before: Vec<String>,
    pub after: Vec<String>,
    /// Where they run.
    pub dir: PathBuf,
    /// For each of them, and for the time between.
    pub timeout: Duration,
}

/// On a snapshot that a schedule took, and may prune.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scheduled {
    pub by: ScheduleName,
    /// Orders a disk's snapshots, since their dates may be wrong.
    pub serial: u64,
}

/// The latest time that a schedule fell due. Members that give it different timings have one each.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Round {
    pub schedule: ScheduleName,
    pub timing: String,
    /// Zero until it first has. It rises across all the schedule's timings.
    pub number: u64,
    /// Those of the last few before it.
    pub earlier: Vec<u64>,
    pub at: Time,
    /// The latest round that is known not to have come early. Only such a one prunes.
    pub trusted: Moment,
    pub is_trusted: bool,
}

impl Round {
    pub const REMEMBERED: usize = 3;

    pub fn prefix(schedule: &ScheduleName) -> String {
        join_key(&[&"round", schedule, &""])
    }

    pub fn key_of(schedule: &ScheduleName, timing: &impl ToString) -> String {
        Self::prefix(schedule) + &timing.to_string()
    }

    /// How many have come since that one, as far as it remembers.
    pub fn count_since(&self, number: u64) -> usize {
        self.earlier
            .iter()
            .chain([&self.number])
            .filter(|it| **it > number)
            .count()
    }
}

impl Record for Round {
    const TABLE: &'static str = "schedules";

    fn key(&self) -> String {
        Self::key_of(&self.schedule, &self.timing)
    }
}

/// How a schedule stands with one disk.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub schedule: ScheduleName,
    pub disk: AssetId,
    /// The latest round for which nothing is owed.
    pub round: u64,
    pub taken_at: Option<Time>,
    pub attempt: Option<SnapshotAttempt>,
    pub setback: Option<Setback>,
    /// What `after` said, if it failed the last time.
    pub after_error: Option<Text>,
}

/// It is on record before its operation is, which is how only one member makes it.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotAttempt {
    pub operation: OperationId,
    pub round: u64,
    pub since: Time,
    /// The process that is yet to say how its submission went. After that, any member concludes it.
    pub by: Option<Incarnation>,
    /// The snapshot counts only if that process has seen it cut before `after` ran.
    pub is_quiesced: bool,
}

impl Standing {
    pub fn prefix(schedule: &ScheduleName) -> String {
        join_key(&[&"disk", schedule, &""])
    }

    pub fn key_of(schedule: &ScheduleName, disk: AssetId) -> String {
        join_key(&[&"disk", schedule, &disk])
    }
}

impl Record for Standing {
    const TABLE: &'static str = Round::TABLE;

    fn key(&self) -> String {
        Self::key_of(&self.schedule, self.disk)
    }
}
