//! The step that copies data. It goes through the paths that it was given, and can break off.

use diskward::{
    model::{AssetName, BackendId, Copier, Error, Operation, Request, Text, Transfer},
    rules::copying,
};

use super::{Mutant, World, backend::Mount, data::Data, world::trace};

impl World {
    pub(super) fn start_copy(&mut self, node: usize, step: Operation) {
        let machine = &mut self.machines[node];
        let is_mine = step.member.as_ref() == Some(&machine.name);
        if is_mine
            && machine
                .process
                .as_mut()
                .is_some_and(|it| it.copying.insert(step.key.clone()))
        {
            self.attempt_copy(node, step);
        }
    }

    /// The volume that is mounted where the copy was told that the disk is.
    fn mounted_for(&self, node: usize, transfer: &Transfer, disk: &AssetName) -> Option<BackendId> {
        let path = copying::end(&self.store, &self.machines[node].name, transfer, disk)
            .ok()?
            .path?;
        let found = self
            .backend
            .objects
            .iter()
            .find(|(_, it)| it.mount_at(node, &path) == Mount::Sound);
        found.map(|(id, _)| id.clone())
    }

    /// The volumes of its one or two disks.
    fn ends(&self, node: usize, step: &Operation) -> Option<Vec<BackendId>> {
        let transfer = copying::transfer_of(step)?;
        transfer
            .disks()
            .map(|it| self.mounted_for(node, transfer, it))
            .collect()
    }

    fn attempt_copy(&mut self, node: usize, step: Operation) {
        match self.transact(node, |tx, env| copying::begin_attempt(tx, env, &step.key)) {
            Ok(()) => {}
            Err(Error::Refused(_)) => return,
            Err(_) => {
                let delay = self.retry_pause(node);
                return self.in_process(node, delay, move |world| world.attempt_copy(node, step));
            }
        }
        let ends = self.ends(node, &step);
        let whole = self
            .store
            .rows()
            .find(|it: &&Operation| Some(&it.key) == step.part_of.as_ref());
        let is_import =
            whole.is_some_and(|it| matches!(it.request, Some(Request::ImportDisk { .. })));
        let is_move =
            copying::transfer_of(&step).is_some_and(|it| matches!(it.by, Copier::Sidecar { .. }));
        let data_at = |id| self.backend.objects.get(id).map(|it| it.data);
        let read = if is_import {
            Some(Data::IMPORTED)
        } else {
            ends.iter().flatten().next().and_then(data_at)
        };
        let written = ends
            .iter()
            .flatten()
            .last()
            .cloned()
            .filter(|_| is_import || is_move);
        trace!(
            self,
            "node-{node} copies {read:?} to {written:?} for {}", step.key
        );
        self.write(written.as_ref(), Data::PARTIAL);
        let delay = self.any_pause();
        self.in_process(node, delay, move |world| {
            let is_whole = ends.is_some()
                && world.ends(node, &step) == ends
                && !world.chance(world.scenario.call_faults / 2);
            match read.filter(|_| is_whole) {
                Some(data) if written.is_some() => world.write(written.as_ref(), data),
                Some(data) => world.data.exported(&step, data),
                None => world.reach("copy", "broke off"),
            }
            let is_silent = is_whole || world.is_mutant(Mutant::CopyErrorDropped);
            world.conclude_copy(node, step, (!is_silent).then(|| Text::new("it broke off")));
        });
    }

    fn conclude_copy(&mut self, node: usize, step: Operation, error: Option<Text>) {
        if self
            .transact(node, |tx, env| {
                copying::conclude(tx, env, &step.key, error.as_ref())
            })
            .is_err()
        {
            let delay = self.retry_pause(node);
            self.in_process(node, delay, move |world| {
                world.conclude_copy(node, step, error)
            });
        }
    }
}
