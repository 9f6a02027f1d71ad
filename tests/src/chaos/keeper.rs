//! A user's part as the keeper of its data: it renames, restores, moves, exports and imports.

use std::{fs, sync::atomic::Ordering, time::SystemTime};

use diskward::proto::{
    CreateGroupSnapshot, DestroyDisk, MoveDisk, Named, Operation, OperationRef, OperationState,
    Rename, RestoreDisk, SubmitRequest, create_disk::Source, submit_request::Request,
};
use tokio::task::spawn_blocking;

use super::{
    Breach,
    notes::{Asset, Outcome},
    user::{MAX_DISKS, User},
};
use crate::harness::binary;

impl User {
    pub(super) async fn keep(&mut self, nth: usize) {
        let (disk, has_root) = (self.notes.disks[nth].clone(), self.shared.powers.mounts);
        match self.rng.u8(..8) {
            0 => self.group(disk).await,
            1 if has_root => self.export_and_import(disk).await,
            // Its holder's directory is named after it.
            _ if disk.mount.is_some() => {}
            2 => self.rename(nth).await,
            3 => self.trash(nth).await,
            4 | 5 if has_root => self.move_away(nth).await,
            _ => self.restore(nth).await,
        }
    }

    /// For what the notes rely on.
    async fn insist(&mut self, what: &'static str, request: Request) {
        while self.anywhere(what, request.clone()).await.is_none() {}
    }

    async fn purge(&mut self, disk: Asset) {
        self.notes.condemned.insert(disk.id, SystemTime::now());
        self.insist("purge", Request::PurgeTrash(Named { name: disk.name }))
            .await;
    }

    async fn rename(&mut self, nth: usize) {
        let (name, new_name) = (self.notes.disks[nth].name.clone(), self.fresh_name());
        let request = Request::RenameDisk(Rename {
            name,
            new_name: new_name.clone(),
        });
        if self.anywhere("rename", request).await.is_some() {
            self.notes.disks[nth].name = new_name;
        }
    }

    async fn trash(&mut self, nth: usize) {
        let name = self.notes.disks[nth].name.clone();
        let request = Request::DestroyDisk(DestroyDisk {
            name: name.clone(),
            ..Default::default()
        });
        if self.anywhere("trash", request).await.is_none() {
            return;
        }
        if self.rng.bool() {
            self.insist(
                "untrash",
                Request::RestoreTrash(Rename {
                    name,
                    ..Default::default()
                }),
            )
            .await;
        } else {
            let disk = self.notes.disks.swap_remove(nth);
            self.purge(disk).await;
        }
    }

    /// Notes the disk's new volume, and purges its old one.
    async fn switch(&mut self, nth: usize, store: usize, done: &Operation) {
        let (old, id) = (self.notes.disks[nth].clone(), done.volume_id().to_owned());
        self.notes.disks[nth] = Asset {
            data: self.shared.stores[store].data.of(&id),
            id,
            store,
            ..old.clone()
        };
        self.purge(old).await;
    }

    async fn restore(&mut self, nth: usize) {
        let Asset { name, store, .. } = self.notes.disks[nth].clone();
        let Some(snapshot) = self
            .notes
            .snapshots
            .iter()
            .find(|it| it.store == store)
            .cloned()
        else {
            return;
        };
        let (sidecar, request) = (
            self.near(store),
            RestoreDisk {
                name,
                snapshot: snapshot.name,
            },
        );
        if let Some(done) = self
            .perform(sidecar, "restore in place", Request::RestoreDisk(request))
            .await
        {
            self.notes.disks[nth].files = snapshot.files;
            self.switch(nth, store, &done).await;
        }
    }

    async fn move_away(&mut self, nth: usize) {
        let (disk, shared) = (self.notes.disks[nth].clone(), self.shared.clone());
        let sidecar = self.near(disk.store);
        let others = shared
            .stores
            .iter()
            .enumerate()
            .filter(|(nth, it)| *nth != disk.store && it.sidecars.contains(&sidecar));
        let Some((store, to)) = self.rng.choice(Vec::from_iter(others)) else {
            return;
        };
        let size_bytes = disk.size_bytes.max(to.least_bytes);
        let request = MoveDisk {
            name: disk.name,
            plugin: to.name.into(),
            size_bytes,
            parameters: to.parameters.clone(),
            ..Default::default()
        };
        if let Some(done) = self
            .perform(sidecar, "move", Request::MoveDisk(request))
            .await
        {
            self.switch(nth, store, &done).await;
        }
    }

