//! What a run has to say for itself.

use std::{collections::BTreeMap, fmt};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    NoOrphan,
    NoLoss,
    NoLostAnswer,
    /// Calls are checkpointed, in order, one at a time, and replayed unchanged.
    CallDiscipline,
    /// A path that we would hand out is mounted and alive. Where it is not, a write fails.
    PathsAreMounted,
    /// Nothing is unmounted, unstaged, detached or deleted under a user.
    UsersKeepTheirDisks,
    NoFalseFinding,
    /// A deposed leader changes nothing, and a dropped id makes no disk.
    OneLeader,
    /// Only an intent's live owner moves it, and no living member is declared dead.
    OneOwner,
    /// Shared work does not wait for a member that has gone.
    FindsOwner,
    /// A sequence ends with every step done or every step undone, or else names what is left.
    AllOrNothing,
    /// A disk has its own data, or all of what was restored, moved or imported into it.
    RightData,
    /// A schedule takes each disk once in a round.
    OncePerRound,
    /// A disk grows by itself once for each crossing of its threshold.
    GrowsOnce,
    /// No rule finds the ledger inconsistent, or breaks a unique index.
    SoundLedger,
    /// Once the faults stop, all work ends.
    WorkEnds,
    NoPanic,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    pub guarantee: Guarantee,
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.guarantee, self.detail)
    }
}

/// How often each situation came up. A check proves nothing about one that never did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reached(BTreeMap<(&'static str, &'static str), u64>);

impl Reached {
    pub fn note(&mut self, subject: &'static str, event: &'static str) {
        *self.0.entry((subject, event)).or_default() += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        for (situation, count) in &other.0 {
            *self.0.entry(*situation).or_default() += count;
        }
    }

    pub fn includes(&self, subject: &str, event: &str) -> bool {
        self.0.keys().any(|seen| *seen == (subject, event))
    }
}

impl fmt::Display for Reached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .try_for_each(|((subject, event), count)| writeln!(f, "{count:>12}  {subject} {event}"))
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The first one ends the run.
    pub violation: Option<Violation>,
    pub reached: Reached,
    /// Empty unless it was asked for.
    pub trace: String,
}
