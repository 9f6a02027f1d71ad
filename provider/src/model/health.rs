//! How full and how well a mounted disk is.

use serde::{Deserialize, Serialize};

use super::{Text, Time};

/// A file system's figures, as `df` has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub total: u64,
    pub used: u64,
    /// To a user other than root, so it may be less than the difference.
    pub available: u64,
    pub inodes: Option<Inodes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inodes {
    pub total: u64,
    pub used: u64,
}

impl Space {
    /// `df`'s "Use%", which is rounded up.
    pub fn percent(used: u64, available: u64) -> u8 {
        let (used, available) = (u128::from(used), u128::from(available));
        let percent = (used * 100).div_ceil((used + available).max(1));
        percent.try_into().unwrap_or(100)
    }

    pub fn percent_used(&self) -> u8 {
        Self::percent(self.used, self.available)
    }
}

/// What a driver says of a volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum VolumeHealth {
    /// It has no complaint, or no way to make one.
    #[default]
    Normal,
    Abnormal(Text),
    /// With why it did not say.
    Unknown(Text),
}

/// One look at a mounted disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub space: Option<Space>,
    /// All that there is to say of a block device.
    pub device_bytes: Option<u64>,
    pub health: VolumeHealth,
}

/// The findings that a [`Reading`] can lead to.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TroubleKind {
    Abnormal,
    AtCap,
    CannotGrow,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trouble {
    pub detail: Text,
    pub since: Time,
}
