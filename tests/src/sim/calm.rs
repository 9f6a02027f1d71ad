//! The second phase: the faults stop, and everything must come to an end. An operator
//! steps in only for what the product says needs one, so no lost wake-up is covered up.

use diskward::model::{
    Asset, AssetKind, AssetState, Claim, ClaimState, Detachment, Finding, Intent, Member,
    NextAttempt, Operation, Pause, Publication, PublishDisk, Release, Request, Sequence,
    Unpublishing, Update, Work,
};

use super::{
    Guarantee, Scenario, World, name, publish,
    scenario::{LEASE, POLICY},
    scheduler::{FRAMEWORK, Message},
    sidecar::plugin,
    unpublish,
    world::trace,
};

const ROUNDS: u32 = 24;

impl World {
    pub fn calm_down(&mut self) {
        trace!(self, "the faults stop");
        self.scenario = Scenario {
            call_faults: 0,
            snapshot_every: None,
            commit_faults: 0,
            ..self.scenario.clone()
        };
        for machine in &mut self.machines {
            machine.freezes_at_next_create = false;
        }
        self.stop_interfering();
        for _ in 0..ROUNDS {
            for node in 0..self.machines.len() {
                self.check_mounts(node);
                self.poll_chores(node);
            }
            self.run_for(POLICY.settle_window);
            if self.report.violation.is_some()
                || (!self.step_in()
                    && self.is_quiet()
                    && self.now > self.stirred_at + LEASE
                    && self.unsound_path(true).is_none()
                    && self.wrong_bind().is_none()
                    && self.pathless_hold().is_none())
            {
                break;
            }
        }
        // After the clock was set back, one round can take an old change for a racing one.
        for _ in 0..2 {
            self.list();
            self.run_for(POLICY.settle_window);
        }
        self.prune();
        if let Some((guarantee, detail)) = self.loose_end() {
            self.violate(guarantee, detail);
        }
    }

    /// Whether there was anything for an operator or a leader to do.
    fn step_in(&mut self) -> bool {
        let mut requests = Vec::new();
        for pause in self.store.rows::<Pause>() {
            let node = self.machines.iter().position(|it| it.site == pause.site);
            let name = plugin();
            requests.push((node.unwrap_or(0), Request::ResumePlugin { name }));
        }
        for member in self.store.rows::<Member>().filter(|member| member.draining) {
            let name = member.name.clone();
            requests.push((0, Request::UndrainMember { name }));
        }
        // Only reconciliation tells an eviction that its volume has vanished.
        if self.store.rows().any(|it: &Intent| it.work.is_evict()) {
            self.list();
        }
        let mut hurried = Vec::new();
        for intent in self.store.rows::<Intent>() {
            let node = self
                .machines
                .iter()
                .position(|m| Some(&m.name) == intent.pinned_to.as_ref());
            match self.remedy(intent) {
                Some(request) => requests.push((node.unwrap_or(0), request)),
                None if self.is_stuck_behind_parked(intent) => {
                    hurried.extend(intent.operation.clone())
                }
                None => {}
            }
        }
        let resubscribe = self
            .store
            .rows()
            .any(|update: &Update| update.acknowledged_at.is_none());
        if resubscribe {
            self.post(Message::Subscribe);
        }
        let acted = resubscribe || !requests.is_empty() || !hurried.is_empty();
        for key in hurried {
            self.retry_now(0, &key);
        }
        for (node, request) in requests {
            self.ask(node, request);
        }
        acted
    }

    fn is_stuck_behind_parked(&self, intent: &Intent) -> bool {
        let is_parked_ahead = |other: &Intent| {
            other.asset == intent.asset
                && other.position <= intent.position
                && other.progress.next_attempt == NextAttempt::Parked
        };
        self.store.rows().any(is_parked_ahead)
    }

    /// The repair for work that is parked, or that needs something which is gone.
    fn remedy(&self, intent: &Intent) -> Option<Request> {
        let is_parked = intent.progress.next_attempt == NextAttempt::Parked;
        let is_gone = |id| !self.backend.objects.contains_key(id);
        let disk = self
            .store
            .rows()
            .find(|a: &&Asset| Some(a.at.key()) == intent.asset);
        let has_lost_volume = disk
            .and_then(|disk| disk.backend_id.as_ref())
            .is_some_and(is_gone);
        let (id, name) = (intent.id, disk.map(|it| it.at.name.as_str()));
        let error = intent.progress.last_error.as_ref();
        let spares_archive = error.is_some_and(|it| it.as_str().contains("archived once"));
        match &intent.work {
            Work::Delete(deletion) if is_parked && spares_archive => {
                let name = self::name(name?);
                Some(match deletion.object.kind {
                    AssetKind::Disk => Request::ForgetDisk { name },
                    AssetKind::Snapshot | AssetKind::Group => Request::ForgetSnapshot { name },
                })
            }
            Work::Leftover(leftover) if is_parked => {
                let order = &leftover.order;
                let is_hopeless = spares_archive
                    || (self.backend.id_of(&order.csi_name).is_none()
                        && self.backend.refusal(order).is_some());
                Some(match is_hopeless {
                    true => Request::DismissLeftover { id },
                    false => Request::RetryLeftover { id },
                })
            }
            Work::Detach(Detachment {
                member,
                force: false,
            }) if has_lost_volume => Some(Request::DetachDisk {
                name: self::name(name?),
                member: member.clone(),
                force: true,
            }),
            Work::Publish(mount) if has_lost_volume => {
                Some(unpublish(name?, mount.holder.as_str(), Release::Force))
            }
            Work::Unpublish(Unpublishing {
                holder,
                force: false,
            }) if has_lost_volume => Some(unpublish(name?, holder.as_str(), Release::Force)),
            Work::Unpublish(Unpublishing { holder, .. })
                if is_parked && intent.operation.is_none() =>
            {
                Some(unpublish(name?, holder.as_str(), Release::All))
            }
            Work::Publish(mount) if is_parked => {
                let publication = self.store.rows().find(|p: &&Publication| {
                    Some(&p.disk) == intent.asset.as_ref()
                        && Some(&p.member) == intent.pinned_to.as_ref()
                })?;
                let slot = publication.holds.get(&mount.holder)?.slot;
                Some(Request::PublishDisk(PublishDisk {
                    read_only: publication.targets.get(&slot)?.read_only,
                    ..publish(name?, mount.holder.as_str())
                }))
            }
            _ => None,
        }
    }

