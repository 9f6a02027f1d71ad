//! One user: it has a few disks and snapshots of its own, and does one thing at a time with them.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use diskward::proto::{
    AdoptSnapshot, CreateDisk, CreateSnapshot, DestroyDisk, ExpandDisk, LabelDisk, Named,
    Operation, OperationRef, OperationState, SubmitRequest, create_disk::Source,
    submit_request::Request,
};
use fastrand::Rng;
use tokio::{task::JoinSet, time::timeout};

use super::{
    Breach, Shared,
    notes::{Asset, Files, Notes, Outcome},
    occupant::Stay,
};

pub(super) const MAX_DISKS: usize = 4;
const MAX_SNAPSHOTS: usize = 2;
const SIZE_STEP: u64 = 1 << 20;
const CANCEL_ONE_IN: u8 = 6;
/// How often it uses its paths while it waits for an operation.
const USE_EVERY: Duration = Duration::from_millis(100);

pub struct User {
    prefix: String,
    serial: u64,
    pub(super) rng: Rng,
    pub(super) notes: Notes,
    pub(super) shared: Arc<Shared>,
    pub(super) occupants: JoinSet<Stay>,
}

impl User {
    pub fn new(nth: usize, rng: Rng, shared: Arc<Shared>) -> Self {
        Self {
            prefix: format!("u{nth}"),
            serial: 0,
            rng,
            notes: Notes::default(),
            shared,
            occupants: JoinSet::new(),
        }
    }

    pub async fn work(mut self) -> Notes {
        while !self.shared.stop.load(Ordering::Relaxed) {
            self.use_paths(&[]);
            self.step().await;
        }
        self.notes.stays = self.occupants.join_all().await;
        self.notes
    }

    /// Picks a place for a disk and one for a snapshot, and does what suits what is there.
    async fn step(&mut self) {
        // A workload whose path has failed may restart before the repair has come.
        let is_failing = |it: &Asset| it.mount.as_ref().is_some_and(|it| it.sound_since.is_none());
        if let Some(disk) = self.notes.disks.iter().position(is_failing)
            && self.rng.u8(..3) == 0
        {
            self.publish(disk).await;
            return;
        }
        let (disk, snapshot) = (self.rng.usize(..MAX_DISKS), self.rng.usize(..MAX_SNAPSHOTS));
        let has_snapshot = snapshot < self.notes.snapshots.len();
        let roll = self.rng.u8(..10);
        let Some(is_mounted) = self.notes.disks.get(disk).map(|disk| disk.mount.is_some()) else {
            let other = self.rng.choice(&self.notes.disks).cloned();
            return match (roll, other) {
                (0..3, _) if has_snapshot => {
                    let source = self.notes.snapshots[snapshot].clone();
                    let from = Source::FromSnapshot(source.name.clone());
                    self.create("restore", Some((from, source))).await
                }
                (3..6, Some(source)) => {
                    let from = Source::FromDisk(source.name.clone());
                    self.create("clone", Some((from, source))).await
                }
                _ => self.create("create", None).await,
            };
        };
        if self.rng.u8(..6) == 0 {
            return self.keep(disk).await;
        }
        match roll {
            0 if self.rng.u8(..4) == 0 => self.label(disk).await,
            0 => self.expand(disk).await,
            1 if has_snapshot && self.rng.u8(..3) == 0 => self.protect_for_a_moment(snapshot).await,
            1..3 if has_snapshot => self.destroy_snapshot(snapshot).await,
            1..3 => self.snapshot(disk).await,
            3..5 if is_mounted => drop(self.publish(disk).await),
            5..7 if is_mounted => self.unpublish_occupied(disk).await,
            _ if is_mounted => self.unpublish(disk).await,
            3..7 => drop(self.publish(disk).await),
            _ => self.destroy(disk).await,
        }
    }

