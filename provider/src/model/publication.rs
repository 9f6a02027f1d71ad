//! A disk's presence on one node: who holds it there, and which steps stand.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{
    Asset, AssetId, AssetKey, Expected, HoldKind, HolderName, Map, MemberName, MountFault,
    MountFlags, MountPoint, MountQuery, Part, Reading, Record, Slot, Space, Step, StepState, Terms,
    Time, Trouble, TroubleKind, VolumeHealth, is_default, join_key,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publication {
    pub disk: AssetKey,
    pub member: MemberName,
    /// Fixed at the first publish, so that a change of `mount_root` strands no mount.
    pub dir: PathBuf,
    /// The CSI node id that attach was called with, and that detach must be.
    pub node_id: Option<String>,
    pub attach: StepState,
    pub publish_context: Map,
    pub stage: StepState,
    pub targets: BTreeMap<Slot, Target>,
    pub holds: BTreeMap<HolderName, Hold>,
    /// The [`super::Restoration`] whose lost holders have been put back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub caught_up: Option<Time>,
    /// Every replay of an attach that may stand must say the same.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attached_read_only: bool,
    /// When an attach last ended in doubt. It may yet land, even after a detach.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attach_stalled_at: Option<Time>,
    /// Ids that this node no longer has, and that are still to be detached from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub former_nodes: BTreeSet<String>,
    /// See [`Target::stale`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub stage_stale: bool,
    /// Those that it is mounted with, where they are not the ones that the disk was made with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub flags: Option<MountFlags>,
    /// How often each target has been repaired. A driver that could not remove it may count
    /// each time as one more publish.
    #[serde(default, skip_serializing_if = "is_default")]
    pub repairs: BTreeMap<Slot, u8>,
    /// The volume has grown, and this node has yet to follow.
    #[serde(default, skip_serializing_if = "is_default")]
    pub must_grow: bool,
    /// The directories that holders have chosen. Each stays until it has been given back.
    #[serde(default, skip_serializing_if = "is_default")]
    pub binds: BTreeMap<MountPoint, Bind>,
    /// What stage and publish are called with. Every replay must say the same.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mount_group: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub troubles: BTreeMap<TroubleKind, Trouble>,
    /// In a cluster, for the other members to show. It is renewed when the percentage changes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub space: Option<Space>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub read_only: bool,
    pub mark: StepState,
    /// It was found mounted, and may have a user that no record knows, so no teardown undoes it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inherited: bool,
    /// It is undone before it is done again, since drivers take any mount for a good one, or
    /// refuse a path that they believe to be published.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stale: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub fault: Option<MountFault>,
    /// A repair has unpublished it, and kept its path guarded. Only another unpublish removes that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_guarded: bool,
}

/// Our bind mount of a target at a [`MountPoint`]. It is on record before it is made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bind {
    pub slot: Slot,
    pub state: BindState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BindState {
    /// It has not been seen in place yet.
    New,
    Up,
    Broken(MountFault),
}

impl Target {
    pub fn new(read_only: bool) -> Self {
        Self {
            read_only,
            mark: StepState::Down,
            inherited: false,
            stale: false,
            fault: None,
            is_guarded: false,
        }
    }

    /// Whether somebody may be working on it.
    pub fn is_live(&self) -> bool {
        self.mark == StepState::Up || self.inherited
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub slot: Slot,
    #[serde(rename = "tenure")]
    pub hold_kind: HoldKind,
    /// Zero while it is being released.
    pub count: u32,
    pub since: Time,
    #[serde(default, skip_serializing_if = "is_default")]
    pub terms: Terms,
}

impl Publication {
    pub const BY_MEMBER: &str = "member";

    /// One of which no step has been done.
    pub fn new(disk: &Asset, member: &MemberName, dir: PathBuf) -> Self {
        Self {
            disk: disk.at.key(),
            member: member.clone(),
            dir,
            node_id: None,
            attach: StepState::Down,
            publish_context: Map::new(),
            stage: StepState::Down,
            targets: BTreeMap::new(),
            holds: BTreeMap::new(),
            caught_up: None,
            attached_read_only: false,
            attach_stalled_at: None,
            former_nodes: BTreeSet::new(),
            stage_stale: false,
            flags: None,
            repairs: BTreeMap::new(),
            must_grow: false,
            binds: BTreeMap::new(),
            mount_group: None,
            troubles: BTreeMap::new(),
            space: None,
        }
    }

    pub fn key_of(disk: AssetId, member: &MemberName) -> String {
        join_key(&[&disk, member])
    }

    pub fn staging_path(&self) -> PathBuf {
        self.dir.join(Part::Staging.file_name())
    }

