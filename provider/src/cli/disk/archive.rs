//! The caller's end of an export or an import: a file, a pipe or a directory, perhaps compressed.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind, IsTerminal, Read, Seek, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{FileTypeExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use flate2::{bufread::GzDecoder, write::GzEncoder};
use rustix::fs::{AtFlags, CWD, OFlags, linkat};
use tempfile::TempPath;

use crate::{
    cli::Failure,
    host::{
        of_open,
        transfer::{Root, Source},
    },
};

/// tar ends its archive properly even after an error, and an image has no end. No import takes
/// either with this behind it.
const SPOILER: &[u8] = b"diskward: this export failed, and is not whole\n";

/// More than a block, and no whole number of them.
const SPOILER_LINES: usize = 23;
const BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
enum Compression {
    Zstd,
    Gzip,
}

impl Compression {
    fn of(path: &Path) -> Result<Option<Self>, Failure> {
        let suffix = path.extension().unwrap_or_default().to_ascii_lowercase();
        match suffix.to_str().unwrap_or_default() {
            "zst" | "zstd" | "tzst" => Ok(Some(Self::Zstd)),
            "gz" | "tgz" => Ok(Some(Self::Gzip)),
            other @ ("xz" | "txz" | "bz2" | "tbz2" | "lz4" | "zip" | "7z") => {
                Err(Failure::usage(format!(
                    "diskward knows .zst and .gz, and not .{other}; give - for the file, and have a pipe do that part"
                )))
            }
            _ => Ok(None),
        }
    }

    fn compress(self, mut from: impl Read, to: &File) -> io::Result<()> {
        match self {
            Self::Zstd => {
                let mut encoder = zstd::Encoder::new(to, 0)?;
                encoder.include_checksum(true)?;
                io::copy(&mut from, &mut encoder)
                    .and_then(|_| encoder.finish())
                    .map(drop)
            }
            Self::Gzip => {
                let mut encoder = GzEncoder::new(to, Default::default());
                io::copy(&mut from, &mut encoder)
                    .and_then(|_| encoder.finish())
                    .map(drop)
            }
        }
    }

    /// One frame after another. bsdtar pads what it writes to a pipe with zeros.
    fn decompress(self, from: File, mut to: impl Write) -> io::Result<()> {
        let mut from = BufReader::with_capacity(BUFFER_BYTES, from);
        loop {
            match self {
                Self::Zstd => io::copy(
                    &mut zstd::Decoder::with_buffer(&mut from)?.single_frame(),
                    &mut to,
                )?,
                Self::Gzip => io::copy(&mut GzDecoder::new(&mut from), &mut to)?,
            };
            if from.fill_buf()?.first().is_none_or(|it| *it == 0) {
                return match from.bytes().find(|it| !matches!(it, Ok(0))) {
                    None => Ok(()),
                    Some(_) => Err(io::Error::other("something follows its end")),
                };
            }
        }
    }
}

fn own_copy(stream: impl AsFd + IsTerminal) -> io::Result<File> {
    match stream.is_terminal() {
        true => Err(io::Error::other(
            "it is a terminal; use a pipe, or name a file",
        )),
        false => Ok(stream.as_fd().try_clone_to_owned()?.into()),
    }
}

pub struct Output {
    file: File,
    compression: Option<Compression>,
    /// The name that a new file gets once it is whole, and any that it has until then.
    new: Option<(PathBuf, Option<TempPath>)>,
    pub is_stdout: bool,
}

