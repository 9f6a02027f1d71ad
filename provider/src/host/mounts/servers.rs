//! Which processes a live mount depends on. The kernel is asked, and never the mount.

use std::{
    collections::{HashMap, HashSet},
    io,
};

use procfs::process::FDTarget;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{PidfdGetfdFlags, pidfd_getfd},
};

use crate::host::{
    devices::nbd_servers,
    process::{self, Process},
};

/// Whether ending a process group could kill a mount.
pub fn serves(group: u32) -> bool {
    !needed(|it| it.group == group).is_empty()
}

/// Ends the chosen processes that no live mount depends on, and says whether any was spared.
pub fn terminate_idle(is_chosen: impl Fn(&Process) -> bool) -> io::Result<bool> {
    let needed = needed(&is_chosen);
    process::terminate(|it| is_chosen(it) && !needed.contains(&it.pid))?;
    Ok(!needed.is_empty())
}

/// Of the chosen processes and their descendants: those that serve a mount, with their own
/// ancestors, which may pass a signal on, and descendants, which may do their work.
fn needed(is_chosen: impl Fn(&Process) -> bool) -> HashSet<u32> {
    let all: HashMap<_, _> = process::others().map(|it| (it.pid, it)).collect();
    // Bounded, since the table was not read at one instant.
    let lineage =
        |pid: u32| std::iter::successors(all.get(&pid), |it| all.get(&it.parent)).take(all.len());
    let under = |roots: &HashSet<u32>| -> HashSet<u32> {
        let is_under = |pid: &u32| lineage(*pid).any(|it| roots.contains(&it.pid));
        all.keys().copied().filter(is_under).collect()
    };
    let chosen = all.values().filter(|it| is_chosen(it));
    let family = under(&chosen.map(|it| it.pid).collect());
    let nbd = nbd_servers();
    let is_server = |pid: &u32| nbd.contains(pid) || all.get(pid).is_some_and(serves_io);
    let servers: HashSet<_> = family.iter().copied().filter(is_server).collect();
    let above = (servers.iter().flat_map(|pid| lineage(*pid))).map(|it| it.pid);
    let above = above.filter(|pid| family.contains(pid));
    under(&servers).into_iter().chain(above).collect()
}

/// Whether it has a device open through which the kernel sends it I/O.
fn serves_io(process: &Process) -> bool {
    let files = procfs::process::Process::new(process.pid.cast_signed()).and_then(|it| it.fd());
    files.into_iter().flatten().flatten().any(|file| {
        let FDTarget::Path(path) = file.target else {
            return false;
        };
        match path.to_str().unwrap_or_default() {
            // If we may not look, it is safer to take it for live.
            "/dev/fuse" => is_connected(process, file.fd).unwrap_or(true),
            other => other.starts_with("/dev/ublkc"),
        }
    })
}

/// A FUSE device polls as an error unless it is mounted, in whatever namespace, or still in use.
fn is_connected(process: &Process, fd: i32) -> Option<bool> {
    let device = pidfd_getfd(process.pidfd()?, fd, PidfdGetfdFlags::empty()).ok()?;
    let mut asked = [PollFd::new(&device, PollFlags::OUT)];
    poll(&mut asked, Some(&Timespec::default())).ok()?;
    Some(!asked[0].revents().contains(PollFlags::ERR))
}
