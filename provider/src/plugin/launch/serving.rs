//! Which processes a live mount depends on. The kernel is asked, and never the mount.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::ffi::OsStrExt,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{PidfdGetfdFlags, pidfd_getfd},
};

use super::tasks::{Task, tasks};

/// Whether ending a process group could kill a mount.
pub(super) fn serves(group: u32) -> bool {
    !needed(|task| task.group == group).is_empty()
}

/// Of the chosen processes and their descendants: those that serve a mount, with their own
/// ancestors, which may pass a signal on, and descendants, which may do their work.
pub(super) fn needed(is_chosen: impl Fn(&Task) -> bool) -> HashSet<u32> {
    let all: HashMap<_, _> = tasks().map(|task| (task.pid, task)).collect();
    // Bounded, since the table was not read at one instant.
    let lineage = |pid: u32| {
        std::iter::successors(all.get(&pid), |task| all.get(&task.parent)).take(all.len())
    };
    let under = |roots: &HashSet<u32>| -> HashSet<u32> {
        let is_under = |pid: &u32| lineage(*pid).any(|task| roots.contains(&task.pid));
        all.keys().copied().filter(is_under).collect()
    };
    let family = under(
        &all.values()
            .filter(|it| is_chosen(it))
            .map(|it| it.pid)
            .collect(),
    );
    let nbd = nbd_servers();
    let is_server = |pid: &u32| nbd.contains(pid) || all.get(pid).is_some_and(holds_a_channel);
    let servers: HashSet<_> = family.iter().copied().filter(is_server).collect();
    let above = (servers.iter().flat_map(|pid| lineage(*pid))).map(|task| task.pid);
    let above = above.filter(|pid| family.contains(pid));
    under(&servers).into_iter().chain(above).collect()
}

/// Whether it has a device open through which the kernel sends it I/O.
fn holds_a_channel(task: &Task) -> bool {
    let entries = fs::read_dir(format!("/proc/{}/fd", task.pid));
    entries.into_iter().flatten().flatten().any(|entry| {
        let target = fs::read_link(entry.path()).unwrap_or_default();
        match target.as_os_str().as_bytes() {
            b"/dev/fuse" => {
                let fd = entry.file_name().to_str().and_then(|it| it.parse().ok());
                // Where we may not look, it is safer to take it for live.
                fd.and_then(|fd| is_connected(task, fd)).unwrap_or(true)
            }
            other => other.starts_with(b"/dev/ublkc"),
        }
    })
}

/// A FUSE device polls as an error unless it is mounted, in whatever namespace, or still in use.
fn is_connected(task: &Task, fd: i32) -> Option<bool> {
    let device = pidfd_getfd(task.pidfd()?, fd, PidfdGetfdFlags::empty()).ok()?;
    let mut asked = [PollFd::new(&device, PollFlags::OUT)];
    poll(&mut asked, Some(&Timespec::default())).ok()?;
    Some(!asked[0].revents().contains(PollFlags::ERR))
}

/// The processes that connected the nbd devices which are in use.
fn nbd_servers() -> HashSet<u32> {
    let devices = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    devices
        .filter(|device| device.file_name().as_bytes().starts_with(b"nbd"))
        .filter_map(|device| {
            let thread = fs::read_to_string(device.path().join("pid")).ok()?;
            let status = fs::read_to_string(format!("/proc/{}/status", thread.trim())).ok()?;
            let process = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?;
            process.trim().parse().ok()
        })
        .collect()
}
