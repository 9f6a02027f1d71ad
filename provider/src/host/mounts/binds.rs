//! The bind mounts that show a disk at its holders' own directories.
//!
//! One is known as ours by showing what one of the disk's targets showed. Anybody else's mount at
//! such a directory is left alone.

use std::{collections::BTreeMap, fmt::Display, io, path::Path};

use super::{
    mount,
    mount_point::{self, Pinned},
    path::{self, PathKind},
    probe::{self, Answer, Fingerprint, probe},
    records::MountRecords,
    table,
};
use crate::{
    host::{blocking, with_path},
    model::{Flaw, MountPoint, Ownership, Part, Placed, Slot, Text, is_default},
};

/// What is on top at a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    Ours(Option<Flaw>),
    Foreign,
}

impl Found {
    pub fn flaw(self) -> Option<Flaw> {
        match self {
            Self::Nothing => Some(Flaw::Lost),
            Self::Ours(flaw) => flaw,
            Self::Foreign => Some(Flaw::Replaced),
        }
    }
}

/// What the target shows or showed, the latest first.
fn known(dir: &Path, slot: Slot) -> Vec<Fingerprint> {
    let records = MountRecords::read(dir);
    let all = records
        .of(Part::Target(slot))
        .into_iter()
        .chain(&records.earlier);
    all.map(|it| it.fingerprint.clone()).collect()
}

pub async fn examine(dir: &Path, at: &MountPoint, slot: Slot) -> Found {
    let point = at.clone();
    let look = move |dir: &Path| {
        let device = Pinned::at(&point)?.map(|it| mount::device_at(&it.path()));
        io::Result::Ok((device.transpose()?.flatten(), known(dir, slot)))
    };
    let (device, known) = match with_path(dir, look).await.flatten() {
        Ok((Some(device), known)) => (device, known),
        Ok((None, _)) => return Found::Nothing,
        Err(_) => return Found::Ours(Some(Flaw::Hung)),
    };
    let mut known = known.iter().filter(|it| it.device == device);
    match probe(at.path()).await {
        // Its record may have gone with its target, and nobody can have a use for it.
        Answer::Dead(_) => Found::Ours(Some(Flaw::Dead)),
        Answer::Unresponsive(_) => known
            .next()
            .map_or(Found::Foreign, |_| Found::Ours(Some(Flaw::Hung))),
        Answer::Alive(now, _) => {
            match known.find(|it| (it.inode, it.is_fuse) == (now.inode, now.is_fuse)) {
                None => Found::Foreign,
                Some(was) if was.generation != now.generation => Found::Ours(Some(Flaw::Dead)),
                Some(was) => Found::Ours((was.read_only != now.read_only).then_some(Flaw::Altered)),
            }
        }
    }
}

pub async fn examine_all(
    dir: &Path,
    binds: &BTreeMap<MountPoint, Slot>,
) -> BTreeMap<MountPoint, Found> {
    let mut found = BTreeMap::new();
    for (at, &slot) in binds {
        found.insert(at.clone(), examine(dir, at, slot).await);
    }
    found
}

/// Whoever has it open keeps it.
pub async fn detach(at: &MountPoint) -> io::Result<()> {
    let at = at.clone();
    blocking(move || Pinned::at(&at)?.map_or(Ok(()), |it| mount::detach(&it.path()))).await
}

/// See [`crate::model::Task::Place`]. The target has just been found sound.
pub async fn place(
    dir: &Path,
    slot: Slot,
    (ownership, has_mount_group): (Ownership, bool),
    points: &[MountPoint],
) -> Placed {
    let (mut placed, part) = (Placed::default(), Part::Target(slot));
    let target = dir.join(part.file_name());
    let records = with_path(dir, MountRecords::read).await.unwrap_or_default();
    let Some(root) = records
        .of(part)
        .map(|it| &it.fingerprint)
        .filter(|it| it.is_dir)
    else {
        placed.error = Some(Text::new(format!(
            "the plugin has mounted no directory at {}, so there is none to own or to show elsewhere",
            target.display()
        )));
        return placed;
    };
    if !is_default(&ownership) {
        match probe::set_ownership(&target, root, ownership, has_mount_group).await {
            Ok(warning) => placed.warning = warning.map(Text::new),
            Err(error) => {
                placed.error = Some(Text::new(format!(
                    "cannot give the disk's root {ownership}: {error}; if its server keeps root out, have the driver set the owner, and leave out --owner and --mode"
                )));
                return placed;
            }
        }
    }
    for at in points {
        if let Err(error) = show(dir, slot, root, at).await {
            placed
                .refused
                .insert(at.clone(), Text::new(cannot_mount(at, &error)));
        }
    }
    placed
}

pub fn cannot_mount(at: &MountPoint, error: &io::Error) -> String {
    format!("cannot mount the disk at {at}: {error}")
}

async fn show(dir: &Path, slot: Slot, root: &Fingerprint, at: &MountPoint) -> io::Result<()> {
    match examine(dir, at, slot).await {
        Found::Ours(None) => return Ok(()),
        Found::Ours(Some(Flaw::Hung)) => return Err(io::Error::other("it does not answer")),
        Found::Ours(Some(_)) => detach(at).await?,
        Found::Nothing | Found::Foreign => {}
    }
    let (target, at) = (dir.join(Part::Target(slot).file_name()), at.clone());
    let identity = (root.device, root.inode);
    blocking(move || mount_point::bind(&target, identity, &at)).await
}

/// Unmounts ours, or says what is in the way. `is_given_up` unless it is to be mounted again.
pub async fn remove(
    dir: &Path,
    at: &MountPoint,
    slot: Slot,
    found: Found,
    is_given_up: bool,
) -> Option<String> {
    let obstacle = |why: &dyn Display| format!("whatever keeps {at} from being unmounted ({why})");
    if found == Found::Foreign && is_covered(dir, at, slot).await {
        return Some(obstacle(&"another file system is mounted on top of it"));
    }
    let point = at.clone();
    let remove = move || {
        let Some(pinned) = Pinned::at(&point)? else {
            return Ok(());
        };
        let path = pinned.path();
        match found {
            Found::Nothing | Found::Foreign => {}
            Found::Ours(Some(Flaw::Dead)) if path::kind(&path)? != PathKind::Mount => {}
            Found::Ours(Some(Flaw::Dead)) => mount::detach(&path)?,
            Found::Ours(_) => mount::unmount(&path)?,
        }
        if is_given_up && let Err(error) = pinned.release(matches!(found, Found::Ours(_))) {
            tracing::debug!("{point} is left as it is: {error}");
        }
        Ok(())
    };
    blocking(remove).await.err().map(|error| obstacle(&error))
}

/// Whether ours may be under the foreign mount that was found.
async fn is_covered(dir: &Path, at: &MountPoint, slot: Slot) -> bool {
    let point = at.clone();
    let is_below = move |dir: &Path| {
        let (known, table) = (known(dir, slot), table::ours()?);
        let mut below = table
            .iter()
            .filter(|it| it.point == point.path())
            .rev()
            .skip(1);
        io::Result::Ok(below.any(|it| known.iter().any(|ours| ours.device == it.device)))
    };
    let is_below = with_path(dir, is_below).await.flatten().unwrap_or(true);
    // If that one has gone since, ours was on top in the table.
    is_below || examine(dir, at, slot).await != Found::Foreign
}
