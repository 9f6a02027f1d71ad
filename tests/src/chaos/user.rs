//! One user: it has a few disks and snapshots of its own, and does one thing at a time with them.

use std::{
    fs,
    sync::{Arc, atomic::Ordering},
    time::{Duration, SystemTime},
};

use diskward::proto::{
    AdoptSnapshot, CreateDisk, CreateSnapshot, DestroyDisk, ExpandDisk, Named, Operation,
    OperationRef, OperationState, PublishDisk, SubmitRequest, UnpublishDisk, create_disk::Source,
    submit_request::Request,
};
use fastrand::Rng;

use super::{
    Breach, Shared,
    notes::{Asset, Files, Mount, Notes, Outcome},
};

const MAX_DISKS: usize = 4;
const MAX_SNAPSHOTS: usize = 2;
const SIZE_STEP: u64 = 1 << 20;
const HOLDER: &str = "task";
const CANCEL_ONE_IN: u8 = 6;

pub struct User {
    prefix: String,
    serial: u64,
    rng: Rng,
    notes: Notes,
    shared: Arc<Shared>,
}

impl User {
    pub fn new(nth: usize, rng: Rng, shared: Arc<Shared>) -> Self {
        Self {
            prefix: format!("u{nth}"),
            serial: 0,
            rng,
            notes: Notes::default(),
            shared,
        }
    }

    pub async fn work(mut self) -> Notes {
        while !self.shared.stop.load(Ordering::Relaxed) {
            self.step().await;
        }
        self.notes
    }

    /// Picks a place for a disk and one for a snapshot, and does what suits what is there.
    async fn step(&mut self) {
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
        match roll {
            0 => self.expand(disk).await,
            1..3 if has_snapshot => self.destroy_snapshot(snapshot).await,
            1..3 => self.snapshot(disk).await,
            _ if is_mounted => self.unpublish(disk).await,
            3..7 => self.publish(disk).await,
            _ => self.destroy(disk).await,
        }
    }

    async fn create(&mut self, what: &'static str, source: Option<(Source, Asset)>) {
        let name = self.fresh_name();
        let (source, size_bytes, files) = match source {
            Some((source, asset)) => (Some(source), asset.size_bytes, asset.files),
            None => (None, SIZE_STEP, Files::new()),
        };
        let request = Request::CreateDisk(CreateDisk {
            name: name.clone(),
            // A copy takes its source's size, which a cancelled expansion may have changed.
            size_bytes: if source.is_some() { 0 } else { size_bytes },
            source,
            ..Default::default()
        });
        if let Some(created) = self.anywhere(what, request).await {
            self.notes.disks.push(Asset {
                name,
                id: created.volume_id.unwrap(),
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
            self.adopt_again(&name, &id, &disk.name).await;
        }
        self.notes.snapshots.push(Asset {
            name,
            id,
            mount: None,
            ..disk
        });
    }

    /// Forgets a snapshot, and takes it back.
    async fn adopt_again(&mut self, name: &str, id: &str, disk: &str) {
        let forget = Request::ForgetSnapshot(Named { name: name.into() });
        if self.anywhere("forget snapshot", forget).await.is_none() {
            return;
        }
        let adopt = Request::AdoptSnapshot(AdoptSnapshot {
            name: name.into(),
            snapshot_id: id.into(),
            disk: disk.into(),
            ..Default::default()
        });
        while self
            .anywhere("adopt snapshot", adopt.clone())
            .await
            .is_none()
        {}
    }

    async fn destroy(&mut self, disk: usize) {
        let Asset { name, id, .. } = self.notes.disks[disk].clone();
        let request = Request::DestroyDisk(DestroyDisk {
            name,
            if_volume_id: id.clone(),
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

    async fn condemn(&mut self, what: &'static str, id: String, request: Request) -> bool {
        let asked = SystemTime::now();
        let destroyed = self.anywhere(what, request).await.is_some();
        // A destroy that failed or was cancelled allows no delete.
        if destroyed {
            self.notes.condemned.insert(id, asked);
        }
        destroyed
    }

    async fn expand(&mut self, disk: usize) {
        let size_bytes = self.notes.disks[disk].size_bytes + SIZE_STEP;
        let name = self.notes.disks[disk].name.clone();
        let request = Request::ExpandDisk(ExpandDisk { name, size_bytes });
        if self.anywhere("expand", request).await.is_some() {
            self.notes.disks[disk].size_bytes = size_bytes;
        }
    }

    /// Checks what the disk holds, and writes a file.
    async fn publish(&mut self, disk: usize) {
        let sidecar = self.rng.usize(..self.shared.clients.len());
        let request = Request::PublishDisk(PublishDisk {
            name: self.notes.disks[disk].name.clone(),
            holder: HOLDER.into(),
            read_only: false,
        });
        let Some(published) = self.perform(sidecar, "publish", request).await else {
            return;
        };
        let path = published.path.unwrap().into();
        self.notes.disks[disk].mount = Some(Mount { sidecar, path });
        let Mount { path, .. } = self.read_back(disk);
        let (file, mut data) = (
            format!("f{}", self.rng.u8(..3)),
            vec![0; self.rng.usize(1..8192)],
        );
        self.rng.fill(&mut data);
        fs::write(path.join(&file), &data).unwrap();
        self.notes.disks[disk].files.insert(file, data);
    }

    async fn unpublish(&mut self, disk: usize) {
        let Mount { sidecar, .. } = self.read_back(disk);
        let request = Request::UnpublishDisk(UnpublishDisk {
            member: String::new(),
            name: self.notes.disks[disk].name.clone(),
            holder: HOLDER.into(),
            force: false,
        });
        if self.perform(sidecar, "unpublish", request).await.is_some() {
            self.notes.disks[disk].mount = None;
        }
    }

    fn read_back(&mut self, disk: usize) -> Mount {
        let disk = &self.notes.disks[disk];
        let mount = disk.mount.clone().unwrap();
        disk.verify(&mount.path, &mut self.notes.breaches);
        self.notes.files_read += disk.files.len() as u64;
        mount
    }

    fn fresh_name(&mut self) -> String {
        self.serial += 1;
        format!("{}-{}", self.prefix, self.serial)
    }

    async fn anywhere(&mut self, what: &'static str, request: Request) -> Option<Operation> {
        let sidecar = self.rng.usize(..self.shared.clients.len());
        self.perform(sidecar, what, request).await
    }

    /// Sees an operation to its end, sometimes racing it with a cancel. Returns it if it finished.
    async fn perform(
        &mut self,
        sidecar: usize,
        what: &'static str,
        request: Request,
    ) -> Option<Operation> {
        let (id, client) = (self.fresh_name(), self.shared.clients[sidecar].clone());
        let leader = Some(self.shared.leader.clone());
        let cancel = self.rng.u8(..CANCEL_ONE_IN) == 0;
        let submission = SubmitRequest {
            id: id.clone(),
            leader: leader.clone(),
            request: Some(request),
            ..Default::default()
        };
        match client.submit(submission).await {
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
            id: id.clone(),
            leader,
        };
        if cancel {
            tokio::time::sleep(Duration::from_millis(self.rng.u64(..10))).await;
            // It may be too late. The terminal state tells.
            let _ = client.cancel(reference.clone()).await;
        }
        let ended = match client.follow(reference).end().await {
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
}
