//! The order of disk names and volume ids, which decides how many pages of the ledger a
//! create or a reconciliation touches.

use std::{
    env,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

pub static KEYS: LazyLock<Keys> = LazyLock::new(|| match env::var("KEYS") {
    Ok(word) => word.parse().expect("KEYS must be rising or random"),
    Err(_) => Keys::Random,
});

#[derive(Clone, Copy, strum::EnumString, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Keys {
    Rising,
    Random,
}

impl Keys {
    pub fn new_name(self) -> String {
        static MADE: AtomicU64 = AtomicU64::new(0);
        match self {
            Self::Rising => format!("disk-{:08}", MADE.fetch_add(1, Ordering::Relaxed)),
            Self::Random => format!("disk-{:016x}", fastrand::u64(..)),
        }
    }

    /// For an instant plugin with such ids.
    pub fn plugin_flags(self) -> &'static str {
        match self {
            Self::Rising => "--in-memory",
            Self::Random => "--in-memory --quirk random-id",
        }
    }
}
