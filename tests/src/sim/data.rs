//! What is on the volumes: the requests that replace it or put it aside, and their audit.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use diskward::model::{
    Asset, AssetId, AssetKind, AssetName, AssetState, BackendId, Map, MoveDisk, Operation,
    OperationKey, OperationState, ProcessId, Request, Standing, Time, TrashCause,
};

use super::{
    Guarantee, World, chores::KEEP, create_disk, name, scenario::one_of, sidecar::MODES,
    store::Change, workload::RequestKind,
};

/// Stands for a volume's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Data {
    /// The empty volume that it began as.
    origin: u64,
    /// How often a holder has written to it since.
    pub version: u64,
}

impl Data {
    pub const IMPORTED: Self = Self::new(u64::MAX);
    pub const PARTIAL: Self = Self::new(u64::MAX - 1);

    pub const fn new(origin: u64) -> Self {
        Self { origin, version: 0 }
    }
}

/// What callers are owed, by what the plugin held when they asked.
#[derive(Default)]
pub struct Expected {
    /// For each restore, move, export and import.
    data: BTreeMap<OperationKey, Data>,
    /// Those that have put it in its place.
    delivered: BTreeMap<OperationKey, Data>,
    /// By true time.
    trashed_at: BTreeMap<AssetId, Time>,
    /// Each disk's snapshots that the schedule took, oldest first.
    scheduled: BTreeMap<AssetId, Vec<AssetId>>,
    rounds: BTreeSet<(AssetId, u64)>,
}

impl Expected {
    pub fn exported(&mut self, step: &Operation, data: Data) {
        self.delivered.extend(step.part_of.clone().zip(Some(data)));
    }
}

impl World {
    pub(super) fn data_request(&mut self, kind: RequestKind, new_name: &str) -> Option<Request> {
        let process = Some(ProcessId { pid: 1, started: 1 });
        Some(match kind {
            RequestKind::Rename => match (self.any_asset()?, name(new_name)) {
                ((AssetKind::Disk, name), new_name) => Request::RenameDisk { name, new_name },
                ((_, name), new_name) => Request::RenameSnapshot { name, new_name },
            },
            RequestKind::Restore => Request::RestoreDisk {
                name: self.any_disk()?,
                snapshot: self.any(|it: &Asset| {
                    (it.at.kind != AssetKind::Disk).then(|| it.at.name.clone())
                })?,
            },
            RequestKind::Move => Request::MoveDisk(MoveDisk {
                name: self.any_disk()?,
                plugin: None,
                profile: Some(name(one_of(&mut self.rng, MODES))),
                size: None,
                parameters: Map::new(),
            }),
            RequestKind::Export => Request::ExportDisk {
                name: self.any_disk()?,
                is_live: self.chance(25),
                process,
            },
            RequestKind::Import => Request::ImportDisk {
                disk: create_disk(new_name),
                process,
            },
            RequestKind::Group => Request::CreateGroupSnapshot {
                name: name(new_name),
                disks: [self.any_disk()?, self.any_disk()?, self.any_disk()?].into(),
                parameters: Map::new(),
            },
            _ => {
                let name = self.any(|it: &Asset| it.trash.as_ref().map(|_| it.at.name.clone()))?;
                match self.rng.u8(..3) {
                    0 => Request::PurgeTrash {
                        name,
                        if_due: false,
                    },
                    n => Request::RestoreTrash {
                        name,
                        new_name: (n == 1).then(|| self::name(new_name)),
                    },
                }
            }
        })
    }

    /// A copy writes to a volume, which must be no disk's.
    pub(super) fn write(&mut self, volume: Option<&BackendId>, data: Data) {
        let is_a_disk =
            |it: &Asset| volume.is_some() && it.backend_id.as_ref() == volume && !it.is_draft();
        if self.store.rows().any(is_a_disk) {
            self.violate(Guarantee::RightData, format!("a copy writes to {volume:?}"));
        }
        if let Some(made) = volume.and_then(|id| self.backend.objects.get_mut(id)) {
            made.data = data;
        }
    }

