//! Lets other users through the state directory to their disks, and to nothing else in it.
//!
//! They can guess any name there, so each entry has to be private by its own mode. Every call
//! blocks.

use std::{
    fs::{self, DirBuilder, Metadata, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, lchown},
    path::{Component, Path, PathBuf},
};

use rustix::process::geteuid;

use super::mounts::dirs::{self, Note};

/// The group's and the others' bits.
const OTHERS: u32 = 0o077;
pub const SEARCH: u32 = 0o011;
/// The default `mount_root`, which may come back into use.
const MOUNTS: &str = "mounts";

/// With any directories above it that are missing.
pub fn make_private_dir(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// A directory is not opened to others while something in it cannot be made private.
pub fn restrict(state_dir: &Path, mount_root: &Path) -> Result<(), String> {
    arrange(state_dir, &routes(state_dir, mount_root))
}

/// The ways from `dir` down to `mount_root`: as it is written, and with its links followed.
fn routes(dir: &Path, mount_root: &Path) -> Vec<PathBuf> {
    let real = |path: &Path| {
        path.ancestors().find_map(|above| {
            let rest = path.strip_prefix(above).ok()?;
            Some(above.canonicalize().ok()?.join(rest))
        })
    };
    let below = |dir: &Path, root: &Path| Some(root.strip_prefix(dir).ok()?.to_owned());
    let followed = (real(dir).zip(real(mount_root))).and_then(|(dir, root)| below(&dir, &root));
    below(dir, mount_root).into_iter().chain(followed).collect()
}

/// Closes all in `dir` that is on no route, and only then opens `dir`, if any route leads through it.
fn arrange(dir: &Path, routes: &[PathBuf]) -> Result<(), String> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.map_err(failed("list", dir))?,
    };
    let own = fs::metadata(dir).map_err(failed("inspect", dir))?;
    let is_root = routes.iter().any(|it| it.components().next().is_none());
    let (mut is_passage, mut outcome) = (!routes.is_empty(), Ok(()));
    for entry in entries {
        let name = entry.map_err(failed("list", dir))?.file_name();
        let path = dir.join(&name);
        let onward: Vec<_> = (routes.iter())
            .filter_map(|route| Some(route.strip_prefix(&name).ok()?.to_owned()))
            .collect();
        let leads_down =
            |it: &PathBuf| matches!(it.components().next(), Some(Component::Normal(_)));
        let is_disk_dir = is_root && (name == "mesos" || dirs::disk_id(&path).is_some());
        // The mode of `mount_root` is the operator's, who may close it to keep users out.
        if is_disk_dir || !onward.iter().all(leads_down) {
            continue;
        }
        let arranged = match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            Err(error) => Err(failed("inspect", &path)(error)),
            Ok(found) if found.is_symlink() => Ok(()),
            Ok(found) if found.is_dir() && !onward.is_empty() => arrange(&path, &onward),
            // A published disk keeps its path when `mount_root` changes.
            Ok(found) if found.is_dir() && found.mode() & OTHERS != 0 && has_disks(&path) => {
                is_passage = true;
                Ok(())
            }
            Ok(found) if found.is_dir() && name == MOUNTS => Ok(()),
            Ok(found) => make_private(&path, &found, own.uid())
                .map_err(failed("set the mode or owner of", &path)),
        };
        outcome = outcome.and(arranged);
    }
    let allowed = match (is_passage, &outcome) {
        (false, _) => 0,
        (true, Ok(())) => SEARCH,
        (true, Err(_)) => own.mode() & SEARCH,
    };
    outcome.and(allow(dir, &own, allowed).map_err(failed("set the mode of", dir)))
}

fn has_disks(dir: &Path) -> bool {
    dirs::list(dir).is_ok_and(|dirs| dirs.iter().any(|it| Note::read(it).is_some()))
}

/// No mode keeps out a file's owner, and a restored backup can have any.
fn make_private(path: &Path, found: &Metadata, owner: u32) -> io::Result<()> {
    let mut closed = allow(path, found, 0);
    if found.is_file() && ![0, owner, geteuid().as_raw()].contains(&found.uid()) {
        closed = closed.and(lchown(path, Some(owner), None));
    }
    match closed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        closed => closed,
    }
}

/// Gives the group and the others exactly these bits.
pub fn allow(path: &Path, found: &Metadata, bits: u32) -> io::Result<()> {
    if found.mode() & OTHERS == bits {
        return Ok(());
    }
    let mode = found.mode() & 0o7777 & !OTHERS | bits;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn failed(verb: &str, path: &Path) -> impl Fn(io::Error) -> String {
    move |error| format!("cannot {verb} {}: {error}", path.display())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const DISK: &str = "0193b1c2-0000-7000-8000-000000000000";

    #[test]
    fn only_the_way_to_mount_root_is_left_open() {
        let disk = format!("state/{DISK}");
        let dirs = ["state", "state/a", "state/a/b", "state/a/c", &disk];
        for (mount_root, modes) in [
            ("elsewhere", [0o700, 0o700, 0o755, 0o755, 0o700]),
            ("state/new", [0o711, 0o700, 0o755, 0o755, 0o700]),
            ("state/a", [0o711, 0o755, 0o755, 0o755, 0o700]),
            ("state/a/b", [0o711, 0o711, 0o755, 0o700, 0o700]),
            ("link/a/b/new", [0o711, 0o711, 0o711, 0o700, 0o700]),
            ("state/out/new", [0o711, 0o700, 0o755, 0o755, 0o700]),
            ("state", [0o711, 0o700, 0o755, 0o755, 0o755]),
        ] {
            let top = tempfile::tempdir().unwrap();
            let at = |path: &str| top.path().join(path);
            for dir in dirs.iter().chain(&["elsewhere"]) {
                fs::create_dir(at(dir)).unwrap();
                fs::set_permissions(at(dir), Permissions::from_mode(0o755)).unwrap();
            }
            symlink("state", at("link")).unwrap();
            symlink("../elsewhere", at("state/out")).unwrap();
            restrict(&at("state"), &at(mount_root)).unwrap();
            let mode = |dir| at(dir).metadata().unwrap().mode() & 0o777;
            assert_eq!(dirs.map(mode), modes, "{mount_root}");
            assert_eq!(mode("elsewhere"), 0o755);
        }
    }
}
