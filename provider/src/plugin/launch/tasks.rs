//! The machine's processes, from `/proc`. Nothing here waits for a mount that hangs.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use rustix::{
    fd::OwnedFd,
    fs::{AtFlags, CWD, StatxFlags, statx},
    process::{Pid, PidfdFlags, pidfd_open},
};

/// A process that has not exited.
#[derive(Clone, Copy)]
pub(super) struct Task {
    pub pid: u32,
    pub parent: u32,
    pub group: u32,
    /// In ticks since the boot.
    pub started: u64,
}

impl Task {
    pub fn read(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        Self::parse(pid, &String::from_utf8_lossy(&stat))
    }

    fn parse(pid: u32, stat: &str) -> Option<Self> {
        // The fields of proc_pid_stat(5) from the third on. The second may hold anything.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).copied();
        // A zombie's other threads may still hold its files.
        let has_exited = matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1");
        (!has_exited).then_some(Self {
            pid,
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
        })
    }

    pub fn is_alive(&self) -> bool {
        Self::read(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// It never names another process.
    pub fn identity(&self) -> String {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        format!("{} {} {}", self.pid, self.started, boot.trim())
    }

    pub fn pidfd(&self) -> Option<OwnedFd> {
        let pidfd = pidfd_open(Pid::from_raw(self.pid.cast_signed())?, PidfdFlags::empty());
        pidfd.ok().filter(|_| self.is_alive())
    }

    pub fn descriptor(&self, fd: u8) -> PathBuf {
        format!("/proc/{}/fd/{fd}", self.pid).into()
    }

    /// Whether `file` is its descriptor `fd`.
    pub fn has(&self, fd: u8, file: &File) -> bool {
        let (flags, mask) = (AtFlags::STATX_DONT_SYNC, StatxFlags::INO);
        let places = [
            statx(CWD, self.descriptor(fd), flags, mask),
            statx(file, "", flags | AtFlags::EMPTY_PATH, mask),
        ];
        let [its, ours] =
            places.map(|it| it.map(|it| (it.stx_dev_major, it.stx_dev_minor, it.stx_ino)));
        its.is_ok() && its == ours
    }

    /// The socket that it was told to serve.
    pub fn endpoint(&self) -> Option<PathBuf> {
        let environment = fs::read(format!("/proc/{}/environ", self.pid)).ok()?;
        let mut variables = environment.split(|byte| *byte == 0);
        let path = variables.find_map(|it| it.strip_prefix(b"CSI_ENDPOINT=unix://"))?;
        Some(OsStr::from_bytes(path).into())
    }
}

/// All but this one.
pub(super) fn tasks() -> impl Iterator<Item = Task> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| *pid != std::process::id())
        .filter_map(Task::read)
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn no_name_passes_a_process_off_as_another(
            name in "(\\) Z 1 |[() 0-9\n]){0,9}",
            group: u32,
            started: u64,
        ) {
            let between = "0 ".repeat(16);
            let stat = format!("7 ({name}) S 1 {group} {between}{started} 0\n");
            let task = Task::parse(7, &stat).unwrap();
            assert_eq!((task.group, task.started), (group, started));
        }
    }
}
