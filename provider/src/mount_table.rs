//! Reads the kernel's `mountinfo` format.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::PathBuf};

pub const OURS: &str = "/proc/self/mountinfo";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// `major:minor`, the same for every mount of one file system.
    pub device: Vec<u8>,
    /// The directory of that file system which is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub read_only: bool,
}

pub fn parse(table: &[u8]) -> impl Iterator<Item = Entry> {
    table.split(|b| *b == b'\n').filter_map(|line| {
        let mut fields = line.split(|b| *b == b' ').skip(2);
        Some(Entry {
            device: fields.next()?.to_vec(),
            root: unescape(fields.next()?),
            point: unescape(fields.next()?),
            // The mount's options, and the file system's.
            read_only: (fields.next().into_iter().chain(fields.last()))
                .any(|options| options.starts_with(b"ro")),
        })
    })
}

/// A space, say, is written `\040`.
fn unescape(mut rest: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(rest.len());
    loop {
        let (byte, tail) = match rest {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                tail @ ..,
            ] => (((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'), tail),
            [byte, tail @ ..] => (*byte, tail),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        rest = tail;
    }
}

#[cfg(test)]
mod tests {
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
            device: b"98:0".into(),
            root: "/v\t1".into(),
            point: "/mnt/a b\\".into(),
            read_only: false,
        };
        assert_eq!(parse(table).collect::<Vec<_>>(), [entry]);
    }
}
