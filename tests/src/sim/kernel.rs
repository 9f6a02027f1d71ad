//! The nodes' kernels: what happens to mounts behind our back, and what a look shows.

use std::path::PathBuf;

use diskward::{
    model::{
        Asset, AssetKey, BackendId, Capability, Condition, Flaw, Intent, MountQuery, MountReport,
        Part, Publication, StepState, Text, Work,
    },
    rules::mounts,
};

use super::{
    Mutant, World,
    backend::{Made, Mount},
    scenario::one_of,
    world::trace,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Interference {
    /// Somebody unmounts one path.
    LoseOne,
    LoseAll,
    /// The server of the mounts dies.
    Kill,
    /// It stops answering for a while.
    Hang,
    Detach,
    /// The node gets a new id, with or without a reboot.
    Rename,
    /// A process keeps a file open for a while, whether or not its holder unpublishes.
    Use,
}

impl World {
    pub(super) fn interfere(&mut self) {
        use Interference::*;
        let what = one_of(
            &mut self.rng,
            [
                LoseOne, LoseAll, Kill, Kill, Hang, Detach, Rename, Use, Use, Use,
            ],
        );
        if self.chance(15) {
            self.lose_a_bind();
        }
        let mounted = self.live_mounts();
        if let Some((id, node, path)) = self.rng.choice(mounted) {
            self.interfere_with(what, id, node, path);
        }
    }

    /// The disk's holders are slow to close their files.
    pub(super) fn keep_open(&mut self, disk: &AssetKey) {
        let volume = self.volume_of(disk);
        for (id, node, path) in self.live_mounts() {
            if Some(&id) == volume.as_ref() {
                self.interfere_with(Interference::Use, id, node, path);
            }
        }
    }

    fn live_mounts(&self) -> Vec<(BackendId, usize, PathBuf)> {
        let mut mounted = Vec::new();
        for (id, made) in &self.backend.objects {
            let live = made.mounts.iter().filter(|(_, it)| it.stands());
            mounted.extend(live.map(|((node, path), _)| (id.clone(), *node, path.clone())));
        }
        mounted
    }

    pub fn interfere_with(
        &mut self,
        what: Interference,
        id: BackendId,
        node: usize,
        path: PathBuf,
    ) {
        let attaches = self.backend.has(Capability::PublishUnpublishVolume);
        // A user that comes between a look and its call is beyond any host.
        let is_shown = |it: &Publication| {
            it.member == self.machines[node].name
                && (it.holds.keys()).any(|holder| it.target_for(holder).as_ref() == Some(&path))
        };
        let may_use = self.store.rows().any(is_shown);
        let Some(made) = self.backend.objects.get_mut(&id) else {
            return;
        };
        // A cancel can give the path back while a look is still on its way to the ledger.
        let may_use = may_use && self.now.since(made.looked_at).as_millis() > 20;
        match what {
            Interference::Use if may_use && made.mount_at(node, &path) == Mount::Sound => {
                made.users.insert(node);
            }
            Interference::Use => return,
            Interference::LoseOne => {
                // The user was on this path. Otherwise it would move to another between a look and its call.
                if made.targets_on(node).any(|it| *it == path) && made.targets_on(node).count() > 1
                {
                    made.users.remove(&node);
                }
                made.mounts.insert((node, path.clone()), Mount::Lost);
            }
            Interference::LoseAll => made.set_mounts(node, Mount::Lost),
            Interference::Detach if attaches => made.cut_off(node),
            Interference::Kill | Interference::Detach => made.set_mounts(node, Mount::Dead),
            Interference::Hang => made.set_mounts(node, Mount::Hung),
            Interference::Rename => {
                match self.rng.bool() {
                    true => self.reboot(node),
                    false => self.crash(node),
                }
                self.backend.rename(node);
            }
        }
        trace!(
            self,
            "on node-{node}, {what:?} befalls {id} at {}",
            path.display()
        );
        self.reach("mount", what.into());
        if what != Interference::Use {
            self.holders.disturb(node, &id);
        }
        self.stirred_at = self.now;
        let (lasts, noticed) = (self.any_pause() * 2, self.any_pause());
        self.after(noticed, move |world| world.check_mounts(node));
        self.after(lasts, move |world| {
            match (what, world.backend.objects.get_mut(&id)) {
                (Interference::Hang, Some(made)) => made.set_mounts(node, Mount::Sound),
                (Interference::Use, Some(made)) => drop(made.users.remove(&node)),
                _ => {}
            }
        });
    }

    pub(super) fn stop_interfering(&mut self) {
        for (id, made) in &mut self.backend.objects {
            made.users.clear();
            // An operator who gave up on a detach does it by hand.
            if self.oracle.is_forced(id) && !made.mounts.values().any(|it| it.stands()) {
                let loose = std::mem::take(&mut made.loose);
                made.attached.retain(|it| !loose.contains(it));
            }
            (0..self.machines.len()).for_each(|node| made.set_mounts(node, Mount::Sound));
        }
    }

    pub(super) fn volume_of(&self, disk: &AssetKey) -> Option<BackendId> {
        let disk = self.store.rows().find(|it: &&Asset| it.at.id == disk.id)?;
        disk.backend_id.clone()
    }

    fn condition(
        &self,
        made: Option<&Made>,
        node: usize,
        query: &MountQuery,
        part: Part,
    ) -> Condition {
        let path = query.dir.join(part.file_name());
        let is_hidden = part == Part::Staging && self.is_mutant(Mutant::RefusedStageIsDown);
        match made.map(|it| it.mount_at(node, &path)) {
            _ if is_hidden
                && query
                    .parts
                    .get(&part)
                    .is_some_and(|it| it.mark == StepState::Down) =>
            {
                Condition::Bare
            }
            // The simulator's volumes vanish from under their mounts, and only a listing tells.
            None if part == Part::Staging => Condition::Bare,
            None | Some(Mount::Sound) => Condition::Sound,
            Some(Mount::Dead) if self.is_mutant(Mutant::DeadMountsPass) => Condition::Sound,
            Some(Mount::Dead) => Condition::Flawed(Flaw::Dead),
            Some(Mount::Hung) => Condition::Flawed(Flaw::Hung),
            Some(Mount::Lost)
                if part == Part::Staging
                    && !made.is_some_and(|it| it.mounts.contains_key(&(node, path))) =>
            {
                Condition::Bare
            }
            Some(Mount::Lost) => Condition::Flawed(Flaw::Lost),
        }
    }

    fn peek(&self, node: usize, id: Option<&BackendId>, of: MountQuery) -> MountReport {
        let made = id.and_then(|id| self.backend.objects.get(id));
        let condition = |part: &Part| (*part, self.condition(made, node, &of, *part));
        let parts = of.parts.keys().map(condition).collect();
        let mut report = MountReport::new(of, parts);
        self.look_at_binds(node, id, &mut report);
        report
    }

    /// The inspection of an intent that has its disk's turn.
    pub(super) fn inspect(&mut self, node: usize, intent: &Intent, of: MountQuery) -> MountReport {
        let id = match &intent.work {
            Work::Evict(eviction) => Some(eviction.volume.clone()),
            _ => intent.asset.as_ref().and_then(|disk| self.volume_of(disk)),
        };
        let mut report = self.look_for_users(node, id.clone(), of);
        self.change_binds(node, id.as_ref(), &mut report);
        report
    }

    fn look_for_users(
        &mut self,
        node: usize,
        id: Option<BackendId>,
        of: MountQuery,
    ) -> MountReport {
        let mut report = self.peek(node, id.as_ref(), of);
        let sees_users = !self.is_mutant(Mutant::UsersUnseen);
        let Some((id, made)) =
            id.and_then(|id| self.backend.objects.get_mut(&id).map(|it| (id, it)))
        else {
            return report;
        };
        let Some(step) = report.of.before else {
            self.holders.look(node, &id);
            trace!(self, "node-{node} sees {:?} of {id}", report.parts);
            return report;
        };
        let path = Part::of(step).map(|part| report.of.dir.join(part.file_name()));
        let mount = path
            .clone()
            .and_then(|path| made.mounts.get_mut(&(node, path)));
        if let Some(dead @ Mount::Dead) = mount {
            *dead = Mount::Lost;
        }
        made.looked_at = self.now;
        let is_last = !made
            .targets_on(node)
            .any(|other| Some(other) != path.as_ref());
        if sees_users && is_last && made.users.contains(&node) {
            report.user = Some(Text::new("a process"));
            self.reach("teardown", "met a user");
        }
        trace!(
            self,
            "node-{node} sees {:?} and {:?} of {id} before {step:?}", report.parts, report.user
        );
        report
    }

    /// The regular check. What it saw is reported a moment later, and may be stale by then.
    pub fn check_mounts(&mut self, node: usize) {
        let name = &self.machines[node].name;
        let here = self
            .store
            .rows()
            .filter(|it: &&Publication| it.member == *name);
        let mut news = Vec::new();
        for publication in here {
            let id = self.volume_of(&publication.disk);
            let report = self.peek(node, id.as_ref(), publication.query(None));
            if mounts::is_news(publication, &report) {
                news.push((publication.disk.id, report));
            }
        }
        for (disk, report) in news {
            let delay = self.any_pause() / 8;
            self.in_process(node, delay, move |world| {
                trace!(world, "node-{node} reports {:?}", report.parts);
                drop(world.transact(node, |tx, env| {
                    mounts::record(tx, env, disk, &report, false)
                }));
            });
        }
    }
}
