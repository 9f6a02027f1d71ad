//! The one index of backend ids. Disks, deletes and adoptions all go through it,
//! so that no two of them can disagree about a volume.

use serde::{Deserialize, Serialize};

use super::{
    AssetKey, AssetKind, BY_AGE, BackendId, IntentId, Record, SecretsRef, Site, Time, is_default,
    join_key,
};

/// One volume or snapshot of one plugin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[display("{} {id}", kind.backend_noun())]
pub struct Object {
    pub site: Site,
    pub kind: AssetKind,
    pub id: BackendId,
}

impl Object {
    pub fn new(site: &Site, kind: AssetKind, id: BackendId) -> Self {
        let site = site.clone();
        Self { site, kind, id }
    }

    pub fn prefix(site: &Site, kind: AssetKind) -> String {
        join_key(&[site, &kind, &""])
    }

    pub fn key(&self) -> String {
        Self::prefix(&self.site, self.kind) + &*self.id.key()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub object: Object,
    #[serde(rename = "standing")]
    pub state: ClaimState,
    /// An operator once adopted, forgot or ignored it, so no clean-up may delete it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spared: bool,
    /// Those of the record that last held it, for an operator who deletes it as untracked.
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: SecretsRef,
    /// A delete of it was dropped while in doubt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub may_be_deleted: bool,
    /// A group's snapshots, which its delete takes along.
    #[serde(default, skip_serializing_if = "is_default")]
    pub members: Vec<BackendId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimState {
    Held(AssetKey),
    Deleting(IntentId),
    Deleted(Time),
    /// No record holds it any more, and it is not ours to delete.
    Released,
    /// Somebody else's, and not to be reported.
    Ignored,
}

impl Record for Claim {
    const TABLE: &'static str = "claims";
    const INDEXES: &'static [&'static str] = &[BY_AGE];

    fn key(&self) -> String {
        self.object.key()
    }

    fn indexes(&self) -> Vec<Option<String>> {
        vec![match self.state {
            ClaimState::Deleted(at) if !self.spared => Some(join_key(&[&at, &self.key()])),
            _ => None,
        }]
    }
}
