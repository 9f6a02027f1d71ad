//! Freezing a file system so that no `kill -9` leaves it frozen. Every call blocks.
//!
//! The kernel does not thaw when the process that froze has gone. So a small process outside our
//! group does both, and thaws when its input closes, as it does however we end. If that process is
//! the one killed, we thaw.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind},
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::{Child, Command, Stdio},
};

use super::tools::Tool;

const FSFREEZE: Tool = Tool("fsfreeze", "util-linux");
const FROZEN: &str = "frozen";
/// The lock arrives as standard error, and is kept as descriptor 3. An `fsfreeze` that is killed
/// may have frozen all the same.
const GUARD: &str = "trap '' HUP INT TERM PIPE; exec 3>&2 2>&1
fsfreeze --freeze .
case $? in
    0) echo frozen; read -r _ ;;
    1 | 126 | 127) exit 3 ;;
esac
exec fsfreeze --unfreeze .";
/// How the guard ends if it has frozen nothing.
const REFUSED: i32 = 3;

/// Thaws when it is dropped.
pub struct Frozen<'a> {
    guard: Child,
    dir: &'a File,
    lock: &'a File,
}

/// `dir` is any directory in the file system. `lock` stays locked until it has been thawed.
pub fn freeze<'a>(dir: &'a File, lock: &'a File) -> io::Result<Frozen<'a>> {
    let guard = Command::new("/bin/sh")
        .args(["-c", GUARD])
        .current_dir(super::of_open(dir))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(lock.try_clone()?)
        .process_group(0)
        .spawn()?;
    let mut frozen = Frozen { guard, dir, lock };
    let output = frozen.guard.stdout.as_mut().ok_or(ErrorKind::BrokenPipe)?;
    let mut line = String::new();
    BufReader::new(output).read_line(&mut line)?;
    match line.trim() {
        FROZEN => Ok(frozen),
        why => Err(io::Error::other(why)),
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        // Waiting closes its input.
        let code = self.guard.wait().ok().and_then(|it| it.code());
        if !matches!(code, Some(0 | REFUSED)) {
            thaw(self.dir, self.lock);
        }
    }
}

/// It does nothing to a file system that is not frozen.
pub fn thaw(dir: &File, lock: &File) {
    let path = format!("/proc/{}/fd/{}/.", std::process::id(), dir.as_raw_fd());
    if let Err(error) = FSFREEZE.run(&[&"--unfreeze", &path], lock) {
        tracing::error!("cannot thaw a file system: {error}");
    }
}
