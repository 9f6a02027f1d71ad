//! Watching a sidecar's system calls, and making them fail.

use std::{path::PathBuf, process::Command};

use super::{Need, Process, Sidecar, Signal, eventually, not_run, process::read};

const STRACE: Need = Need::new("strace", "strace");
/// Every thread, with the file behind each descriptor and whole pages of data.
const OPTIONS: &str =
    "-f -y -s 70000 -e trace=pwrite64,ftruncate,fsync,fdatasync,write,writev,sendto,sendmsg";

/// On `None` from either constructor, the test has been reported as not run.
pub struct Strace {
    process: Process,
    file: PathBuf,
}

impl Strace {
    /// Attaches to a running sidecar. `inject` is strace's own, such as `fsync:error=EIO`.
    #[track_caller]
    pub fn attach(sidecar: &mut Sidecar, inject: &str) -> Option<Self> {
        let (mut command, file) = command(sidecar)?;
        let pid = sidecar.process().pid().to_string();
        command.args(["-e", &format!("inject={inject}"), "-p", &pid]);
        let mut process = sidecar.world().spawn(&mut command);
        eventually("strace to attach", || {
            process.stderr().contains("attached") || process.status().is_some()
        });
        if process.status().is_some() {
            not_run(&format!("strace may not attach: {}", process.stderr()));
            return None;
        }
        Some(Self { process, file })
    }

    /// Starts a sidecar under strace. It runs until its world ends.
    #[track_caller]
    pub fn launch(sidecar: &Sidecar) -> Option<Self> {
        let (mut command, file) = command(sidecar)?;
        let serve = sidecar.serve_command();
        command.arg(serve.get_program()).args(serve.get_args());
        let process = sidecar.world().serve("traced", &mut command);
        Some(Self { process, file })
    }

    /// The calls so far. One that another thread interrupts takes two lines.
    pub fn lines(&self) -> Vec<String> {
        read(&self.file).lines().map(str::to_owned).collect()
    }

    /// Lets an attached sidecar go on undisturbed.
    #[track_caller]
    pub fn detach(mut self) -> Vec<String> {
        self.process.signal(Signal::TERM);
        eventually("strace to detach", || self.process.status().is_some());
        self.lines()
    }
}

#[track_caller]
fn command(sidecar: &Sidecar) -> Option<(Command, PathBuf)> {
    let file = sidecar.world().path(format!("{}.trace", fastrand::u64(..)));
    let mut command = sidecar.world().command(STRACE.meet()?);
    command.args(OPTIONS.split(' ')).arg("-o").arg(&file);
    Some((command, file))
}
