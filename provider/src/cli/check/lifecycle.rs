//! Takes one scratch disk through everything that the plugin advertises.

use std::path::Path;

use uuid::Uuid;

use super::{
    Check, SCRATCH, finished,
    marker::{self, Marker},
    report::{Status, Verdict},
};
use crate::{
    cli::{Failure, args::named, output::optional},
    host::blocking_for,
    model::{Capability, Quirks},
    proto::{
        AssetState, CreateDisk, CreateSnapshot, ExpandDisk, ModifyDisk, OperationState,
        PublishDisk, UnpublishDisk, create_disk::Source, submit_request::Request,
    },
};

const APART: &str = "apart";

struct Lifecycle<'a> {
    check: &'a mut Check,
    disk: String,
    block: bool,
    /// The marker is on the disk.
    written: bool,
}

impl Check {
    pub(super) fn create(&self, name: &str, block: bool) -> Request {
        Request::CreateScratchDisk(CreateDisk {
            name: name.to_owned(),
            block,
            ..self.template.clone()
        })
    }

    /// Says whether the disk was a block device, as the profile may have made it.
    pub(super) async fn test_lifecycle(&mut self, block: bool) -> Result<bool, Failure> {
        let name = format!("{SCRATCH}-{:08x}", Uuid::now_v7().as_u128() as u32);
        let answer = self.operate(self.create(&name, block)).await?;
        let mut verdict = Verdict::of(&answer);
        // CSI has no capability for block devices: a driver without them just refuses.
        let refused = (answer.as_ref())
            .is_ok_and(|it| it.state() == OperationState::Failed && it.leftover.is_none());
        if block && refused {
            verdict.result = Status::Skipped;
        }
        let made = finished(answer).is_some();
        let block = block || (made && self.client.disk(&name).await?.block);
        self.report.access = Some(if block { "block" } else { "mount" });
        self.report.add("create", verdict);
        if made {
            let lifecycle = Lifecycle {
                check: self,
                disk: name.clone(),
                block,
                written: false,
            };
            lifecycle.run().await?;
        }
        self.remove_and_report(&name).await?;
        self.report.access = None;
        Ok(block)
    }
}

