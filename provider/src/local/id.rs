//! The ids of volumes and snapshots, which are also the names of their files.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::model::AssetKind;

const NAME_DIGITS: usize = 16;
const RANDOM_DIGITS: usize = 8;
const KINDS: [AssetKind; 3] = [AssetKind::Disk, AssetKind::Snapshot, AssetKind::Group];

/// A [`Stem`], by which a repeated create finds it, and a random part, so that a name which is used
/// again does not bring back an id.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display,
)]
#[serde(try_from = "String")]
pub struct Id(String);

/// The part of an id that follows from its kind and its CSI name.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stem(String);

fn prefix(kind: AssetKind) -> &'static str {
    match kind {
        AssetKind::Disk => "vol",
        AssetKind::Snapshot => "snap",
        AssetKind::Group => "group",
    }
}

impl Stem {
    pub fn of(kind: AssetKind, name: &str) -> Self {
        let hash = Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()).simple();
        Self(format!(
            "{}-{:.NAME_DIGITS$}",
            prefix(kind),
            hash.to_string()
        ))
    }

    pub fn new_id(&self) -> Id {
        let random = Uuid::new_v4().simple().to_string();
        Id(format!("{}-{random:.RANDOM_DIGITS$}", self.0))
    }
}

impl Id {
    /// `None` for text that we never gave out, which so never becomes a path.
    pub fn parse(kind: AssetKind, text: &str) -> Option<Self> {
        let is_hex = |part: &str, digits| {
            part.len() == digits && part.bytes().all(|it| it.is_ascii_hexdigit())
        };
        let parts = text.strip_prefix(prefix(kind))?.strip_prefix('-')?;
        let (hash, random) = parts.split_once('-')?;
        (is_hex(hash, NAME_DIGITS) && is_hex(random, RANDOM_DIGITS)).then(|| Self(text.to_owned()))
    }

    pub fn kind(&self) -> AssetKind {
        KINDS
            .into_iter()
            .find(|it| self.0.starts_with(prefix(*it)))
            .unwrap_or(AssetKind::Snapshot)
    }

    pub fn stem(&self) -> Stem {
        Stem(self.0[..self.0.len() - RANDOM_DIGITS - 1].to_owned())
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        KINDS
            .into_iter()
            .find_map(|kind| Self::parse(kind, &text))
            .ok_or("not the id of a volume or a snapshot")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_stem_in_every_release_and_never_gets_an_id_twice() {
        let stem = Stem::of(AssetKind::Disk, "data");
        assert_eq!(stem.0, "vol-4ed5a0c72efb52d1");
        let (first, second) = (stem.new_id(), stem.new_id());
        assert!(first != second && first.stem() == stem);
        assert_eq!(Id::parse(AssetKind::Disk, &first.0).as_ref(), Some(&first));
        assert_eq!(Id::parse(AssetKind::Snapshot, &first.0), None);
    }

    proptest::proptest! {
        #[test]
        fn no_id_leads_out_of_the_pool(text in "vol-[0-9a-f./é]{15,17}-[0-9a-f./é]{7,9}") {
            if let Some(id) = Id::parse(AssetKind::Disk, &text) {
                assert!(!text.contains(['/', '.']) && text.starts_with(&id.stem().0));
            }
        }
    }
}
