//! What callers can ask for. A request is kept as it was made, so that a repeat can be recognised.

use std::{collections::BTreeSet, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    AssetKind, AssetName, BackendId, FrameworkName, HolderName, IntentId, Map, MemberName,
    MoveDisk, OperationId, OperationKey, PluginName, ProcessId, ProfileName, Size, Terms, Text,
    Transfer, is_default,
};

#[derive(Clone, Debug)]
pub struct Submission {
    pub caller: Caller,
    pub id: OperationId,
    pub request: Request,
    /// Who is asking, for the history. It gives no rights.
    pub requested_by: Text,
}

impl Submission {
    pub fn key(&self) -> OperationKey {
        self.caller.key(self.id.clone())
    }
}

/// On whose behalf a request is made, which decides whose disks it may touch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Caller {
    /// May touch any disk.
    Operator,
    /// May touch the disks that belong to no framework.
    ContainerEngine,
    /// May touch its own disks, and is sent status updates.
    Framework(Leader),
}

impl Caller {
    pub fn key(&self, id: OperationId) -> OperationKey {
        OperationKey {
            framework: self.framework().cloned(),
            id,
        }
    }

    pub fn framework(&self) -> Option<&FrameworkName> {
        match self {
            Self::Framework(leader) => Some(&leader.framework),
            Self::Operator | Self::ContainerEngine => None,
        }
    }
}

/// The variant's name, in capitals, is the operation's kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Request {
    CreateDisk(CreateDisk),
    /// See [`super::Asset::scratch`].
    CreateScratchDisk(CreateDisk),
    DestroyDisk {
        name: AssetName,
        if_volume_id: Option<BackendId>,
        /// Past the trash.
        #[serde(default, skip_serializing_if = "is_default")]
        now: bool,
    },
    RenameDisk {
        name: AssetName,
        new_name: AssetName,
    },
    RenameSnapshot {
        name: AssetName,
        new_name: AssetName,
    },
    RestoreDisk {
        name: AssetName,
        snapshot: AssetName,
    },
    MoveDisk(MoveDisk),
    ExportDisk {
        name: AssetName,
        /// A held disk is read as it is, while it may be written to.
        is_live: bool,
        /// What makes the copy. Only the caller's identity can say.
        process: Option<ProcessId>,
    },
    ImportDisk {
        disk: CreateDisk,
        process: Option<ProcessId>,
    },
    /// Only ever a step of another operation.
    CopyData(Transfer),
    /// Likewise. Makes a draft a disk or, with `onto`, gives its volume to that disk.
    CommitDraft {
        draft: AssetName,
        onto: Option<AssetName>,
    },
    RestoreTrash {
        /// Its former name, or its id.
        name: AssetName,
        new_name: Option<AssetName>,
    },
    PurgeTrash {
        name: AssetName,
        /// Nobody asked, so it must have been kept for its time.
        if_due: bool,
    },
    CreateGroupSnapshot {
        name: AssetName,
        disks: BTreeSet<AssetName>,
        parameters: Map,
    },
    PublishDisk(PublishDisk),
    UnpublishDisk {
        name: AssetName,
        holder: HolderName,
        release: Release,
        /// Whose hold it is, if not that of the member that is asked.
        #[serde(default, skip_serializing_if = "is_default")]
        member: Option<MemberName>,
    },
    ExpandDisk {
        name: AssetName,
        size: Size,
        /// The size is added to the disk's.
        #[serde(default, skip_serializing_if = "is_default")]
        is_relative: bool,
    },
    LabelDisk {
        name: AssetName,
        set: Map,
        remove: BTreeSet<String>,
    },
    ModifyDisk {
        name: AssetName,
        parameters: Map,
    },
    CreateSnapshot {
        name: AssetName,
        disk: AssetName,
        parameters: Map,
    },
    DestroySnapshot {
        name: AssetName,
    },
    ProtectDisk {
        name: AssetName,
    },
    UnprotectDisk {
        name: AssetName,
    },
    ProtectSnapshot {
        name: AssetName,
    },
    UnprotectSnapshot {
        name: AssetName,
    },
    AdoptDisk(AdoptDisk),
    AdoptSnapshot(AdoptSnapshot),
    ForgetDisk {
        name: AssetName,
    },
    ForgetSnapshot {
        name: AssetName,
    },
    DeleteUntracked(Untracked),
    IgnoreUntracked(Untracked),
    RetryLeftover {
        id: IntentId,
    },
    SettleLeftover {
        id: IntentId,
        found: BackendId,
    },
    DismissLeftover {
        id: IntentId,
    },
    PausePlugin {
        name: PluginName,
    },
    ResumePlugin {
        name: PluginName,
    },
    RetireFramework {
        name: FrameworkName,
    },
    DetachDisk {
        name: AssetName,
        member: MemberName,
        force: bool,
    },
    DrainMember {
        name: MemberName,
    },
    UndrainMember {
        name: MemberName,
    },
    RemoveMember {
        name: MemberName,
    },
}

