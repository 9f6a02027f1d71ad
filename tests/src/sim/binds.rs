//! The directories that holders choose: the host's part in them, and the checks that each shows
//! its own disk and goes before its target does.

use std::{collections::BTreeMap, path::PathBuf};

use diskward::model::{
    BackendId, BindState, Call, Condition, Flaw, MountPoint, MountReport, Part, Publication, Step,
    Task, Text,
};

use super::{Guarantee, World};

/// By node and directory.
pub type Binds = BTreeMap<(usize, MountPoint), Bound>;

pub struct Bound {
    volume: BackendId,
    target: PathBuf,
    /// A reboot ends it.
    boot: u32,
}

impl World {
    fn bound(&self, node: usize, at: &MountPoint) -> Option<&Bound> {
        (self.binds.get(&(node, at.clone()))).filter(|it| it.boot == self.machines[node].boots)
    }

    fn shows(&self, node: usize, at: &MountPoint, volume: Option<&BackendId>) -> bool {
        self.bound(node, at)
            .is_some_and(|it| Some(&it.volume) == volume)
    }

    /// Somebody unmounts one.
    pub(super) fn lose_a_bind(&mut self) {
        let Some(((node, at), id)) = self.rng.choice(Vec::from_iter(
            self.binds
                .iter()
                .map(|(key, it)| (key.clone(), it.volume.clone())),
        )) else {
            return;
        };
        self.binds.remove(&(node, at));
        self.holders.disturb(node, &id);
        self.reach("mount", "lose_bind");
        self.stirred_at = self.now;
        let noticed = self.any_pause();
        self.after(noticed, move |world| world.check_mounts(node));
    }

    pub(super) fn look_at_binds(
        &self,
        node: usize,
        id: Option<&BackendId>,
        report: &mut MountReport,
    ) {
        let lost = report
            .of
            .binds
            .keys()
            .filter(|at| !self.shows(node, at, id));
        report.flawed_binds = lost.map(|at| (at.clone(), Flaw::Lost)).collect();
    }

    /// What an inspection does once it has looked for users.
    pub(super) fn change_binds(
        &mut self,
        node: usize,
        id: Option<&BackendId>,
        report: &mut MountReport,
    ) {
        let of = report.of.clone();
        if let (Some(Task::Place { slot, at, .. }), Some(id)) = (&of.task, id) {
            let part = Part::Target(*slot);
            let is_sound = report.parts.get(&part) == Some(&Condition::Sound);
            for at in at.iter().filter(|_| is_sound) {
                let is_taken = self.bound(node, at).is_some_and(|it| it.volume != *id);
                if is_taken || self.chance(self.scenario.call_faults) {
                    report
                        .placed
                        .refused
                        .insert(at.clone(), Text::new("it is not empty"));
                    continue;
                }
                let (volume, target) = (id.clone(), of.dir.join(part.file_name()));
                let boot = self.machines[node].boots;
                self.binds.insert(
                    (node, at.clone()),
                    Bound {
                        volume,
                        target,
                        boot,
                    },
                );
            }
            return;
        }
        for (at, slot) in of.binds.iter().filter(|_| report.user.is_none()) {
            let goes = match (&of.task, of.before) {
                (Some(Task::Remove(spare)), _) => spare.contains(at),
                (_, Some(Step::Unpublish(undone))) => undone == *slot,
                (_, step) => step.is_some(),
            };
            if goes && (id.is_none() || self.shows(node, at, id)) {
                self.binds.remove(&(node, at.clone()));
            }
        }
    }

    /// Checks a call as it leaves.
    pub(super) fn audit_binds(&mut self, node: usize, call: &Call) {
        let Call::Unpublish { id, target, .. } = call else {
            return;
        };
        let is_under = |(on, at): &(usize, MountPoint)| {
            *on == node && self.bound(node, at).is_some_and(|it| it.target == *target)
        };
        if self.binds.keys().any(is_under) && !self.oracle.is_overridden(id) {
            let detail = format!("{call:?}, but a holder's directory still shows it");
            self.violate(Guarantee::UsersKeepTheirDisks, detail);
        }
    }

    /// Once all is calm: a directory on record that does not show its disk, or the reverse.
    pub(super) fn wrong_bind(&self) -> Option<String> {
        let mut recorded = Vec::new();
        for it in self.store.rows::<Publication>() {
            let node = self
                .machines
                .iter()
                .position(|machine| machine.name == it.member)?;
            for (at, bind) in &it.binds {
                let (is_up, volume) = (bind.state == BindState::Up, self.volume_of(&it.disk));
                // What a failed publish or a forced unpublish has left goes with the next teardown.
                let is_named = it
                    .active()
                    .any(|(_, hold)| hold.terms.at.as_ref() == Some(at));
                let is_forced = volume
                    .as_ref()
                    .is_some_and(|it| self.oracle.is_overridden(it));
                let is_left = !is_named && (is_forced || !it.was_placed(at));
                if !(is_left || (is_up && self.shows(node, at, volume.as_ref()))) {
                    return Some(format!("{at} does not show its disk"));
                }
                recorded.push((node, at.clone()));
            }
        }
        let mut left = self.binds.keys().filter(|it| !recorded.contains(it));
        left.find_map(|(node, at)| {
            let bound = self
                .bound(*node, at)
                .filter(|it| !self.oracle.is_overridden(&it.volume))?;
            Some(format!("{} was left mounted at {at}", bound.volume))
        })
    }
}
