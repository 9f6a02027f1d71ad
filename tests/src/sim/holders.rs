//! The checks of the sixth promise. Holders keep the paths that they were given and write through
//! them at every instant, and each write must reach their own disk, or fail.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use diskward::model::{
    AssetId, BackendId, Call, Guard, HolderName, Operation, Outcome, Publication, Record, Release,
    Request,
};

use super::{
    Guarantee, Mutant, World,
    backend::{Mount, is_staging, subject},
};

#[derive(Default)]
pub struct Holders {
    given: BTreeMap<(usize, AssetId, HolderName), Given>,
    /// The paths whose own directory takes no write.
    guarded: BTreeSet<(usize, PathBuf)>,
    /// How often each volume's mounts on a node have been interfered with, and how many of those
    /// times came before the last look.
    disturbances: BTreeMap<(usize, BackendId), (u64, u64)>,
}

struct Given {
    path: PathBuf,
    volume: BackendId,
    /// The volume's count of writes after this holder's last.
    counter: u64,
}

impl Holders {
    pub fn disturb(&mut self, node: usize, id: &BackendId) {
        self.disturbances.entry((node, id.clone())).or_default().0 += 1;
    }

    pub fn look(&mut self, node: usize, id: &BackendId) {
        if let Some((all, seen)) = self.disturbances.get_mut(&(node, id.clone())) {
            *seen = *all;
        }
    }

    fn count(&self, node: usize, id: &BackendId) -> (u64, u64) {
        (self.disturbances.get(&(node, id.clone())).copied()).unwrap_or_default()
    }
}

impl World {
    pub(super) fn knowledge(&self, node: usize, call: &Call) -> u64 {
        subject(call).map_or(0, |id| self.holders.count(node, id).1)
    }

    pub(super) fn is_current(&self, node: usize, call: &Call, knew: u64) -> bool {
        subject(call).is_none_or(|id| self.holders.count(node, id).0 == knew)
    }

    fn node_of(&self, publication: &Publication) -> Option<usize> {
        (self.machines.iter()).position(|machine| machine.name == publication.member)
    }

    /// A path on record that is not mounted, though no look could have missed that. `is_final`
    /// allows for nothing that is still to be noticed.
    pub(super) fn unsound_path(&self, is_final: bool) -> Option<String> {
        self.store.rows::<Publication>().find_map(|publication| {
            // A node that has rebooted hands out nothing until its sidecar has started.
            let node = self
                .node_of(publication)
                .filter(|it| self.pid(*it).is_some())?;
            let id = self.volume_of(&publication.disk)?;
            let made = self.backend.objects.get(&id);
            let made = made.filter(|_| !self.oracle.has_vanished(&id))?;
            let is_judged = is_final || self.holders.count(node, &id).0 == 0;
            let mut paths = (publication.holds.keys()).filter_map(|it| publication.target_for(it));
            (is_judged && paths.any(|path| made.mount_at(node, &path) != Mount::Sound))
                .then(|| format!("{} has a path with no sound mount", publication.key()))
        })
    }

    /// Checks what a finished publish or unpublish tells its caller.
    pub(super) fn audit_mounting(&mut self, operation: &Operation) {
        let (key, Some(disk)) = (&operation.key, &operation.asset) else {
            return;
        };
        let of_disk = self
            .store
            .rows()
            .filter(|it: &&Publication| it.disk.id == disk.id);
        let of_disk: Vec<_> = of_disk.cloned().collect();
        match &operation.request {
            Some(Request::PublishDisk(request)) => {
                let here = of_disk
                    .iter()
                    .find(|it| Some(&it.member) == operation.member.as_ref());
                let given =
                    here.and_then(|it| self.node_of(it).zip(it.target_for(&request.holder)));
                let (Some((node, path)), Some(volume)) = (given, self.volume_of(&disk.key()))
                else {
                    let detail = format!("publish {key} finished with no path");
                    return self.violate(Guarantee::PathsAreMounted, detail);
                };
                let Some(made) = self.backend.objects.get(&volume) else {
                    return;
                };
                let ((all, seen), counter) = (self.holders.count(node, &volume), made.writes);
                let is_sound = made.mount_at(node, &path) == Mount::Sound;
                if !is_sound && all == seen && !self.oracle.has_vanished(&volume) {
                    let detail = format!("publish {key} gave a path with no sound mount");
                    self.violate(Guarantee::PathsAreMounted, detail);
                }
                let given = Given {
                    path,
                    volume,
                    counter,
                };
                let holder = (node, disk.id, request.holder.clone());
                self.holders.given.insert(holder, given);
            }
            Some(Request::UnpublishDisk {
                holder,
                release: Release::All,
                member: Some(member),
                ..
            }) if (of_disk.iter())
                .any(|it| it.member == *member && it.active().any(|it| it.0 == holder)) =>
            {
                let detail = format!("unpublish {key} finished, and {holder} still holds the disk");
                self.violate(Guarantee::PathsAreMounted, detail);
            }
            _ => {}
        }
    }

