//! Questions to the kernel about a disk's mounts, and its answers.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{Slot, Step, StepState, Text, Time};

/// One of a publication's paths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Staging,
    Target(Slot),
}

impl Part {
    /// Its name in the disk's directory.
    pub fn file_name(self) -> String {
        match self {
            Self::Staging => "staging".to_owned(),
            Self::Target(Slot(0)) => "target".to_owned(),
            Self::Target(Slot(n)) => format!("target-{n}"),
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        match name {
            "staging" => Some(Self::Staging),
            "target" => Some(Self::Target(Slot(0))),
            _ => (name.strip_prefix("target-")?.parse().ok()).map(|n| Self::Target(Slot(n))),
        }
    }

    /// The part that a step mounts or unmounts.
    pub fn of(step: Step) -> Option<Self> {
        match step {
            Step::Stage | Step::Unstage => Some(Self::Staging),
            Step::Publish(slot) | Step::Unpublish(slot) => Some(Self::Target(slot)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountQuery {
    pub dir: PathBuf,
    pub parts: BTreeMap<Part, Expected>,
    /// The step that is about to undo something, and so must have no user in its way.
    pub before: Option<Step>,
}

impl MountQuery {
    pub fn is_up(&self, part: Part) -> bool {
        self.parts
            .get(&part)
            .is_some_and(|it| it.mark == StepState::Up)
    }
}

/// What the record says of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Expected {
    pub mark: StepState,
    pub read_only: bool,
}

#[derive(Clone, Debug)]
pub struct MountReport {
    pub of: MountQuery,
    pub parts: BTreeMap<Part, Condition>,
    /// A process or a mount that the step would pull the disk from.
    pub user: Option<Text>,
}

impl MountReport {
    /// Whether the disk may still be reached through a part.
    pub fn stands(&self, part: Part) -> bool {
        self.parts.get(&part).is_some_and(|it| it.stands())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    /// It is what the plugin mounted, and it answers.
    Sound,
    /// Nothing is mounted, but this plugin need not mount there.
    Bare,
    Flawed(Flaw),
}

impl Condition {
    /// Whether the disk may still be reached through it.
    pub fn stands(self) -> bool {
        matches!(self, Self::Sound | Self::Flawed(Flaw::Hung | Flaw::Altered))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum Flaw {
    #[strum(to_string = "is not mounted")]
    Lost,
    #[strum(to_string = "is dead: its device, its server process or its directory has gone")]
    Dead,
    #[strum(to_string = "showed something other than its disk")]
    Replaced,
    #[strum(to_string = "has changed between read-only and read-write")]
    Altered,
    /// It may come back by itself, so it is the one flaw that is never repaired.
    #[strum(to_string = "does not answer")]
    Hung,
}

/// A flaw that is on record until the path is seen to be sound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MountFault {
    pub flaw: Flaw,
    pub since: Time,
}
