//! One scratch disk's way through the lifecycle.

use std::path::Path;

use uuid::Uuid;

use super::{
    Check, SCRATCH, finished,
    marker::{self, Marker},
    report::{Grade, Remark},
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

struct Tour<'a> {
    check: &'a mut Check,
    disk: String,
    block: bool,
    /// The marker is on the disk.
    written: bool,
}

impl Check {
    /// Says whether the disk was a block device, as the profile may have made it.
    pub(super) async fn tour(&mut self, block: bool) -> Result<bool, Failure> {
        let name = format!("{SCRATCH}-{:08x}", Uuid::now_v7().as_u128() as u32);
        let create = CreateDisk {
            name: name.clone(),
            block,
            ..self.template.clone()
        };
        let answer = self.operate(Request::CreateScratchDisk(create)).await?;
        let mut remark = Remark::of(&answer);
        // CSI has no capability for block devices: a driver without them just refuses.
        let refused = (answer.as_ref())
            .is_ok_and(|it| it.state() == OperationState::Failed && it.leftover.is_none());
        if block && refused {
            remark.result = Grade::Skipped;
        }
        let made = finished(answer).is_some();
        let block = block || (made && self.client.disk(&name).await?.block);
        self.report.access = Some(if block { "block" } else { "mount" });
        self.report.add("create", remark);
        if made {
            let tour = Tour {
                check: self,
                disk: name.clone(),
                block,
                written: false,
            };
            tour.run().await?;
        }
        for (step, remark) in self.remove(&name).await? {
            self.report.add(step, remark);
        }
        self.report.access = None;
        Ok(block)
    }
}

