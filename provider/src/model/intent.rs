//! An intent: unfinished work, on disk before any call is made for it.

use serde::{Deserialize, Serialize};

use super::{
    AssetId, AssetKey, Code, Eviction, Incarnation, IntentId, Item, KeyPart, Leftover, MemberName,
    OperationKey, Order, Placement, ProfileName, Record, SecretsRef, Site, Step, Text, Time, Work,
    is_default, join_key,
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

/// How the attempts have gone.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// A call that may be under way. It is written before the call is made.
    pub flight: Option<Flight>,
    #[serde(rename = "schedule")]
    pub next_attempt: NextAttempt,
    /// An attempt at the present step may have taken effect. Only a success clears it.
    pub doubt: bool,
    /// When a create last ended in doubt. A success does not clear this: see [`super::Stall`].
    pub stalled_at: Option<Time>,
    /// A late create may have made the volume again since an attempt at its delete.
    pub may_be_remade: bool,
    /// A delete waits until then: for a stalled create, if no final leftover may follow it,
    /// or for the plugin to forget an earlier delete of the same id.
    /// Unlike `next_attempt`, a retry does not bring this forward.
    pub not_before: Option<Time>,
    /// Attempts since the last success, which set the back-off.
    pub failures: u32,
    pub failing_since: Option<Time>,
    /// The first answer that counts towards `give_up_after`.
    pub patience_from: Option<Time>,
    pub last_error: Option<Text>,
    /// What on the node keeps the next call from being made.
    pub waits_for: Option<Text>,
}

impl Progress {
    /// The last error, if the plugin itself gave it with one of these codes.
    pub fn last_answer(&self, codes: &[Code]) -> Option<&Text> {
        let error = self.last_error.as_ref()?;
        // It starts with the method.
        let code = error.as_str().split(": ").nth(1)?;
        codes
            .iter()
            .any(|it| it.to_string() == code)
            .then_some(error)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flight {
    pub step: Step,
    pub since: Time,
}

/// When the next attempt is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NextAttempt {
    #[default]
    Now,
    At(Time),
    /// Not until an operator asks.
    Parked,
}

impl Intent {
    /// As [`super::Request::needs_format_2`], for what its profile has added.
    pub fn needs_format_2(&self) -> Option<&'static str> {
        let Item::Volume { placement, .. } = &self.work.order()?.item else {
            return None;
        };
        matches!(placement, Placement::OneOf(_) | Placement::Among(_))
            .then_some("a list of topologies")
    }

    pub const BY_QUEUE: &str = "lane";
    /// By the asset that it reads.
    pub const BY_SOURCE: &str = "source";
    /// Those that may have made something whose id we lack, by site and oldest first.
    pub const BY_OPEN_CREATE: &str = "unsettled";
    /// The evictions by member, and the loose attachments by disk.
    pub const BY_EVICTION: &str = "eviction";

    pub fn prefix(asset: AssetId) -> String {
        asset.prefix()
    }

    /// No member's name begins like this.
    pub fn loose_prefix(disk: AssetId) -> String {
        format!("~{}", disk.prefix())
    }

    pub fn eviction(&self) -> Option<&Eviction> {
        self.work.as_evict().map(|it| &**it)
    }

    pub fn loose_attachment(&self) -> Option<&Eviction> {
        self.eviction().filter(|it| it.is_loose)
    }

    pub fn leftover(&self) -> Option<&Leftover> {
        self.work.as_leftover()
    }

    /// Whether it counts as pending. Leftovers are counted apart, and a mere watch not at all.
    pub fn is_pending(&self) -> bool {
        let is_only_watching = self.loose_attachment().is_some() && self.progress.failures == 0;
        !is_only_watching && (self.leftover().is_none() || self.operation.is_some())
    }

    /// A final leftover is not reported until it is due.
    pub fn reported_leftover(&self, now: Time) -> Option<&Leftover> {
        self.leftover()
            .filter(|leftover| !leftover.is_final || leftover.since <= now)
    }
}

impl Record for Intent {
    const TABLE: &'static str = "intents";
    const INDEXES: &'static [&'static str] = &[
        Self::BY_QUEUE,
        Self::BY_SOURCE,
        Self::BY_OPEN_CREATE,
        Self::BY_EVICTION,
    ];

    fn key(&self) -> String {
        self.id.key()
    }

    fn indexes(&self) -> Vec<Option<String>> {
        let (id, order) = (self.id, self.work.order());
        vec![
            self.asset
                .as_ref()
                .map(|asset| join_key(&[&asset.id, &self.position])),
            order
                .and_then(Order::source)
                .map(|source| join_key(&[&source.asset.id, &id])),
            order.map(|order| join_key(&[&self.site, &order.kind(), &self.created_at, &id])),
            self.eviction().map(|it| match it.is_loose {
                true => Self::loose_prefix(it.publication.disk.id) + &id.key(),
                false => join_key(&[&it.publication.member, &id]),
            }),
        ]
    }
}
