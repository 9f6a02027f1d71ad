//! Reporting disks that are one directory under several ids.

use crate::{
    engine::Notice,
    model::{AssetRef, Driver, KeyPart, Quirks, Read, Result, Site},
    rules::{self, directories},
};

/// It reads every claim of the site, so it is done once in each round of reconciliation.
pub fn find(tx: &impl Read, site: &Site) -> Result<Vec<Notice>> {
    let driver = tx.get::<Driver>(&site.key())?;
    let Some(layout) = driver.and_then(|it| Quirks::of(it.name.as_str()).layout) else {
        return Ok(Vec::new());
    };
    let notice = |directories::Sharing { disk, id, with }| {
        let made_at =
            |at: &AssetRef| rules::asset(tx, at.id).map(|asset| asset.map(|it| it.created_at));
        Ok(Notice {
            kind: "shared",
            plugin: site.plugin.clone(),
            since: made_at(&disk)?.max(made_at(&with)?).unwrap_or_default(),
            volume_id: Some(id),
            detail: format!(
                "it shares its directory with {with}, so a write to one shows in the other; copy its files to a new disk, and then forget it"
            ),
            repair: format!("diskward disk forget {}", disk.name),
            disk: Some(disk.name),
        })
    };
    let shared = directories::shared(tx, layout, site)?;
    shared.into_iter().map(notice).collect()
}
