//! A file system that shows a directory, and lets the kernel cache nothing.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder, File, FileTimes, Metadata, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, DirEntryExt, FileExt, MetadataExt, PermissionsExt, lchown},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use fuser::{
    BsdFileFlags, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use rustix::fs::{CWD, Mode, OFlags};

const NO_CACHE: &Duration = &Duration::ZERO;
const DIRECT: FopenFlags = FopenFlags::FOPEN_DIRECT_IO;

pub(super) struct Passthrough(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// Where each inode was last seen. The numbers are the real ones, but for the root's.
    paths: HashMap<INodeNo, PathBuf>,
    files: HashMap<FileHandle, (INodeNo, File)>,
    listings: HashMap<FileHandle, Vec<(INodeNo, FileType, OsString)>>,
    handles_given: u64,
}

impl Tables {
    fn path(&self, ino: INodeNo) -> io::Result<&PathBuf> {
        self.paths.get(&ino).ok_or(rustix::io::Errno::NOENT.into())
    }

    fn child(&self, parent: INodeNo, name: &OsStr) -> io::Result<PathBuf> {
        Ok(self.path(parent)?.join(name))
    }

    fn file(&self, handle: FileHandle) -> io::Result<&File> {
        let (_, file) = self.files.get(&handle).ok_or(ErrorKind::InvalidInput)?;
        Ok(file)
    }

    fn handle(&mut self) -> FileHandle {
        self.handles_given += 1;
        FileHandle(self.handles_given)
    }

    fn enter(&mut self, path: PathBuf) -> io::Result<FileAttr> {
        let found = path.symlink_metadata()?;
        let ino = INodeNo(found.ino());
        self.paths.insert(ino, path);
        Ok(attributes(ino, &found))
    }

    /// Gives what has just been made to whoever asked for it.
    fn enter_new(&mut self, path: PathBuf, by: Owner) -> io::Result<FileAttr> {
        lchown(&path, Some(by.uid), Some(by.gid))?;
        self.enter(path)
    }

    /// An open file may have lost its name.
    fn open_as(&self, ino: INodeNo) -> Option<&File> {
        let (_, file) = self.files.values().find(|(open, _)| *open == ino)?;
        Some(file)
    }

    fn stat(&self, ino: INodeNo) -> io::Result<FileAttr> {
        let found = match self.open_as(ino) {
            Some(file) => file.metadata()?,
            None => self.path(ino)?.symlink_metadata()?,
        };
        Ok(attributes(ino, &found))
    }

    fn keep(&mut self, ino: INodeNo, file: File) -> FileHandle {
        let handle = self.handle();
        self.files.insert(handle, (ino, file));
        handle
    }

    fn list(&mut self, ino: INodeNo) -> io::Result<FileHandle> {
        let mut entries = Vec::from([".", ".."].map(|it| (ino, FileType::Directory, it.into())));
        for entry in fs::read_dir(self.path(ino)?)? {
            let entry = entry?;
            let kind = kind(entry.file_type()?);
            entries.push((INodeNo(entry.ino()), kind, entry.file_name()));
        }
        let handle = self.handle();
        self.listings.insert(handle, entries);
        Ok(handle)
    }

    fn rename(&mut self, from: &Path, to: &Path, flags: RenameFlags) -> io::Result<()> {
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        rustix::fs::renameat_with(CWD, from, CWD, to, flags)?;
        for path in self.paths.values_mut() {
            if let Ok(rest) = path.strip_prefix(from) {
                *path = to.components().chain(rest.components()).collect();
            }
        }
        Ok(())
    }
}

fn open(path: &Path, flags: i32, mode: u32) -> io::Result<File> {
    // Our buffers are not aligned for direct I/O.
    let flags = OFlags::from_bits_retain(flags.cast_unsigned()) - OFlags::DIRECT;
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    Ok(rustix::fs::open(path, flags, Mode::from_raw_mode(mode))?.into())
}

fn kind(kind: fs::FileType) -> FileType {
    FileType::from_std(kind).unwrap_or(FileType::RegularFile)
}

fn attributes(ino: INodeNo, found: &Metadata) -> FileAttr {
    let modified = found.modified().unwrap_or(UNIX_EPOCH);
    FileAttr {
        ino,
        size: found.len(),
        blocks: found.blocks(),
        atime: found.accessed().unwrap_or(UNIX_EPOCH),
        mtime: modified,
        ctime: modified,
        crtime: modified,
        kind: kind(found.file_type()),
        perm: (found.mode() & 0o7777) as u16,
        nlink: found.nlink() as u32,
        uid: found.uid(),
        gid: found.gid(),
        rdev: found.rdev() as u32,
        blksize: found.blksize() as u32,
        flags: 0,
    }
}

