//! A front end's own notes on a disk.

use super::{Env, lookup, members};
use crate::model::{AssetRef, Result, Write};

pub fn unlabel(tx: &mut impl Write, env: &Env<'_>, at: &AssetRef, keys: &[&str]) -> Result<()> {
    members::check(tx, env)?;
    let Some(mut asset) = lookup::asset(tx, at)? else {
        return Ok(());
    };
    asset.labels.retain(|key, _| !keys.contains(&key.as_str()));
    tx.put(&asset)
}
