//! Creating, expanding and deleting volumes. Every call blocks.

use super::{
    Driver,
    error::{Result, fail},
    id::Id,
    pool::{self, Formatted, Image, Part, Record},
    request::{Form, Range},
};
use crate::{
    host::{
        extents,
        loops::{Loop, SECTOR_BYTES},
    },
    model::{AssetKind, Size},
};

pub struct Order {
    pub name: String,
    pub form: Form,
    pub range: Range,
    pub source: Option<Id>,
}

impl Driver {
    pub(super) fn create_volume(&self, order: Order) -> Result<Image> {
        if let Some(made) = self.pool.named(AssetKind::Disk, &order.name)? {
            if order.form.conflict(&made).is_some()
                || !order.range.has(made.bytes)
                || order.source != made.record.source
            {
                let id = &made.id;
                fail!(
                    AlreadyExists,
                    "{id} has that name, and another size, form or source"
                );
            }
            return Ok(made);
        }
        let source = match &order.source {
            // It never changes, so any number of restores may read it.
            Some(id) if id.kind() == AssetKind::Snapshot => {
                // Or we would keep its reflink open after the room for that had been given up.
                self.unshare(id);
                Some(self.pool.image(id)?)
            }
            Some(id) => Some(self.pool.locked(id)?),
            None => None,
        };
        let (bytes, file_system) = shape(&order, source.as_ref())?;
        let record = Record {
            name: order.name,
            created: jiff::Timestamp::now(),
            source: order.source,
            file_system,
            group: None,
        };
        let mut draft = self.pool.draft(AssetKind::Disk, record)?;
        let image = &mut draft.image;
        self.space.grow(&self.pool, image, bytes)?;
        match (&source, file_system) {
            (Some(source), _) => self.copy_to_volume(source, image)?,
            (None, Some(Formatted { kind, .. })) => {
                kind.make(&image.path, &image.file)?;
                if self.space.is_reserved() {
                    extents::refill(&image.file)?;
                }
            }
            (None, None) => {}
        }
        draft.commit()
    }

    /// The device and its file system follow on the node.
    pub(super) fn expand_volume(&self, id: &Id, range: Range) -> Result<u64> {
        let mut image = self.pool.locked(id)?;
        let bytes = range.choose(image.bytes, image.bytes)?;
        if bytes > image.bytes {
            self.space.grow(&self.pool, &mut image, bytes)?;
        }
        image.file.sync_all()?;
        Ok(bytes)
    }

    pub(super) fn delete_volume(&self, id: &Id) -> Result<()> {
        if let Some(file) = self.pool.file(id, Part::Image)? {
            pool::lock(id, &file)?;
            for device in Loop::of(&self.pool.path(id, Part::Image))? {
                let path = device.path.display().to_string();
                if !(device.is_leaving() && device.detach()?.wait()) {
                    fail!(
                        FailedPrecondition,
                        "{id} is still attached to {path}; stop or unmount whatever has that, and run `losetup --detach {path}`"
                    );
                }
            }
        }
        Ok(self.pool.remove(id)?)
    }
}

/// A new volume's size, and the file system that it will have.
fn shape(order: &Order, source: Option<&Image>) -> Result<(u64, Option<Formatted>)> {
    let usual = Size::GIB.bytes();
    match (source, order.form) {
        (None, Form::Block) => Ok((order.range.choose(SECTOR_BYTES, usual)?, None)),
        (None, Form::Mount(kind)) => {
            let kind = kind.unwrap_or_default();
            let bytes = order.range.choose(kind.least_bytes(), usual)?;
            Ok((bytes, Some(Formatted { kind, bytes })))
        }
        (Some(source), form) => {
            let is_mounted = form != Form::Block;
            if let Some(why) = form.conflict(source).filter(|_| is_mounted) {
                fail!(InvalidArgument, "{why}");
            }
            let bytes = order.range.choose(source.bytes, source.bytes)?;
            Ok((bytes, source.record.file_system.filter(|_| is_mounted)))
        }
    }
}