impl Tour<'_> {
    async fn run(mut self) -> Result<(), Failure> {
        let disk = self.disk.clone();
        let check = &self.check;
        // Without the controller's part, expanding needs a mount whatever is advertised.
        let online = check.has(Capability::OnlineExpansion) || !check.has(Capability::ExpandVolume);
        let (remark, path) = self.publish(&disk, false).await?;
        self.check.report.add("publish", remark);
        if let Some(path) = &path {
            let empty = self.touch(path, Marker::expect_nothing).await;
            if empty.is_broken() {
                return self.spare(&[&disk], empty).await;
            }
            let written = self.touch(path, Marker::write).await;
            self.written = written.result == Grade::Ok;
            self.check.report.add("write", written);
        }
        if !self.is_apart().await? {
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
            self.visit("publish again", &disk, false).await?;
            self.visit("read-only", &disk, true).await?;
        }
        self.copy().await?;
        self.list().await
    }

    /// Whether a second disk, made in the same way, is without the first one's data.
    async fn is_apart(&mut self) -> Result<bool, Failure> {
        if !self.written {
            if let Some(key) = self.fixed_directory().await? {
                let why = format!(
                    "no data was written to show that {key} gives each volume its own directory"
                );
                let disk = self.disk.clone();
                return self
                    .spare(&[&disk], Grade::Broken.because(why))
                    .await
                    .map(|()| false);
            }
            let skipped = Grade::Skipped.because("no data was written");
            self.check.report.add(APART, skipped);
            return Ok(true);
        }
        let (first, second) = (self.disk.clone(), format!("{}-other", self.disk));
        let create = CreateDisk {
            name: second.clone(),
            block: self.block,
            ..self.check.template.clone()
        };
        if (self
            .check
            .step(APART, Request::CreateScratchDisk(create))
            .await?)
            .is_none()
        {
            return Ok(true);
        }
        let (mut remark, path) = self.publish(&second, false).await?;
        if let Some(path) = path {
            let empty = self.touch(&path, Marker::expect_nothing).await;
            if empty.is_broken() {
                return self.spare(&[&first, &second], empty).await.map(|()| false);
            }
            remark = remark.and(empty);
        }
        self.check.report.add(APART, remark);
        for (step, remark) in self.check.remove(&second).await? {
            self.check.report.add(step, remark);
        }
        Ok(true)
    }

    /// A parameter that seems to name the volume's directory, for a driver that we do not know.
    async fn fixed_directory(&self) -> Result<Option<String>, Failure> {
        let disk = self.check.client.disk(&self.disk).await?;
        let quirks = Quirks::of(self.check.plugin.driver());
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
        Ok(found
            .filter(|_| quirks.layout.is_none())
            .map(|(key, _)| key.clone()))
    }

    /// Drops the records of disks that are somebody else's data too, which a delete would erase.
    async fn spare(&mut self, disks: &[&str], why: Remark) -> Result<(), Failure> {
        let mut ids = Vec::new();
        for disk in disks {
            ids.push(optional(&self.check.client.disk(disk).await?.volume_id));
            self.unpublish(disk).await?;
            self.check
                .step(APART, Request::ForgetDisk(named(disk)))
                .await?;
        }
        let left = Grade::Broken.because(format!(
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
    ) -> Result<(Remark, Option<String>), Failure> {
        if let Some(skipped) = self.check.lacks(Capability::NodeService) {
            return Ok((skipped, None));
        }
        let publish = PublishDisk {
            name: disk.into(),
            holder: SCRATCH.into(),
            read_only,
        };
        let answer = self.check.operate(Request::PublishDisk(publish)).await?;
        let mut remark = Remark::of(&answer);
        let published = finished(answer).unwrap_or_default();
        // The disk is usable, but a step failed: growing it on the node.
        if published.message.is_some() && published.last_error.is_some() {
            remark = remark.and(Grade::Broken.because(optional(&published.message)));
        }
        Ok((remark, published.path))
    }

    async fn unpublish(&mut self, disk: &str) -> Result<(), Failure> {
        let answer = self.check.operate(unpublish(disk)).await?;
        let mut remark = Remark::of(&answer);
        if finished(answer).is_some_and(|it| it.message.is_some()) {
            remark.result = Grade::Quirk;
        }
        self.check.report.add("unpublish", remark);
        Ok(())
    }

    /// Publishes a disk, looks for the marker, and unpublishes it.
    async fn visit(&mut self, name: &str, disk: &str, read_only: bool) -> Result<(), Failure> {
        let (remark, path) = self.publish(disk, read_only).await?;
        self.check.report.add(name, remark);
        let Some(path) = path else { return Ok(()) };
        let remark = match (self.written, read_only) {
            (false, _) => Grade::Ok.because("data not compared, as none was written"),
            (true, false) => self.touch(&path, Marker::read).await,
            (true, true) => self.touch(&path, Marker::read_but_not_write).await,
        };
        self.check.report.add(name, remark);
        if self.block && self.written && !read_only && disk == self.disk {
            let size = self.check.client.disk(disk).await?.size_bytes;
            let measured = self.touch(&path, move |_, path| marker::measure(path, size));
            let remark = measured.await;
            self.check.report.add("device size", remark);
        }
        self.unpublish(disk).await
    }

    /// On a thread of its own, since a bad mount can hang whoever touches it.
    async fn touch(
        &self,
        path: &str,
        touch: impl FnOnce(&Marker, &Path) -> Remark + Send + 'static,
    ) -> Remark {
        if !self.check.is_local {
            return Grade::Skipped.because("data not written, as the disk is on another machine");
        }
        let (text, block, path) = (self.disk.clone(), self.block, path.to_owned());
        let work = move || touch(&Marker { text, block }, Path::new(&path));
        (blocking_for(self.check.patience, work).await)
            .unwrap_or_else(|_| Grade::Broken.because("the published path does not answer"))
    }

    async fn usage(&mut self) -> Result<(), Failure> {
        if self.skips("usage", Capability::GetVolumeStats) {
            return Ok(());
        }
        let usage = self.check.client.disk(&self.disk).await?.usage;
        let usage = usage.unwrap_or_default();
        let grade = match (usage.total_bytes, &usage.condition) {
            (Some(_), None) => Grade::Ok,
            (Some(_), Some(_)) => Grade::Quirk,
            (None, _) => Grade::Broken,
        };
        let remark = grade.because(optional(&usage.condition));
        self.check.report.add("usage", remark);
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
        };
        let request = Request::ExpandDisk(expand);
        self.check.step(name, request).await.map(drop)
    }

    async fn modify(&mut self) -> Result<(), Failure> {
        if self.skips("modify", Capability::ModifyVolume) {
            return Ok(());
        }
        if self.check.modification.is_empty() {
            let skipped = Grade::Skipped.because("give a parameter with --modify KEY=VALUE");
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
                self.visit(name, &copy, false).await?;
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
        let remark = if words.iter().any(|word| *word == "incomplete") {
            Grade::Broken.because(optional(&listing.detail))
        } else if listing.volumes == 0 {
            Grade::Broken.because("the listing is empty, although the scratch disk exists")
        } else if client.disk(&self.disk).await?.state() == AssetState::Missing {
            Grade::Broken.because("the plugin denies that the scratch disk exists")
        } else {
            Grade::Ok.because("")
        };
        self.check.report.add("list", remark);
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
