//! The machine's processes. Nothing here waits for a mount that hangs.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use procfs::{FromRead, process::Stat};
use rustix::{
    fd::OwnedFd,
    fs::{AtFlags, CWD, StatxFlags, statx},
    process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open},
};
use tokio::net::UnixStream;

use crate::model::ProcessId;

/// How long each signal is given to work.
pub const GRACE: Duration = Duration::from_secs(3);
pub const POLL: Duration = Duration::from_millis(10);
/// The kernel's fixed name for the namespace that has every process in it.
const ROOT_PID_NAMESPACE: &str = "pid:[4026531836]";

/// A process that has not exited.
#[derive(Clone, Copy)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    pub group: u32,
    /// In ticks since the boot.
    pub started: u64,
}

impl Process {
    pub fn read(pid: u32) -> Option<Self> {
        let stat = Stat::from_file(dir(pid).join("stat")).ok()?;
        (!is_dead(&stat)).then_some(Self {
            pid,
            parent: stat.ppid.try_into().ok()?,
            group: stat.pgrp.try_into().ok()?,
            started: stat.starttime,
        })
    }

    pub fn is_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.started == self.started)
    }

    pub fn id(&self) -> ProcessId {
        ProcessId {
            pid: self.pid,
            started: self.started,
        }
    }

    pub fn pidfd(&self) -> Option<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(self.pid.cast_signed())?, PidfdFlags::empty());
        pidfd.ok().filter(|_| self.is_alive())
    }

    pub fn descriptor(&self, fd: u8) -> PathBuf {
        dir(self.pid).join(format!("fd/{fd}"))
    }

    /// Whether `file` is its descriptor `fd`.
    pub fn has(&self, fd: u8, file: &File) -> bool {
        leads_to(&self.descriptor(fd), file)
    }

    /// Whether `root` is its root directory, as in a container.
    pub fn has_root(&self, root: &File) -> bool {
        leads_to(&dir(self.pid).join("root"), root)
    }

    pub fn env_var(&self, name: &str) -> Option<OsString> {
        let process = procfs::process::Process::new(self.pid.cast_signed()).ok()?;
        process.environ().ok()?.remove(OsStr::new(name))
    }
}

/// If `/proc` cannot say, it has not.
pub fn has_exited(process: ProcessId) -> bool {
    match Stat::from_file(dir(process.pid).join("stat")) {
        Ok(stat) => stat.starttime != process.started || is_dead(&stat),
        Err(error) => matches!(error, procfs::ProcError::NotFound(_)),
    }
}

/// A zombie's other threads may still hold its files.
fn is_dead(stat: &Stat) -> bool {
    matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1
}

fn leads_to(link: &Path, file: &File) -> bool {
    let (flags, mask) = (AtFlags::STATX_DONT_SYNC, StatxFlags::INO);
    let [its, ours] = [
        statx(CWD, link, flags, mask),
        statx(file, "", flags | AtFlags::EMPTY_PATH, mask),
    ]
    .map(|it| it.map(|it| (it.stx_dev_major, it.stx_dev_minor, it.stx_ino)));
    its.is_ok() && its == ours
}

pub(super) fn dir(pid: u32) -> PathBuf {
    format!("/proc/{pid}").into()
}

pub(super) fn name(pid: u32) -> String {
    Stat::from_file(dir(pid).join("stat")).map_or_else(|_| String::new(), |it| it.comm)
}

pub(super) fn pids() -> io::Result<impl Iterator<Item = u32>> {
    let all = procfs::process::all_processes().map_err(io::Error::other)?;
    Ok(all.flatten().map(|it| it.pid.cast_unsigned()))
}

/// All but this one.
pub fn others() -> impl Iterator<Item = Process> {
    let pids = pids().into_iter().flatten();
    (pids.filter(|pid| *pid != std::process::id())).filter_map(Process::read)
}

/// The process at the other end, unless it is outside our PID namespace.
pub fn peer_pid(stream: &UnixStream) -> Option<u32> {
    let pid = stream.peer_cred().ok()?.pid()?;
    pid.try_into().ok().filter(|pid| *pid != 0)
}

/// Fails if `/proc` may hide a process that matters. `are_in_namespace` says that all of those
/// are known to be in our PID namespace.
pub fn check_visible(are_in_namespace: bool) -> io::Result<()> {
    if !are_in_namespace && fs::read_link("/proc/self/ns/pid")? != Path::new(ROOT_PID_NAMESPACE) {
        return Err(io::Error::other("diskward has a PID namespace of its own"));
    }
    // This fails under `hidepid`.
    File::open("/proc/1/mountinfo").map(drop)
}

/// SIGTERM, and SIGKILL for those that it does not end.
pub fn terminate(is_chosen: impl Fn(&Process) -> bool) -> io::Result<()> {
    let mut survivors = Vec::new();
    for signal in [Signal::TERM, Signal::KILL] {
        let deadline = Instant::now() + GRACE;
        let mut signalled = HashSet::new();
        while Instant::now() < deadline {
            survivors = others().filter(&is_chosen).map(|it| it.pid).collect();
            if survivors.is_empty() {
                return Ok(());
            }
            for &pid in survivors.iter().filter(|pid| signalled.insert(**pid)) {
                // A failure shows as a survivor.
                let _ = Pid::from_raw(pid.cast_signed()).map(|pid| kill_process(pid, signal));
            }
            sleep(POLL);
        }
    }
    Err(io::Error::other(format!(
        "the processes {survivors:?} survived SIGKILL; look for a hung device or mount"
    )))
}

#[cfg(test)]
mod tests {
    use std::ffi::CString;

    use super::*;

    proptest::proptest! {
        #[test]
        fn no_name_hides_a_process_or_passes_it_off_as_another(
            name in proptest::string::bytes_regex("(?-u)(\\) Z 1 |[() 0-9\n\\xff]){0,9}").unwrap(),
        ) {
            let us = Process::read(std::process::id()).unwrap();
            let thread = fs::read_link("/proc/thread-self").unwrap();
            let id = thread.file_name().unwrap().to_str().unwrap().parse().unwrap();
            fs::write("/proc/thread-self/comm", CString::new(name).unwrap().as_bytes_with_nul()).unwrap();
            let named = Process::read(id).unwrap();
            assert_eq!((named.parent, named.group), (us.parent, us.group));
        }
    }
}