impl Lifecycle<'_> {
    async fn run(mut self) -> Result<(), Failure> {
        let disk = self.disk.clone();
        let check = &self.check;
        // Without the controller's part, expanding needs a mount whatever is advertised.
        let online = check.has(Capability::OnlineExpansion) || !check.has(Capability::ExpandVolume);
        let (verdict, path) = self.publish(&disk, false).await?;
        self.check.report.add("publish", verdict);
        if let Some(path) = &path {
            let empty = self.at_path(path, Marker::expect_nothing).await;
            if empty.is_broken() {
                return self.forget_shared(&[&disk], empty).await;
            }
            let written = self.at_path(path, Marker::write).await;
            self.written = written.result == Status::Ok;
            self.check.report.add("write", written);
        }
        if !self.is_isolated().await? {
            return Ok(());
        }
        if path.is_some() {
            self.usage().await?;
            if online {
                self.expand("expand online").await?;
            }
            self.unpublish(&disk).await?;
        }
        if !online {
            self.expand("expand offline").await?;
        }
        self.modify().await?;
        if path.is_some() {
            self.read_back("publish again", &disk, false).await?;
            self.read_back("read-only", &disk, true).await?;
        }
        self.copy().await?;
        self.list().await
    }

    /// Whether a second disk, made in the same way, is without the first one's data.
    async fn is_isolated(&mut self) -> Result<bool, Failure> {
        let (first, second) = (self.disk.clone(), format!("{}-other", self.disk));
        if !self.written {
            if let Some(key) = self.fixed_directory().await? {
                let why = format!(
                    "no data was written to show that {key} gives each volume its own directory"
                );
                self.forget_shared(&[&first], Status::Broken.because(why))
                    .await?;
                return Ok(false);
            }
            let skipped = Status::Skipped.because("no data was written");
            self.check.report.add(APART, skipped);
            return Ok(true);
        }

        let create = self.check.create(&second, self.block);
        if self.check.step(APART, create).await?.is_none() {
            return Ok(true);
        }
        let (mut verdict, path) = self.publish(&second, false).await?;
        if let Some(path) = path {
            let empty = self.at_path(&path, Marker::expect_nothing).await;
            if empty.is_broken() {
                self.forget_shared(&[&first, &second], empty).await?;
                return Ok(false);
            }
            verdict = verdict.and(empty);
        }
        self.check.report.add(APART, verdict);
        self.check.remove_and_report(&second).await?;
        Ok(true)
    }

    /// A parameter that seems to name the volume's directory, for a driver that we do not know.
    async fn fixed_directory(&self) -> Result<Option<String>, Failure> {
        let disk = self.check.client.disk(&self.disk).await?;
        if Quirks::of(self.check.plugin.driver()).layout.is_some() {
            return Ok(None);
        }
        let is_fixed = |(key, value): &(&String, &String)| {
            let (id, directory) = (disk.volume_id(), value.trim_matches('/'));
            // The volume's own name in the path keeps it apart.
            let is_own = (id.split('#').find(|part| part.contains(directory)))
                .is_some_and(|path| path.contains(disk.csi_name()));
            ["dir", "path", "folder"]
                .iter()
                .any(|word| key.to_lowercase().contains(word))
                && !directory.is_empty()
                && id.contains(directory)
                && !is_own
        };
        let found = disk.parameters.iter().find(is_fixed);
        Ok(found.map(|(key, _)| key.clone()))
    }

    /// Drops the records of disks that are somebody else's data too, which a delete would erase.
    async fn forget_shared(&mut self, disks: &[&str], why: Verdict) -> Result<(), Failure> {
        let mut ids = Vec::new();
        for disk in disks {
            ids.push(optional(&self.check.client.disk(disk).await?.volume_id));
            self.unpublish(disk).await?;
            let forget = Request::ForgetDisk(named(disk));
            self.check.step(APART, forget).await?;
        }
        let left = Status::Broken.because(format!(
            "deleting one such volume could erase another, so the check left {} in the plugin; give each volume a place of its own in the parameters",
            ids.join(" and ")
        ));
        self.check.report.add(APART, why.and(left));
        Ok(())
    }

    fn skips(&mut self, name: &str, capability: Capability) -> bool {
        let skipped = self.check.lacks(capability);
        skipped.map(|it| self.check.report.add(name, it)).is_some()
    }

    async fn publish(
        &self,
        disk: &str,
        read_only: bool,
    ) -> Result<(Verdict, Option<String>), Failure> {
        if let Some(skipped) = self.check.lacks(Capability::NodeService) {
            return Ok((skipped, None));
        }
        let publish = PublishDisk {
            name: disk.into(),
            holder: SCRATCH.into(),
            read_only,
            ..Default::default()
        };
        let answer = self.check.operate(Request::PublishDisk(publish)).await?;
        let mut verdict = Verdict::of(&answer);
        let published = finished(answer).unwrap_or_default();
        // The disk is usable, but a step failed: growing it on the node.
        if published.message.is_some() && published.last_error.is_some() {
            verdict = verdict.and(Status::Broken.because(optional(&published.message)));
        }
        Ok((verdict, published.path))
    }

    async fn unpublish(&mut self, disk: &str) -> Result<(), Failure> {
        let answer = self.check.operate(unpublish(disk)).await?;
        let mut verdict = Verdict::of(&answer);
        if finished(answer).is_some_and(|it| it.message.is_some()) {
            verdict.result = Status::Quirk;
        }
        self.check.report.add("unpublish", verdict);
        Ok(())
    }

    /// Publishes a disk, looks for the marker, and unpublishes it.
    async fn read_back(&mut self, name: &str, disk: &str, read_only: bool) -> Result<(), Failure> {
        let (verdict, path) = self.publish(disk, read_only).await?;
        self.check.report.add(name, verdict);
        let Some(path) = path else { return Ok(()) };
        let verdict = match (self.written, read_only) {
            (false, _) => Status::Ok.because("data not compared, as none was written"),
            (true, false) => self.at_path(&path, Marker::read).await,
            (true, true) => self.at_path(&path, Marker::read_but_not_write).await,
        };
        self.check.report.add(name, verdict);
        if self.block && self.written && !read_only && disk == self.disk {
            let size = self.check.client.disk(disk).await?.size_bytes;
            let measured = self.at_path(&path, move |_, path| marker::measure(path, size));
            let verdict = measured.await;
            self.check.report.add("device size", verdict);
        }
        self.unpublish(disk).await
    }

    /// On a thread of its own, since a bad mount can hang whoever touches it.
    async fn at_path(
        &self,
        path: &str,
        test: impl FnOnce(&Marker, &Path) -> Verdict + Send + 'static,
    ) -> Verdict {
        if !self.check.is_local {
            return Status::Skipped.because("data not written, as the disk is on another machine");
        }
        let (text, block, path) = (self.disk.clone(), self.block, path.to_owned());
        let work = move || test(&Marker { text, block }, Path::new(&path));
        (blocking_for(self.check.timeout, work).await)
            .unwrap_or_else(|_| Status::Broken.because("the published path does not answer"))
    }

    async fn usage(&mut self) -> Result<(), Failure> {
        if self.skips("usage", Capability::GetVolumeStats) {
            return Ok(());
        }
        let usage = self.check.client.disk(&self.disk).await?.usage;
        let usage = usage.unwrap_or_default();
        let status = match (usage.total_bytes, &usage.condition) {
            (Some(_), None) => Status::Ok,
            (Some(_), Some(_)) => Status::Quirk,
            (None, _) => Status::Broken,
        };
        let verdict = status.because(optional(&usage.condition));
        self.check.report.add("usage", verdict);
        Ok(())
    }

    async fn expand(&mut self, name: &str) -> Result<(), Failure> {
        let on_node = self.check.has(Capability::NodeExpandVolume);
        if !on_node && self.skips("expand", Capability::ExpandVolume) {
            return Ok(());
        }
        let size = self.check.client.disk(&self.disk).await?.size_bytes;
        let expand = ExpandDisk {
            name: self.disk.clone(),
            size_bytes: size.saturating_mul(2),
            add_bytes: 0,
        };
        let request = Request::ExpandDisk(expand);
        self.check.step(name, request).await.map(drop)
    }

    async fn modify(&mut self) -> Result<(), Failure> {
        if self.skips("modify", Capability::ModifyVolume) {
            return Ok(());
        }
        if self.check.modification.is_empty() {
            let skipped = Status::Skipped.because("give a parameter with --modify KEY=VALUE");
            self.check.report.add("modify", skipped);
            return Ok(());
        }
        let request = Request::ModifyDisk(ModifyDisk {
            name: self.disk.clone(),
            parameters: self.check.modification.clone(),
        });
        self.check.step("modify", request).await.map(drop)
    }

    async fn copy(&mut self) -> Result<(), Failure> {
        let mut sources = Vec::new();
        if !self.skips("snapshot", Capability::CreateDeleteSnapshot) {
            let request = Request::CreateSnapshot(CreateSnapshot {
                name: self.disk.clone(),
                disk: self.disk.clone(),
                ..CreateSnapshot::default()
            });
            let taken = self.check.step("snapshot", request).await?;
            sources.extend(taken.map(|_| ("restore", Source::FromSnapshot(self.disk.clone()))));
        }
        if !self.skips("clone", Capability::CloneVolume) {
            sources.push(("clone", Source::FromDisk(self.disk.clone())));
        }
        for (name, source) in sources {
            let copy = format!("{}-{name}", self.disk);
            let request = Request::CreateScratchDisk(CreateDisk {
                name: copy.clone(),
                source: Some(source),
                ..CreateDisk::default()
            });
            let made = self.check.step(name, request).await?.is_some();
            if made && self.written {
                self.read_back(name, &copy, false).await?;
            }
        }
        Ok(())
    }

    async fn list(&mut self) -> Result<(), Failure> {
        if self.skips("list", Capability::ListVolumes) {
            return Ok(());
        }
        let client = &self.check.client;
        let listing = client.reconcile(Some(&self.check.plugin.name)).await?.pop();
        let listing = listing.unwrap_or_default();
        let words = [&listing.listing, &listing.snapshot_listing];
        let verdict = if words.iter().any(|word| *word == "incomplete") {
            Status::Broken.because(optional(&listing.detail))
        } else if listing.volumes == 0 {
            Status::Broken.because("the listing is empty, although the scratch disk exists")
        } else if client.disk(&self.disk).await?.state() == AssetState::Missing {
            Status::Broken.because("the plugin denies that the scratch disk exists")
        } else {
            Status::Ok.because("")
        };
        self.check.report.add("list", verdict);
        Ok(())
    }
}

pub fn unpublish(disk: &str) -> Request {
    Request::UnpublishDisk(UnpublishDisk {
        name: disk.into(),
        holder: SCRATCH.into(),
        ..Default::default()
    })
}
