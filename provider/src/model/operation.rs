//! An operation: one request, and what became of it.

use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

use super::{
    AssetKind, AssetName, AssetRef, BY_AGE, BackendId, CopyProgress, CsiName, IntentId, MemberName,
    OperationKey, Record, Request, Site, Size, Step, Text, Time, is_default, join_key,
};

/// The history keeps its first entries, which hold the cause, and its latest.
const HISTORY_HEAD: usize = 8;
const HISTORY_LIMIT: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum OperationState {
    Pending,
    Finished,
    Failed,
    Cancelled,
    /// Never submitted, and now it cannot be.
    Dropped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub key: OperationKey,
    /// A dropped id has none.
    pub request: Option<Request>,
    pub state: OperationState,
    pub submitted_at: Time,
    /// Absent from what an earlier release accepted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub requested_by: Option<Text>,
    /// For one on a snapshot: the disk that it was taken of.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_disk: Option<AssetName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub ended_at: Option<Time>,
    /// The operation whose step it is.
    #[serde(default, skip_serializing_if = "is_default")]
    pub part_of: Option<OperationKey>,
    /// The intent that carries it out, while it is pending.
    #[serde(default, skip_serializing_if = "is_default")]
    pub intent: Option<IntentId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub site: Option<Site>,
    /// The member that a publish put the disk on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub member: Option<MemberName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub asset: Option<AssetRef>,
    /// The other records that it makes, changes or reserves.
    #[serde(default, skip_serializing_if = "is_default")]
    pub others: Vec<AssetRef>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub progress: Option<CopyProgress>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub backend_id: Option<BackendId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub csi_name: Option<CsiName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub leftover: Option<IntentId>,
    /// What an expansion aims for, and then what it has reached.
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: Option<Size>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_error: Option<Text>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_error: Option<Text>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<Text>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<HistoryEntry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replays: Vec<Replay>,
    /// What it made still exists, as a disk, a snapshot or a leftover.
    #[serde(default, skip_serializing_if = "is_default")]
    pub kept: bool,
    /// Its status updates that a framework has yet to acknowledge, and the sequences that wait for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unacknowledged: u32,
    /// When it last changed. Retention counts from here.
    pub touched_at: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub at: Time,
    pub text: Text,
    #[serde(default, skip_serializing_if = "is_default")]
    pub repeats: u32,
}

/// How a plugin answered a call that had already succeeded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replay {
    pub step: Step,
    /// `None` if the answer was the same.
    pub problem: Option<Text>,
}

impl Operation {
    /// Newest first.
    pub const BY_RECENCY: &str = "recency";

    pub fn new(key: OperationKey, request: Option<Request>, now: Time) -> Self {
        Self {
            key,
            request,
            state: OperationState::Pending,
            submitted_at: now,
            ended_at: None,
            intent: None,
            site: None,
            member: None,
            asset: None,
            part_of: None,
            others: Vec::new(),
            progress: None,
            backend_id: None,
            csi_name: None,
            leftover: None,
            size: None,
            requested_by: None,
            source_disk: None,
            attempts: 0,
            first_error: None,
            last_error: None,
            message: None,
            history: Vec::new(),
            replays: Vec::new(),
            kept: false,
            unacknowledged: 0,
            touched_at: now,
        }
    }

    pub fn kind(&self) -> &'static str {
        self.request.as_ref().map_or("UNKNOWN", Request::kind)
    }

    /// The disk that it works on, or takes a snapshot of.
    pub fn disk(&self) -> Option<&AssetName> {
        match (&self.request, &self.asset) {
            (Some(Request::CreateSnapshot { disk, .. }), _) => Some(disk),
            (_, asset) => asset.as_ref()?.name_if(AssetKind::Disk),
        }
    }

    /// The count of attempts once a call is made. A further step is no further attempt.
    pub fn attempts_with_call(&self, is_retry: bool) -> u32 {
        self.attempts.saturating_add(is_retry.into()).max(1)
    }

    /// The records that it is about.
    pub fn records(&self) -> impl Iterator<Item = &AssetRef> {
        self.asset.iter().chain(&self.others)
    }

    pub fn is_pending(&self) -> bool {
        self.state == OperationState::Pending
    }

    /// A message for an operation that has ended without finishing.
    pub fn failure(&self) -> Option<String> {
        let detail = self.message.as_ref().or(self.last_error.as_ref());
        let detail = detail.map(|it| format!(": {it}")).unwrap_or_default();
        let failed = !self.is_pending() && self.state != OperationState::Finished;
        failed.then(|| format!("{} {}{detail}", self.kind(), self.state))
    }

    /// It has ended, and nobody is still to be told so.
    pub fn is_delivered(&self) -> bool {
        !self.is_pending() && self.unacknowledged == 0
    }

    /// Adds a line to the history.
    pub fn note(&mut self, at: Time, text: impl AsRef<str>) {
        let text = Text::new(text);
        self.touched_at = at;
        match self.history.last_mut() {
            Some(last) if last.text == text => last.repeats = last.repeats.saturating_add(1),
            _ => self.history.push(HistoryEntry {
                at,
                text,
                repeats: 0,
            }),
        }
        if self.history.len() > HISTORY_LIMIT {
            self.history.remove(HISTORY_HEAD);
        }
    }
}

impl Record for Operation {
    const TABLE: &'static str = "operations";
    const INDEXES: &'static [&'static str] = &[Self::BY_RECENCY, BY_AGE];

    fn key(&self) -> String {
        self.key.key()
    }

    fn indexes(&self) -> Vec<Option<String>> {
        let key = self.key();
        let may_prune = self.is_delivered() && !self.kept;
        vec![
            Some(join_key(&[&!self.submitted_at.0, &key])),
            may_prune.then(|| join_key(&[&self.touched_at, &key])),
        ]
    }
}

/// An id whose request joined an earlier operation. Without it, a repeat of that
/// request would start afresh, and could act on a later disk with the same name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alias {
    pub key: OperationKey,
    pub request: Request,
    pub joined: OperationKey,
    /// Retention counts from here.
    pub at: Time,
}

impl Record for Alias {
    const TABLE: &'static str = "aliases";
    const INDEXES: &'static [&'static str] = &[BY_AGE];

    fn key(&self) -> String {
        self.key.key()
    }

    fn indexes(&self) -> Vec<Option<String>> {
        vec![Some(join_key(&[&self.at, &self.key()]))]
    }
}
