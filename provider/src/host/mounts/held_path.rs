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
    let at = hold.terms.at.as_ref();
    if request.terms.at.as_ref().is_some_and(|it| Some(it) != at) {
        return None;
    }
    let part = Part::Target(hold.slot);
    let path = at.map_or_else(|| dir.join(part.file_name()), |it| it.path().into());
    let expected = Expected {
        mark: StepState::Up,
        read_only,
    };
    let query = MountQuery {
        dir,
        parts: [(part, expected)].into(),
        binds: at.map(|it| (it.clone(), hold.slot)).into_iter().collect(),
        before: None,
        task: None,
    };
    let driver = Driver {
        must_mount: true,
        ..Driver::default()
    };
    if !was_mounted(&query.dir, part).await {
        return None;
    }
    let report = inspect(query, &driver).await;
    let is_sound =
        report.parts.get(&part) == Some(&Condition::Sound) && report.flawed_binds.is_empty();
    is_sound.then_some((disk, path))
}
