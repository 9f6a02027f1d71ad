//! The findings about the disks that this node holds.

use std::{collections::BTreeSet, path::Path};

use crate::{
    engine::{Engine, Notice},
    model::{Flaw, KeyPart, Publication, Read, Result, TroubleKind},
    rules,
};

impl Engine {
    /// One for each held path that is not sound, and one for each of a disk's troubles.
    pub(in crate::engine) async fn mount_notices(&self) -> Result<Vec<Notice>> {
        let prefix = self.member().prefix();
        self.read(move |tx| {
            let mut notices = Vec::new();
            tx.each(Publication::BY_MEMBER, &prefix, |here| {
                add(tx, &here, &mut notices)
            })?;
            Ok(notices)
        })
        .await
    }
}

fn add(tx: &impl Read, here: &Publication, notices: &mut Vec<Notice>) -> Result<()> {
    let mut named = BTreeSet::new();
    for (holder, hold) in here.active() {
        if let Some((path, fault)) = here.fault_of(hold)
            && named.insert(path.clone())
            && let Some(disk) = rules::asset(tx, here.disk.id)?
        {
            let read_only = here.is_read_only(hold.slot);
            let flag = if read_only { " --read-only" } else { "" };
            notices.push(Notice {
                kind: Notice::BROKEN_MOUNT,
                plugin: disk.site.plugin,
                volume_id: disk.backend_id,
                since: fault.since,
                detail: detail(tx, here, &path, fault.flaw, read_only)?,
                repair: format!(
                    "diskward disk publish {} --holder {holder}{flag}",
                    disk.at.name
                ),
                disk: Some(disk.at.name),
            });
        }
    }
    for (&kind, trouble) in &here.troubles {
        let notice =
            |disk| Notice::of_trouble(kind, disk, trouble.since, trouble.detail.to_string());
        notices.extend(rules::asset(tx, here.disk.id)?.map(notice));
    }
    Ok(())
}

fn detail(
    tx: &impl Read,
    here: &Publication,
    path: &Path,
    flaw: Flaw,
    read_only: bool,
) -> Result<String> {
    let path = path.display();
    let mut what = match flaw {
        Flaw::Altered if !read_only => format!(
            "the path {path} has turned read-only, as the kernel makes a file system after an error (see `dmesg`)"
        ),
        _ => format!("the path {path} {flaw}"),
    };
    if let Some(abnormal) = here.troubles.get(&TroubleKind::Abnormal) {
        what = format!("{what} ({})", abnormal.detail);
    }
    let head = rules::queue::head(tx, here.disk.id)?;
    let is_under_way = head.is_some();
    let progress = head.map(|it| it.progress).unwrap_or_default();
    Ok(match (flaw, progress.waits_for, progress.last_error) {
        (Flaw::Hung, ..) => {
            format!("{what}; it may come back, so it is left alone: see to its server")
        }
        _ if !is_under_way => {
            format!("{what}; publish it again, or unpublish a holder that has left")
        }
        (_, Some(user), _) => format!("{what}, and its repair waits for {user}"),
        (_, _, Some(error)) => format!("{what}, and its repair is failing: {error}"),
        (_, None, None) => format!("{what}, and is mounted again as soon as its plugin allows"),
    })
}