impl Request {
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    /// What in it needs format 2, since a member of format 1 would not understand it.
    pub fn needs_format_2(&self) -> Option<&'static str> {
        match self {
            Self::AdoptSnapshot(_)
            | Self::LabelDisk { .. }
            | Self::RenameDisk { .. }
            | Self::RenameSnapshot { .. }
            | Self::RestoreDisk { .. }
            | Self::MoveDisk(_)
            | Self::ExportDisk { .. }
            | Self::ImportDisk { .. }
            | Self::RestoreTrash { .. }
            | Self::PurgeTrash { .. }
            | Self::CreateGroupSnapshot { .. }
            | Self::ProtectSnapshot { .. }
            | Self::UnprotectSnapshot { .. } => Some(self.kind()),
            Self::CreateDisk(it) | Self::CreateScratchDisk(it) if !it.labels.is_empty() => {
                Some("a label")
            }
            Self::PublishDisk(it) if !is_default(&it.terms) => {
                Some("a publish with a directory, an owner or a command")
            }
            Self::ExpandDisk {
                is_relative: true, ..
            } => Some("a relative size"),
            _ => None,
        }
    }

    /// The name that it gives for what a new disk or snapshot is made from.
    pub fn source(&self) -> Option<&AssetName> {
        match self {
            Self::CreateDisk(it) | Self::CreateScratchDisk(it) => Some(&it.source.as_ref()?.1),
            Self::CreateSnapshot { disk, .. } => Some(disk),
            Self::AdoptSnapshot(it) => it.disk.as_ref(),
            _ => None,
        }
    }

    /// Whether it is carried out by other operations, as a [`super::Procedure`].
    pub fn has_steps(&self) -> bool {
        matches!(
            self,
            Self::RestoreDisk { .. }
                | Self::MoveDisk(_)
                | Self::ExportDisk { .. }
                | Self::ImportDisk { .. }
        )
    }

    /// Whether it may be about a disk that another operation has [reserved](super::Reservation).
    pub fn passes_reservations(&self) -> bool {
        matches!(
            self,
            Self::UnpublishDisk { .. } | Self::DetachDisk { .. } | Self::LabelDisk { .. }
        )
    }

    /// Whether it is a repair or an override, which takes an operator. A new kind does by default.
    pub fn is_repair(&self) -> bool {
        match self {
            Self::UnpublishDisk { release, .. } => *release == Release::Force,
            Self::CreateDisk(_)
            | Self::CreateScratchDisk(_)
            | Self::DestroyDisk { .. }
            | Self::PublishDisk(_)
            | Self::ExpandDisk { .. }
            | Self::ModifyDisk { .. }
            | Self::CreateSnapshot { .. }
            | Self::DestroySnapshot { .. }
            | Self::LabelDisk { .. }
            | Self::ProtectSnapshot { .. }
            | Self::RenameDisk { .. }
            | Self::RenameSnapshot { .. }
            | Self::RestoreDisk { .. }
            | Self::MoveDisk(_)
            | Self::RestoreTrash { .. }
            | Self::PurgeTrash { .. }
            | Self::CreateGroupSnapshot { .. }
            | Self::ProtectDisk { .. } => false,
            _ => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CreateDisk {
    pub name: AssetName,
    /// `None` takes the source's.
    pub size: Option<Size>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub choice: Choice,
    #[serde(default, skip_serializing_if = "is_default")]
    pub parameters: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<(AssetKind, AssetName)>,
    /// A front end's own values, kept with the disk and never sent to the plugin.
    #[serde(default, skip_serializing_if = "is_default")]
    pub annotations: Map,
    #[serde(default, skip_serializing_if = "is_default")]
    pub labels: Map,
}

impl CreateDisk {
    /// With nothing chosen.
    pub fn named(name: AssetName) -> Self {
        Self {
            name,
            size: None,
            choice: Choice::default(),
            parameters: Map::new(),
            source: None,
            annotations: Map::new(),
            labels: Map::new(),
        }
    }
}

/// Which plugin and profile a new disk uses. What is left out is inferred.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub plugin: Option<PluginName>,
    pub profile: Option<ProfileName>,
    pub block: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishDisk {
    pub name: AssetName,
    pub holder: HolderName,
    pub read_only: bool,
    #[serde(rename = "tenure")]
    pub hold_kind: HoldKind,
    /// Where to put `staging` and `target`, for a scheduler that dictates it.
    pub dir: Option<PathBuf>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub terms: Terms,
}

/// How long a hold lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HoldKind {
    /// Until it is unpublished, across reboots. Publishing twice holds once.
    Lasting,
    /// A container's or a command's: each publish counts, and a reboot ends them all.
    Counted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Release {
    /// Undoes one publish of a counted hold.
    Once,
    All,
    /// As `All`, but a step that fails is skipped.
    Force,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdoptDisk {
    pub name: AssetName,
    pub volume_id: BackendId,
    pub choice: Choice,
    pub context: Map,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdoptSnapshot {
    pub name: AssetName,
    pub snapshot_id: BackendId,
    pub choice: Choice,
    /// What it was taken of, as far as the operator knows.
    pub disk: Option<AssetName>,
    pub size: Option<Size>,
}

impl AdoptDisk {
    pub fn new(name: AssetName, volume_id: BackendId, choice: Choice) -> Self {
        Self {
            name,
            volume_id,
            choice,
            context: Map::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Untracked {
    pub plugin: Option<PluginName>,
    pub kind: AssetKind,
    pub id: BackendId,
}

/// One leader of a framework. A later leader has a higher epoch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leader {
    pub framework: FrameworkName,
    pub epoch: u64,
}
