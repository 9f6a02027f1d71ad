//! The safety checks. What may be deleted, and what must be tracked, is worked out
//! from what callers asked and were told, and judged by the plugin's own state.

use std::collections::{BTreeMap, BTreeSet};

use diskward::model::{
    Alias, Asset, AssetId, AssetState, BackendId, Call, CsiName, Difference, Finding, Framework,
    Intent, IntentId, NextAttempt, Operation, OperationId, OperationState, Order, Publication,
    Release, Request, Update, UpdateId, Work,
};

use super::{Guarantee, World, store::Change, world::trace};

#[derive(Default)]
pub struct Oracle {
    /// Each create as it was first sent.
    orders: BTreeMap<CsiName, Order>,
    created_as: BTreeMap<AssetId, CsiName>,
    /// Creates that failed or were cancelled, and those whose disk was destroyed or forgotten.
    abandoned: BTreeSet<CsiName>,
    /// Beyond the first promise: somebody else's, or taken out of our hands.
    excused: BTreeSet<CsiName>,
    /// Adopted, forgotten or ignored.
    spared: BTreeSet<BackendId>,
    /// Removed behind our back, or by a delete that we no longer waited for.
    vanished: BTreeSet<BackendId>,
    /// An operator has overridden a teardown, so anything may still stand.
    forced: BTreeSet<BackendId>,
    /// Taken from a member that had gone, whose mounts stand until it returns.
    detached: BTreeSet<BackendId>,
    /// Creates sent by a member that had lost its lease, of which only that member knows.
    pub stale_creates: BTreeMap<(usize, IntentId), CsiName>,
    /// What those made can be reported as untracked before it is owned up to.
    pub once_stale: BTreeSet<CsiName>,
    /// The operation that each accepted id stands for, until retention forgets it.
    pub bound: BTreeMap<OperationId, OperationId>,
    /// The update that the transaction under way was asked to acknowledge.
    pub acknowledging: Option<UpdateId>,
}

impl Oracle {
    pub fn excuse(&mut self, name: &CsiName) {
        self.excused.insert(name.clone());
    }

    /// The stated limit: a member that dies takes what only it knew with it.
    pub fn lose_stale_creates(&mut self, node: usize) {
        let lost = self
            .stale_creates
            .extract_if(.., |(sender, _), _| *sender == node);
        self.excused.extend(lost.map(|(_, name)| name));
    }

    pub fn is_excused(&self, name: &CsiName) -> bool {
        self.excused.contains(name)
    }

    /// Two records have exchanged their volumes.
    pub fn follow_volume(&mut self, asset: &Asset) {
        match asset.csi_name.clone() {
            Some(name) => self.created_as.insert(asset.at.id, name),
            None => self.created_as.remove(&asset.at.id),
        };
    }

    pub fn vanish(&mut self, id: &BackendId) {
        self.vanished.insert(id.clone());
    }

    pub fn force(&mut self, id: Option<BackendId>) {
        self.forced.extend(id);
    }

    pub fn is_spared(&self, id: &BackendId) -> bool {
        self.spared.contains(id)
    }

    pub fn has_vanished(&self, id: &BackendId) -> bool {
        self.vanished.contains(id)
    }

    /// Whether an operator has answered for calls that are out of order.
    pub fn is_overridden(&self, id: &BackendId) -> bool {
        self.is_forced(id) || self.detached.contains(id)
    }

    pub fn is_forced(&self, id: &BackendId) -> bool {
        self.forced.contains(id) || self.has_vanished(id)
    }
}

