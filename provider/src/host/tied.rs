//! Starting programs that end when we do, even by `kill -9`.

use std::{
    env,
    ffi::OsStr,
    io::{self, Write},
    os::unix::process::{CommandExt, parent_id},
    process::{Command, ExitCode},
};

use rustix::process::{Signal, set_parent_process_death_signal};

const ARGUMENT: &str = "--tied-to";

/// This program as one of its own helpers, even when an upgrade has replaced its file.
pub fn helper(argument: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("diskward").arg(argument);
    command
}

/// It is killed when the thread that starts it ends.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = helper(ARGUMENT);
    command.arg(std::process::id().to_string()).arg(program);
    command
}

/// Becomes the program, if this process was started by [`command`]. Only the child can ask for
/// the signal, and Rust has no safe way to do that between a fork and an exec.
pub fn serve() -> Option<ExitCode> {
    let mut words = env::args_os().skip(1);
    words.next().filter(|it| it == ARGUMENT)?;
    let (parent, program) = (words.next()?, words.next()?);
    let error = match set_parent_process_death_signal(Some(Signal::KILL)) {
        Ok(()) if parent != *parent_id().to_string() => io::Error::other("its parent has ended"),
        Ok(()) => Command::new(&program).args(words).exec(),
        Err(error) => error.into(),
    };
    let _ = writeln!(io::stderr(), "cannot run {}: {error}", program.display());
    Some(ExitCode::from(127))
}
