//! What outlives a ledger, and what a ledger knows of an earlier one.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::PathBuf,
};

use serde::{Deserialize, Serialize};

use super::{
    Asset, AssetRef, AssetState, BackendId, FORMAT, Form, Hold, HolderName, MemberName, MountPoint,
    Object, Publication, Record, Request, Slot, Text, Time, is_default, join_key,
};

/// All that it takes to put a disk or a snapshot on record again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InventoryEntry {
    pub asset: Asset,
    /// What made it, so that the same request joins it afterwards as it did before.
    pub request: Option<Request>,
    /// They can hold credentials, so they are left out, and come back from the profile.
    #[serde(default, skip_serializing_if = "is_default")]
    pub had_mount_flags: bool,
    /// The ledger's latest [`Restoration`] when this was copied from it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub restored_at: Option<Time>,
}

/// What the ledger has for the note beside a disk's mounts.
#[derive(Clone, Debug)]
pub struct Noted {
    pub entry: InventoryEntry,
    pub publication: Option<Publication>,
}

impl InventoryEntry {
    /// `None` while it has no id, without which there is nothing to bring back.
    pub fn new(
        mut asset: Asset,
        request: Option<Request>,
        restored_at: Option<Time>,
    ) -> Option<Self> {
        asset.backend_id.as_ref()?;
        asset.stall = None;
        let had_mount_flags = match &mut asset.spec.access.form {
            Form::Mount { flags, .. } => !std::mem::take(&mut flags.0).is_empty(),
            Form::Block => false,
        };
        Some(Self {
            asset,
            request,
            had_mount_flags,
            restored_at,
        })
    }

    /// Whether it knows something that must not be lost, and that a restore has taken from
    /// the record: that its create has finished, that it is protected, or that it is in use
    /// under another name, or with another volume than it or its disk had.
    pub fn is_ahead_of(&self, record: &Asset, restored_at: Option<Time>) -> bool {
        let is_made = |it: &Asset| it.state != AssetState::Creating;
        let kept = &self.asset;
        let is_in_use = kept.trash.is_none() && !kept.is_draft();
        let has_changed = (kept.protected && !record.protected)
            || (is_in_use
                && (&kept.at, &kept.backend_id, kept.cut_from)
                    != (&record.at, &record.backend_id, record.cut_from));
        (is_made(kept) && !is_made(record)) || (has_changed && self.restored_at != restored_at)
    }
}

/// The last time that the ledger was found to be an old copy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Restoration {
    /// As in [`Unexplained`].
    version: u32,
    pub at: Time,
    /// When the last request that the copy knew of was made.
    pub knew_until: Time,
}

impl Restoration {
    pub const KEY: &str = "restored";

    pub fn new(at: Time, knew_until: Time) -> Self {
        Self {
            version: FORMAT,
            at,
            knew_until,
        }
    }
}

impl Record for Restoration {
    const TABLE: &'static str = "formats";

    fn key(&self) -> String {
        Self::KEY.to_owned()
    }
}

/// The members that have not said what they have mounted since the ledger was restored or lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unreported {
    /// As in [`Unexplained`].
    version: u32,
    pub since: Time,
    pub members: BTreeSet<MemberName>,
}

impl Unreported {
    pub const KEY: &str = "unheard";

    pub fn new(since: Time, members: BTreeSet<MemberName>) -> Self {
        Self {
            version: FORMAT,
            since,
            members,
        }
    }
}

impl Record for Unreported {
    const TABLE: &'static str = "formats";

    fn key(&self) -> String {
        Self::KEY.to_owned()
    }
}

/// What one member has found on its machine that the ledger does not explain.
/// Most members never have one.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unexplained {
    /// These rows share the table of [`super::Format`], and must read as one.
    version: u32,
    pub member: MemberName,
    /// While any member has these, nothing is created.
    pub signs: Option<Signs>,
    /// An operator gave up on whatever had been lost by then.
    pub afresh_at: Option<Time>,
    /// Its stray mounts, so that no other member deletes a volume under them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub strays: Vec<Mounted>,
}

impl Unexplained {
    pub const PREFIX: &str = "remains/";

    pub fn of(member: MemberName) -> Self {
        Self {
            version: FORMAT,
            member,
            signs: None,
            afresh_at: None,
            strays: Vec::new(),
        }
    }
}

impl Record for Unexplained {
    const TABLE: &'static str = "formats";

    fn key(&self) -> String {
        join_key(&[&"remains", &self.member])
    }
}

/// Why a new ledger does not seem to be the first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signs {
    pub what: Text,
    pub since: Time,
    /// A whole inventory says what was lost, so the wait ends when all of that is back.
    pub is_itemised: bool,
}

/// A directory under `mount_root` in which a volume is mounted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mounted {
    pub dir: PathBuf,
    /// `None` if nothing says which it is.
    pub volume: Option<Object>,
}

/// The mounts in one directory that no record explains.
#[derive(Clone, Debug)]
pub struct Stray {
    pub at: Mounted,
    /// The record that it was made for, which may be lost.
    pub disk: Option<AssetRef>,
    pub is_staged: bool,
    /// Each with whether it is read-only.
    pub targets: BTreeMap<Slot, bool>,
    /// Who had those targets, as far as that is known.
    pub holds: BTreeMap<HolderName, Hold>,
    /// Where else those may be shown.
    pub binds: BTreeMap<MountPoint, Slot>,
    /// As in its note's [`InventoryEntry`].
    pub restored_at: Option<Time>,
    /// The holders that came to a target on record after the ledger's copy was taken.
    pub later: BTreeSet<HolderName>,
    /// What the volume may be called, for a mount that says no more.
    pub hints: Vec<BackendId>,
    pub since: Time,
}

impl fmt::Display for Mounted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dir = self.dir.display();
        match &self.volume {
            Some(volume) => write!(f, "{volume} is mounted under {dir}"),
            None => write!(f, "an unknown volume is mounted under {dir}"),
        }
    }
}
