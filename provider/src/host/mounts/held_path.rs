//! Giving a holder its path without the ledger.
//!
//! A publish whose mount is already there and works changes nothing, so the ledger need not hear
//! of it. The note beside the mount says who holds it, and is rewritten when a hold is given up.

use std::path::{Path, PathBuf};

use super::{
    dirs::{self, Note},
    inspect::{Driver, inspect},
    records::was_mounted,
};
use crate::{
    host::blocking,
    model::{Asset, Condition, Expected, HoldKind, MountQuery, Part, PublishDisk, StepState},
};

pub async fn path(mount_root: &Path, request: &PublishDisk) -> Option<(Asset, PathBuf)> {
    let (root, name) = (mount_root.to_owned(), request.name.clone());
    let named = blocking(move || {
        let noted = |dir: PathBuf| Some((Note::read(&dir)?, dir));
        let notes = dirs::list(&root)?.into_iter().filter_map(noted);
        Ok(Vec::from_iter(
            notes.filter(|(note, _)| note.entry.asset.at.name == name),
        ))
    });
    // With two of one name, only the ledger knows which is meant.
    let [(note, dir)] = <[_; 1]>::try_from(named.await.ok()?).ok()?;
    let disk = note.entry.asset;
    let hold = note.holds.get(&request.holder)?;
    let read_only = request.read_only || disk.spec.access.mode.is_read_only();
    if hold.hold_kind != HoldKind::Lasting || note.targets.get(&hold.slot) != Some(&read_only) {
        return None;
    }
    let part = Part::Target(hold.slot);
    let path = dir.join(part.file_name());
    let expected = Expected {
        mark: StepState::Up,
        read_only,
    };
    let query = MountQuery {
        dir,
        parts: [(part, expected)].into(),
        before: None,
    };
    let driver = Driver {
        must_mount: true,
        pids: Vec::new(),
    };
    let is_sound = was_mounted(&query.dir, part).await
        && inspect(query, &driver).await.parts.get(&part) == Some(&Condition::Sound);
    is_sound.then_some((disk, path))
}
