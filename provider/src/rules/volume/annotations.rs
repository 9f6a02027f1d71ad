//! A front end's own values on a disk.

use crate::{
    model::{AssetRef, Result, Write},
    rules::core::{Env, lookup},
};

pub fn remove_annotations(
    tx: &mut impl Write,
    env: &Env<'_>,
    at: &AssetRef,
    keys: &[&str],
) -> Result<()> {
    lookup::check_live(tx, env)?;
    let Some(mut asset) = lookup::asset(tx, at.id)? else {
        return Ok(());
    };
    asset
        .annotations
        .retain(|key, _| !keys.contains(&key.as_str()));
    tx.put(&asset)
}
