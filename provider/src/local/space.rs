//! How much the pool may give out. Every call blocks.

use std::{
    fs::{File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::Path,
    sync::Mutex,
};

use bytesize::ByteSize;

use super::{
    Settings,
    error::{Result, fail},
    pool::{Image, Part, Pool},
};
use crate::{
    host::extents::{self, Extent, allocated},
    model::{AssetKind, Overcommit, Size},
    support::sync::lock,
};

const MIB: u64 = 1 << 20;
/// By default this share of the file system is kept free, within the bounds below.
const KEEP_ONE_IN: u64 = 20;
const KEEP_LEAST: u64 = 32 * MIB;
const KEEP_MOST: u64 = 4096 * MIB;

pub struct Space {
    overcommit: Option<Overcommit>,
    keep_free: Option<Size>,
    /// Held from looking at the room until it has been taken.
    giving: Mutex<()>,
}

/// In bytes.
struct Room {
    /// What the file system has.
    free: u64,
    /// The same, less what is kept free and what reserved disks may yet need.
    for_data: u64,
    for_disks: u64,
    kept: u64,
}

impl Space {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let device = |path: &Path| {
            path.ancestors()
                .find_map(|it| Some(it.metadata().ok()?.dev()))
        };
        if settings.overcommit.is_some()
            && let Some(marker) = &settings.marker
            && device(marker) == device(&settings.directory)
        {
            return Err(io::Error::other(format!(
                "thin disks in {} could fill the file system that has state_dir, and stop the ledger; set directory to one on another file system, or remove overcommit",
                settings.directory.display()
            )));
        }
        Ok(Self {
            overcommit: settings.overcommit,
            keep_free: settings.keep_free,
            giving: Mutex::default(),
        })
    }

    pub fn is_reserved(&self) -> bool {
        self.overcommit.is_none()
    }

    /// The size of the largest disk that could be made.
    pub fn available(&self, pool: &Pool) -> io::Result<u64> {
        Ok(self.room(pool)?.for_disks / MIB * MIB)
    }

    /// The size of the file system, what it has free, and what is kept free there.
    fn host(&self, pool: &Pool) -> io::Result<(u64, u64, u64)> {
        let host = pool.file_system()?;
        let (size, free) = (host.f_blocks * host.f_frsize, host.f_bavail * host.f_frsize);
        let by_default = (size / KEEP_ONE_IN).clamp(KEEP_LEAST, KEEP_MOST);
        let kept = self.keep_free.map_or(by_default, Size::bytes);
        Ok((size, free, kept))
    }

    fn room(&self, pool: &Pool) -> io::Result<Room> {
        let (mut promised, mut used, mut owed) = (0u64, 0u64, 0u64);
        for (id, part) in pool.files()? {
            let is_disk = id.kind() == AssetKind::Disk && matches!(part, Part::Image | Part::Draft);
            if !is_disk && part != Part::Twin {
                continue;
            }
            match pool.metadata(&id, part)? {
                Some(disk) if is_disk => {
                    promised = promised.saturating_add(disk.len());
                    used += allocated(&disk);
                    owed = owed.saturating_add(holes(&disk));
                }
                // A write to a shared block needs a new one.
                Some(twin) => owed = owed.saturating_add(allocated(&twin)),
                None => {}
            }
        }
        let (size, free, kept) = self.host(pool)?;
        let unused = free.saturating_sub(kept);
        let (for_data, for_disks) = match self.overcommit {
            None => (unused.saturating_sub(owed), unused.saturating_sub(owed)),
            Some(_) if unused == 0 => (0, 0),
            Some(ratio) => {
                // Blocks that clones share are in `used` more than once.
                let real = (unused + used).min(size.saturating_sub(kept));
                (unused, ratio.of(real).saturating_sub(promised))
            }
        };
        Ok(Room {
            free,
            for_data,
            for_disks,
            kept,
        })
    }

    /// Makes a disk's image this long, or leaves it as it was.
    pub fn grow(&self, pool: &Pool, image: &mut Image, bytes: u64) -> Result<()> {
        let (_giving, file) = (lock(&self.giving), &image.file);
        // An attempt that was killed may have left space past the end.
        file.set_len(image.bytes)?;
        let (room, new) = (self.room(pool)?, image.bytes..bytes);
        room.check(bytes - image.bytes, room.for_disks)?;
        // Reserved first, so that a kill never leaves it longer than that.
        if self.is_reserved()
            && let Err(error) = reserve_really(file, &new)
        {
            // This gives back whatever was got.
            file.set_len(image.bytes)?;
            return Err(error);
        }
        file.set_len(bytes)?;
        image.bytes = bytes;
        Ok(())
    }

    /// Takes the space to copy these extents into a file, if `spare` bytes are left after that.
    pub fn take(&self, pool: &Pool, file: &File, data: &[Extent], spare: u64) -> Result<()> {
        let _giving = lock(&self.giving);
        let room = self.room(pool)?;
        room.check(extents::total(data) + spare, room.for_data)?;
        match data.iter().try_for_each(|it| extents::reserve(file, it)) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
            reserved => Ok(reserved?),
        }
    }

    /// Empties a file, and spends the space that it had on these extents.
    pub fn exchange(&self, file: &File, data: &[Extent]) -> io::Result<()> {
        let _giving = lock(&self.giving);
        file.set_len(0)?;
        data.iter().try_for_each(|it| extents::reserve(file, it))
    }

    /// What can be written without breaking a promise.
    pub fn for_data(&self, pool: &Pool) -> io::Result<u64> {
        if self.is_reserved() {
            return Ok(self.room(pool)?.for_data);
        }
        // Nothing is promised, so every check of a thin disk need not look at all the others.
        let (_, free, kept) = self.host(pool)?;
        Ok(free.saturating_sub(kept))
    }

    /// Reserves again whatever holes a disk's image has.
    pub fn refill(&self, pool: &Pool, file: &File) -> Result<()> {
        let lacking = holes(&file.metadata()?);
        if self.is_reserved() && lacking > 0 {
            let _giving = lock(&self.giving);
            let room = self.room(pool)?;
            // It was the disk's already, so it may come out of what is kept free, up to half.
            room.check(lacking, room.free.saturating_sub(room.kept / 2))?;
            extents::refill(file)?;
        }
        Ok(())
    }

    /// What keeps a disk from being sure of its space.
    pub fn risk(&self, pool: &Pool, disk: &Image) -> Result<Option<String>> {
        Ok(match self.overcommit {
            None => (self.refill(pool, &disk.file).err())
                .map(|why| format!("part of its space is not reserved: {why}")),
            Some(_) => (self.for_data(pool)? == 0).then(|| {
                "its thin pool is nearly full, and writes will soon fail; free some space there"
                    .to_owned()
            }),
        })
    }
}

impl Room {
    fn check(&self, needed: u64, free: u64) -> Result<()> {
        if needed > free {
            let [needed, free, kept] = [needed, free, self.kept].map(ByteSize);
            fail!(
                ResourceExhausted,
                "that needs {needed}, and the pool has {free} free, beside the {kept} that it leaves to the host"
            );
        }
        Ok(())
    }
}

pub fn holes(file: &Metadata) -> u64 {
    file.len().saturating_sub(allocated(file))
}

/// ZFS, for one, answers OK and sets nothing aside.
fn reserve_really(file: &File, extent: &Extent) -> Result<()> {
    match extents::reserve(file, extent) {
        Ok(()) if allocated(&file.metadata()?) >= extent.end - extent.start => Ok(()),
        Err(error) if error.kind() != ErrorKind::Unsupported => Err(error.into()),
        _ => fail!(
            FailedPrecondition,
            "the pool's file system cannot reserve space; put the pool on ext4, xfs or btrfs, or set overcommit to accept thin disks"
        ),
    }
}
