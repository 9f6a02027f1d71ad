//! The pool's files. Every call blocks.
//!
//! A volume or snapshot exists if `ID.img` does. It is made as `ID.draft`, and renamed when it is
//! whole and its record `ID.json` is on disk. So an image always has its file system, and nothing
//! ever has to decide whether to format one.

use std::{
    fs::{self, DirBuilder, File, Metadata, Permissions, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{IFlags, StatVfs, fstatvfs, ioctl_ficlone, ioctl_getflags, ioctl_setflags};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::{
    error::{Result, cannot, fail},
    file_system::FileSystem,
    id::{Id, Stem},
};
use crate::{
    host::{extents, within},
    model::AssetKind,
};

/// In the configured directory, which may have other things in it.
const FOLDER: &str = "diskward-pool";
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// The files of one id, by their endings. A removal goes in this order.
#[derive(Clone, Copy, PartialEq, strum::Display, strum::EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    /// What takes part in turning a reflink into a copy.
    Twin,
    #[strum(serialize = "img")]
    Image,
    /// The next record.
    New,
    #[strum(serialize = "json")]
    Record,
    /// Last, since it tells the next start to remove the others.
    Draft,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// CSI's.
    pub name: String,
    pub created: jiff::Timestamp,
    pub source: Option<Id>,
    /// A block volume has none.
    pub file_system: Option<Formatted>,
    /// For a snapshot that was taken with others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Id>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Formatted {
    pub kind: FileSystem,
    /// The size that it was made for, or last grown to.
    pub bytes: u64,
}

pub struct Pool {
    dir: PathBuf,
    /// Locked, since two drivers would each take the other's drafts for rubbish.
    handle: File,
    has_reflinks: bool,
}

/// A volume or a snapshot.
pub struct Image {
    pub id: Id,
    pub path: PathBuf,
    pub file: File,
    pub bytes: u64,
    pub record: Record,
}

/// An image that is being made. All its files are removed unless it is committed.
pub struct Draft<'a> {
    pool: &'a Pool,
    pub image: Image,
}

impl Pool {
    pub fn open(directory: &Path, marker: Option<&Path>) -> io::Result<Self> {
        let dir = directory.join(FOLDER);
        if !dir.try_exists().map_err(cannot("read", &dir))? {
            // An empty pool in its place would call every volume deleted.
            if let Some(marker) = marker.filter(|it| it.exists()) {
                return Err(io::Error::other(format!(
                    "the pool {} is gone; mount its file system, or correct directory; to start an empty pool there, remove {}",
                    dir.display(),
                    marker.display()
                )));
            }
            make_private(&dir).map_err(cannot("create", &dir))?;
        }
        let dir = dir.canonicalize()?;
        let handle = File::open(&dir).map_err(cannot("open", &dir))?;
        if let Err(TryLockError::WouldBlock) = handle.try_lock() {
            return Err(io::Error::other(format!(
                "another driver is using {}; give each its own directory",
                dir.display()
            )));
        }
        let found = handle.metadata()?;
        if (found.uid(), found.mode() & 0o077) != (0, 0) {
            fchown(&handle, Some(0), None)?;
            handle.set_permissions(Permissions::from_mode(0o700))?;
        }
        // btrfs would otherwise need new space for every write. Other file systems refuse it.
        let _ = ioctl_getflags(&handle).and_then(|it| ioctl_setflags(&handle, it | IFlags::NOCOW));
        if let Some(marker) = marker.filter(|it| !it.exists()) {
            let parent = marker.parent().unwrap_or(marker);
            let mark = || {
                make_private(parent)?;
                fs::write(marker, dir.as_os_str().as_bytes())?;
                File::open(parent)?.sync_all()
            };
            mark().map_err(cannot("write", marker))?;
        }
        // On a host too full to try, each copy finds out for itself.
        let empty = || tempfile::tempfile_in(&dir).ok();
        let has_reflinks = empty()
            .zip(empty())
            .is_none_or(|(a, b)| ioctl_ficlone(a, b).is_ok());
        Ok(Self {
            dir,
            handle,
            has_reflinks,
        })
    }

    /// Without this, a pool that was unmounted or moved would seem to have lost its volumes.
    pub fn check_present(&self) -> Result<()> {
        let identity = |it: Metadata| (it.dev(), it.ino());
        if self.dir.metadata().map(identity).ok() != Some(identity(self.handle.metadata()?)) {
            let dir = self.dir.display();
            fail!(Unavailable, "the pool {dir} is gone; put it back");
        }
        Ok(())
    }

    pub fn has_reflinks(&self) -> bool {
        self.has_reflinks
    }

    pub fn file_system(&self) -> io::Result<StatVfs> {
        Ok(fstatvfs(&self.handle)?)
    }

    pub fn path(&self, id: &Id, part: Part) -> PathBuf {
        self.dir.join(format!("{id}.{part}"))
    }

    /// Every file of ours, in the order of the ids.
    pub fn files(&self) -> io::Result<Vec<(Id, Part)>> {
        let parse = |name: &str| {
            let (id, part) = name.split_once('.')?;
            Some((Id::try_from(id.to_owned()).ok()?, part.parse().ok()?))
        };
        let mut files = Vec::new();
        for entry in fs::read_dir(&self.dir).map_err(cannot("list", &self.dir))? {
            files.extend(entry?.file_name().to_str().and_then(parse));
        }
        files.sort_by(|a: &(Id, Part), b| a.0.cmp(&b.0));
        Ok(files)
    }

