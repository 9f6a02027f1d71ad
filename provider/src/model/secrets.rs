//! Which file's secrets go with which call. The secrets themselves are never stored.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray, VariantNames};

use super::{Catalog, PluginName, ProfileName};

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
    pub const ON_NODE: [Self; 3] = [Self::NodeStage, Self::NodePublish, Self::NodeExpand];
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

    fn map(&self, change: impl Fn(&Path) -> PathBuf) -> Self {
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

impl Catalog {
    fn secret_files(&self, plugin: &PluginName, profile: Option<&ProfileName>) -> SecretFiles {
        let of_profile = profile.and_then(|name| self.profiles.get(name));
        let mut files = of_profile.map(|it| it.secrets.clone()).unwrap_or_default();
        files.general = (files.general).or_else(|| self.plugins.get(plugin)?.secrets_file.clone());
        files
    }

    /// What a volume that is made now is reached with.
    pub fn secrets_now(&self, plugin: &PluginName, profile: Option<&ProfileName>) -> SecretsRef {
        let files = self.secret_files(plugin, profile);
        let files = files.map(|it| it.strip_prefix(&self.dir).unwrap_or(it).into());
        match files.stages.is_empty() {
            true => files.general.map_or(SecretsRef::Absent, SecretsRef::File),
            false => SecretsRef::ByStage(files.into()),
        }
    }

    /// The files to read for a record's calls. Where it has none, it follows the configuration.
    pub fn secrets_for(
        &self,
        kept: &SecretsRef,
        plugin: &PluginName,
        profile: Option<&ProfileName>,
    ) -> SecretFiles {
        let kept = match kept {
            SecretsRef::Unknown | SecretsRef::Absent => SecretFiles::default(),
            SecretsRef::File(file) => SecretFiles {
                general: Some(self.dir.join(file)),
                stages: BTreeMap::new(),
            },
            SecretsRef::ByStage(files) => files.map(|it| self.dir.join(it)),
        };
        let mut files = self.secret_files(plugin, profile);
        if kept.general.is_some() {
            // No call to a node can delete or detach, so one that was overlooked can be added.
            (files.stages).retain(|stage, _| Stage::ON_NODE.contains(stage));
            files.general = kept.general;
        }
        files.stages.extend(kept.stages);
        files
    }
}
