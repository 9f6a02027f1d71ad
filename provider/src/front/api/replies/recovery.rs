//! What recovery did, and the findings that it repairs.

use super::{name_if, raw, text};
use crate::{
    engine::{Advice, Recovered},
    model::{AssetKind, Size},
    proto,
};

pub fn recovered(it: Recovered) -> proto::Recovered {
    let is_disk = it.kind == AssetKind::Disk;
    let (name, id) = (it.name.as_ref(), it.id.as_ref());
    proto::Recovered {
        result: it.result.to_owned(),
        plugin: text(it.plugin.as_ref()),
        disk: text(name.filter(|_| is_disk)),
        snapshot: text(name.filter(|_| !is_disk)),
        volume_id: raw(id.filter(|_| is_disk)),
        snapshot_id: raw(id.filter(|_| !is_disk)),
        profile: text(it.profile.as_ref()),
        size_bytes: it.size.map_or(0, Size::bytes),
        mount: it.dir.map(|dir| dir.display().to_string()),
        detail: it.detail,
    }
}

/// An untracked volume that is, or may be, a lost record's is nothing to delete.
pub fn advised(finding: proto::Finding, advice: Option<Advice>) -> proto::Finding {
    let (lost, detail) = match advice {
        None => return finding,
        Some(Advice::Lost(lost)) => {
            let detail =
                format!("it is {lost}, whose record the ledger lacks and the inventory has");
            (Some(lost), detail)
        }
        Some(Advice::Waiting) => {
            let detail = "no record holds it, but the ledger is new, and an earlier one may have";
            (None, detail.to_owned())
        }
    };
    proto::Finding {
        disk: name_if(AssetKind::Disk, lost.as_ref()),
        snapshot: name_if(AssetKind::Snapshot, lost.as_ref()),
        detail,
        repair: "diskward recover".to_owned(),
        ..finding
    }
}
