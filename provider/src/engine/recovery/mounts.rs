//! The last part of `diskward recover`: giving stray mounts back to their holders.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::Instant;
use uuid::Uuid;

use super::{Recovered, Recovery, recover::WAIT_FOR_WORK};
use crate::{
    engine::{Engine, Mode, mounts::stray_advice},
    model::{
        Caller, Error, Hold, HoldKind, HolderName, KeyPart, OperationId, OperationState, Pause,
        PublishDisk, Read, Request, Result, Stray, Submission, Text,
    },
};

impl Engine {
    /// Publishes each stray mount's disk again for the holders that it had, which takes it over.
    pub(super) async fn recover_mounts(self: &Arc<Self>, how: Recovery) -> Result<Vec<Recovered>> {
        let (mut items, deadline) = (Vec::new(), Instant::now() + WAIT_FOR_WORK);
        for (stray, disk) in self.strays_and_disks().await? {
            let lost = match &stray.at.volume {
                Some(volume) => self.inventory.lost_object(volume).await?,
                None => None,
            };
            // An earlier record of its volume must stay free to be forgotten.
            let known = match (disk, lost) {
                (Some(disk), Some(lost)) if disk != lost => None,
                (disk, lost) => disk.or(lost.filter(|_| how.dry_run)),
            };
            let row = |result, detail| Recovered {
                name: known.as_ref().map(|at| at.name.clone()),
                dir: Some(stray.at.dir.clone()),
                ..Recovered::other(stray.at.volume.as_ref(), result, detail)
            };
            let holds = holds_to_publish(&stray);
            let Some(at) = known.as_ref().filter(|_| !how.afresh && !holds.is_empty()) else {
                let (detail, repair) = stray_advice(&stray, known.as_ref());
                let detail = match repair.as_str() {
                    "diskward recover" => detail,
                    _ => format!("{detail}: `{repair}`"),
                };
                items.push(row("stray", detail));
                continue;
            };
            for (holder, hold) in holds {
                let request = PublishDisk {
                    name: at.name.clone(),
                    holder: holder.clone(),
                    read_only: stray.targets.get(&hold.slot) == Some(&true),
                    hold_kind: hold.hold_kind,
                    dir: None,
                    terms: hold.terms.clone(),
                };
                let (result, detail) = match how.dry_run {
                    true => ("taken_over", format!("held by {holder}")),
                    false => self.take_over(request, &stray, deadline).await?,
                };
                items.push(row(result, detail));
            }
        }
        Ok(items)
    }

    async fn take_over(
        self: &Arc<Self>,
        request: PublishDisk,
        stray: &Stray,
        deadline: Instant,
    ) -> Result<(&'static str, String)> {
        let holder = request.holder.clone();
        let site = stray.at.volume.as_ref().map(|it| it.site.key());
        let site = site.unwrap_or_default();
        let patience = match self.read(move |tx| tx.get::<Pause>(&site)).await? {
            Some(_) => Duration::ZERO,
            None => deadline.saturating_duration_since(Instant::now()),
        };
        let submission = Submission {
            caller: Caller::Operator,
            id: OperationId::generated(Uuid::new_v4()),
            request: Request::PublishDisk(request),
            requested_by: Text::new("diskward recover"),
        };
        let view = match self.submit(submission, Mode::Wait(patience)).await {
            Err(Error::Refused(refusal)) => return Ok(("unplaced", refusal.to_string())),
            view => view?,
        };
        let operation = &view.operation;
        Ok(match (operation.state, view.wait) {
            (OperationState::Finished, _) => ("taken_over", format!("held by {holder}")),
            (_, Some(wait)) => (
                "pending",
                format!(
                    "operation {} publishes it for {holder}, and waits for {}",
                    operation.key, wait.on
                ),
            ),
            (state, None) => {
                let message = operation.message.as_ref();
                let why = message.map_or(state.to_string(), ToString::to_string);
                let detail =
                    format!("it stays mounted, but could not be published for {holder}: {why}");
                ("unplaced", detail)
            }
        })
    }
}

/// One publish brings back all the containers on its path, and a second would count one twice.
fn holds_to_publish(stray: &Stray) -> Vec<(&HolderName, &Hold)> {
    let (mut holds, containers): (Vec<_>, Vec<_>) =
        (stray.holds.iter()).partition(|(_, hold)| hold.hold_kind == HoldKind::Lasting);
    let mut slots: BTreeSet<_> = holds.iter().map(|(_, hold)| hold.slot).collect();
    let containers = containers.into_iter();
    holds.extend(containers.filter(|(_, hold)| slots.insert(hold.slot)));
    holds
}
