//! Copying a disk's data out, in, or to another disk. Every call blocks.
//!
//! A file system travels as a tar, and a block device as an image. All that is written to a disk
//! is durable when the call returns.

mod compare;
pub mod helper;
mod image;
mod meter;
mod root;
mod tar;

use std::{fs::File, io};

pub use self::{meter::Meter, root::Root};

/// What an import reads.
pub enum Source {
    Directory(Root),
    Stream(File),
}

/// `is_live` forgives files that change meanwhile. `may_seek` says that `to` is a new file.
pub fn export(
    disk: &Root,
    to: File,
    is_live: bool,
    may_seek: bool,
    meter: &Meter,
) -> io::Result<()> {
    match disk.is_tree() {
        true => tar::write(disk, to, is_live, meter),
        false => image::write(disk, &to, may_seek, meter),
    }
}

/// An image has no end mark, so one with less than `least_image` bytes is taken to be truncated.
pub fn import(from: Source, disk: &Root, least_image: u64, meter: &Meter) -> io::Result<()> {
    disk.check_empty()?;
    match (from, disk.is_tree()) {
        (Source::Directory(dir), true) => tar::copy(&dir, disk, meter),
        (Source::Stream(archive), true) => tar::read(archive, disk, meter),
        (Source::Stream(image), false) => image::read(&image, disk, least_image, meter),
        (Source::Directory(_), false) => Err(io::Error::other(
            "a directory cannot be put on a block device; leave out --block",
        )),
    }?;
    disk.sync()
}

/// Copies, and then reads the copy back.
fn duplicate(from: &Root, to: &Root, meter: &Meter) -> io::Result<()> {
    if !from.is_tree() {
        meter.set_total(from.len()?);
    }
    match from.is_tree() {
        true => tar::copy(from, to, meter),
        false => image::read(from.file(), to, 0, meter),
    }?;
    to.sync()?;
    meter.begin_verifying();
    match from.is_tree() {
        true => compare::trees(from, to, meter),
        false => compare::contents(from.file(), to.file(), from.len()?, meter),
    }
    .map_err(|why| io::Error::other(format!("the copy failed its verification: {why}")))
}
