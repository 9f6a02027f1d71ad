//! What each kind of unfinished work keeps on record. Its rules implement `rules::core::Kind`.

use enum_as_inner::EnumAsInner;
use serde::{Deserialize, Serialize};

use super::{
    AssetName, BackendId, ClaimState, HolderName, Map, MemberName, Object, OperationKey, Order,
    Publication, Size, Stall, Terms, Time, is_default,
};

#[derive(Clone, Debug, Serialize, Deserialize, EnumAsInner)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Create(Order),
    #[serde(rename = "settle")]
    Leftover(Leftover),
    Delete(Deletion),
    Adopt(Adoption),
    #[serde(rename = "mount")]
    Publish(Publishing),
    #[serde(rename = "unmount")]
    Unpublish(Unpublishing),
    Expand(Expansion),
    Modify(Modification),
    Detach(Detachment),
    Evict(Box<Eviction>),
}

impl Work {
    /// The create that it sends, or may come to replay.
    pub fn order(&self) -> Option<&Order> {
        match self {
            Self::Create(order) | Self::Leftover(Leftover { order, .. }) => Some(order),
            Self::Delete(deletion) => deletion.stall.as_ref().map(|stall| &stall.order),
            _ => None,
        }
    }

    /// Whether it runs on the node that has the disk, and not wherever the plugin is.
    pub fn needs_its_node(&self) -> bool {
        self.is_publish() || self.is_unpublish() || self.is_expand() || self.is_evict()
    }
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

impl Leftover {
    pub fn new(order: Order, origin: OperationKey, since: Time) -> Self {
        Self {
            order,
            origin,
            since,
            is_final: false,
            found: None,
            deleted: None,
        }
    }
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
    pub was: Option<ClaimState>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Publishing {
    pub holder: HolderName,
    /// This publish added to the hold's count, and takes that back if it fails.
    pub counted: bool,
    /// This intent has seen the holder's path to be sound.
    pub published: bool,
    /// It has compared the record with the kernel since it last failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub inspected: bool,
    /// A failure has sent it back to earlier steps, whose success is then no progress.
    #[serde(default, skip_serializing_if = "is_default")]
    pub started_over: bool,
    /// The driver may still believe in the old mount, so it is let remove the target.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_thorough: bool,
    /// It has seen to the holders' directories and the owner, since the path was last found sound.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placed: bool,
    /// The terms that the hold had before this publish changed them, for if it fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub earlier_terms: Option<Box<Terms>>,
}

impl Publishing {
    pub fn new(holder: HolderName, counted: bool) -> Self {
        Self {
            holder,
            counted,
            published: false,
            inspected: false,
            started_over: false,
            is_thorough: false,
            placed: false,
            earlier_terms: None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unpublishing {
    pub holder: HolderName,
    /// A step that fails is skipped.
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adoption {
    pub volume_id: BackendId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Modification {
    pub parameters: Map,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Expansion {
    pub size: Size,
    pub on: Side,
}

/// Which of a plugin's services does the next part of an expansion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    Controller,
    Node,
}

/// Takes a disk off a member that cannot be asked to release it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detachment {
    pub member: MemberName,
    pub force: bool,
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