    /// The staging path, for a plugin that stages.
    pub fn staged_at(&self) -> Option<PathBuf> {
        (self.stage != StepState::Down).then(|| self.staging_path())
    }

    /// Whether any step may stand.
    pub fn stands(&self) -> bool {
        let targets = self.targets.values().map(|target| target.mark);
        (targets.chain([self.attach, self.stage])).any(|mark| mark != StepState::Down)
    }

    /// The state that a step changes.
    pub fn state_of(&mut self, step: Step) -> Option<&mut StepState> {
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
        self.dir.join(Part::Target(slot).file_name())
    }

    /// Asks about every path that may be mounted, and the staging path whatever is on record.
    pub fn query(&self, before: Option<Step>) -> MountQuery {
        let expected = |mark, read_only| Expected { mark, read_only };
        let targets = self
            .targets
            .iter()
            .filter(|(_, it)| it.mark != StepState::Down);
        let targets =
            targets.map(|(slot, it)| (Part::Target(*slot), expected(it.mark, it.read_only)));
        MountQuery {
            dir: self.dir.clone(),
            parts: targets
                .chain([(Part::Staging, expected(self.stage, false))])
                .collect(),
            binds: self
                .binds
                .iter()
                .map(|(at, it)| (at.clone(), it.slot))
                .collect(),
            before,
            task: None,
        }
    }

    /// Says whether a part must be undone before it is done again. One that is down need not.
    pub fn set_stale(&mut self, part: Part, is_stale: bool) {
        let (mark, stale) = match part {
            Part::Staging => (&mut self.stage, &mut self.stage_stale),
            Part::Target(slot) => match self.targets.get_mut(&slot) {
                Some(target) => (&mut target.mark, &mut target.stale),
                None => return,
            },
        };
        *stale = is_stale && *mark != StepState::Down;
        if is_stale {
            mark.distrust();
        }
    }

    /// Records that a step has been seen done or undone.
    pub fn set_state(&mut self, step: Step, now: StepState) {
        if let Some(mark) = self.state_of(step) {
            *mark = now;
        }
        if let Some(part) = Part::of(step) {
            self.set_stale(part, false);
        }
        if let Step::Publish(slot) | Step::Unpublish(slot) = step
            && let Some(target) = self.targets.get_mut(&slot)
        {
            target.is_guarded = false;
        }
    }

    /// What its member has put on record for the others.
    pub fn last_reading(&self) -> Reading {
        let abnormal = self.troubles.get(&TroubleKind::Abnormal);
        Reading {
            space: self.space,
            device_bytes: None,
            health: abnormal.map_or(VolumeHealth::Normal, |it| {
                VolumeHealth::Abnormal(it.detail.clone())
            }),
        }
    }

    pub fn has_live_target(&self) -> bool {
        self.targets.values().any(Target::is_live)
    }

    /// Whether a holder's directory has shown the disk, even if it does not now.
    pub fn was_placed(&self, at: &MountPoint) -> bool {
        self.binds
            .get(at)
            .is_some_and(|it| it.state != BindState::New)
    }

    /// Whether nothing that rests on the attachment may stand.
    pub fn is_unmounted(&self) -> bool {
        self.stage == StepState::Down && self.targets.values().all(|it| it.mark == StepState::Down)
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

    /// The path to give a holder: its own directory if it has one, and otherwise its target.
    /// Only if that was sound when it was last seen.
    pub fn path_for(&self, holder: &HolderName) -> Option<PathBuf> {
        let target = self.target_for(holder)?;
        match &self.holds.get(holder)?.terms.at {
            Some(at) => (self.binds.get(at)?.state == BindState::Up).then(|| at.path().into()),
            None => Some(target),
        }
    }

    /// What is wrong with a hold's path, and which path that is about.
    pub fn fault_of(&self, hold: &Hold) -> Option<(PathBuf, MountFault)> {
        let at = hold.terms.at.as_ref();
        let of_bind = || match self.binds.get(at?)?.state {
            BindState::Broken(fault) => Some(fault),
            BindState::New | BindState::Up => None,
        };
        let fault = self.targets.get(&hold.slot)?.fault.or_else(of_bind)?;
        Some((
            at.map_or_else(|| self.target_path(hold.slot), |it| it.path().into()),
            fault,
        ))
    }

    /// The holder's target, only if it was sound when it was last seen.
    pub fn target_for(&self, holder: &HolderName) -> Option<PathBuf> {
        let hold = self.holds.get(holder).filter(|hold| hold.count > 0)?;
        let target = self.targets.get(&hold.slot)?;
        (target.mark == StepState::Up && target.fault.is_none())
            .then(|| self.target_path(hold.slot))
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
