//! Disks that a plugin's listing calls abnormal. This covers those that are mounted nowhere.

use std::collections::BTreeMap;

use crate::{
    engine::Notice,
    model::{
        AssetKind, AssetState, BackendId, Claim, ClaimState, Object, Read, Result, Site, Text,
        Time, TroubleKind,
    },
    rules::{self, health},
};

pub fn find(
    tx: &impl Read,
    site: &Site,
    listed: BTreeMap<BackendId, Text>,
    now: Time,
) -> Result<Vec<Notice>> {
    let mut notices = Vec::new();
    for (id, message) in listed {
        let claim = tx.get::<Claim>(&Object::new(site, AssetKind::Disk, id).key())?;
        if let Some(ClaimState::Held(at)) = claim.map(|it| it.state)
            && let Some(disk) = rules::asset(tx, at.id)?
            && disk.state == AssetState::Ready
        {
            let detail = health::says(&message).to_string();
            notices.push(Notice::of_trouble(TroubleKind::Abnormal, disk, now, detail));
        }
    }
    Ok(notices)
}
