//! A new volume's root: its `lost+found`, its owner and its mode.
//!
//! The last two wait in the disk's annotations for its first Mount, which sets them, syncs, removes
//! the annotations and only then answers. So a crash repeats the work only while no
//! container has had the volume.

use std::{
    fs::{self, File, Permissions},
    io::{
        self,
        ErrorKind::{DirectoryNotEmpty, NotADirectory, NotFound},
    },
    os::unix::fs::{PermissionsExt, fchown},
    path::Path,
};

use rustix::fs::{Dir, Mode, OFlags};

use crate::model::{Map, Reason, Refusal};

/// The names of the options, and of the annotations.
pub const KEYS: [&str; 3] = ["uid", "gid", "mode"];
const LOST_AND_FOUND: &str = "lost+found";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Root {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

impl Root {
    /// `None` if nothing is asked for.
    pub fn parse(pairs: &Map) -> Result<Option<Self>, Refusal> {
        let number = |key: &str, radix, max, remedy: &str| {
            let parse = |text: &String| {
                let number = u32::from_str_radix(text.trim(), radix).ok();
                number.filter(|number| *number <= max).ok_or_else(|| {
                    Reason::InvalidArgument
                        .because(format!("option {key}: {text:?} is not {remedy}"))
                })
            };
            pairs.get(key).map(parse).transpose()
        };
        // To chown, the last id means "unchanged".
        let id = |key| number(key, 10, u32::MAX - 1, "a numeric id, such as 1000");
        let root = Self {
            uid: id("uid")?,
            gid: id("gid")?,
            mode: number("mode", 8, 0o7777, "an octal mode, such as 0750")?,
        };
        Ok((root != Self::default()).then_some(root))
    }

    /// In one spelling, so that equal requests join.
    pub fn annotations(self) -> Map {
        let values = [
            self.uid.map(|uid| uid.to_string()),
            self.gid.map(|gid| gid.to_string()),
            self.mode.map(|mode| format!("{mode:o}")),
        ];
        (KEYS.into_iter().zip(values))
            .filter_map(|(key, value)| Some((key.to_owned(), value?)))
            .collect()
    }

    /// Leaves alone a volume that some other holder has filled first.
    pub fn apply(self, target: &Path) -> io::Result<()> {
        if target.is_symlink() {
            return Err(io::Error::other(
                "the plugin published a link, which is not followed",
            ));
        }
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let root = File::from(rustix::fs::open(target, flags, Mode::empty())?);
        for entry in Dir::read_from(&root)? {
            if ![c".", c"..", c"lost+found"].contains(&entry?.file_name()) {
                tracing::info!(
                    path = %target.display(),
                    "the volume has data, so it keeps its owner and mode"
                );
                return Ok(());
            }
        }
        fchown(&root, self.uid, self.gid)?;
        if let Some(mode) = self.mode {
            root.set_permissions(Permissions::from_mode(mode))?;
        }
        match root.sync_all() {
            // Some network file systems cannot sync a directory, and have no need to.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            synced => synced,
        }
    }
}

/// Removes an empty `lost+found` from a volume that has nothing else. The engines seed only an
/// empty volume, and `initdb` takes no other. `fsck` makes it again when it has a use for it.
pub fn clear_if_new(target: &Path) {
    let clear = || {
        for entry in fs::read_dir(target)? {
            if entry?.file_name() != LOST_AND_FOUND {
                return Ok(());
            }
        }
        fs::remove_dir(target.join(LOST_AND_FOUND))
    };
    if let Err(error) = clear()
        && ![NotFound, DirectoryNotEmpty, NotADirectory].contains(&error.kind())
    {
        tracing::warn!(
            path = %target.display(),
            "cannot clear a new volume of {LOST_AND_FOUND}, so an image may not seed it: {error}"
        );
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    proptest::proptest! {
        #[test]
        fn what_is_accepted_comes_back_from_its_labels(
            pairs in proptest::collection::btree_map(
                "uid|gid|mode",
                " ?[+-]?[0-9]{0,11}|.{0,4}",
                0..3,
            )
        ) {
            if let Ok(Some(root)) = Root::parse(&pairs) {
                assert_eq!(Root::parse(&root.annotations()), Ok(Some(root)));
                assert!(root.mode <= Some(0o7777) && root.uid != Some(u32::MAX));
            }
        }
    }

    #[test]
    fn only_an_empty_root_that_is_no_link_is_changed() {
        let dir = tempfile::tempdir().unwrap();
        let (volume, link) = (dir.path().join("volume"), dir.path().join("link"));
        fs::create_dir_all(volume.join("lost+found")).unwrap();
        symlink(&volume, &link).unwrap();
        let mode = || volume.metadata().unwrap().permissions().mode() & 0o7777;
        let root = |mode| Root {
            mode: Some(mode),
            ..Root::default()
        };
        root(0o1770).apply(&volume).unwrap();
        assert_eq!(mode(), 0o1770);
        root(0o777).apply(&link).unwrap_err();
        fs::write(volume.join("data"), "").unwrap();
        root(0o777).apply(&volume).unwrap();
        assert_eq!(mode(), 0o1770);
    }
}