    pub(super) async fn create(&mut self, what: &'static str, source: Option<(Source, Asset)>) {
        let name = self.fresh_name();
        let (source, store, size_bytes, files) = match source {
            Some((source, asset)) => (Some(source), asset.store, asset.size_bytes, asset.files),
            None => {
                let store = self.any_store();
                (
                    None,
                    store,
                    self.shared.stores[store].least_bytes,
                    Files::new(),
                )
            }
        };
        let request = Request::CreateDisk(CreateDisk {
            name: name.clone(),
            // A copy takes its source's size, which a cancelled expansion may have changed.
            size_bytes: if source.is_some() { 0 } else { size_bytes },
            source,
            plugin: self.shared.stores[store].name.into(),
            parameters: self.shared.stores[store].parameters.clone(),
            ..Default::default()
        });
        let sidecar = self.near(store);
        if let Some(created) = self.perform(sidecar, what, request).await {
            let id = created.volume_id.unwrap();
            self.notes.disks.push(Asset {
                name,
                data: self.shared.stores[store].data.of(&id),
                id,
                store,
                size_bytes,
                files,
                mount: None,
            });
        }
    }

    async fn snapshot(&mut self, disk: usize) {
        let (name, disk) = (self.fresh_name(), self.notes.disks[disk].clone());
        let request = Request::CreateSnapshot(CreateSnapshot {
            name: name.clone(),
            disk: disk.name.clone(),
            ..Default::default()
        });
        let Some(created) = self.anywhere("snapshot", request).await else {
            return;
        };
        let id = created.snapshot_id.unwrap();
        // Forgetting gives up on an attempt that may yet land, which is the operator's risk.
        if created.attempts == 1 && self.rng.bool() {
            self.adopt_again(&name, &id, &disk).await;
        }
        self.notes.snapshots.push(Asset {
            name,
            data: disk.data.of(&id),
            id,
            mount: None,
            ..disk
        });
    }

    /// Forgets a snapshot, and takes it back.
    async fn adopt_again(&mut self, name: &str, id: &str, disk: &Asset) {
        let forget = Request::ForgetSnapshot(Named { name: name.into() });
        if self.anywhere("forget snapshot", forget).await.is_none() {
            return;
        }
        let adopt = Request::AdoptSnapshot(AdoptSnapshot {
            name: name.into(),
            snapshot_id: id.into(),
            disk: disk.name.clone(),
            ..Default::default()
        });
        let sidecar = self.near(disk.store);
        while self
            .perform(sidecar, "adopt snapshot", adopt.clone())
            .await
            .is_none()
        {}
    }

    async fn destroy(&mut self, disk: usize) {
        let Asset { name, id, .. } = self.notes.disks[disk].clone();
        let request = Request::DestroyDisk(DestroyDisk {
            name,
            if_volume_id: id.clone(),
            now: true,
        });
        if self.condemn("destroy", id, request).await {
            self.notes.disks.swap_remove(disk);
        }
    }

    async fn destroy_snapshot(&mut self, snapshot: usize) {
        let Asset { name, id, .. } = self.notes.snapshots[snapshot].clone();
        let request = Request::DestroySnapshot(Named { name });
        if self.condemn("destroy snapshot", id, request).await {
            self.notes.snapshots.swap_remove(snapshot);
        }
    }

    pub(super) async fn condemn(
        &mut self,
        what: &'static str,
        id: String,
        request: Request,
    ) -> bool {
        let asked = SystemTime::now();
        let destroyed = self.anywhere(what, request).await.is_some();
        // A destroy that failed or was cancelled allows no delete.
        if destroyed {
            self.notes.condemned.insert(id, asked);
        }
        destroyed
    }

    async fn expand(&mut self, disk: usize) {
        let name = self.notes.disks[disk].name.clone();
        let request = Request::ExpandDisk(ExpandDisk {
            name,
            add_bytes: SIZE_STEP,
            size_bytes: 0,
        });
        if let Some(expanded) = self.anywhere("expand", request).await {
            self.notes.disks[disk].size_bytes = expanded.size_bytes();
        }
    }

    async fn label(&mut self, disk: usize) {
        let (name, set) = (
            self.notes.disks[disk].name.clone(),
            [("by".into(), self.next_name())].into(),
        );
        let request = Request::LabelDisk(LabelDisk {
            name,
            set,
            remove: Vec::new(),
        });
        self.anywhere("label", request).await;
    }