    /// The host's share of a call, as the rules asked for it.
    pub(super) fn guard_path(&mut self, node: usize, call: &Call, outcome: &Outcome) {
        match call {
            Call::Publish { target, .. } if !self.is_mutant(Mutant::PathsUnguarded) => {
                self.holders.guarded.insert((node, target.clone()));
            }
            Call::Unpublish {
                target,
                guard: Guard::Lifted,
                ..
            } if outcome.is_ok() => drop(self.holders.guarded.remove(&(node, target.clone()))),
            _ => {}
        }
    }

    pub(super) fn let_holders_write(&mut self) {
        let (store, machines) = (&self.store, &self.machines);
        self.holders.given.retain(|(node, disk, holder), _| {
            let here = store.row::<Publication>(&Publication::key_of(*disk, &machines[*node].name));
            here.is_some_and(|it| it.active().any(|(name, _)| name == holder))
        });
        let mut wrong = None;
        for ((node, _, holder), given) in &mut self.holders.given {
            let at = (*node, given.path.clone());
            let mut volumes = self.backend.objects.iter_mut();
            match volumes.find(|(_, it)| it.mount_at(*node, &at.1) != Mount::Lost) {
                Some((id, _)) if *id != given.volume => wrong = Some((holder, "another disk")),
                Some((_, made)) if made.writes < given.counter => {
                    wrong = Some((holder, "old data"))
                }
                Some((_, made)) if made.mount_at(*node, &at.1) == Mount::Sound => {
                    made.writes += 1;
                    made.data.version += u64::from(!holder.as_str().starts_with("diskward:"));
                    given.counter = made.writes;
                }
                Some(_) => {}
                None if self.holders.guarded.contains(&at) => {}
                None => wrong = Some((holder, "a directory of the host")),
            }
            if self.oracle.has_vanished(&given.volume) {
                wrong = None;
            }
            if wrong.is_some() {
                break;
            }
        }
        if let Some(detail) = wrong.map(|(holder, what)| format!("{holder} wrote to {what}")) {
            self.violate(Guarantee::PathsAreMounted, detail);
        }
    }

    /// Checks a call as it lands.
    pub(super) fn audit_users(&mut self, node: usize, call: &Call) {
        let Some((id, made)) = subject(call).and_then(|id| self.backend.objects.get_key_value(id))
        else {
            return;
        };
        let is_used = made.users.contains(&node);
        let pulls = match call {
            Call::Unpublish { target: path, .. } | Call::Unstage { staging: path, .. } => {
                let mut others = made.targets_on(node).filter(|other| *other != path);
                is_used
                    && made.mount_at(node, path).stands()
                    && (is_staging(path) || others.next().is_none())
            }
            Call::Detach { node_id, .. } => is_used && made.is_attached_on_purpose(node_id),
            Call::Delete { .. } => !made.users.is_empty(),
            _ => false,
        };
        if pulls && !self.oracle.is_overridden(id) {
            let detail = format!("{call:?}, but the volume is in use");
            self.violate(Guarantee::UsersKeepTheirDisks, detail);
        }
    }
}
