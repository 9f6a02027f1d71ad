//! Which file's secrets go with which call. The secrets themselves are never stored.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

/// The calls that share a secret, under Kubernetes' names.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantArray,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[allow(clippy::enum_variant_names, reason = "the names are Kubernetes'")]
pub enum Stage {
    Provisioner,
    ControllerPublish,
    ControllerExpand,
    ControllerModify,
    NodeStage,
    NodePublish,
    NodeExpand,
    Snapshotter,
    SnapshotterList,
}

impl Stage {
    /// Whether it has a delete or a detach, which another account would answer with OK.
    pub fn can_remove(self) -> bool {
        matches!(
            self,
            Self::Provisioner | Self::ControllerPublish | Self::Snapshotter
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretFiles {
    /// For the stages that are not named.
    pub general: Option<PathBuf>,
    pub stages: BTreeMap<Stage, PathBuf>,
}

impl SecretFiles {
    pub fn of(&self, stage: Stage) -> Option<&Path> {
        (self.stages.get(&stage).or(self.general.as_ref())).map(PathBuf::as_path)
    }

    pub fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.general.iter().chain(self.stages.values())
    }

    pub(super) fn map(&self, change: impl Fn(&Path) -> PathBuf) -> Self {
        Self {
            general: self.general.as_deref().map(&change),
            stages: (self.stages.iter().map(|(stage, it)| (*stage, change(it)))).collect(),
        }
    }
}

/// Whose secrets a volume is reached with. Another account answers OK to a delete that it
/// cannot carry out, so a record keeps this whatever becomes of its profile.
///
/// A path starts at the configuration's directory if it is in there, since that may be moved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretsRef {
    /// It is not on record.
    #[default]
    Unknown,
    /// It was made with none.
    Absent,
    File(PathBuf),
    ByStage(Box<SecretFiles>),
}
