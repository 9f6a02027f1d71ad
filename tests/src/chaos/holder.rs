//! A user's part as the holder of its disks: it publishes, uses its paths and unpublishes.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use diskward::proto::{OperationRef, PublishDisk, UnpublishDisk, submit_request::Request};
use tokio::{sync::oneshot, task::block_in_place, time::timeout};

use super::{
    Breach,
    notes::Mount,
    occupant::{Occupant, Stay},
    user::User,
};
use crate::harness::{Cluster, World};

const HOLDER: &str = "task";
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Where the holders on one sidecar's machine choose their directories.
pub(super) fn directories(world: &World, sidecar: usize) -> PathBuf {
    world.path(format!("srv-{sidecar}"))
}

impl User {
    /// For the first time, or again as a workload that restarts does. Says whether it got a path.
    pub(super) async fn publish(&mut self, nth: usize) -> bool {
        let disk = self.notes.disks[nth].clone();
        let sidecar = match &disk.mount {
            Some(mount) => mount.sidecar,
            None => self.near(disk.store),
        };
        let request = Request::PublishDisk(PublishDisk {
            name: disk.name.clone(),
            holder: HOLDER.into(),
            at: self.directory_for(&disk.name, sidecar),
            ..Default::default()
        });
        let mut is_held = false;
        let (path, asked) = loop {
            let asked = SystemTime::now();
            let published = self.perform(sidecar, "publish", request.clone()).await;
            match published.map(|it| it.path) {
                Some(Some(path)) => break (path.into(), asked),
                Some(None) => {
                    is_held = true;
                    if (self.shared.strikes.first(&disk.reaches(sidecar), asked)).is_none() {
                        let what = format!("a publish of {} finished without one", disk.name);
                        self.notes.breaches.add(Breach::BadPath, what);
                    }
                }
                None if is_held => {}
                None => return false,
            }
        };
        self.notes.disks[nth].mount = Some(Mount {
            sidecar,
            path,
            sound_since: Some(asked),
            is_given_up: false,
        });
        self.use_path(nth);
        true
    }

    /// Every third disk is mounted at a directory of the holder's choice.
    fn directory_for(&self, disk: &str, sidecar: usize) -> String {
        match self.shared.powers.mounts && disk.ends_with(['0', '3', '6']) {
            true => directories(&self.shared.world, sidecar)
                .join(disk)
                .display()
                .to_string(),
            false => String::new(),
        }
    }

    pub(super) async fn unpublish(&mut self, nth: usize) {
        self.use_path(nth);
        let disk = &mut self.notes.disks[nth];
        let (name, mut mount) = (disk.name.clone(), disk.mount.take().unwrap());
        let sidecars = self.shared.clients.len();
        let (sidecar, member) = match sidecars > 1 && self.rng.bool() {
            true => (self.rng.usize(..sidecars), Cluster::name(mount.sidecar)),
            false => (mount.sidecar, String::new()),
        };
        let request = Request::UnpublishDisk(UnpublishDisk {
            member,
            name,
            holder: HOLDER.into(),
            force: false,
        });
        if self.perform(sidecar, "unpublish", request).await.is_none() {
            // A cancel gives the hold back at once, and the path at the next publish.
            (mount.sound_since, mount.is_given_up) = (None, true);
            self.notes.disks[nth].mount = Some(mount);
        }
    }

    /// The publish leaves no repair under way, which could have looked before the occupant came.
    pub(super) async fn unpublish_occupied(&mut self, nth: usize) {
        if !self.publish(nth).await {
            return;
        }
        let (disk, shared) = (self.notes.disks[nth].clone(), self.shared.clone());
        let mount = disk.mount.clone().unwrap();
        let Some(asked) = mount.sound_since else {
            return;
        };
        let occupant = match disk.files.keys().next() {
            _ if shared.powers.namespaces && self.rng.u8(..3) == 0 => {
                block_in_place(|| Occupant::bind(&shared.world, &mount.path))
            }
            // A link is no mount, so the kernel cannot say who came by it.
            Some(file) if shared.powers.mounts => Occupant::open(&mount.path.join(file)),
            Some(_) | None => None,
        };
        let (from, span) = (SystemTime::now(), self.rng.u64(..300));
        let (unpublishing, mut ended) = oneshot::channel::<()>();
        let unpublish = OperationRef {
            id: self.next_name(),
            leader: Some(shared.leader.clone()),
            abbreviated: false,
        };
        if let Some(occupant) = occupant {
            self.occupants.spawn(async move {
                // However slow the machine, it stays until the teardown has met it or is over.
                let client = &shared.clients[mount.sidecar];
                while timeout(LOOK_EVERY, &mut ended).await.is_err() {
                    let seen = client.operation(unpublish.clone()).await;
                    if seen.is_ok_and(|it| it.waiting_on().contains("to let go")) {
                        break;
                    }
                }
                tokio::time::sleep(Duration::from_millis(span)).await;
                let stay = Stay {
                    reaches: disk.reaches(mount.sidecar),
                    volume: disk.id,
                    asked,
                    from,
                    until: SystemTime::now(),
                };
                drop(occupant);
                stay
            });
        }
        self.unpublish(nth).await;
        drop(unpublishing);
    }

    /// Uses every path but that of a disk which is being copied, whose contents must be known.
    pub(super) fn use_paths(&mut self, copied: &[String]) {
        for nth in 0..self.notes.disks.len() {
            if !copied.contains(&self.notes.disks[nth].name) {
                self.use_path(nth);
            }
        }
    }

    fn use_path(&mut self, nth: usize) {
        let notes = &mut self.notes;
        let disk = &mut notes.disks[nth];
        let Some(mount) = disk.mount.clone().filter(|it| !it.is_given_up) else {
            return;
        };
        notes.writes += 1;
        let written = disk.write(&mount.path, notes.writes, &mut notes.breaches);
        notes.failed_writes += u64::from(written.is_err());
        let read = disk.read_back(&mount.path, &mut notes.breaches);
        notes.files_read += read.as_ref().unwrap_or(&0);
        if let Err(error) = written.and(read)
            && let Some(since) = disk.mount.as_mut().unwrap().sound_since.take()
            && (self
                .shared
                .strikes
                .first(&disk.reaches(mount.sidecar), since))
            .is_none()
        {
            let (name, path) = (&disk.name, mount.path.display());
            let what = format!("{path}, of {name}, with no fault since its publish: {error}");
            notes.breaches.add(Breach::BadPath, what);
        }
    }
}
