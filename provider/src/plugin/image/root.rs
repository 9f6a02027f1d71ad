//! Changing the image under a plugin's root directory. Every call blocks.
//!
//! A driver that is given no host path keeps its volumes in there. So the image's own files are
//! listed with their digests, and only those that are unchanged are ever removed. No symbolic link
//! is followed, since its target would be taken for the host's.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use walkdir::{DirEntry, WalkDir};

use super::digest::Sha;
use crate::host::mounts::steps::remove_if_empty;

/// Removes what `list` has, but for directories in which the plugin has left something.
pub(super) fn remove(root: &Path, list: &Path) -> io::Result<()> {
    let listed = match fs::read(list) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        read => read?,
    };
    let listed: HashSet<_> = listed.split(|byte| *byte == 0).collect();
    let paths: HashSet<_> = listed.iter().copied().filter_map(path_in).collect();
    let is_listed = |it: &DirEntry| {
        // The path first, so that no volume is read.
        paths.contains(name(it, root).as_os_str().as_bytes())
            && line(it, root).is_ok_and(|line| listed.contains(&*line))
    };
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
        let is_free = (is_dir && entry.file_type().is_dir()) || remove_mount_points(&path);
        if !is_free {
            tracing::warn!(?path, "kept what the plugin wrote, in place of the image's");
        }
        is_free
    };
    let entries = WalkDir::new(image).into_iter().filter_entry(is_free);
    let entries: Vec<_> = entries.collect::<Result<_, _>>()?;

    let lines = entries.iter().map(|it| line(it, image));
    let mut draft = tempfile::NamedTempFile::new_in(image.parent().unwrap_or(image))?;
    draft.write_all(&lines.collect::<Result<Vec<_>, _>>()?.join(&0))?;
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

/// Removes a tree of nothing but empty directories and files, as the runtime makes them. Says
/// whether the path is free.
fn remove_mount_points(path: &Path) -> bool {
    let walk = || {
        WalkDir::new(path)
            .follow_root_links(false)
            .contents_first(true)
            .into_iter()
            .flatten()
    };
    let is_empty = |it: DirEntry| it.metadata().is_ok_and(|it| it.is_dir() || it.len() == 0);
    walk().all(is_empty) && walk().all(|it| remove_if_empty(it.path()).is_ok())
}

fn name<'a>(entry: &'a DirEntry, top: &Path) -> &'a Path {
    entry.path().strip_prefix(top).unwrap_or(entry.path())
}

/// An entry of the list: what the file holds, a space, and its path.
fn line(entry: &DirEntry, top: &Path) -> io::Result<Vec<u8>> {
    let content = match entry.file_type() {
        kind if kind.is_file() => Sha::of(File::open(entry.path())?)?.to_string(),
        kind if kind.is_dir() => "directory".into(),
        _ => "link".into(),
    };
    Ok([content.as_bytes(), name(entry, top).as_os_str().as_bytes()].join(&b' '))
}

fn path_in(line: &[u8]) -> Option<&[u8]> {
    line.splitn(2, |byte| *byte == b' ').nth(1)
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
        let files = "old/bin/driver old/gone/file old/etc/conf old/var/shipped old/var/db \
            old/lib/libc host/conf new/bin/driver new/etc/conf new/etc/more new/var/state \
            new/var/db new/usr/lib/libc";
        files.split_whitespace().for_each(write);
        symlink("usr/lib", at("new/lib")).unwrap();
        add(&at("old"), &at("root"), &at("list")).unwrap();

        let written = ["root/var/volumes/1/data", "root/var/state", "root/var/db"];
        written.into_iter().for_each(write);
        fs::create_dir(at("root/lib/modules")).unwrap();
        fs::remove_dir_all(at("root/etc")).unwrap();
        symlink(at("host"), at("root/etc")).unwrap();

        // Twice, as after a crash.
        for _ in 0..2 {
            remove(&at("root"), &at("list")).unwrap();
            add(&at("new"), &at("root"), &at("list")).unwrap();
        }
        let read = |path| fs::read_to_string(at(path)).unwrap_or_default();
        assert_eq!(read("root/bin/driver"), "new/bin/driver");
        assert_eq!(read("root/lib/libc"), "new/usr/lib/libc");
        assert!(!at("root/gone").exists() && !at("root/var/shipped").exists());
        assert!(read("host/conf") == "host/conf" && !at("host/more").exists());

        remove(&at("root"), &at("list")).unwrap();
        assert_eq!(written.map(read), written);
        assert!(!at("root/bin").exists());
    }
}
