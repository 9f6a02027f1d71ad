//! Removing scratch disks and snapshots, this check's and an interrupted one's.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{
    Check, SCRATCH, lifecycle,
    report::{Status, Verdict},
};
use crate::{
    cli::{Failure, args::named, output::phrase},
    proto::{DestroyDisk, Disk, ListRequest, Snapshot, submit_request::Request},
};

/// How long clean-up under way is waited for. A final leftover can take far longer.
const GRACE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(100);

impl Check {
    pub(super) async fn remove_earlier(&mut self) -> Result<(), Failure> {
        if !self.remove(SCRATCH).await?.is_empty() {
            let verdict = Status::Ok.because("found what an interrupted check left");
            self.report.add("earlier check", verdict);
        }
        Ok(())
    }

    pub(super) async fn remove_and_report(&mut self, prefix: &str) -> Result<(), Failure> {
        for (step, verdict) in self.remove(prefix).await? {
            self.report.add(step, verdict);
        }
        Ok(())
    }

    /// Copies go before their sources, which some drivers cannot delete first.
    async fn remove(&self, prefix: &str) -> Result<Vec<(&'static str, Verdict)>, Failure> {
        let (disks, snapshots) = self.scratch(prefix).await?;
        let is_copy = |disk: &&Disk| disk.from_snapshot.is_some() || disk.from_disk.is_some();
        let (copies, originals): (Vec<_>, Vec<_>) = disks.iter().partition(is_copy);
        let destroy = |disk: &Disk| {
            let request = DestroyDisk {
                name: disk.name.clone(),
                ..DestroyDisk::default()
            };
            ("destroy", Request::DestroyDisk(request))
        };
        let held = disks.iter().filter(|disk| !disk.holders.is_empty());
        let mut requests: Vec<_> = held
            .map(|disk| ("unpublish", lifecycle::unpublish(&disk.name)))
            .collect();
        requests.extend(copies.into_iter().map(destroy));
        for snapshot in &snapshots {
            let request = Request::DestroySnapshot(named(&snapshot.name));
            requests.push(("destroy snapshot", request));
        }
        requests.extend(originals.into_iter().map(destroy));

        let mut verdicts = Vec::new();
        for (step, request) in requests {
            verdicts.push((step, self.retry_while_in_use(request).await?));
        }
        Ok(verdicts)
    }

    /// A source is in use until the leftovers that read it are resolved.
    async fn retry_while_in_use(&self, request: Request) -> Result<Verdict, Failure> {
        let until = Instant::now() + GRACE.min(self.timeout);
        loop {
            match self.operate(request.clone()).await? {
                Err(refusal) if refusal.code() == "in_use" && Instant::now() < until => {
                    sleep(POLL).await;
                }
                // A destroy that was already under way has ended.
                Err(refusal) if refusal.code() == "not_found" => return Ok(Status::Ok.because("")),
                Err(refusal) => return Ok(Status::Unsettled.because(refusal.to_string())),
                answer => return Ok(Verdict::of(&answer)),
            }
        }
    }

    /// Both the flag and the name must fit: a user may have taken a snapshot of a scratch disk.
    async fn scratch(&self, prefix: &str) -> Result<(Vec<Disk>, Vec<Snapshot>), Failure> {
        let filter = ListRequest {
            plugin: self.plugin.name.clone(),
            ..ListRequest::default()
        };
        let mut disks = self.client.disks(filter.clone()).all().await?;
        disks.retain(|it| it.scratch && it.name.starts_with(prefix));
        let mut snapshots = self.client.snapshots(filter).all().await?;
        snapshots.retain(|it| it.scratch && it.name.starts_with(prefix));
        Ok((disks, snapshots))
    }

    pub(super) async fn confirm_clean(&mut self) -> Result<(), Failure> {
        let until = Instant::now() + GRACE.min(self.timeout);
        let mut leftovers = self.leftovers().await?;
        while !leftovers.is_empty() && Instant::now() < until {
            sleep(POLL).await;
            leftovers = self.leftovers().await?;
        }
        let (disks, snapshots) = self.scratch(SCRATCH).await?;
        let disks = disks.into_iter().map(|it| format!("disk {}", it.name));
        let snapshots = snapshots.iter().map(|it| format!("snapshot {}", it.name));
        let left = phrase(disks.chain(snapshots).chain(leftovers), ", ");
        let verdict = match left.is_empty() {
            true => Status::Ok.because("nothing is left on record"),
            false => Status::Unsettled.because(format!(
                "still on record: {left}; the next check tries again to remove them"
            )),
        };
        self.report.add("clean-up", verdict);
        Ok(())
    }

    async fn leftovers(&self) -> Result<Vec<String>, Failure> {
        let mut leftovers = self.client.leftovers().all().await?;
        // A second volume from a replay was for no disk.
        leftovers.retain(|it| {
            let name = it.disk.as_ref().or(it.snapshot.as_ref());
            it.plugin == self.plugin.name && name.is_none_or(|name| name.starts_with(SCRATCH))
        });
        Ok((leftovers.iter().map(|it| format!("leftover {}", it.id))).collect())
    }
}
