//! Copying an image as it is at one instant, with every write that came before. Every call blocks.
//!
//! A reflink is atomic, so it needs only a flush. But a write to a shared block needs new space, so
//! a reserved disk shares blocks only until a real copy has been made from the reflink. Without
//! reflinks the source is frozen, and its device's counters must show that it did hold still.

use std::{fs::File, io, slice};

use rustix::fs::ioctl_ficlone;

use super::{
    Driver,
    error::{Result, fail},
    id::Id,
    pool::{Image, Part},
};
use crate::{
    host::{
        extents::{self, Extent},
        freeze::{freeze, thaw},
        loops::Loop,
        mounts::mount,
    },
    support::sync::lock,
};

/// For a source that cannot be frozen, and may be between writes.
const ATTEMPTS: usize = 3;

impl Driver {
    /// Each pair is a disk and its snapshot. All of them show the same instant.
    pub(super) fn copy_to_snapshots(&self, pairs: &[(&Image, &Image)]) -> Result<()> {
        let sources = pairs
            .iter()
            .map(|it| Source::flushed(it.0))
            .collect::<io::Result<Vec<_>>>()?;
        let pairs = Vec::from_iter(sources.iter().zip(pairs.iter().map(|it| it.1)));
        let mut may_link = self.pool.has_reflinks();
        for (source, to) in &pairs {
            may_link = may_link && self.may_share(source.image, &to.id)?;
        }
        let link_all = || pairs.iter().all(|(source, to)| source.link(&to.file));
        let is_linked = match &sources[..] {
            [_] => may_link && link_all(),
            all => may_link && at_one_instant(all, || Ok(link_all()))?,
        };
        if is_linked {
            return Ok(());
        }
        for (source, to) in &pairs {
            self.pool.remove_part(&to.id, Part::Twin)?;
            to.file.set_len(0)?;
            to.file.set_len(source.image.bytes)?;
        }
        let files = Vec::from_iter(pairs.iter().map(|it| &it.1.file));
        copy(&sources, &files, |to, data| {
            self.space.take(&self.pool, to, data, 0)
        })
    }

    /// For a reserved disk, the twin holds the space that [`Self::unshare`] will need. Until then
    /// the disk may need as much again.
    fn may_share(&self, disk: &Image, snapshot: &Id) -> Result<bool> {
        if !self.space.is_reserved() {
            return Ok(true);
        }
        let twin = self.pool.create(snapshot, Part::Twin)?;
        let all = 0..extents::total(&extents::of(&disk.file)?).max(1);
        let (data, spare) = (slice::from_ref(&all), all.end);
        Ok(self.space.take(&self.pool, &twin, data, spare).is_ok())
    }

    /// Puts a real copy in the place of a snapshot that has a twin. It needs no turn: a delete
    /// removes the twin first, and then the rename fails.
    pub(super) fn unshare(&self, id: &Id) {
        let has_twin = || self.pool.path(id, Part::Twin).exists();
        if has_twin()
            && let Err(why) = self.copy_to_twin(id)
            && has_twin()
        {
            tracing::warn!("{id} still shares blocks with its disk: {why}");
        }
    }

    fn copy_to_twin(&self, id: &Id) -> io::Result<()> {
        let _one_at_a_time = lock(&self.unsharing);
        let file = |part| self.pool.file(id, part);
        if let (Some(linked), Some(twin)) = (file(Part::Image)?, file(Part::Twin)?) {
            let data = extents::of(&linked)?;
            self.space.exchange(&twin, &data)?;
            twin.set_len(linked.metadata()?.len())?;
            extents::copy(&linked, &twin, &data)?;
            extents::settle(&twin)?;
            self.pool.rename(id, Part::Twin, Part::Image)?;
        }
        Ok(())
    }

    /// `to` has its size, and its reservation if it is to have one.
    pub(super) fn copy_to_volume(&self, source: &Image, to: &Image) -> Result<()> {
        let source = Source::flushed(source)?;
        if !self.space.is_reserved() {
            return match source.link(&to.file) {
                true => Ok(()),
                false => source.copy(&to.file, |data| {
                    self.space.take(&self.pool, &to.file, data, 0)
                }),
            };
        }
        // By way of a reflink, so that its users need not wait for the copy.
        let twin = self.pool.create(&to.id, Part::Twin)?;
        let is_linked = self.pool.has_reflinks()
            && !source.devices.is_empty()
            && self.space.for_data(&self.pool)? > extents::total(&extents::of(&source.image.file)?)
            && source.link(&twin);
        if is_linked {
            extents::copy(&twin, &to.file, &extents::of(&twin)?)?;
        }
        drop(twin);
        self.pool.remove_part(&to.id, Part::Twin)?;
        match is_linked {
            true => Ok(()),
            false => source.copy(&to.file, |_| Ok(())),
        }
    }
}

