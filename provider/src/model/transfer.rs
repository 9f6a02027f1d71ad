//! Moving a disk's data: what is asked for, and how far the copy has got.

use serde::{Deserialize, Serialize};

use super::{AssetName, HolderName, Map, PluginName, ProcessId, ProfileName, Size};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveDisk {
    pub name: AssetName,
    pub plugin: Option<PluginName>,
    pub profile: Option<ProfileName>,
    /// `None` takes the disk's.
    pub size: Option<Size>,
    pub parameters: Map,
}

/// A copy into or out of disks that `holder` has published.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transfer {
    pub holder: HolderName,
    /// What is read or, for an import, written.
    pub disk: AssetName,
    pub by: Copier,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Copier {
    /// The process that asked, which has the other end open.
    Caller(ProcessId),
    Sidecar {
        to: AssetName,
    },
}

impl Transfer {
    pub fn disks(&self) -> impl Iterator<Item = &AssetName> {
        let other = match &self.by {
            Copier::Caller(_) => None,
            Copier::Sidecar { to } => Some(to),
        };
        [&self.disk].into_iter().chain(other)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyProgress {
    /// The copy is whole, and is being read back.
    pub is_verifying: bool,
    pub bytes: u64,
    /// An estimate.
    pub total_bytes: Option<u64>,
    pub bytes_per_second: u64,
}

impl CopyProgress {
    pub fn seconds_left(&self) -> Option<u64> {
        let left = self.total_bytes?.saturating_sub(self.bytes);
        left.checked_div(self.bytes_per_second)
    }
}
