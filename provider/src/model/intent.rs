//! An intent: unfinished work, on disk before any call is made for it.

use serde::{Deserialize, Serialize};

use super::{
    AssetId, AssetKey, AssetName, BackendId, HolderName, Incarnation, IntentId, KeyPart, Map,
    MemberName, Object, OperationKey, Order, ProfileName, Publication, Record, SecretsRef, Site,
    Size, Stall, Standing, Step, Text, Time, is_default, join_key,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Intent {
    pub id: IntentId,
    pub site: Site,
    pub created_at: Time,
    /// Absent only when an untracked volume is deleted.
    pub asset: Option<AssetKey>,
    /// The intents of one asset run one at a time, lowest position first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub position: u64,
    /// These two say whose secrets to send.
    #[serde(default, skip_serializing_if = "is_default")]
    pub profile: Option<ProfileName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretsRef,
    /// The pending operation that waits for it, if one does.
    pub operation: Option<OperationKey>,
    /// The only member that can do it, if it is not for any member.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pinned_to: Option<MemberName>,
    /// The only process that may call the plugin for it.
    pub owner: Option<Incarnation>,
    /// Its asset is a scratch one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scratch: bool,
    pub work: Work,
    #[serde(default)]
    pub progress: Progress,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Create(Order),
    Settle(Leftover),
    Delete(Deletion),
    Adopt { volume_id: BackendId },
    Mount(Mount),
    Unmount { holder: HolderName, force: bool },
    Expand { size: Size, on: Side },
    Modify { parameters: Map },
    Detach { member: MemberName, force: bool },
    Evict(Box<Eviction>),
}

/// What a member may have of a disk that no publication stands for any more: all that it had
/// when an operator detached the disk, or only an attachment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Eviction {
    pub volume: BackendId,
    /// What the disk was called, since it may be destroyed meanwhile.
    pub name: AssetName,
    pub publication: Publication,
    /// It is only an attachment, from a late attach or under a former node id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_loose: bool,
}

/// Which of a plugin's services does the next part of an expansion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Controller,
    Node,
}

/// A create that nobody wants any more, but that may have made something.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Leftover {
    pub order: Order,
    /// The create's operation.
    pub origin: OperationKey,
    /// For a final leftover, the end of the settle window, which may be yet to come.
    pub since: Time,
    /// The last check for a create that landed after its delete.
    pub is_final: bool,
    pub found: Option<Found>,
    /// What the delete before a final leftover removed, and when. Its claim may be pruned first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deleted: Option<Found>,
}

/// What a leftover's create made. Its id is claimed for deletion.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub id: BackendId,
    pub at: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deletion {
    pub object: Object,
    /// A create that could still land after this delete.
    pub stall: Option<Box<Stall>>,
    /// What the record goes back to if the delete is called off.
    #[serde(default, skip_serializing_if = "is_default")]
    pub was_missing: bool,
    /// And what the claim of an untracked volume does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub was: Option<Standing>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub holder: HolderName,
    /// This publish added to the hold's count, and takes that back if it fails.
    pub counted: bool,
    /// This intent has seen the holder's path to be sound.
    pub published: bool,
    /// It has compared the record with the kernel since it last failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub looked: bool,
    /// A failure has sent it back to earlier steps, whose success is then no progress.
    #[serde(default, skip_serializing_if = "is_default")]
    pub started_over: bool,
    /// The driver may still believe in the old mount, so it is let remove the target.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_thorough: bool,
}

impl Mount {
    pub fn new(holder: HolderName, counted: bool) -> Self {
        Self {
            holder,
            counted,
            published: false,
            looked: false,
            started_over: false,
            is_thorough: false,
        }
    }
}

