//! Reading a copy back from its storage, and comparing it with its source.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, FileTypeExt, MetadataExt},
    },
    path::Path,
};

use rustix::{
    fs::{Advice, SeekFrom, fadvise, seek},
    io::Errno,
};

use super::{
    Meter, Root,
    tar::{FOREIGN_XATTRS, XATTRS, entry_bytes},
};

const CHUNK_BYTES: u64 = 256 << 10;

pub fn trees(source: &Root, copy: &Root, meter: &Meter) -> io::Result<()> {
    let (source_root, copy_root, mut count) = (source.path(), copy.path(), 0);
    for entry in source.entries() {
        let entry = entry?;
        if !entry.file_type().is_socket() {
            let name = entry
                .path()
                .strip_prefix(&source_root)
                .map_err(io::Error::other)?;
            let compared = entries(entry.path(), &copy_root.join(name), meter);
            compared.map_err(|why| {
                io::Error::other(format!("{:?}: {why}", Path::new(".").join(name)))
            })?;
            count += 1;
        }
    }
    match copy
        .entries()
        .try_fold(0u64, |count, it| it.map(|_| count + 1))?
    {
        found if found == count => Ok(()),
        found => Err(io::Error::other(format!(
            "it has {found} entries, and not {count}"
        ))),
    }
}

fn same<T: PartialEq>(what: &str, source: T, copy: T) -> io::Result<()> {
    match source == copy {
        true => Ok(()),
        false => Err(io::Error::other(format!("it differs in its {what}"))),
    }
}

fn entries(source: &Path, copy: &Path, meter: &Meter) -> io::Result<()> {
    let (a, b) = (source.symlink_metadata()?, copy.symlink_metadata()?);
    let owner = |it: &Metadata| (it.uid(), it.gid());
    same("type", (a.file_type(), a.rdev()), (b.file_type(), b.rdev()))?;
    same("owner", owner(&a), owner(&b))?;
    // File systems keep different fractions of a second.
    same("time", a.mtime(), b.mtime())?;
    same("xattrs or ACLs", xattrs(source)?, xattrs(copy)?)?;
    meter.add(entry_bytes(0));
    if a.is_symlink() {
        return same("target", fs::read_link(source)?, fs::read_link(copy)?);
    }
    same("mode", a.mode(), b.mode())?;
    if a.is_file() {
        same("size", a.len(), b.len())?;
        contents(&File::open(source)?, &File::open(copy)?, a.len(), meter)?;
    }
    Ok(())
}

fn xattrs(path: &Path) -> io::Result<BTreeMap<OsString, Option<Vec<u8>>>> {
    let names = match xattr::list(path) {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(BTreeMap::new()),
        names => names?,
    };
    let is_among = |name: &OsString, starts: &[&str]| {
        starts
            .iter()
            .any(|it| name.as_bytes().starts_with(it.as_bytes()))
    };
    let copied = names.filter(|it| is_among(it, &XATTRS) && !is_among(it, &FOREIGN_XATTRS));
    copied
        .map(|name| xattr::get(path, &name).map(|value| (name, value)))
        .collect()
}

/// The copy has been synced, so none of it need stay in the cache. What is a hole in both is not read.
pub fn contents(source: &File, copy: &File, len: u64, meter: &Meter) -> io::Result<()> {
    let _ = fadvise(copy, 0, None, Advice::DontNeed);
    let data_from = |file, at| match seek(file, SeekFrom::Data(at)) {
        Err(Errno::NXIO) => len,
        found => found.unwrap_or(at),
    };
    let ([mut a, mut b], mut at) = ([(); 2].map(|()| vec![0; CHUNK_BYTES.min(len) as usize]), 0);
    while at < len {
        let bytes = CHUNK_BYTES.min(len - at);
        let (a, b) = (&mut a[..bytes as usize], &mut b[..bytes as usize]);
        source.read_exact_at(a, at)?;
        copy.read_exact_at(b, at)?;
        same("contents", a, b)?;
        meter.add(bytes);
        at += bytes;
        if at < len {
            at = data_from(source, at).min(data_from(copy, at));
        }
    }
    Ok(())
}
