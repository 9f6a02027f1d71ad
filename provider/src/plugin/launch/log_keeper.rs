//! The process that reads a plugin's output while no sidecar does, so that the plugin neither
//! dies of SIGPIPE nor blocks.
//!
//! Its standard input is the plugin's pipe, and its standard output the spool, a file. Whoever
//! has the spool's lock reads the pipe. A sidecar keeps the lock for as long as it runs, so the
//! keeper then sleeps and nothing unredacted reaches the disk. A keeper may be an earlier
//! release's, so none of this can change.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::AsFd,
        unix::fs::{FileExt, OpenOptionsExt},
    },
    path::Path,
    process::Stdio,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::OFlags,
    io::retry_on_intr,
};

use super::pid_file::Files;
use crate::{
    config::Executable,
    host::process::{self, Process},
};

/// The name under which this program is a keeper.
pub const KEEPER: &str = "diskward-log-keeper";
/// What a pipe holds, so that a read does not end inside a write.
pub(super) const CHUNK_BYTES: usize = 64 << 10;
pub(super) const MAX_SPOOL_BYTES: u64 = 4 << 20;
const GAP: &[u8] = b"[diskward had no room for the output before this]\n";

pub(super) fn open_spool(files: &Files) -> io::Result<File> {
    files.make_directory()?;
    let mut options = File::options();
    options.read(true).append(true).create(true).mode(0o600);
    options.open(files.spool())
}

/// A reader that does not block, whatever the pipe's other users do.
pub(super) fn reader_of(pipe: &Path) -> io::Result<File> {
    let flags = OFlags::NONBLOCK.bits().cast_signed();
    File::options().read(true).custom_flags(flags).open(pipe)
}

/// For reading too, so that a write waits instead of raising SIGPIPE if the keeper is killed.
pub(super) fn both_ends(pipe: &Path) -> io::Result<File> {
    File::options().read(true).write(true).open(pipe)
}

pub(super) fn find(spool: &File) -> Option<Process> {
    process::others().find(|it| it.has(1, spool))
}

/// The pipe that is in use already: the keeper's, or else that of a plugin which has none.
pub(super) fn existing_pipe(spool: Option<&File>, plugin: Option<Process>) -> Option<File> {
    let open = |owner: Process, fd| {
        let path = owner.descriptor(fd);
        let is_pipe = fs::read_link(&path).ok()?.to_str()?.starts_with("pipe:");
        is_pipe.then(|| both_ends(&path).ok())?
    };
    spool
        .and_then(find)
        .and_then(|keeper| open(keeper, 0))
        .or_else(|| {
            let plugin = plugin?;
            // A wrapper may have piped the output into a program of its own.
            let is_unread = |pipe: &File| {
                !process::others().any(|it| it.group == plugin.group && it.has(0, pipe))
            };
            [2, 1]
                .into_iter()
                .filter_map(|fd| open(plugin, fd))
                .find(is_unread)
        })
}

/// Gives a running plugin a keeper if it has none, as when an earlier release started it.
pub(super) fn attach(files: &Files, plugin: Process) {
    if let Some(pipe) = existing_pipe(None, Some(plugin)) {
        ensure(files, &pipe);
    }
}

/// Starts a keeper unless there is one.
pub(super) fn ensure(files: &Files, pipe: &File) {
    let start = || {
        // Opened anew, since a lock belongs to an open file.
        let spool = open_spool(files)?;
        // A unit test's program cannot be a keeper.
        if cfg!(test) || find(&spool).is_some() {
            return Ok(());
        }
        tokio::process::Command::new(Executable::THIS_PROGRAM)
            .arg0(KEEPER)
            .current_dir("/")
            .stdin(reader_of(&crate::host::of_open(pipe))?)
            .stdout(spool)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(drop)
    };
    if let Err::<_, io::Error>(error) = start() {
        tracing::warn!(%error, "cannot keep the plugin's output, so it may stall while diskward is stopped");
    }
}

/// The keeper's life, which ends when nothing can write to the pipe any more.
pub fn keep_output() -> io::Result<()> {
    let mut pipe = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut spool = Spool::new(io::stdout().as_fd().try_clone_to_owned()?.into());
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        spool.file.lock()?;
        match pipe.read(&mut chunk) {
            // With the lock, so that a sidecar which gets it finds no keeper that is leaving.
            Ok(0) => return Ok(()),
            Ok(length) => spool.add(&chunk[..length]),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        spool.file.unlock()?;
        retry_on_intr(|| poll(&mut [PollFd::new(&pipe, PollFlags::IN)], None))?;
    }
}

/// Keeps the newest output. It drops only whole lines, since half a secret would not be redacted.
struct Spool {
    file: File,
    /// The start of the present line was lost.
    is_mid_line: bool,
}

impl Spool {
    fn new(file: File) -> Self {
        let is_mid_line = false;
        Self { file, is_mid_line }
    }

    fn add(&mut self, bytes: &[u8]) {
        // On a full disk, the plugin must still be able to write.
        if self.try_add(bytes).is_err() {
            let _ = self.file.set_len(0).and_then(|()| self.file.write_all(GAP));
            self.is_mid_line = !bytes.ends_with(b"\n");
        }
    }

    fn try_add(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = self.file.metadata()?.len();
        if length + bytes.len() as u64 > MAX_SPOOL_BYTES {
            let mut newest = vec![0; (MAX_SPOOL_BYTES / 2) as usize];
            let from = length.saturating_sub(MAX_SPOOL_BYTES / 2);
            self.file.read_exact_at(&mut newest, from)?;
            self.file.set_len(0)?;
            self.file.write_all(GAP)?;
            self.is_mid_line = true;
            self.append(&newest)?;
        }
        self.append(bytes)
    }

    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        if self.is_mid_line {
            let Some(end) = bytes.iter().position(|byte| *byte == b'\n') else {
                return Ok(());
            };
            (bytes, self.is_mid_line) = (&bytes[end + 1..], false);
        }
        self.file.write_all(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spool_is_bounded_and_keeps_the_newest_whole_lines() {
        let dir = tempfile::tempdir().unwrap();
        let files = Files::of(dir.path(), &"p".parse().unwrap());
        let mut spool = Spool::new(open_spool(&files).unwrap());
        let output: String = (0..100_000).map(|nth| format!("<{nth:097}>\n")).collect();
        for chunk in output.as_bytes().chunks(CHUNK_BYTES) {
            spool.add(chunk);
            assert!(spool.file.metadata().unwrap().len() <= MAX_SPOOL_BYTES);
        }
        let kept = fs::read(files.spool()).unwrap();
        let kept = kept.strip_prefix(GAP).unwrap();
        assert!(kept.starts_with(b"<") && kept.len() > 1 << 20);
        assert!(output.as_bytes().ends_with(kept));
    }
}