impl Passthrough {
    pub fn new(root: &Path) -> Self {
        Self(Mutex::new(Tables {
            paths: [(INodeNo::ROOT, root.into())].into(),
            ..Tables::default()
        }))
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with<T>(&self, work: impl FnOnce(&mut Tables) -> io::Result<T>) -> Result<T, fuser::Errno> {
        Ok(work(&mut self.tables())?)
    }

    fn done(&self, reply: ReplyEmpty, work: impl FnOnce(&mut Tables) -> io::Result<()>) {
        match self.with(work) {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(error),
        }
    }

    fn entry(&self, reply: ReplyEntry, work: impl FnOnce(&mut Tables) -> io::Result<FileAttr>) {
        match self.with(work) {
            Ok(found) => reply.entry(NO_CACHE, &found, Generation(0)),
            Err(error) => reply.error(error),
        }
    }

    fn attr(&self, reply: ReplyAttr, work: impl FnOnce(&mut Tables) -> io::Result<FileAttr>) {
        match self.with(work) {
            Ok(found) => reply.attr(NO_CACHE, &found),
            Err(error) => reply.error(error),
        }
    }
}

impl Filesystem for Passthrough {
    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.entry(reply, |it| it.enter(it.child(parent, name)?));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.attr(reply, |it| it.stat(ino));
    }

    fn setattr(
        &self,
        _: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        _atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        self.attr(reply, |it| {
            let reopen = || match it.open_as(ino) {
                Some(file) => file.try_clone(),
                None => File::open(it.path(ino)?),
            };
            if uid.is_some() || gid.is_some() {
                lchown(it.path(ino)?, uid, gid)?;
            }
            if let Some(mode) = mode {
                reopen()?.set_permissions(Permissions::from_mode(mode))?;
            }
            match (size, handle) {
                (Some(size), Some(handle)) => it.file(handle)?.set_len(size)?,
                (Some(size), None) => {
                    (File::options().write(true).open(it.path(ino)?))?.set_len(size)?;
                }
                (None, _) => {}
            }
            if let Some(time) = mtime {
                let time = match time {
                    TimeOrNow::SpecificTime(time) => time,
                    TimeOrNow::Now => SystemTime::now(),
                };
                reopen()?.set_times(FileTimes::new().set_modified(time))?;
            }
            it.stat(ino)
        });
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        by: Owner,
        reply: ReplyEntry,
    ) {
        self.entry(reply, |it| {
            let path = it.child(parent, name)?;
            DirBuilder::new().mode(mode).create(&path)?;
            it.enter_new(path, by)
        });
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.done(reply, |it| fs::remove_file(it.child(parent, name)?));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.done(reply, |it| fs::remove_dir(it.child(parent, name)?));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        self.done(reply, |it| {
            let (from, to) = (it.child(parent, name)?, it.child(new_parent, new_name)?);
            it.rename(&from, &to, flags)
        });
    }

    fn create(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _kill_suid_gid: bool,
        by: Owner,
        reply: ReplyCreate,
    ) {
        let created = self.with(|it| {
            let path = it.child(parent, name)?;
            let file = open(&path, flags, mode)?;
            let made = it.enter_new(path, by)?;
            Ok((made, it.keep(made.ino, file)))
        });
        match created {
            Ok((made, handle)) => reply.created(NO_CACHE, &made, Generation(0), handle, DIRECT),
            Err(error) => reply.error(error),
        }
    }

    fn open(&self, _: &Request, ino: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let opened = self.with(|it| {
            let file = open(it.path(ino)?, flags.0, 0)?;
            Ok(it.keep(ino, file))
        });
        match opened {
            Ok(handle) => reply.opened(handle, DIRECT),
            Err(error) => reply.error(error),
        }
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut bytes = vec![0; size as usize];
        match self.with(|it| it.file(handle)?.read_at(&mut bytes, offset)) {
            Ok(length) => reply.data(&bytes[..length]),
            Err(error) => reply.error(error),
        }
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match self.with(|it| it.file(handle)?.write_all_at(bytes, offset)) {
            Ok(()) => reply.written(bytes.len() as u32),
            Err(error) => reply.error(error),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.done(reply, |it| it.file(handle)?.sync_all());
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.tables().files.remove(&handle);
        reply.ok();
    }

    fn opendir(&self, _: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.with(|it| it.list(ino)) {
            Ok(handle) => reply.opened(handle, FopenFlags::empty()),
            Err(error) => reply.error(error),
        }
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let tables = self.tables();
        let entries = tables.listings.get(&handle).into_iter().flatten();
        for (next, (ino, kind, name)) in (1..).zip(entries).skip(offset as usize) {
            if reply.add(*ino, next, *kind, name) {
                break;
            }
        }
        reply.ok();
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.tables().listings.remove(&handle);
        reply.ok();
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.with(|it| Ok(rustix::fs::statvfs(it.path(INodeNo::ROOT)?)?)) {
            Ok(it) => reply.statfs(
                it.f_blocks,
                it.f_bfree,
                it.f_bavail,
                it.f_files,
                it.f_ffree,
                it.f_bsize as u32,
                it.f_namemax as u32,
                it.f_frsize as u32,
            ),
            Err(error) => reply.error(error),
        }
    }
}