impl World {
    /// Checks one committed transaction.
    pub(super) fn audit(&mut self, changes: &[Change]) {
        if changes.iter().all(Change::is_renewal) {
            return;
        }
        for (before, after) in self.store.revisions::<Operation>(changes) {
            match (before, after) {
                (before, Some(after)) => self.audit_operation(before.as_deref(), &after),
                (Some(pruned), None) => self.audit_pruning(&pruned),
                (None, None) => {}
            }
        }
        for revision in self.store.revisions::<Alias>(changes) {
            if let (Some(pruned), None) = revision {
                self.oracle.bound.remove(&pruned.key.id);
            }
        }
        for (before, after) in self.store.revisions::<Update>(changes) {
            let is_owed = |update: &Update| update.acknowledged_at.is_none();
            if let Some(update) = before.filter(|before| is_owed(before))
                && !after.is_some_and(|after| is_owed(&after))
                && self.oracle.acknowledging != Some(update.id)
                && !self.is_retired(update.framework.as_str())
            {
                let detail = format!("an update of {} was discarded", update.operation);
                self.violate(Guarantee::NoLostAnswer, detail);
            }
        }
        for (before, after) in self.store.revisions::<Intent>(changes) {
            if let Some(after) = after {
                self.audit_intent(before.as_deref(), &after);
            }
        }
        for (_, after) in self.store.revisions::<Finding>(changes) {
            if let Some(finding) = after {
                self.audit_finding(&finding);
            }
        }
        self.audit_sequences(changes);
        self.audit_data(changes);
        self.audit_backend();
    }

    pub(super) fn is_retired(&self, framework: &str) -> bool {
        let framework = self.store.row::<Framework>(framework);
        framework.is_some_and(|framework| framework.retired)
    }

    fn audit_operation(&mut self, before: Option<&Operation>, operation: &Operation) {
        let (key, state) = (&operation.key, operation.state);
        match before {
            Some(before) if before.state == state => return,
            Some(before) if !before.is_pending() => {
                let detail = format!("operation {key} went from {} to {state}", before.state);
                self.violate(Guarantee::NoLostAnswer, detail);
            }
            Some(_) | None => {}
        }
        let message = operation.message.as_ref().map_or("", |text| text.as_str());
        trace!(self, "  operation {key} is {state} {message}");
        self.reach(operation.kind(), state.into());
        let reports = |update: &Update| {
            update.operation == key.id && update.state == state && update.acknowledged_at.is_none()
        };
        if let Some(framework) = &key.framework
            && !self.is_retired(framework.as_str())
            && !self.store.rows().any(reports)
        {
            let detail = format!("operation {key} became {state} with no update");
            self.violate(Guarantee::NoLostAnswer, detail);
        }
        self.learn_from(operation);
        if state == OperationState::Finished {
            self.audit_mounting(operation);
        }
    }

    /// Notes what an operation's new state allows from now on.
    fn learn_from(&mut self, operation: &Operation) {
        use OperationState::{Cancelled, Failed, Finished, Pending};
        let (oracle, Some(request)) = (&mut self.oracle, &operation.request) else {
            return;
        };
        let id = operation.backend_id.clone();
        let asset = operation.asset.as_ref().map(|asset| asset.id);
        let name = id
            .as_ref()
            .and_then(|id| self.backend.names.get(id))
            .cloned();
        match (request, operation.state) {
            (
                Request::CreateDisk(_)
                | Request::CreateScratchDisk(_)
                | Request::CreateSnapshot { .. }
                | Request::CreateGroupSnapshot { .. },
                state,
            ) => {
                let name = operation.csi_name.clone();
                oracle.created_as.extend(asset.zip(name.clone()));
                // Testing a plugin can make a second volume, which is as unwanted.
                let is_scratch = |it: &Asset| it.scratch && Some(it.at.id) == asset;
                if self.store.rows().any(is_scratch) || matches!(state, Failed | Cancelled) {
                    oracle.abandoned.extend(name);
                }
            }
            (
                Request::DestroyDisk { .. }
                | Request::DestroySnapshot { .. }
                | Request::PurgeTrash { .. },
                Finished,
            ) if !self
                .store
                .rows()
                .any(|it: &Asset| Some(it.at.id) == asset && it.trash.is_some()) =>
            {
                let name = asset.and_then(|asset| oracle.created_as.get(&asset));
                oracle.abandoned.extend(name.cloned());
            }
            (
                Request::AdoptDisk(_)
                | Request::AdoptSnapshot(_)
                | Request::ForgetDisk { .. }
                | Request::ForgetSnapshot { .. }
                | Request::IgnoreUntracked(_),
                Finished,
            ) => {
                let members = self
                    .backend
                    .objects
                    .iter()
                    .filter(|(_, it)| id.is_some() && it.group == id);
                oracle.spared.extend(members.map(|(id, _)| id.clone()));
                oracle.spared.extend(id);
                // The volume is spared, but another that a late create makes is nobody's.
                let made_as = asset.and_then(|asset| oracle.created_as.get(&asset));
                oracle.abandoned.extend(made_as.cloned());
                oracle.excused.extend(name);
            }
            (Request::DeleteUntracked(_), Pending) => oracle.excused.extend(name),
            (Request::SettleLeftover { .. } | Request::DismissLeftover { .. }, _) => {
                oracle.excused.extend(operation.csi_name.clone());
            }
            (Request::UnpublishDisk { release, .. }, _) if *release == Release::Force => {
                oracle.forced.extend(id);
            }
            (Request::DetachDisk { force: true, .. }, _) => oracle.forced.extend(id),
            (Request::DetachDisk { force: false, .. }, _) => oracle.detached.extend(id),
            (Request::RemoveMember { .. }, Finished) => oracle.forced.append(&mut oracle.detached),
            _ => {}
        }
    }