    /// `None` once the plugin has done something to it that no host could make good.
    fn data_of(&self, asset: &Asset) -> Option<Data> {
        let id = asset
            .backend_id
            .as_ref()
            .filter(|id| !self.oracle.has_vanished(id))?;
        self.backend.objects.get(id).map(|it| it.data)
    }

    fn named(&self, kind: AssetKind, name: &AssetName) -> Option<Asset> {
        diskward::rules::by_name(&self.store, kind, name).ok()?
    }

    pub(super) fn audit_data(&mut self, changes: &[Change]) {
        for revision in self.store.revisions::<Asset>(changes) {
            if let (Some(before), Some(after)) = revision {
                self.audit_switch(&before, &after);
                self.audit_trashing(&before, &after);
            }
        }
        for revision in self.store.revisions::<Operation>(changes) {
            match revision {
                (None, Some(new)) => self.expect(&new),
                (Some(before), Some(after)) if before.state != after.state => {
                    self.audit_delivery(&after)
                }
                _ => {}
            }
        }
        for revision in self.store.revisions::<Standing>(changes) {
            if let (Some(before), Some(after)) = revision
                && after.taken_at != before.taken_at
                && !self.data.rounds.insert((after.disk, after.round))
            {
                self.violate(
                    Guarantee::OncePerRound,
                    format!("{} was taken twice in round {}", after.disk, after.round),
                );
            }
        }
    }

    fn expect(&mut self, operation: &Operation) {
        let disk = |name| self.named(AssetKind::Disk, name);
        let from = match &operation.request {
            Some(Request::ImportDisk { .. }) => {
                self.data.data.insert(operation.key.clone(), Data::IMPORTED);
                None
            }
            Some(Request::MoveDisk(MoveDisk { name, .. }) | Request::ExportDisk { name, .. }) => {
                disk(name)
            }
            Some(Request::RestoreDisk { name, snapshot }) => {
                match self.named(AssetKind::Snapshot, snapshot) {
                    Some(group) if group.at.kind == AssetKind::Group => {
                        let of_disk = |it: &&Asset| {
                            it.group == Some(group.at.id)
                                && it.source == disk(name).map(|it| it.at.key())
                        };
                        self.store.rows().find(of_disk).cloned()
                    }
                    single => single,
                }
            }
            Some(Request::CreateSnapshot { .. })
                if operation
                    .requested_by
                    .as_ref()
                    .is_some_and(|it| it.as_str().starts_with("schedule")) =>
            {
                let own = self
                    .store
                    .rows()
                    .find(|it: &&Asset| it.created_by == operation.key);
                if let Some((disk, own)) = own.and_then(|it| it.source.zip(Some(it.at.id))) {
                    self.data.scheduled.entry(disk.id).or_default().push(own);
                }
                None
            }
            Some(Request::PurgeTrash { name, if_due }) => return self.audit_purge(name, *if_due),
            _ => None,
        };
        let data = from.and_then(|it| self.data_of(&it));
        self.data.data.extend(Some(operation.key.clone()).zip(data));
    }

    /// A disk gets another volume, or a draft becomes a disk, only with the right data.
    fn audit_switch(&mut self, before: &Asset, after: &Asset) {
        let is_exchanged =
            before.state != AssetState::Creating && before.backend_id != after.backend_id;
        if is_exchanged {
            self.oracle.follow_volume(after);
        }
        if after.trash.is_some() || after.is_draft() || !(is_exchanged || before.is_draft()) {
            return;
        }
        let Some(by) = before.reservation.as_ref().map(|it| &it.by) else {
            return self.violate(
                Guarantee::RightData,
                format!("{} has another volume, unasked", after.at),
            );
        };
        let (wanted, found) = (self.data.data.get(by).copied(), self.data_of(after));
        self.data
            .delivered
            .insert(by.clone(), found.or(wanted).unwrap_or(Data::PARTIAL));
        if wanted
            .zip(found)
            .is_some_and(|(wanted, found)| wanted != found)
            || (&before.at, &before.labels) != (&after.at, &after.labels)
        {
            self.violate(
                Guarantee::RightData,
                format!("{by} gave {} {found:?}, not {wanted:?}", after.at),
            );
        }
    }