    /// Neither takes a call, so no cancel can come in time, and the snapshot ends up unprotected.
    async fn protect_for_a_moment(&mut self, snapshot: usize) {
        let name = self.notes.snapshots[snapshot].name.clone();
        self.anywhere(
            "protect",
            Request::ProtectSnapshot(Named { name: name.clone() }),
        )
        .await;
        self.anywhere("unprotect", Request::UnprotectSnapshot(Named { name }))
            .await;
    }

    /// The first store is everyone's, and gets the disks that the others' sixths leave.
    pub(super) fn any_store(&mut self) -> usize {
        let nth = self.rng.usize(..6);
        if nth < self.shared.stores.len() {
            nth
        } else {
            0
        }
    }

    /// A sidecar that has the store.
    pub(super) fn near(&mut self, store: usize) -> usize {
        *self
            .rng
            .choice(&self.shared.stores[store].sidecars)
            .unwrap()
    }

    pub(super) fn fresh_name(&mut self) -> String {
        let name = self.next_name();
        self.serial += 1;
        name
    }

    /// The id that its next operation will have.
    pub(super) fn next_name(&self) -> String {
        format!("{}-{}", self.prefix, self.serial)
    }

    pub(super) async fn anywhere(
        &mut self,
        what: &'static str,
        request: Request,
    ) -> Option<Operation> {
        let sidecar = self.rng.usize(..self.shared.clients.len());
        self.perform(sidecar, what, request).await
    }

    /// Sees an operation to its end, sometimes racing it with a cancel. Returns it if it finished.
    pub(super) async fn perform(
        &mut self,
        sidecar: usize,
        what: &'static str,
        request: Request,
    ) -> Option<Operation> {
        let (id, client) = (self.fresh_name(), self.shared.clients[sidecar].clone());
        let leader = Some(self.shared.leader.clone());
        let cancel = self.rng.u8(..CANCEL_ONE_IN) == 0;
        let copied = match &request {
            Request::CreateSnapshot(it) => vec![it.disk.clone()],
            Request::CreateGroupSnapshot(it) => it.disks.clone(),
            Request::CreateDisk(CreateDisk {
                source: Some(Source::FromDisk(disk)),
                ..
            }) => vec![disk.clone()],
            _ => Vec::new(),
        };
        let submission = SubmitRequest {
            id: id.clone(),
            leader: leader.clone(),
            request: Some(request),
            ..Default::default()
        };
        match self.meanwhile(&copied, client.submit(submission)).await {
            Ok(_) => {}
            // Clean-up after an earlier operation may still need the disk.
            Err(error) if ["in_use", "held", "wrong_state"].contains(&error.code()) => {
                self.notes.refused += 1;
                tokio::time::sleep(Duration::from_millis(10)).await;
                return None;
            }
            Err(error) => panic!("{what} {id}: {error}"),
        }
        let reference = OperationRef {
            abbreviated: false,
            id: id.clone(),
            leader,
        };
        if cancel {
            tokio::time::sleep(Duration::from_millis(self.rng.u64(..10))).await;
            // It may be too late. The terminal state tells.
            let _ = client.cancel(reference.clone()).await;
        }
        let end = async { client.follow(reference).end().await };
        let ended = match self.meanwhile(&copied, end).await {
            Ok(ended) => ended,
            Err(error) => {
                let lost = format!("{what} {id} was accepted, and then: {error}");
                self.notes.breaches.add(Breach::LostResult, lost);
                return None;
            }
        };
        let state = ended.state();
        self.notes.results.insert(id, Outcome { what, state });
        self.shared.ended.fetch_add(1, Ordering::Relaxed);
        (state == OperationState::Finished).then_some(ended)
    }

    /// Workloads do not pause for an operation, or for a sidecar that is down.
    pub(super) async fn meanwhile<T>(
        &mut self,
        copied: &[String],
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = pin!(work);
        loop {
            match timeout(USE_EVERY, &mut work).await {
                Ok(done) => return done,
                Err(_) => self.use_paths(copied),
            }
        }
    }
}
