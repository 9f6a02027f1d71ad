//! Changing the image under a plugin's root directory. Every call blocks.
//!
//! A driver that is given no host path keeps its volumes in there. So the image's own files are
//! listed, and only those are ever removed. No symbolic link is followed, since its target would
//! be taken for the host's.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::Path,
};

use walkdir::{DirEntry, WalkDir};

use crate::host::mounts::steps::remove_if_empty;

/// With the directories above it. An image may hold programs that are set-user-id root.
pub fn make_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Removes what `list` names, but for directories in which the plugin has left something.
pub(super) fn remove(root: &Path, list: &Path) -> io::Result<()> {
    let listed = match fs::read(list) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        read => read?,
    };
    let listed: HashSet<_> = listed.split(|byte| *byte == 0).collect();
    let is_listed = |it: &DirEntry| listed.contains(name(it, root).as_os_str().as_bytes());
    if root.try_exists()? {
        let all = WalkDir::new(root).min_depth(1).same_file_system(true);
        let own: Result<Vec<_>, _> = all.into_iter().filter_entry(is_listed).collect();
        for entry in own?.iter().rev() {
            match entry.file_type().is_dir() {
                true => drop(fs::remove_dir(entry.path())),
                false => fs::remove_file(entry.path())?,
            }
        }
        // Or a power cut could bring back files that the list no longer names.
        rustix::fs::syncfs(File::open(root)?)?;
    }
    fs::remove_file(list)
}

/// Links the files of `image` into `root`. Where the plugin has something of its own, that stays.
pub(super) fn add(image: &Path, root: &Path, list: &Path) -> io::Result<()> {
    let is_free = |entry: &DirEntry| {
        let path = root.join(name(entry, image));
        let is_dir = fs::symlink_metadata(&path).is_ok_and(|it| it.is_dir());
        // An empty one is a mount point that the runtime made.
        (is_dir && entry.file_type().is_dir()) || remove_if_empty(&path).is_ok()
    };
    let entries = WalkDir::new(image).into_iter().filter_entry(is_free);
    let entries: Vec<_> = entries.collect::<Result<_, _>>()?;

    let names = Vec::from_iter(entries.iter().map(|it| name(it, image)));
    let names = Vec::from_iter(names.iter().map(|it| it.as_os_str().as_bytes()));
    let mut draft = tempfile::NamedTempFile::new_in(image.parent().unwrap_or(image))?;
    draft.write_all(&names.join(&0))?;
    draft.as_file().sync_all()?;
    draft.persist(list)?;

    for entry in &entries {
        let path = root.join(name(entry, image));
        if !entry.file_type().is_dir() {
            fs::hard_link(entry.path(), path)?;
        } else if !path.exists() {
            fs::create_dir(&path)?;
            fs::set_permissions(path, entry.metadata()?.permissions())?;
        }
    }
    Ok(rustix::fs::syncfs(File::open(root)?)?)
}

fn name<'a>(entry: &'a DirEntry, top: &Path) -> &'a Path {
    entry.path().strip_prefix(top).unwrap_or(entry.path())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_new_image_replaces_the_old_one_and_nothing_that_the_plugin_wrote() {
        let top = tempfile::tempdir().unwrap();
        let at = |path: &str| top.path().join(path);
        let write = |path: &str| {
            fs::create_dir_all(at(path).parent().unwrap()).unwrap();
            fs::write(at(path), path).unwrap();
        };
        let files = "old/bin/driver old/gone/file old/etc/conf old/var/shipped host/conf \
            new/bin/driver new/etc/conf new/etc/more new/var/state new/mnt";
        files.split_whitespace().for_each(write);
        add(&at("old"), &at("root"), &at("list")).unwrap();

        write("root/var/volumes/1/data");
        write("root/var/state");
        fs::create_dir(at("root/mnt")).unwrap();
        fs::remove_dir_all(at("root/etc")).unwrap();
        symlink(at("host"), at("root/etc")).unwrap();

        // Twice, as after a crash.
        for _ in 0..2 {
            remove(&at("root"), &at("list")).unwrap();
            add(&at("new"), &at("root"), &at("list")).unwrap();
        }
        let read = |path| fs::read_to_string(at(path)).unwrap_or_default();
        assert_eq!(read("root/bin/driver"), "new/bin/driver");
        assert_eq!(read("root/mnt"), "new/mnt");
        assert!(!at("root/gone").exists() && !at("root/var/shipped").exists());
        assert!(read("host/conf") == "host/conf" && !at("host/more").exists());

        remove(&at("root"), &at("list")).unwrap();
        for kept in ["root/var/volumes/1/data", "root/var/state"] {
            assert_eq!(read(kept), kept);
        }
        assert!(!at("root/bin").exists());
    }
}
