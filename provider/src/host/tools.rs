//! Running the system's storage programs. Every call blocks.
//!
//! A program that is cut short may damage a file system, so each runs to its end even if we are
//! killed: it has its own process group, and writes to a file instead of a pipe.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, ErrorKind, Read, Seek},
    os::unix::process::CommandExt,
    process::{Command, ExitStatus},
};

use rustix::fs::{MemfdFlags, memfd_create};

/// How much of the end of a program's output goes into an error.
const QUOTED_WORDS: usize = 60;

/// A program, and the package that has it.
#[derive(Clone, Copy)]
pub struct Tool(pub &'static str, pub &'static str);

pub struct Finished {
    pub status: ExitStatus,
    /// The end of it, on one line.
    pub output: String,
}

/// Where a program writes, however much and for however long it does.
pub struct Output(File);

impl Output {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("output", MemfdFlags::CLOEXEC)?.into()))
    }

    pub fn stream(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    /// The end of it, on one line.
    pub fn end(mut self) -> io::Result<String> {
        let mut text = Vec::new();
        self.0.rewind()?;
        self.0.read_to_end(&mut text)?;
        let text = String::from_utf8_lossy(&text);
        let words = Vec::from_iter(text.split_whitespace());
        Ok(words[words.len().saturating_sub(QUOTED_WORDS)..].join(" "))
    }
}

impl Tool {
    /// It inherits `lock`, so that whatever we have locked stays so until it has ended.
    pub fn run(self, args: &[&dyn AsRef<OsStr>], lock: &File) -> io::Result<Finished> {
        let Self(program, package) = self;
        let output = Output::new()?;
        let status = Command::new(program)
            .args(args.iter().map(|it| it.as_ref()))
            .env("LC_ALL", "C")
            .stdin(lock.try_clone()?)
            .stdout(output.stream()?)
            .stderr(output.stream()?)
            .process_group(0)
            .status()
            .map_err(|error| match error.kind() {
                ErrorKind::NotFound => io::Error::new(
                    ErrorKind::Unsupported,
                    format!("{program} is not on the PATH; install the package {package}"),
                ),
                _ => io::Error::other(format!("cannot run {program}: {error}")),
            })?;
        let output = output.end()?;
        Ok(Finished { status, output })
    }

    /// As [`Self::run`], and fails unless the program succeeds. Returns its output.
    pub fn succeed(self, args: &[&dyn AsRef<OsStr>], lock: &File) -> io::Result<String> {
        let Finished { status, output } = self.run(args, lock)?;
        match status.success() {
            true => Ok(output),
            false => Err(io::Error::other(format!(
                "{} failed ({status}): {output}",
                self.0
            ))),
        }
    }
}
