//! Giving a holder its path without the ledger.
//!
//! A publish whose mount stands and is sound changes nothing, so it needs no record. The note
//! beside the mount says who holds it, and is rewritten when a hold is given up.

use std::path::{Path, PathBuf};

use super::{
    Driver,
    mount_dirs::{self, Note},
};
use crate::{
    host,
    model::{Asset, Condition, Expected, Look, Mark, Part, PublishDisk, Tenure},
};

pub async fn path(mount_root: &Path, request: &PublishDisk) -> Option<(Asset, PathBuf)> {
    let (root, name) = (mount_root.to_owned(), request.name.clone());
    let named = host::blocking(move || {
        let noted = |dir: PathBuf| Some((Note::read(&dir)?, dir));
        let notes = mount_dirs::list(&root)?.into_iter().filter_map(noted);
        Ok(Vec::from_iter(
            notes.filter(|(note, _)| note.entry.asset.at.name == name),
        ))
    });
    // With two of one name, only the ledger knows which is meant.
    let [(note, dir)] = <[_; 1]>::try_from(named.await.ok()?).ok()?;
    let disk = note.entry.asset;
    let hold = note.holds.get(&request.holder)?;
    let read_only = request.read_only || disk.spec.access.mode.is_read_only();
    if hold.tenure != Tenure::Lasting || note.targets.get(&hold.slot) != Some(&read_only) {
        return None;
    }
    let part = Part::Target(hold.slot);
    let path = dir.join(part.file_name());
    let look = Look {
        dir,
        parts: [(
            part,
            Expected {
                mark: Mark::Up,
                read_only,
            },
        )]
        .into(),
        before: None,
    };
    let is_sound = host::was_mounted(&look.dir, part).await
        && host::peek(
            look,
            &Driver {
                must_mount: true,
                pids: Vec::new(),
            },
        )
        .await
        .parts
        .get(&part)
            == Some(&Condition::Sound);
    is_sound.then_some((disk, path))
}