    /// A disk is made of one of its snapshots, which shows what that holds.
    async fn group(&mut self, disk: Asset) {
        let name = self.fresh_name();
        let disks = self
            .notes
            .disks
            .iter()
            .filter(|it| it.store == disk.store)
            .map(|it| it.name.clone());
        let disks = Vec::from_iter(disks);
        if disks.len() < 2 {
            return;
        }
        let request = CreateGroupSnapshot {
            name: name.clone(),
            disks,
            ..Default::default()
        };
        if self
            .anywhere("group", Request::CreateGroupSnapshot(request))
            .await
            .is_none()
        {
            return;
        }
        if self.notes.disks.len() <= MAX_DISKS {
            let from = Source::FromSnapshot(format!("{name}.{}", disk.name));
            self.create("restore", Some((from, disk))).await;
        }
        self.insist("destroy group", Request::DestroySnapshot(Named { name }))
            .await;
    }

    /// There and back and there again. GNU tar says what each archive holds.
    async fn export_and_import(&mut self, disk: Asset) {
        let sidecar = match &disk.mount {
            Some(mount) => mount.sidecar,
            None => self.near(disk.store),
        };
        let Some(archive) = self.export(sidecar, &disk).await else {
            return;
        };
        let (copy, store) = (
            Asset {
                name: self.fresh_name(),
                ..disk
            },
            &self.shared.stores[disk.store],
        );
        let parameters = String::from_iter(
            store
                .parameters
                .iter()
                .map(|(key, value)| format!(" --param {key}={value}")),
        );
        let line = format!(
            "import {} --input {archive} --size {}B --plugin {}{parameters}",
            copy.name, copy.size_bytes, store.name
        );
        let is_imported = self.command(sidecar, "import", line, &[]).await;
        fs::remove_file(archive).unwrap();
        if is_imported && let Some(again) = self.export(sidecar, &copy).await {
            fs::remove_file(again).unwrap();
        }
        // An import can finish although its command was cut off.
        self.remove_operators(sidecar, copy.name, is_imported).await;
    }

    async fn export(&mut self, sidecar: usize, disk: &Asset) -> Option<String> {
        let dir = self.shared.world.clone().path(self.fresh_name());
        let archive = format!("{}.tar", dir.display());
        let line = format!("export {} --output {archive}", disk.name);
        let is_exported = self
            .command(sidecar, "export", line, std::slice::from_ref(&disk.name))
            .await;
        if is_exported || fs::exists(&archive).unwrap() {
            self.shared
                .world
                .shell("mkdir $1 && tar -xf $1.tar -C $1", &[&dir]);
            disk.verify(&dir, &mut self.notes.breaches);
            fs::remove_dir_all(dir).unwrap();
        }
        is_exported.then_some(archive)
    }

    /// Only the command can make these copies. Says whether it succeeded.
    async fn command(
        &mut self,
        sidecar: usize,
        what: &'static str,
        line: String,
        copied: &[String],
    ) -> bool {
        let mut command = self.shared.world.command(binary("diskward"));
        command
            .arg("disk")
            .args(line.split(' '))
            .env("DISKWARD_SOCKET", &self.shared.sockets[sidecar]);
        let output = self
            .meanwhile(copied, spawn_blocking(move || command.output()))
            .await
            .unwrap()
            .unwrap();
        let state = match output.status.success() {
            true => OperationState::Finished,
            false => OperationState::Failed,
        };
        self.notes.operators_results.push(Outcome { what, state });
        self.shared.ended.fetch_add(1, Ordering::Relaxed);
        output.status.success()
    }

    async fn remove_operators(&mut self, sidecar: usize, name: String, must_exist: bool) {
        let client = self.shared.clients[sidecar].clone();
        loop {
            let id = self.fresh_name();
            let destroy = Request::DestroyDisk(DestroyDisk {
                name: name.clone(),
                now: true,
                ..Default::default()
            });
            let ended = async {
                client
                    .submit(SubmitRequest {
                        id: id.clone(),
                        request: Some(destroy),
                        ..Default::default()
                    })
                    .await?;
                client
                    .follow(OperationRef {
                        id,
                        ..Default::default()
                    })
                    .end()
                    .await
            };
            match self.meanwhile(&[], ended).await {
                Ok(it) if it.state() == OperationState::Finished => return,
                Err(error) if error.code() == "not_found" => {
                    if must_exist {
                        self.notes.breaches.add(
                            Breach::LostResult,
                            format!("{name} was imported, and is gone"),
                        );
                    }
                    return;
                }
                Ok(_) | Err(_) => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
            }
        }
    }
}