    fn audit_pruning(&mut self, operation: &Operation) {
        let key = &operation.key;
        self.reach("operation", "pruned");
        self.scheduler.forget_pruned(key);
        self.oracle.bound.retain(|_, bound| *bound != key.id);
        let is_owed = |update: &Update| {
            key.framework.is_some()
                && update.operation == key.id
                && update.acknowledged_at.is_none()
        };
        let came_of_it = |intent: &Intent| {
            intent.asset.is_some() && intent.leftover().is_some_and(|l| l.origin == *key)
        };
        if operation.is_pending()
            || self.store.rows().any(is_owed)
            || self.store.rows().any(came_of_it)
            || self
                .store
                .rows()
                .any(|disk: &Asset| disk.created_by == *key)
        {
            let detail = format!("operation {key} was pruned while it still mattered");
            self.violate(Guarantee::NoLostAnswer, detail);
        }
    }

    fn audit_intent(&mut self, before: Option<&Intent>, intent: &Intent) {
        let stage = |intent: &Intent| match intent.leftover() {
            _ if intent.progress.next_attempt == NextAttempt::Parked => Some("parked"),
            Some(leftover) if leftover.order.any_size => Some("replayed without its size"),
            Some(leftover) if leftover.is_final => Some("became a final leftover"),
            Some(_) => Some("became a leftover"),
            None => None,
        };
        if let Some(event) = stage(intent).filter(|now| before.and_then(stage) != Some(now)) {
            trace!(self, "  intent {:.8} {event}", intent.id.to_string());
            self.reach("intent", event);
        }
        let blocks = |other: &Intent| {
            matches!(other.work, Work::Delete(_) | Work::Leftover(_))
                && other.asset == intent.asset
                && other.position < intent.position
        };
        if self.store.rows().any(blocks) {
            let detail = format!("{:?} waits behind a delete or a leftover", intent.work);
            self.violate(Guarantee::WorkEnds, detail);
        }
        if let (Some(old), Some(new)) = (before.and_then(|b| b.owner.as_ref()), &intent.owner)
            && old.member != new.member
        {
            self.reach("intent", "taken over");
        }
    }

    fn audit_finding(&mut self, finding: &Finding) {
        let id = &finding.object.id;
        let name = self.backend.names.get(id);
        let is_true = match &finding.difference {
            Difference::Untracked { .. } | Difference::Undeleted => name.is_some_and(|name| {
                self.oracle.is_excused(name) || self.oracle.once_stale.contains(name)
            }),
            Difference::Missing { .. } => self.oracle.has_vanished(id),
            Difference::Resized { recorded, .. } => {
                let made = self.backend.objects.get(id);
                self.oracle.has_vanished(id) || made.is_some_and(|m| m.size != Some(*recorded))
            }
            Difference::Unsettled { .. } => true,
        };
        let kind = (&finding.difference).into();
        trace!(self, "  {id} is reported as {kind}");
        self.reach("finding", kind);
        if !is_true {
            let detail = format!("{id} was reported as {kind}");
            self.violate(Guarantee::NoFalseFinding, detail);
        }
    }

