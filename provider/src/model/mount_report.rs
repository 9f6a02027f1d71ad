//! Questions to the kernel about a disk's mounts, and its answers.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{MountPoint, Ownership, Slot, Step, StepState, Text, Time};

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
    /// Each with the target that it shows.
    pub binds: BTreeMap<MountPoint, Slot>,
    /// The step that is about to undo something, and so must have no user in its way.
    pub before: Option<Step>,
    pub task: Option<Task>,
}

impl MountQuery {
    /// Whether this holder's directory is to be unmounted, for the task or ahead of the step.
    pub fn removes(&self, at: &MountPoint) -> bool {
        self.binds
            .get(at)
            .is_some_and(|slot| match (&self.task, self.before) {
                (Some(Task::Place { .. }), _) => false,
                (Some(Task::Remove(spare)), _) => spare.contains(at),
                (None, Some(Step::Unpublish(undone))) => undone == *slot,
                (None, step) => step.is_some(),
            })
    }
}

/// A change that takes no plugin. It looks before it acts, so it can be repeated at any time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Task {
    /// If the target is sound: gives a new disk its owner, and shows it at these directories.
    Place {
        slot: Slot,
        ownership: Ownership,
        at: Vec<MountPoint>,
    },
    /// Unless one is in use: unmounts these directories, and gives them back.
    Remove(Vec<MountPoint>),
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
    /// The flaws of the directories that were looked at.
    pub flawed_binds: BTreeMap<MountPoint, Flaw>,
    pub placed: Placed,
}

/// How a [`Task::Place`] went.
#[derive(Clone, Debug, Default)]
pub struct Placed {
    /// Why nothing could be placed.
    pub error: Option<Text>,
    /// Why a directory could not be.
    pub refused: BTreeMap<MountPoint, Text>,
    /// The owner is not the one that was asked for.
    pub warning: Option<Text>,
}

impl MountReport {
    pub fn new(of: MountQuery, parts: BTreeMap<Part, Condition>) -> Self {
        Self {
            of,
            parts,
            user: None,
            flawed_binds: BTreeMap::new(),
            placed: Placed::default(),
        }
    }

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
    #[strum(to_string = "has turned read-only, or writable")]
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
