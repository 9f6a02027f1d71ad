//! The trash, schedules and copies.

use super::{asset_state, raw, text, timestamp};
use crate::{
    engine::TrashView,
    host::transfer::helper::End,
    model::{AssetKind, CopyProgress, Schedule, ScheduleName, Size},
    proto,
    rules::schedule::ScheduleState,
};

pub fn trashed(view: TrashView) -> proto::Trashed {
    let (asset, id) = (&view.asset, view.asset.backend_id.as_ref());
    let is_disk = asset.at.kind == AssetKind::Disk;
    proto::Trashed {
        id: asset.at.id.to_string(),
        name: asset.as_known().name.to_string(),
        kind: asset.at.kind.to_string(),
        cause: text(asset.trash.as_ref().map(|it| &it.cause)).unwrap_or_default(),
        state: asset_state(asset.state).into(),
        plugin: asset.site.plugin.to_string(),
        volume_id: raw(id.filter(|_| is_disk)),
        snapshot_id: raw(id.filter(|_| !is_disk)),
        size_bytes: asset.size.map_or(0, Size::bytes),
        labels: asset.labels.clone(),
        framework: text(asset.framework()),
        trashed_at: asset.trash.as_ref().and_then(|it| timestamp(it.since.at)),
        purge_at: view.purge_at.and_then(timestamp),
        waiting_on: view.waiting_on,
    }
}

pub fn schedule(
    (name, schedule, state): (ScheduleName, Schedule, ScheduleState),
) -> proto::Schedule {
    proto::Schedule {
        name: name.to_string(),
        timing: schedule.timing.to_string(),
        selection: schedule.selection.to_string(),
        keep: schedule.keep as u64,
        disks: state.disks,
        retrying: (state.retrying.iter())
            .map(|(disk, it)| format!("{disk}: {}; next attempt at {}", it.why, it.retry_at))
            .collect(),
        last_success_at: state.taken_at.and_then(timestamp),
        next_run_at: state.next_round.and_then(timestamp),
        problems: state
            .failing
            .iter()
            .map(|it| format!("{}: {}", it.disk, it.why))
            .collect(),
    }
}

pub fn copy_place(end: Option<End>) -> proto::ReportCopyResponse {
    let place = |End(path, is_mount)| proto::ReportCopyResponse {
        path: Some(path.display().to_string()),
        is_mount,
    };
    end.map(place).unwrap_or_default()
}

impl From<CopyProgress> for proto::CopyProgress {
    fn from(it: CopyProgress) -> Self {
        Self {
            bytes: it.bytes,
            total_bytes: it.total_bytes,
            bytes_per_second: it.bytes_per_second,
            seconds_left: it.seconds_left(),
            verifying: it.is_verifying,
        }
    }
}