/// How the attempts have gone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// A call that may be under way. It is written before the call is made.
    #[serde(skip_serializing_if = "is_default")]
    pub flight: Option<Flight>,
    #[serde(skip_serializing_if = "is_default")]
    pub schedule: Schedule,
    /// An attempt at the present step may have taken effect. Only a success clears it.
    #[serde(skip_serializing_if = "is_default")]
    pub doubt: bool,
    /// When a create last ended in doubt. A success does not clear this: see [`Stall`].
    #[serde(skip_serializing_if = "is_default")]
    pub stalled_at: Option<Time>,
    /// A late create may have made the volume again since an attempt at its delete.
    #[serde(skip_serializing_if = "is_default")]
    pub may_be_remade: bool,
    /// A delete waits until then: for a stalled create, if no final leftover may follow it,
    /// or for the plugin to forget an earlier delete of the same id.
    /// Unlike the schedule, a retry does not bring this forward.
    #[serde(skip_serializing_if = "is_default")]
    pub not_before: Option<Time>,
    /// Attempts since the last success, which set the back-off.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub failing_since: Option<Time>,
    /// The first answer that counts towards `give_up_after`.
    #[serde(skip_serializing_if = "is_default")]
    pub patience_from: Option<Time>,
    #[serde(skip_serializing_if = "is_default")]
    pub last_error: Option<Text>,
    /// What on the node keeps the next call from being made.
    #[serde(skip_serializing_if = "is_default")]
    pub waits_for: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flight {
    pub step: Step,
    pub since: Time,
}

/// When the next attempt is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Schedule {
    #[default]
    Now,
    At(Time),
    /// Not until an operator asks.
    Parked,
}

impl Intent {
    pub const BY_LANE: &str = "lane";
    /// By the asset that it reads.
    pub const BY_SOURCE: &str = "source";
    /// Those that may have made something whose id we lack, by site and oldest first.
    pub const BY_UNSETTLED: &str = "unsettled";
    /// The evictions by member, and the loose attachments by disk.
    pub const BY_EVICTION: &str = "eviction";

    pub fn prefix(asset: AssetId) -> String {
        asset.prefix()
    }

    /// No member's name begins like this.
    pub fn loose_prefix(disk: AssetId) -> String {
        format!("~{}", disk.prefix())
    }

    pub fn loose_attachment(&self) -> Option<&Eviction> {
        match &self.work {
            Work::Evict(eviction) if eviction.is_loose => Some(eviction),
            _ => None,
        }
    }

    pub fn leftover(&self) -> Option<&Leftover> {
        match &self.work {
            Work::Settle(leftover) => Some(leftover),
            _ => None,
        }
    }

    /// A final leftover is not reported until it is due.
    pub fn reported_leftover(&self, now: Time) -> Option<&Leftover> {
        self.leftover()
            .filter(|leftover| !leftover.is_final || leftover.since <= now)
    }

    /// The create that it sends, or may come to replay.
    pub fn order(&self) -> Option<&Order> {
        match &self.work {
            Work::Create(order) | Work::Settle(Leftover { order, .. }) => Some(order),
            Work::Delete(deletion) => deletion.stall.as_ref().map(|stall| &stall.order),
            Work::Adopt { .. }
            | Work::Mount(_)
            | Work::Unmount { .. }
            | Work::Expand { .. }
            | Work::Modify { .. }
            | Work::Detach { .. }
            | Work::Evict(_) => None,
        }
    }
}

impl Record for Intent {
    const TABLE: &'static str = "intents";
    const INDEXES: &'static [&'static str] = &[
        Self::BY_LANE,
        Self::BY_SOURCE,
        Self::BY_UNSETTLED,
        Self::BY_EVICTION,
    ];

    fn key(&self) -> String {
        self.id.key()
    }

    fn indexes(&self) -> Vec<Option<String>> {
        let (id, order) = (self.id, self.order());
        vec![
            self.asset
                .as_ref()
                .map(|asset| join_key(&[&asset.id, &self.position])),
            order
                .and_then(Order::source)
                .map(|source| join_key(&[&source.asset.id, &id])),
            order.map(|order| join_key(&[&self.site, &order.kind(), &self.created_at, &id])),
            match &self.work {
                Work::Evict(it) if it.is_loose => Some(format!(
                    "{}{}",
                    Self::loose_prefix(it.publication.disk.id),
                    id.key()
                )),
                Work::Evict(eviction) => Some(join_key(&[&eviction.publication.member, &id])),
                _ => None,
            },
        ]
    }
}
