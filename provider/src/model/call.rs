//! Calls to a plugin and their outcomes, free of generated CSI types.

use std::path::{Path, PathBuf};

use strum::{Display, FromRepr, IntoStaticStr, VariantArray};

use super::{Access, AssetKind, BackendId, Map, Order, Result, Size, Text};

/// A volume, with what most calls must repeat about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    pub id: BackendId,
    pub access: Access,
    pub context: Map,
}

/// A whole request, less its secrets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    Create(Order),
    Delete {
        kind: AssetKind,
        id: BackendId,
        /// A group's snapshots.
        members: Vec<BackendId>,
    },
    Validate {
        volume: Volume,
        /// The profile's, which may serve as the context.
        parameters: Map,
        /// The directory to mount it in for a moment, if only that can show that it exists.
        trial: PathBuf,
    },
    Attach {
        volume: Volume,
        node_id: String,
        read_only: bool,
    },
    Stage {
        volume: Volume,
        publish_context: Map,
        staging: PathBuf,
        /// For a driver that can give the volume's files to a group.
        group: Option<u32>,
    },
    Publish {
        volume: Volume,
        publish_context: Map,
        staging: Option<PathBuf>,
        target: PathBuf,
        read_only: bool,
        group: Option<u32>,
    },
    Unpublish {
        id: BackendId,
        target: PathBuf,
        guard: Guard,
    },
    Unstage {
        id: BackendId,
        staging: PathBuf,
        /// Targets to unpublish once more first.
        again: Vec<PathBuf>,
        /// The plugin no longer stages, so we unmount it ourselves.
        by_hand: bool,
    },
    Detach {
        id: BackendId,
        node_id: String,
    },
    Expand {
        volume: Volume,
        size: Size,
    },
    NodeExpand {
        volume: Volume,
        size: Size,
        staging: Option<PathBuf>,
        target: PathBuf,
    },
    Modify {
        id: BackendId,
        parameters: Map,
    },
}

impl Call {
    /// The disk's directory, if this mounts something in it.
    pub fn mounts_in(&self) -> Option<&Path> {
        match self {
            Self::Stage { staging: path, .. } | Self::Publish { target: path, .. } => path.parent(),
            _ => None,
        }
    }
}

/// What becomes of the guard against writes under a target, while that is unpublished. It also
/// keeps a driver from removing the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guard {
    /// The path is given up.
    Lifted,
    /// Its holder still has the path.
    Kept,
    /// Likewise, but the driver has refused to go on without removing it.
    Swapped,
}

pub type Outcome = Result<Reply, Failure>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// A volume or snapshot, made or looked up.
    Exists(Description),
    Attached {
        publish_context: Map,
    },
    Expanded {
        size: Option<Size>,
        node_expansion_required: bool,
    },
    /// With a warning if something was left behind.
    Done(Option<Text>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Description {
    pub id: BackendId,
    pub size: Option<Size>,
    pub context: Map,
    pub topology: Vec<Map>,
    /// What the plugin says it was filled from.
    pub source: Option<BackendId>,
    /// False for a snapshot that is cut but not yet usable.
    pub ready: bool,
    /// The plugin would have said the same of a volume that does not exist.
    pub unproven: bool,
    /// A group's snapshots.
    pub members: Vec<Self>,
}

impl Description {
    pub fn member_ids(&self) -> Vec<BackendId> {
        self.members.iter().map(|it| it.id.clone()).collect()
    }

    pub fn of(id: BackendId) -> Self {
        Self {
            id,
            size: None,
            context: Map::new(),
            topology: Vec::new(),
            source: None,
            ready: true,
            unproven: false,
            members: Vec::new(),
        }
    }
}

/// Who says that a call failed matters as much as the code.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Failure {
    /// The call provably never left.
    #[display("not sent: {_0}")]
    NotSent(Text),
    /// The transport or the gRPC library made this status; the plugin may have succeeded.
    #[display("{_0} (no answer from the plugin): {_1}")]
    Transport(Code, Text),
    /// The plugin answered this.
    #[display("{_0}: {_1}")]
    Plugin(Code, Text),
    /// The plugin answered OK, but not what OK promises: no id, or no mount.
    #[display("OK, but {_0}")]
    Unusable(Text),
    /// The plugin answered OK, but did what we cannot accept, and would do so again.
    #[display("OK, but {_0}")]
    Unfit(Text),
}

/// The sixteen gRPC codes other than OK.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, FromRepr, VariantArray)]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
#[repr(i32)]
pub enum Code {
    Cancelled = 1,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}