/// For a source whose copy was interrupted, in case the process that would thaw it was killed too.
pub fn thaw_source(image: &Image) -> io::Result<()> {
    // A freeze that is still under way has the lock.
    image.file.lock()?;
    for device in Loop::of(&image.path)? {
        for dir in mount::file_systems_on(device.device) {
            thaw(&dir, &image.file);
        }
    }
    Ok(())
}

struct Source<'a> {
    image: &'a Image,
    /// Those that can write to it.
    devices: Vec<Loop>,
    /// Ours, or those that the user of a block volume has mounted.
    file_systems: Vec<File>,
}

impl<'a> Source<'a> {
    fn flushed(image: &'a Image) -> io::Result<Self> {
        let mut devices = Loop::of(&image.path)?;
        devices.retain(|it| !it.is_read_only());
        let mut file_systems = Vec::new();
        for device in &devices {
            file_systems.extend(device.flush()?);
        }
        Ok(Self {
            image,
            devices,
            file_systems,
        })
    }

    /// Says whether the host could make a reflink.
    fn link(&self, to: &File) -> bool {
        let is_linked = ioctl_ficlone(to, &self.image.file).is_ok();
        if is_linked {
            // btrfs takes reserved space for data, except in a file that has reserved some itself.
            let _ = extents::reserve(to, &(self.image.bytes..self.image.bytes + 1));
        }
        is_linked
    }

    fn copy(&self, to: &File, make_room: impl Fn(&[Extent]) -> Result<()>) -> Result<()> {
        copy(slice::from_ref(self), &[to], |_, data| make_room(data))
    }
}

/// Copies each source to the file in its place. `make_room` is given the extents that have data.
fn copy(
    sources: &[Source<'_>],
    files: &[&File],
    make_room: impl Fn(&File, &[Extent]) -> Result<()>,
) -> Result<()> {
    let mut copied: Vec<Option<Vec<Extent>>> = vec![None; sources.len()];
    at_one_instant(sources, || {
        for ((source, to), copied) in sources.iter().zip(files).zip(&mut copied) {
            let now = extents::of(&source.image.file)?;
            let data = match copied.take() {
                None => make_room(to, &now).map(|()| now)?,
                // What an earlier attempt copied may have become a hole since.
                Some(earlier) => extents::union(earlier, now),
            };
            extents::copy(&source.image.file, to, copied.insert(data))?;
        }
        Ok(())
    })
}

/// Does the work while nothing is written to any of the sources, and again if something was.
fn at_one_instant<T>(sources: &[Source<'_>], mut work: impl FnMut() -> Result<T>) -> Result<T> {
    let mut frozen = Vec::new();
    for Source {
        image,
        file_systems,
        ..
    } in sources
    {
        for dir in file_systems {
            match freeze(dir, &image.file) {
                Ok(guard) => frozen.push(guard),
                // Somebody else may have frozen it, which serves as well.
                Err(why) => tracing::warn!("cannot freeze {}: {why}", image.id),
            }
        }
    }
    let devices = || sources.iter().flat_map(|it| &it.devices);
    let writes = || Option::<Vec<_>>::from_iter(devices().map(Loop::writes));
    for _ in 0..ATTEMPTS {
        let idle = writes();
        devices().try_for_each(Loop::sync)?;
        // A write between the syncs of two devices could be in the later one's image alone.
        let is_whole = sources.len() == 1 || idle == writes();
        let Some(before) = writes().filter(|_| is_whole) else {
            continue;
        };
        let done = work()?;
        if writes() == Some(before) {
            return Ok(done);
        }
    }
    let ids = Vec::from_iter(sources.iter().map(|it| it.image.id.to_string())).join(" or ");
    let otherwise = match sources.len() {
        1 => ", or keep the pool on a file system with reflinks, such as xfs or btrfs",
        _ => "",
    };
    fail!(
        FailedPrecondition,
        "{ids} is being written to and cannot be frozen, so a copy would mix old and new data; pause its writer{otherwise}"
    )
}
