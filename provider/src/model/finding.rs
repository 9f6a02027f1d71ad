//! A difference between what a plugin has and what we have on record.

use serde::{Deserialize, Serialize};

use super::{Asset, AssetKey, Choice, Object, Record, Size, Time, is_default};

/// Leftovers are reported as findings too, but are stored as intents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub object: Object,
    pub difference: Difference,
    pub since: Time,
}

impl Finding {
    /// The plugin is known not to have the asset's object.
    pub fn missing(object: &Object, asset: &Asset, since: Time) -> Self {
        let (asset, proven) = (asset.at.key(), true);
        Self {
            object: object.clone(),
            difference: Difference::Missing { asset, proven },
            since,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Difference {
    /// The plugin has it and we do not.
    Untracked { size: Option<Size> },
    /// Unknown, but a create that is still open may have made it.
    Unsettled { size: Option<Size> },
    Missing {
        asset: AssetKey,
        /// The evidence was good enough to take the disk out of use.
        #[serde(default, skip_serializing_if = "is_default")]
        proven: bool,
    },
    Resized {
        asset: AssetKey,
        recorded: Size,
        listed: Size,
        /// How to adopt it again, which is the repair for a volume that shrank.
        choice: Choice,
    },
    /// We deleted it and it is still listed.
    Undeleted,
}

impl Difference {
    pub fn asset(&self) -> Option<AssetKey> {
        match self {
            Self::Missing { asset, .. } | Self::Resized { asset, .. } => Some(*asset),
            Self::Untracked { .. } | Self::Unsettled { .. } | Self::Undeleted => None,
        }
    }
}

impl Record for Finding {
    const TABLE: &'static str = "findings";

    fn key(&self) -> String {
        self.object.key()
    }
}