    fn audit_delivery(&mut self, operation: &Operation) {
        let Some(request) = operation.request.as_ref().filter(|it| it.has_steps()) else {
            return;
        };
        let (key, is_finished) = (&operation.key, operation.state == OperationState::Finished);
        let (wanted, delivered) = (self.data.data.get(key), self.data.delivered.get(key));
        let is_right = match (request, delivered) {
            (Request::ExportDisk { .. }, Some(read)) => {
                !is_finished
                    || wanted
                        .is_none_or(|it| it.origin == read.origin && it.version <= read.version)
            }
            (_, delivered) => is_finished == delivered.is_some(),
        };
        if !is_right {
            self.violate(
                Guarantee::RightData,
                format!(
                    "{key} is {}, having delivered {delivered:?} for {wanted:?}",
                    operation.state
                ),
            );
        }
    }

    fn audit_trashing(&mut self, before: &Asset, after: &Asset) {
        let Some(entry) = after.trash.as_ref().filter(|_| before.trash.is_none()) else {
            return;
        };
        self.data.trashed_at.insert(after.at.id, self.now);
        self.reach(
            "trash",
            match entry.cause {
                TrashCause::Destroyed => "destroyed",
                TrashCause::Replaced => "replaced",
                TrashCause::Unfinished => "unfinished",
                TrashCause::Pruned => "pruned",
            },
        );
        if entry.cause != TrashCause::Pruned {
            return;
        }
        let own = after
            .source
            .and_then(|disk| self.data.scheduled.get(&disk.id));
        let Some(newer) =
            own.and_then(|all| Some(&all[all.iter().position(|it| *it == after.at.id)? + 1..]))
        else {
            return self.violate(
                Guarantee::NoLoss,
                format!("{} is pruned, and is not the schedule's", before.at),
            );
        };
        let stays = |it: &&Asset| {
            newer.contains(&it.at.id) && it.trash.is_none() && it.state == AssetState::Ready
        };
        // One that the schedule never came to count is dropped, since its submission seemed to fail.
        if before.scheduled.is_some() && self.store.rows().filter(stays).count() < KEEP {
            self.violate(
                Guarantee::NoLoss,
                format!("{} is pruned with too few newer ones ready", before.at),
            );
        }
    }

    fn audit_purge(&mut self, id: &AssetName, is_unasked: bool) {
        let Some(asset) = self.store.rows().find(|it: &&Asset| it.at.name == *id) else {
            return;
        };
        let is_kept = asset
            .trash
            .as_ref()
            .is_some_and(|it| matches!(it.cause, TrashCause::Destroyed | TrashCause::Replaced));
        let owed = self
            .scenario
            .trash_for
            .filter(|_| is_kept && is_unasked)
            .unwrap_or(Duration::ZERO);
        let is_cut_from_it = |it: &&Asset| {
            let made = it
                .backend_id
                .as_ref()
                .and_then(|id| self.backend.objects.get(id));
            it.at.kind == AssetKind::Snapshot
                && it.csi_name.is_some()
                && made.is_some_and(|it| it.source.is_some() && it.source == asset.backend_id)
        };
        let why = if self.now < self.data.trashed_at[&asset.at.id] + owed {
            "before its time"
        } else if self.backend.ties_snapshots
            && self.data_of(asset).is_some()
            && self.store.rows().any(|it| is_cut_from_it(&it))
        {
            "from under its snapshot"
        } else {
            return;
        };
        self.violate(Guarantee::NoLoss, format!("{id} is purged {why}"));
    }
}
