//! The parts of a large file that hold data: finding, reserving and copying them. Every call blocks.

use std::{
    fs::{File, Metadata},
    io,
    num::NonZero,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
};

use rustix::{
    fs::{Advice, FallocateFlags, SeekFrom, fadvise, fallocate, seek},
    io::Errno,
};

const BUFFER_BYTES: u64 = 1 << 20;
/// XFS wants free space for all of a range, even for what it has allocated already.
const REFILL_BYTES: u64 = 16 << 20;

pub type Extent = Range<u64>;

pub fn allocated(file: &Metadata) -> u64 {
    file.blocks() * 512
}

pub fn total(extents: &[Extent]) -> u64 {
    extents.iter().map(|it| it.end - it.start).sum()
}

pub fn union(mut all: Vec<Extent>, more: Vec<Extent>) -> Vec<Extent> {
    all.extend(more);
    all.sort_by_key(|it| it.start);
    all.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    all
}

/// What has been written. Space that is only reserved is left out.
pub fn of(file: &File) -> io::Result<Vec<Extent>> {
    // Reserved space counts as data while a read has it in the cache.
    file.sync_data()?;
    forget(file, &(0..0));
    let (mut extents, mut at) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(at)) {
            Err(Errno::NXIO) => return Ok(extents),
            start => start?,
        };
        at = seek(file, SeekFrom::Hole(start))?;
        extents.push(start..at);
    }
}

/// Has the file system set space aside, without changing the file's length or contents.
pub fn reserve(file: &File, extent: &Extent) -> io::Result<()> {
    let length = extent.end - extent.start;
    Ok(fallocate(
        file,
        FallocateFlags::KEEP_SIZE,
        extent.start,
        length,
    )?)
}

/// Reserves whatever holes the file has.
pub fn refill(file: &File) -> io::Result<()> {
    pieces(&(0..file.metadata()?.len()), REFILL_BYTES).try_for_each(|it| reserve(file, &it))
}

/// The copy shares no block with its source, as one by `copy_file_range` might. It is not synced.
pub fn copy(from: &File, to: &File, extents: &[Extent]) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES as usize];
    for piece in extents.iter().flat_map(|it| pieces(it, BUFFER_BYTES)) {
        if to.metadata()?.nlink() == 0 {
            return Err(io::Error::other("the copy was deleted"));
        }
        let buffer = &mut buffer[..(piece.end - piece.start) as usize];
        from.read_exact_at(buffer, piece.start)?;
        to.write_all_at(buffer, piece.start)?;
        forget(from, &piece);
        forget(to, &piece);
    }
    forget(from, &(0..0));
    Ok(())
}

/// Makes a file durable, and leaves none of it in the cache.
pub fn settle(file: &File) -> io::Result<()> {
    file.sync_all()?;
    forget(file, &(0..0));
    Ok(())
}

/// Drops clean pages, and starts to write the others. An empty extent reaches to the end.
fn forget(file: &File, extent: &Extent) {
    let length = NonZero::new(extent.end - extent.start);
    let _ = fadvise(file, extent.start, length, Advice::DontNeed);
}

fn pieces(whole: &Extent, bytes: u64) -> impl Iterator<Item = Extent> + use<> {
    let end = whole.end;
    (whole.clone().step_by(bytes as usize)).map(move |start| start..end.min(start + bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_union_has_each_byte_of_either_once(a: Vec<(u8, u8)>, b: Vec<(u8, u8)>) {
            let extent = |(start, length): (u8, u8)| u64::from(start)..u64::from(start) + u64::from(length % 8);
            let [a, b] = [a, b].map(|it| Vec::from_iter(it.into_iter().map(extent)));
            let bytes = std::collections::BTreeSet::from_iter(a.iter().chain(&b).cloned().flatten());
            assert!(union(a, b).into_iter().flatten().eq(bytes));
        }
    }
}