    fn pathless_hold(&self) -> Option<String> {
        self.store.rows::<Publication>().find_map(|it| {
            let holder = it.holds.keys().find(|name| it.path_for(name).is_none())?;
            Some(format!("{holder} holds {} with no path", it.disk.id))
        })
    }

    fn loose_end(&self) -> Option<(Guarantee, String)> {
        let store = &self.store;
        let unfinished = |detail| Some((Guarantee::WorkEnds, detail));
        if let Some(intent) = store.rows::<Intent>().min_by_key(|intent| intent.position) {
            return unfinished(format!("an intent remains: {intent:?}"));
        }
        if let Some(operation) = store.rows::<Operation>().find(|op| op.is_pending()) {
            return unfinished(format!("operation {} is still pending", operation.key));
        }
        if let Some(sequence) = store.rows::<Sequence>().next() {
            return unfinished(format!("a sequence remains: {sequence:?}"));
        }
        if let Some(operation) = store.rows::<Operation>().find(|op| !op.is_delivered()) {
            return unfinished(format!("operation {} can never be pruned", operation.key));
        }
        if let Some(id) = self
            .scheduler
            .unanswered()
            .filter(|_| !self.is_retired(FRAMEWORK))
        {
            return Some((
                Guarantee::NoLostAnswer,
                format!("nobody heard how {id} ended"),
            ));
        }
        for operation in store.rows::<Operation>().filter(|operation| operation.kept) {
            if !store
                .rows()
                .any(|asset: &Asset| asset.created_by == operation.key)
            {
                return unfinished(format!("operation {} is kept for ever", operation.key));
            }
        }
        for claim in store.rows::<Claim>() {
            let is_stale = match &claim.state {
                ClaimState::Held(at) => !store.rows().any(|asset: &Asset| asset.at.key() == *at),
                ClaimState::Deleting(_) => true,
                ClaimState::Deleted(_) | ClaimState::Released | ClaimState::Ignored => false,
            };
            if is_stale {
                return unfinished(format!("a claim outlived its reason: {claim:?}"));
            }
        }
        if let Some(asset) = store.rows::<Asset>().find(|it| it.reservation.is_some()) {
            return unfinished(format!("{} is reserved for ever", asset.at));
        }
        if let Some(detail) = self.pathless_hold() {
            return unfinished(detail);
        }
        if let Some(detail) = self.unsound_path(true).or(self.wrong_bind()) {
            return Some((Guarantee::PathsAreMounted, detail));
        }
        for asset in store.rows::<Asset>() {
            let exists = (asset.backend_id.iter()).any(|id| self.backend.objects.contains_key(id));
            let truth = if exists {
                AssetState::Ready
            } else {
                AssetState::Missing
            };
            if asset.state != truth {
                return unfinished(format!("{} is {}, not {truth}", asset.at, asset.state));
            }
        }
        for (id, made) in &self.backend.objects {
            let disk = store
                .rows()
                .find(|asset: &&Asset| asset.backend_id.as_ref() == Some(id));
            let is_published = store
                .rows()
                .any(|p: &Publication| disk.is_some_and(|d| d.at.key() == p.disk));
            if made.is_on_a_node() && !is_published && !self.oracle.is_forced(id) {
                return unfinished(format!("{id} was left mounted or attached"));
            }
            let is_wanted = |node_id: &String| {
                (self.store.rows()).any(|it: &Publication| {
                    disk.is_some_and(|disk| disk.at.key() == it.disk)
                        && (it.node_id.as_ref() == Some(node_id)
                            || it.former_nodes.contains(node_id))
                })
            };
            if let Some(node_id) = made.loose.iter().find(|it| !is_wanted(it))
                && !self.oracle.is_forced(id)
                && !self.oracle.is_spared(id)
                && disk.is_some()
            {
                return unfinished(format!("{id} was left attached to {node_id}"));
            }
            let is_ignored =
                |claim: &Claim| claim.object.id == *id && claim.state == ClaimState::Ignored;
            let is_reported = store
                .rows()
                .any(|finding: &Finding| finding.object.id == *id);
            if disk.is_none()
                && made.kind != AssetKind::Group
                && self.can_list()
                && !is_reported
                && !store.rows().any(is_ignored)
            {
                return Some((Guarantee::NoOrphan, format!("{id} is not even reported")));
            }
        }
        None
    }
}
