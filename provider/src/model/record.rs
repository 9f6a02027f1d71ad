//! What a type needs to be stored in the ledger.

use serde::{Serialize, de::DeserializeOwned};

/// The column that holds every record's [`Record::key`].
pub const KEY: &str = "key";
/// The index of the records that retention may prune, oldest first.
pub const BY_AGE: &str = "settled";

/// A row of the ledger. Keys are paths, such as `lvm/disk/vol-1`, and sort bytewise.
pub trait Record: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const TABLE: &'static str;
    /// The names of the further unique keys.
    const INDEXES: &'static [&'static str] = &[];

    fn key(&self) -> String;

    /// One value for each of [`Self::INDEXES`]; `None` keeps the record out of that index.
    fn indexes(&self) -> Vec<Option<String>> {
        Vec::new()
    }
}
