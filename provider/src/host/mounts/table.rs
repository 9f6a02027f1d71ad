//! Reads the kernel's `mountinfo` format.
//!
//! `procfs` refuses the whole table if one path is not UTF-8, leaves escapes in paths, and keeps
//! only the last of an overlay's `lowerdir+` options.

use std::{fs, io, path::PathBuf};

use rustix::fs::makedev;

use crate::host::unescape;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: u64,
    pub parent: u64,
    /// The same for every mount of one file system.
    pub device: u64,
    /// The directory of that file system which is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub read_only: bool,
    pub fs_type: String,
    pub source: String,
    /// Mounts reach it from another namespace, but none of ours go back.
    pub is_slave: bool,
    /// Mounts under it pass between namespaces both ways.
    pub is_shared: bool,
    /// For an overlay, the directories that it is made of.
    pub layers: Vec<PathBuf>,
}

impl Entry {
    /// The device and the directory that it shows. NFS has one device for a whole export, gives
    /// every mount the root `/`, and names the directory in the source.
    pub fn files(&self) -> (u64, PathBuf) {
        let exported = (self.source.split_once(":/")).filter(|_| self.fs_type.starts_with("nfs"));
        let root = match (exported, self.root.strip_prefix("/")) {
            (Some((_, path)), Ok(below)) => {
                PathBuf::from_iter(["/".as_ref(), path.as_ref(), below])
            }
            _ => self.root.clone(),
        };
        (self.device, root)
    }
}

/// This process's mounts, in the order that they were made.
pub fn ours() -> io::Result<Vec<Entry>> {
    Ok(parse(&fs::read("/proc/self/mountinfo")?).collect())
}

pub fn parse(table: &[u8]) -> impl Iterator<Item = Entry> {
    table.split(|b| *b == b'\n').filter_map(|line| {
        let mut fields = line.split(|b| *b == b' ');
        let mut word = || str::from_utf8(fields.next()?).ok();
        let (id, parent) = (word()?.parse().ok()?, word()?.parse().ok()?);
        let (major, minor) = word()?.split_once(':')?;
        let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
        let is_read_only = |options: &[u8]| options.starts_with(b"ro");
        let options = fields.next()?;
        let (mut is_slave, mut is_shared) = (false, false);
        for tag in fields.by_ref().take_while(|it| *it != b"-") {
            is_slave |= tag.starts_with(b"master:");
            is_shared |= tag.starts_with(b"shared:");
        }
        let mut text = || {
            unescape(fields.next().unwrap_or_default())
                .display()
                .to_string()
        };
        let (fs_type, source) = (text(), text());
        let own_options = fields.next().unwrap_or_default();
        Some(Entry {
            id,
            parent,
            device: makedev(major.parse().ok()?, minor.parse().ok()?),
            root,
            point,
            layers: if fs_type == "overlay" {
                layers(own_options)
            } else {
                Vec::new()
            },
            fs_type,
            source,
            is_slave,
            is_shared,
            // The mount's options, and the file system's.
            read_only: is_read_only(options) || is_read_only(own_options),
        })
    })
}

fn layers(options: &[u8]) -> Vec<PathBuf> {
    let keys: [&[u8]; 3] = [b"upperdir=", b"lowerdir=", b"lowerdir+="];
    let options = options.split(|b| *b == b',');
    let lists = options.filter_map(|it| keys.iter().find_map(|key| it.strip_prefix(*key)));
    (lists
        .flat_map(|list| list.split(|b| *b == b':'))
        .map(unescape))
    .collect()
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsString, os::unix::ffi::OsStringExt};

    use super::*;

    proptest::proptest! {
        #[test]
        fn any_path_comes_back_from_the_table(path: Vec<u8>) {
            let escape = |byte: &u8| match byte {
                b' ' | b'\t' | b'\n' | b'\\' => format!("\\{byte:03o}").into_bytes(),
                _ => vec![*byte],
            };
            let field: Vec<u8> = path.iter().flat_map(escape).collect();
            let table = [b"1 2 0:3 / ".as_slice(), &field, b" rw\n"].concat();
            let points: Vec<_> = parse(&table).map(|it| it.point.into_os_string()).collect();
            assert_eq!(points, [OsString::from_vec(path)]);
        }
    }

    #[test]
    fn the_mount_table_is_unescaped() {
        let table = b"36 35 98:0 /v\\0111 /mnt/a\\040b\\134 rw - ext3 /dev/root rw\n";
        let entry = Entry {
            id: 36,
            parent: 35,
            device: makedev(98, 0),
            fs_type: "ext3".into(),
            source: "/dev/root".into(),
            is_slave: false,
            is_shared: false,
            layers: Vec::new(),
            root: "/v\t1".into(),
            point: "/mnt/a b\\".into(),
            read_only: false,
        };
        assert_eq!(parse(table).collect::<Vec<_>>(), [entry]);
    }
}
