//! A publish whose staging mount has just been lost shows what was under that mount. This keeps
//! writes out of it, and recognises it. Every call that is not async blocks.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use rustix::fs::AtFlags;

use super::{
    path::{self, PathKind},
    probe::Fingerprint,
    records::MountRecords,
    seal,
};
use crate::model::Part;

/// Drivers bind whatever is at the staging path, even the host's own directory or file.
pub fn is_bare_staging(shown: &Fingerprint, target: &Path) -> bool {
    let staging = target.with_file_name(Part::Staging.file_name());
    let is_this = |dir: &Path| {
        path::cached(dir, AtFlags::empty())
            .is_ok_and(|it| (path::device(&it), it.stx_ino) == (shown.device, shown.inode))
    };
    if !path::kind(&staging).is_ok_and(|it| it == PathKind::Bare) {
        return false;
    }
    (possible_points(&staging).iter())
        .any(|it| is_this(it) && path::kind(it).is_ok_and(|it| it == PathKind::Bare))
}

/// Everywhere that the volume may be, or have been, mounted. What a stray write has gone to is no
/// longer empty, but the record still names it.
fn possible_points(staging: &Path) -> BTreeSet<PathBuf> {
    let below = path::staging_points(staging).into_iter().map(|it| it.0);
    (below.chain(recorded_staging(staging)))
        .chain([staging.to_owned()])
        .collect()
}

/// Before a publish. If the staging mount is lost just then, the driver binds what is under
/// it, at a path that a holder may already have. Returns what is sealed only for this call.
pub fn guard_staging(staging: &Path, target: &Path, is_block: bool) -> io::Result<Guarded> {
    if let Some(point) = recorded_staging(staging) {
        seal::seal(&point);
        return Ok(Guarded::default());
    }
    if path::kind(target)? == PathKind::Nothing {
        return Ok(Guarded::default());
    }
    // The driver mounts nothing there, or its mount was lost before we saw it.
    let mut points = path::staging_points(staging);
    let has_mount = points.iter().any(|it| it.1 == PathKind::Mount);
    points.retain(|(point, kind)| match has_mount {
        true => *kind == PathKind::Mount,
        false => fs::metadata(point).is_ok_and(|it| it.is_dir() || (is_block && it.len() == 0)),
    });
    points.iter().for_each(|(point, _)| seal::seal(point));
    Ok(Guarded(
        points.into_iter().map(|(point, _)| point).collect(),
    ))
}

/// Where the volume was last seen mounted, at or under the staging path.
fn recorded_staging(staging: &Path) -> Option<PathBuf> {
    let records = MountRecords::read(staging.parent()?);
    let point = &records.of(Part::Staging)?.path;
    point.starts_with(staging).then(|| point.clone())
}

/// What is sealed under a staging path for a publish, and its driver may need.
#[derive(Default)]
pub struct Guarded(Vec<PathBuf>);

impl Guarded {
    /// Says whether any was sealed. After a publish that fails, the next stage or unstage does it.
    pub async fn lift(&mut self) -> bool {
        let mut was_sealed = false;
        for point in self.0.drain(..) {
            was_sealed |= seal::lift(&point).await;
        }
        was_sealed
    }
}

pub fn unseal_staging(staging: &Path) {
    for point in possible_points(staging) {
        seal::unseal(&point);
    }
}

#[cfg(test)]
mod tests {
    use super::{super::probe::fingerprint, *};

    #[test]
    fn what_is_under_a_lost_staging_is_no_volume_at_any_depth() {
        let dir = tempfile::tempdir().unwrap();
        let [target, staging, below, device, written] = [
            "target",
            "staging",
            "staging/volume",
            "staging/device",
            "staging/written",
        ]
        .map(|it| dir.path().join(it));
        std::fs::create_dir_all(&below).unwrap();
        std::fs::write(&device, "").unwrap();
        std::fs::write(&written, "lost").unwrap();
        let is_bare = |shown| is_bare_staging(&fingerprint(shown, true).unwrap().0, &target);
        assert_eq!(
            [&*staging, &below, &device, &written].map(is_bare),
            [true; 4]
        );
        assert!(!is_bare(dir.path()));
    }
}