    /// Checks a call as it leaves.
    pub(super) fn audit_call(&mut self, call: &Call) {
        match call {
            Call::Create(order) => {
                let name = &order.csi_name;
                let replaces = |asset: &Asset| {
                    asset.csi_name.as_ref() == Some(name)
                        && matches!(asset.state, AssetState::Ready | AssetState::Missing)
                };
                if self.store.rows().any(replaces) {
                    self.violate(Guarantee::NoLoss, format!("ready {name} was replayed"));
                }
                // Only a create that nobody wants may be sent without its size.
                let any_size = order.any_size && self.oracle.abandoned.contains(name);
                let first = self.oracle.orders.entry(name.clone());
                let first = first.or_insert_with(|| order.clone()).clone();
                if (Order { any_size, ..first }) != *order {
                    let detail = format!("the replay of {name} differs from the first send");
                    self.violate(Guarantee::CallDiscipline, detail);
                }
            }
            Call::Delete { id, .. } => {
                if let Some(why) = self.reason_to_keep(id) {
                    self.violate(Guarantee::NoLoss, format!("{id} is deleted, but {why}"));
                }
            }
            _ => {}
        }
    }

    fn reason_to_keep(&self, id: &BackendId) -> Option<&'static str> {
        let asks = |operation: &Operation| {
            operation.is_pending()
                && operation.backend_id.as_ref() == Some(id)
                && matches!(
                    operation.request,
                    Some(
                        Request::DestroyDisk { .. }
                            | Request::DestroySnapshot { .. }
                            | Request::PurgeTrash { .. }
                            | Request::DeleteUntracked(_)
                    )
                )
        };
        let holder =
            (self.store.rows::<Asset>()).find(|asset| asset.backend_id.as_ref() == Some(id));
        let is_published = |asset: &Asset| {
            self.store
                .rows()
                .any(|p: &Publication| p.disk == asset.at.key())
        };
        let (oracle, made) = (&self.oracle, self.backend.objects.get(id));
        let name = self.backend.names.get(id);
        if holder.is_some_and(|asset| asset.state != AssetState::Destroying || asset.protected) {
            Some("a record holds it")
        } else if holder.is_some_and(is_published) {
            Some("it has a holder")
        } else if made.is_some_and(|made| made.is_on_a_node()) && !oracle.is_overridden(id) {
            Some("it is still on a node")
        } else if self.store.rows().any(asks) {
            None
        } else if oracle.spared.contains(id) {
            Some("an operator once adopted, forgot or ignored it")
        } else if !name.is_some_and(|name| oracle.abandoned.contains(name)) {
            Some("nobody asked for that")
        } else {
            None
        }
    }

    /// Compares the plugin with the records. This holds at every instant.
    pub(super) fn audit_backend(&mut self) {
        if let Some((guarantee, detail)) = self.discrepancy() {
            self.violate(guarantee, detail);
        }
        self.let_holders_write();
    }

    fn discrepancy(&self) -> Option<(Guarantee, String)> {
        let (store, oracle) = (&self.store, &self.oracle);
        for (id, made) in &self.backend.objects {
            let holds = |asset: &Asset| asset.backend_id.as_ref() == Some(id);
            let can_replay = |i: &Intent| i.work.order().is_some_and(|o| o.csi_name == made.name);
            if !(store.rows().any(holds)
                || store.rows().any(can_replay)
                || oracle.stale_creates.values().any(|name| *name == made.name)
                || oracle.is_excused(&made.name))
            {
                let detail = format!("no record leads to {id}, named {}", made.name);
                return Some((Guarantee::NoOrphan, detail));
            }
        }
        for asset in store.rows::<Asset>() {
            if self.scheduler.was_dropped(&asset.created_by) {
                let detail = format!("dropped id {} made {}", asset.created_by, asset.at);
                return Some((Guarantee::OneLeader, detail));
            }
            let Some(id) = asset
                .backend_id
                .as_ref()
                .filter(|id| !oracle.has_vanished(id))
            else {
                continue;
            };
            if !self.backend.objects.contains_key(id) && asset.state != AssetState::Destroying {
                return Some((Guarantee::NoLoss, format!("{} has lost {id}", asset.at)));
            }
        }
        let unsound = self.unsound_path(false);
        unsound.map(|detail| (Guarantee::PathsAreMounted, detail))
    }
}
