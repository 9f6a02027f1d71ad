//! Operations and status updates.

use super::{name_if, raw, text, timestamp};
use crate::{
    engine::OperationView,
    model::{
        AssetKind, Event, Framework, HistoryEntry, OperationState, Record, Request, Size, Update,
    },
    proto,
};

pub fn operation_state(state: OperationState) -> proto::OperationState {
    match state {
        OperationState::Pending => proto::OperationState::Pending,
        OperationState::Finished => proto::OperationState::Finished,
        OperationState::Failed => proto::OperationState::Failed,
        OperationState::Cancelled => proto::OperationState::Cancelled,
        OperationState::Dropped => proto::OperationState::Dropped,
    }
}

/// With its history.
pub fn operation(view: OperationView) -> proto::Operation {
    let entry = |entry: &HistoryEntry| proto::HistoryEntry {
        at: timestamp(entry.at),
        text: entry.text.to_string(),
        count: entry.repeats.saturating_add(1),
    };
    let history = view
        .operation
        .history
        .iter()
        .filter(|_| view.forecast.is_none())
        .map(entry)
        .collect();
    proto::Operation {
        history,
        ..summary(view)
    }
}

pub fn summary(view: OperationView) -> proto::Operation {
    let (operation, wait) = (view.operation, view.wait.as_ref());
    let asset = operation.asset.as_ref();
    let of_snapshot = match &operation.request {
        Some(Request::DeleteUntracked(untracked) | Request::IgnoreUntracked(untracked)) => {
            untracked.kind == AssetKind::Snapshot
        }
        _ => asset.is_some_and(|asset| asset.kind != AssetKind::Disk),
    };
    let backend_id = operation.backend_id.as_ref();
    let obstacle = wait.and_then(|wait| wait.obstacle.as_ref());
    let whole = proto::Operation {
        id: operation.key.id.to_string(),
        framework: text(operation.key.framework.as_ref()),
        kind: view.background.unwrap_or(operation.kind()).to_owned(),
        state: operation_state(operation.state).into(),
        disk: text(operation.disk()),
        snapshot: name_if(AssetKind::Snapshot, asset),
        plugin: text(operation.site.as_ref().map(|site| &site.plugin)),
        attempts: match wait.and_then(|wait| wait.calling) {
            Some(is_retry) => operation.attempts_with_call(is_retry),
            None => operation.attempts,
        },
        first_error: text(operation.first_error.as_ref()),
        last_error: text(obstacle.or(operation.last_error.as_ref())),
        next_attempt_at: wait.and_then(|wait| timestamp(wait.next_attempt_at?)),
        waiting_on: wait.map(|wait| wait.on.clone()),
        waiting_since: wait.and_then(|wait| timestamp(wait.since)),
        message: text(operation.message.as_ref()),
        volume_id: raw(backend_id.filter(|_| !of_snapshot)),
        snapshot_id: raw(backend_id.filter(|_| of_snapshot)),
        csi_name: text(operation.csi_name.as_ref()),
        leftover: text(operation.leftover.as_ref()),
        path: view.path.map(|path| path.display().to_string()),
        submitted_at: timestamp(operation.submitted_at),
        ended_at: operation.ended_at.and_then(timestamp),
        history: Vec::new(),
        alias: None,
        requested_by: text(operation.requested_by.as_ref()),
        size_bytes: operation.size.map(Size::bytes),
        member: text(operation.member.as_ref()),
        dry_run: false,
        has_room: None,
        joins: None,
        progress: operation.progress.map(Into::into),
        part_of: text(operation.part_of.as_ref().map(|it| &it.id)),
        replays: (operation.replays.iter())
            .map(|replay| proto::Replay {
                method: replay.step.method().to_string(),
                problem: text(replay.problem.as_ref()),
            })
            .collect(),
    };
    match view.forecast {
        None => whole,
        // Nothing in it may look like something to wait for, or to find in the storage system.
        Some(forecast) => proto::Operation {
            id: String::new(),
            state: proto::OperationState::DryRun.into(),
            dry_run: true,
            has_room: forecast.has_room,
            joins: forecast.joins.then(|| operation.key.id.to_string()),
            csi_name: None,
            submitted_at: None,
            ended_at: None,
            ..whole
        },
    }
}

pub fn event(event: Event) -> proto::HistoryEvent {
    let operation = event.operation.as_ref();
    proto::HistoryEvent {
        id: event.key(),
        time: timestamp(event.at),
        kind: event.kind.to_string(),
        disk: text(event.disk.as_ref()),
        message: event.text.to_string(),
        snapshot: text(event.snapshot.as_ref()),
        plugin: text(event.plugin.as_ref()),
        member: event.member.to_string(),
        operation: text(operation.map(|it| &it.id)),
        framework: text(operation.and_then(|it| it.framework.as_ref())),
        requested_by: text(event.requested_by.as_ref()),
    }
}

pub fn update(update: &Update, latest: OperationView) -> proto::StatusUpdate {
    proto::StatusUpdate {
        update_id: update.id.to_string(),
        operation: update.operation.to_string(),
        state: operation_state(update.state).into(),
        at: timestamp(update.at),
        latest: Some(summary(latest)),
    }
}

pub fn framework((framework, subscribed): (Framework, bool)) -> proto::Framework {
    proto::Framework {
        name: framework.name.to_string(),
        epoch: framework.epoch,
        unacknowledged: framework.unacknowledged,
        retired: framework.retired,
        subscribed,
    }
}
