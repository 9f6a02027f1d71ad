//! What the configuration tells the rules: plugins' policies and profiles.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use super::{
    AutoExpand, Map, NameFormat, PluginName, ProfileName, Schedule, ScheduleName, SecretFiles,
    SecretsRef, Site, Zones, is_default,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub plugins: BTreeMap<PluginName, Offer>,
    pub profiles: BTreeMap<ProfileName, Profile>,
    pub mount_root: PathBuf,
    /// Where the configuration file is.
    pub dir: PathBuf,
    pub limits: Limits,
    /// How long a volume is kept once it has lost its name.
    pub trash_for: Option<Duration>,
    pub schedules: BTreeMap<ScheduleName, Schedule>,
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
            // A stage that was overlooked can be added, where the wrong account would do no harm.
            (files.stages).retain(|stage, _| !stage.can_remove());
            files.general = kept.general;
        }
        files.stages.extend(kept.stages);
        files
    }

    /// Its profile's as it is now, so that a change reaches the disks that exist.
    pub fn auto_expand(&self, site: &Site, spec: &Spec) -> Option<AutoExpand> {
        let profile = self.profiles.get(spec.profile.as_ref()?)?;
        let applies = profile.plugin == site.plugin && spec.access.form != Form::Block;
        profile.auto_expand.filter(|_| applies)
    }

    /// The mount flags for a disk's next mount: its profile's as they are now, if it has one.
    pub fn flags_now<'a>(&'a self, plugin: &PluginName, spec: &'a Spec) -> Option<&'a MountFlags> {
        let profile = spec
            .profile
            .as_ref()
            .and_then(|name| self.profiles.get(name));
        let of_profile = profile.filter(|it| it.plugin == *plugin);
        let own = spec.access.flags()?;
        Some(of_profile.and_then(|it| it.access.flags()).unwrap_or(own))
    }
}

/// Past one of these, new requests are refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub pending_operations: u64,
    /// For each framework.
    pub unacknowledged_updates: u64,
    /// Open subscriptions, and operations that are followed or waited for.
    pub streams: u64,
    /// API calls that have yet to be answered.
    pub calls: u64,
    /// Disks that have metrics of their own. The others are left out, and nothing is refused.
    pub disk_metrics: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            pending_operations: 100_000,
            unacknowledged_updates: 100_000,
            streams: 10_000,
            calls: 20_000,
            disk_metrics: 1_000,
        }
    }
}

/// One configured plugin.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    /// Where the volumes that this member makes with it live.
    pub site: Site,
    pub policy: Policy,
    pub secrets_file: Option<PathBuf>,
    pub name_format: Option<NameFormat>,
    /// In place of [`super::Quirks::snapshots_outlive_volumes`].
    pub snapshots_outlive_volumes: Option<bool>,
}

/// How patient we are with a plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub retry_initial: Duration,
    pub retry_max: Duration,
    pub give_up_after: Duration,
    pub settle_window: Duration,
    pub park_after: Duration,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            retry_initial: Duration::from_millis(200),
            retry_max: Duration::from_mins(1),
            give_up_after: Duration::from_mins(2),
            settle_window: Duration::from_mins(10),
            park_after: Duration::from_hours(24),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub plugin: PluginName,
    pub access: Access,
    pub parameters: Map,
    pub snapshot_parameters: Map,
    /// `None` means this node's.
    pub topology: Option<Zones>,
    /// Used instead of the plugin's file.
    pub secrets: SecretFiles,
    /// Its disks are protected from the start.
    pub protect: bool,
    pub auto_expand: Option<AutoExpand>,
}

/// How a volume is used: CSI's volume capability.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Access {
    #[serde(skip_serializing_if = "is_default")]
    pub mode: AccessMode,
    #[serde(skip_serializing_if = "is_default")]
    pub form: Form,
}

impl Access {
    /// A block device has none.
    pub fn flags(&self) -> Option<&MountFlags> {
        match &self.form {
            Form::Mount { flags, .. } => Some(flags),
            Form::Block => None,
        }
    }

    pub fn set_flags(&mut self, new: Option<&MountFlags>) {
        if let (Form::Mount { flags, .. }, Some(new)) = (&mut self.form, new) {
            flags.clone_from(new);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Form {
    Mount {
        fs_type: Option<String>,
        flags: MountFlags,
    },
    Block,
}

impl Default for Form {
    fn default() -> Self {
        Self::Mount {
            fs_type: None,
            flags: MountFlags::default(),
        }
    }
}

/// Mount flags can hold credentials, so they are never shown.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, derive_more::Debug)]
#[serde(transparent)]
#[debug("<{} hidden>", _0.len())]
pub struct MountFlags(pub Vec<String>);

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum AccessMode {
    #[default]
    SingleNodeWriter,
    SingleNodeReaderOnly,
    MultiNodeReaderOnly,
    MultiNodeSingleWriter,
    MultiNodeMultiWriter,
    SingleNodeSingleWriter,
    SingleNodeMultiWriter,
}

impl AccessMode {
    pub fn is_read_only(self) -> bool {
        matches!(self, Self::SingleNodeReaderOnly | Self::MultiNodeReaderOnly)
    }

    pub fn spans_nodes(self) -> bool {
        matches!(
            self,
            Self::MultiNodeReaderOnly | Self::MultiNodeSingleWriter | Self::MultiNodeMultiWriter
        )
    }

    /// Whether CSI allows a second target path on one node.
    pub fn allows_several_targets(self) -> bool {
        self.spans_nodes() || self == Self::SingleNodeMultiWriter
    }
}

/// How a volume was asked for. A snapshot keeps its disk's, as the default for a restore.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spec {
    #[serde(skip_serializing_if = "is_default")]
    pub profile: Option<ProfileName>,
    #[serde(skip_serializing_if = "is_default")]
    pub access: Access,
    #[serde(skip_serializing_if = "is_default")]
    pub parameters: Map,
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: SecretsRef,
}