impl Output {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let (compression, is_stdout) =
            (Compression::of(path)?, path == "-" || path == "/dev/stdout");
        let open = || match path.metadata() {
            _ if is_stdout => Ok((own_copy(io::stdout())?, None)),
            _ if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") => {
                Err(io::Error::other("it is a directory; name a file"))
            }
            Ok(it) if it.file_type().is_fifo() || it.file_type().is_char_device() => {
                Ok((File::options().write(true).open(path)?, None))
            }
            _ if path.symlink_metadata().is_ok() => {
                Err(io::Error::other("it exists; remove it, or name another"))
            }
            _ => unnamed_in(parent(path)).map(|(file, name)| (file, Some((path.to_owned(), name)))),
        };
        let (file, new) =
            open().map_err(|why| Failure::usage(format!("cannot write {path:?}: {why}")))?;
        Ok(Self {
            file,
            compression,
            new,
            is_stdout,
        })
    }

    /// `write` gets where to write, and whether that is a new file, in which it may leave holes.
    pub fn fill(&self, write: impl FnOnce(File, bool) -> io::Result<()>) -> io::Result<()> {
        let written = match self.compression {
            None => write(self.file.try_clone()?, self.new.is_some()),
            Some(compression) => {
                let (reader, writer) = io::pipe()?;
                thread::scope(|scope| {
                    let compressed = scope.spawn(move || compression.compress(reader, &self.file));
                    let written = write(OwnedFd::from(writer).into(), false);
                    compressed
                        .join()
                        .unwrap_or(Err(ErrorKind::Other.into()))
                        .and(written)
                })
            }
        };
        match (written, &self.new) {
            (Ok(()), Some(_)) => self.file.sync_all(),
            (Err(error), None) => {
                let _ = (&self.file).write_all(&SPOILER.repeat(SPOILER_LINES));
                Err(error)
            }
            (written, _) => written,
        }
    }

    /// Gives a new file its name.
    pub fn keep(self) -> io::Result<()> {
        let Some((path, temporary)) = self.new else {
            return Ok(());
        };
        let named = match temporary {
            Some(name) => name.persist_noclobber(&path).map_err(io::Error::from),
            None => linkat(
                CWD,
                of_open(&self.file),
                CWD,
                &path,
                AtFlags::SYMLINK_FOLLOW,
            )
            .map_err(io::Error::from),
        };
        named
            .and_then(|()| File::open(parent(&path))?.sync_all())
            .map_err(|why| io::Error::other(format!("cannot write {path:?}: {why}")))
    }
}

fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|it| *it != "")
        .unwrap_or(Path::new("."))
}

/// No kill leaves a file without a name behind. NFS, for one, has none such.
fn unnamed_in(dir: &Path) -> io::Result<(File, Option<TempPath>)> {
    let flags = OFlags::TMPFILE.bits().cast_signed();
    match File::options()
        .write(true)
        .mode(0o600)
        .custom_flags(flags)
        .open(dir)
    {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            let (file, name) = tempfile::Builder::new()
                .prefix(".diskward-partial-")
                .tempfile_in(dir)?
                .into_parts();
            Ok((file, Some(name)))
        }
        opened => Ok((opened?, None)),
    }
}

pub struct Input {
    source: Source,
    compression: Option<Compression>,
    /// The directory, without links.
    pub directory: Option<PathBuf>,
}

impl Input {
    pub fn open(path: &Path) -> Result<Self, Failure> {
        let is_dir = path != "-" && path.is_dir();
        let compression = if is_dir { None } else { Compression::of(path)? };
        let open = || match is_dir {
            true => Ok((
                Source::Directory(Root::directory(path)?),
                Some(fs::canonicalize(path)?),
            )),
            false if path == "-" => Ok((Source::Stream(own_copy(io::stdin())?), None)),
            false => Ok((Source::Stream(File::open(path)?), None)),
        };
        let (source, directory) = open()
            .map_err(|why: io::Error| Failure::usage(format!("cannot read {path:?}: {why}")))?;
        Ok(Self {
            source,
            compression,
            directory,
        })
    }

    /// Whether nothing shows that it has come to its end, rather than broken off.
    pub fn is_bare_pipe(&self) -> bool {
        self.compression.is_none() && self.gauge().is_none()
    }

    /// For a plain file: its size, and a way to ask how much of it has been read.
    pub fn gauge(&self) -> Option<(u64, impl Fn() -> Option<u64> + use<>)> {
        let Source::Stream(file) = &self.source else {
            return None;
        };
        let (size, file) = (
            file.metadata().ok().filter(|it| it.is_file())?.len(),
            file.try_clone().ok()?,
        );
        Some((size, move || (&file).stream_position().ok()))
    }

    pub fn drain(self, read: impl FnOnce(Source) -> io::Result<()>) -> io::Result<()> {
        let (file, compression) = match (self.source, self.compression) {
            (Source::Stream(file), Some(compression)) => (file, compression),
            (source, _) => return read(source),
        };
        let ((reader, writer), (tell, told)) = (io::pipe()?, mpsc::channel());
        // It says how it ended before it closes the pipe. It is not waited for, since its input may stall.
        thread::spawn(move || tell.send(compression.decompress(file, &writer)));
        let outcome = read(Source::Stream(OwnedFd::from(reader).into()));
        match told.try_recv() {
            Ok(Err(why)) if why.kind() != ErrorKind::BrokenPipe => Err(io::Error::other(format!(
                "the file is truncated, damaged, or not compressed as its name says: {why}"
            ))),
            _ => outcome,
        }
    }
}
