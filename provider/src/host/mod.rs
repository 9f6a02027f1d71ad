//! This machine: its mounts, processes and block devices.

pub mod accounts;
pub mod boot;
mod devices;
pub mod erase;
pub mod extents;
pub mod freeze;
pub mod loops;
pub mod mounts;
pub mod permissions;
pub mod process;
pub mod quiesce;
pub mod tied;
pub mod tools;
pub mod transfer;

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tokio::time::timeout;

pub use self::mounts::{
    binds::cannot_mount,
    dirs as mount_dirs, held_path,
    inspect::{Driver, inspect, inspect_and_clear, space},
    mount_point,
    path::{mount_in, of_open},
    probe::{flush, serve_as_helper},
    seal,
    users::{Use, Users},
};
use crate::support;

/// How long a file system has to answer.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// Runs file work off the async threads. A hung file system costs a thread, and not the caller.
pub async fn blocking_for<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let span = tracing::Span::current();
    let ended = timeout(limit, support::blocking::start(move || span.in_scope(work))).await;
    let hung = |_| io::Error::other(format!("a file system does not answer (waited {limit:?})"));
    ended.map_err(hung)?
}

/// [`blocking_for`] the usual time, for work that can fail.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    blocking_for(TIMEOUT, work).await?
}

/// [`blocking_for`] the usual time, for work on one path.
async fn with_path<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> T + Send + 'static,
) -> io::Result<T> {
    let path = path.to_owned();
    blocking_for(TIMEOUT, move || work(&path)).await
}

/// Whether something that the kernel does not announce comes about in time. Blocks.
pub fn within(limit: Duration, mut has_happened: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !has_happened() {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

/// The entries of a directory in `/proc` or `/sys`, which may vanish or be closed to us.
fn children(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    (fs::read_dir(dir).into_iter().flatten().flatten()).map(|it| it.path())
}

/// A path from a table in `/proc`, where a space, for example, is written `\040`.
fn unescape(mut rest: &[u8]) -> PathBuf {
    let mut path = Vec::with_capacity(rest.len());
    loop {
        let (byte, tail) = match rest {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                tail @ ..,
            ] => (((a - b'0') << 6) | ((b - b'0') << 3) | (c - b'0'), tail),
            [byte, tail @ ..] => (*byte, tail),
            [] => return OsString::from_vec(path).into(),
        };
        path.push(byte);
        rest = tail;
    }
}
