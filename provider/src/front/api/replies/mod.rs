//! Records as the API shows them.

mod assets;
mod data;
mod health;
mod operations;
mod problems;
mod recovery;

use prost_types::Timestamp;

pub use self::{assets::*, data::*, health::*, operations::*, problems::*, recovery::*};
use crate::model::{AssetKind, AssetRef, BackendId, Time};

pub fn timestamp(time: Time) -> Option<Timestamp> {
    let seconds = i64::try_from(time.0 / 1_000_000).ok()?;
    Some(Timestamp {
        seconds,
        nanos: i32::try_from(time.0 % 1_000_000 * 1000).ok()?,
    })
}

fn text(value: Option<&impl ToString>) -> Option<String> {
    value.map(ToString::to_string)
}

/// Exactly as the plugin gave it, so that it can be passed back.
fn raw(id: Option<&BackendId>) -> Option<String> {
    id.map(|id| id.as_str().to_owned())
}

fn name_if(kind: AssetKind, asset: Option<&AssetRef>) -> Option<String> {
    text(asset?.name_if(kind))
}
