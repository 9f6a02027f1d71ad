//! What the storage system really holds.

use std::{collections::BTreeMap, path::PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) type Map = BTreeMap<String, String>;

/// The plugin's true state, whatever its replies claim.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub volumes: Vec<Volume>,
    pub snapshots: Vec<Snapshot>,
    pub attachments: Vec<Attachment>,
    pub stagings: Vec<Staging>,
    pub publications: Vec<Publication>,
    pub deleted_volumes: Vec<Deleted<Volume>>,
    pub deleted_snapshots: Vec<Deleted<Snapshot>>,
}

impl State {
    /// The live volume with this id.
    pub fn volume(&self, id: &str) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.id == id)
    }

    /// The live snapshot with this id.
    pub fn snapshot(&self, id: &str) -> Option<&Snapshot> {
        self.snapshots.iter().find(|snapshot| snapshot.id == id)
    }
}

/// Whether a volume is a directory or a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    #[default]
    Mount,
    Block,
}

/// What a volume was filled from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Snapshot(String),
    Volume(String),
}

/// A directory, or a sparse file for block access.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub id: String,
    pub name: String,
    pub access: Access,
    pub capacity_bytes: i64,
    /// Lags `capacity_bytes` from a controller expansion until the node's.
    pub node_capacity_bytes: i64,
    pub parameters: BTreeMap<String, String>,
    pub mutable_parameters: BTreeMap<String, String>,
    pub topology: BTreeMap<String, String>,
    /// With the quirk `regional`, its second topology.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub replica: BTreeMap<String, String>,
    pub source: Option<Source>,
    /// With the quirk `default-fs-type`, what it was formatted as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fs_type: Option<String>,
    /// With the quirk `accounts`, the [`digest`](crate::digest) of the secret that made it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    /// Absent with `--in-memory`.
    pub data_path: Option<PathBuf>,
}

/// A copy of a volume's data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub name: String,
    pub source_volume_id: String,
    pub access: Access,
    pub size_bytes: i64,
    pub parameters: BTreeMap<String, String>,
    pub created_at: Timestamp,
    /// Zero once the snapshot is ready to use.
    pub polls_until_ready: u32,
    /// The group that it was cut with, and goes with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group_id: Option<String>,
    /// That of its source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fs_type: Option<String>,
    /// That of its source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub account: Option<String>,
    pub data_path: Option<PathBuf>,
}

/// A volume or snapshot that is gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deleted<T> {
    #[serde(flatten)]
    pub record: T,
    pub deleted_by: Deleter,
}

/// Who deleted something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Deleter {
    /// A CSI call. The data is gone.
    Host,
    /// A control command. The data is kept for a restore.
    Control,
}

/// The result of ControllerPublishVolume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub volume_id: String,
    pub node: String,
    pub read_only: bool,
    pub multi_node: bool,
}

/// The result of NodeStageVolume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Staging {
    pub volume_id: String,
    pub node: String,
    pub path: PathBuf,
    #[serde(default)]
    pub layout: Layout,
}

/// How a staging path is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// A mount volume is mounted on it.
    #[default]
    Direct,
    /// A volume of either kind is mounted on an entry in it.
    Below,
    /// It holds only the driver's files.
    Scratch,
}

impl Staging {
    /// Where its volume is mounted, if anywhere.
    pub(crate) fn point(&self) -> PathBuf {
        match self.layout {
            Layout::Below => self.path.join(&self.volume_id),
            Layout::Direct | Layout::Scratch => self.path.clone(),
        }
    }

    pub(crate) fn mounts(&self, access: Access) -> bool {
        match self.layout {
            Layout::Direct => access == Access::Mount,
            Layout::Below => true,
            Layout::Scratch => false,
        }
    }
}

/// The result of NodePublishVolume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Publication {
    pub volume_id: String,
    pub node: String,
    pub path: PathBuf,
    pub read_only: bool,
    /// The host skipped staging after a reboot, so `path` shows the bare
    /// staging directory instead of the volume.
    pub hollow: bool,
}