    pub fn ids(&self, kind: AssetKind) -> io::Result<impl Iterator<Item = Id> + use<>> {
        let files = self.files()?.into_iter();
        Ok(files
            .filter_map(move |(id, part)| (part == Part::Image && id.kind() == kind).then_some(id)))
    }

    /// What an earlier create with this name made.
    pub fn named(&self, kind: AssetKind, name: &str) -> Result<Option<Image>> {
        let stem = Stem::of(kind, name);
        let found = self.ids(kind)?.find(|it| it.stem() == stem);
        match found.map(|id| self.image(&id)).transpose()? {
            Some(Image { id, record, .. }) if record.name != name => {
                fail!(
                    InvalidArgument,
                    "the name collides with that of {id}; use another"
                )
            }
            // The run that renamed it may have ended before that was durable.
            Some(made) => Ok(self.sync().map(|()| Some(made))?),
            None => Ok(None),
        }
    }

    /// `None` if there is no such file.
    pub fn metadata(&self, id: &Id, part: Part) -> io::Result<Option<Metadata>> {
        let path = self.path(id, part);
        if_present(path.metadata()).map_err(cannot("read", &path))
    }

    /// `None` if there is no such file.
    pub fn file(&self, id: &Id, part: Part) -> io::Result<Option<File>> {
        let path = self.path(id, part);
        if_present(File::options().read(true).write(true).open(&path))
            .map_err(cannot("open", &path))
    }

    pub fn create(&self, id: &Id, part: Part) -> io::Result<File> {
        let (path, mut options) = (self.path(id, part), File::options());
        options.read(true).write(true).create(true).truncate(true);
        (options.mode(0o600).open(&path)).map_err(cannot("create", &path))
    }

    pub fn record(&self, id: &Id) -> io::Result<Record> {
        let path = self.path(id, Part::Record);
        let read = || Ok(serde_json::from_slice(&fs::read(&path)?)?);
        read().map_err(cannot("read the record", &path))
    }

    pub fn image(&self, id: &Id) -> Result<Image> {
        let Some(file) = self.file(id, Part::Image)? else {
            fail!(NotFound, "there is no {} {id}", id.kind().backend_noun());
        };
        Ok(Image {
            id: id.clone(),
            path: self.path(id, Part::Image),
            bytes: file.metadata()?.len(),
            record: self.record(id)?,
            file,
        })
    }

    /// For a change.
    pub fn locked(&self, id: &Id) -> Result<Image> {
        let image = self.image(id)?;
        lock(id, &image.file)?;
        Ok(image)
    }

    pub fn save(&self, image: &Image) -> io::Result<()> {
        let mut file = self.create(&image.id, Part::New)?;
        file.write_all(&serde_json::to_vec(&image.record)?)?;
        file.sync_all()?;
        self.rename(&image.id, Part::New, Part::Record)
    }

    /// It is durable when this returns.
    pub fn rename(&self, id: &Id, from: Part, to: Part) -> io::Result<()> {
        fs::rename(self.path(id, from), self.path(id, to))?;
        self.sync()
    }

    fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    pub fn draft(&self, kind: AssetKind, record: Record) -> io::Result<Draft<'_>> {
        let id = Stem::of(kind, &record.name).new_id();
        let image = Image {
            file: self.create(&id, Part::Draft)?,
            path: self.path(&id, Part::Draft),
            bytes: 0,
            id,
            record,
        };
        let draft = Draft { pool: self, image };
        // First, since it names the source that an interrupted copy may have left frozen.
        self.save(&draft.image)?;
        Ok(draft)
    }

    pub fn remove_part(&self, id: &Id, part: Part) -> io::Result<()> {
        let path = self.path(id, part);
        if_present(fs::remove_file(&path)).map_err(cannot("remove", &path))?;
        Ok(())
    }

    pub fn remove(&self, id: &Id) -> io::Result<()> {
        (Part::VARIANTS.iter()).try_for_each(|part| self.remove_part(id, *part))?;
        self.sync()
    }
}

impl Draft<'_> {
    pub fn commit(self) -> Result<Image> {
        extents::settle(&self.image.file)?;
        (self.pool).rename(&self.image.id, Part::Draft, Part::Image)?;
        self.pool.image(&self.image.id)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if self.image.path.exists()
            && let Err(error) = self.pool.remove(&self.image.id)
        {
            tracing::warn!("{error}; the next start tries again");
        }
    }
}

/// The programs that we start inherit the lock, and may outlive us.
pub fn lock(id: &Id, image: &File) -> Result<()> {
    // Any process that we are just starting has the last call's lock too, for an instant.
    if !within(LOCK_PATIENCE, || {
        !matches!(image.try_lock(), Err(TryLockError::WouldBlock))
    }) {
        fail!(Aborted, "a program such as e2fsck is still at work on {id}");
    }
    Ok(())
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// So that a power cut cannot take the directory, and the images with it.
fn make_private(dir: &Path) -> io::Result<()> {
    let new = dir.ancestors().take_while(|it| !it.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    (dir.ancestors().skip(1).take(new)).try_for_each(|it| File::open(it)?.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_reads_as_it_was_first_written() {
        let text = r#"{"name":"a","created":"2026-01-02T03:04:05Z","source":"snap-0123456789abcdef-01234567","file_system":{"kind":"xfs","bytes":314572800}}"#;
        let record: Record = serde_json::from_str(text).unwrap();
        assert_eq!(record.file_system.unwrap().kind, FileSystem::Xfs);
        assert_eq!(serde_json::to_string(&record).unwrap(), text);
    }
}
