//! A disk's presence on one node: who holds it there, and which steps stand.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    Asset, AssetId, AssetRef, HolderName, Map, MemberName, Record, Step, Tenure, Time, is_default,
    join_key,
};

/// What we know of one step: attach, stage or publish.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    /// Never done, or seen undone.
    #[default]
    Down,
    /// Must be redone or undone before anything relies on it.
    Unknown,
    /// Seen done since the node last booted.
    Up,
}

/// Tells a publication's target paths apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Slot(pub u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Publication {
    pub disk: AssetRef,
    pub member: MemberName,
    /// Fixed at the first publish, so that a change of `mount_root` strands no mount.
    pub dir: PathBuf,
    /// The CSI node id that attach was called with, and that detach must be.
    pub node_id: Option<String>,
    pub attach: Mark,
    pub publish_context: Map,
    pub stage: Mark,
    pub targets: BTreeMap<Slot, Target>,
    pub holds: BTreeMap<HolderName, Hold>,
    /// The [`super::Restoration`] whose lost holders have been put back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub caught_up: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Target {
    pub read_only: bool,
    pub mark: Mark,
    /// It was found mounted, and may have a user that no record knows, so no teardown undoes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inherited: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub slot: Slot,
    pub tenure: Tenure,
    /// Zero while it is being released.
    pub count: u32,
    pub since: Time,
}

impl Publication {
    pub const BY_MEMBER: &str = "member";

    /// One of which no step has been done.
    pub fn new(disk: &Asset, member: &MemberName, dir: PathBuf) -> Self {
        Self {
            disk: disk.at.clone(),
            member: member.clone(),
            dir,
            node_id: None,
            attach: Mark::Down,
            publish_context: Map::new(),
            stage: Mark::Down,
            targets: BTreeMap::new(),
            holds: BTreeMap::new(),
            caught_up: None,
        }
    }

    pub fn key_of(disk: AssetId, member: &MemberName) -> String {
        join_key(&[&disk, member])
    }

    pub fn staging_path(&self) -> PathBuf {
        self.dir.join("staging")
    }

    /// The staging path, for a plugin that stages.
    pub fn staged_at(&self) -> Option<PathBuf> {
        (self.stage != Mark::Down).then(|| self.staging_path())
    }

    /// Whether any step may stand.
    pub fn stands(&self) -> bool {
        let targets = self.targets.values().map(|target| target.mark);
        (targets.chain([self.attach, self.stage])).any(|mark| mark != Mark::Down)
    }

    /// The mark that a step raises or lowers.
    pub fn mark_of(&mut self, step: Step) -> Option<&mut Mark> {
        match step {
            Step::Attach | Step::Detach => Some(&mut self.attach),
            Step::Stage | Step::Unstage => Some(&mut self.stage),
            Step::Publish(slot) | Step::Unpublish(slot) => {
                self.targets.get_mut(&slot).map(|target| &mut target.mark)
            }
            Step::Create(_)
            | Step::Delete(_)
            | Step::Validate
            | Step::Expand
            | Step::NodeExpand
            | Step::Modify => None,
        }
    }

    pub fn target_path(&self, slot: Slot) -> PathBuf {
        match slot.0 {
            0 => self.dir.join("target"),
            n => self.dir.join(format!("target-{n}")),
        }
    }

    pub fn has_inherited(&self) -> bool {
        self.targets.values().any(|target| target.inherited)
    }

    /// Makes an inherited target one like any other.
    pub fn own(&mut self, slot: Slot) {
        if let Some(target) = self.targets.get_mut(&slot) {
            target.inherited = false;
        }
    }

    /// For when nobody can be using them any more.
    pub fn own_all(&mut self) {
        (self.targets.values_mut()).for_each(|target| target.inherited = false);
    }

    pub fn is_read_only(&self, slot: Slot) -> bool {
        (self.targets.get(&slot)).is_none_or(|target| target.read_only)
    }

    /// The holds that are not being released.
    pub fn active(&self) -> impl Iterator<Item = (&HolderName, &Hold)> {
        self.holds.iter().filter(|(_, hold)| hold.count > 0)
    }

    /// The holder's path, only if it has been seen published since the last boot.
    pub fn path_for(&self, holder: &HolderName) -> Option<PathBuf> {
        let hold = self.holds.get(holder).filter(|hold| hold.count > 0)?;
        let target = self.targets.get(&hold.slot)?;
        (target.mark == Mark::Up).then(|| self.target_path(hold.slot))
    }
}

impl Record for Publication {
    const TABLE: &'static str = "publications";
    const INDEXES: &'static [&'static str] = &[Self::BY_MEMBER];

    fn key(&self) -> String {
        Self::key_of(self.disk.id, &self.member)
    }

    fn indexes(&self) -> Vec<Option<String>> {
        vec![Some(join_key(&[&self.member, &self.disk.id]))]
    }
}
