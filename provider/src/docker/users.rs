//! Whether any container has a volume, by the kernel's word rather than the engine's.
//!
//! A container gets a volume as a bind mount, which shows in its processes' mount tables
//! with the same device and root as the published path. Nothing here touches a volume.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::io::Errno;
use tokio::{net::UnixStream, task::spawn_blocking};

use crate::{
    model::{Mark, Publication},
    mount_table::{self, Entry},
};

/// The kernel's fixed name for the namespace that has every process in it.
const FIRST_PID_NAMESPACE: &str = "pid:[4026531836]";

#[derive(Debug, PartialEq, Eq)]
pub enum Use {
    /// There is no path yet for a container to have been given.
    Unpublished,
    Unused,
    /// One process that has it.
    By(u32),
    Unknown(String),
}

/// Whether our `/proc` shows the engines' containers. It does if it shows the engines.
#[derive(Default)]
pub struct Sight {
    seen_an_engine: AtomicBool,
    missed_an_engine: AtomicBool,
}

impl Sight {
    pub fn note(&self, engine: &UnixStream) {
        // A process outside our namespace has the id zero.
        let flag = match engine.peer_cred().ok().and_then(|peer| peer.pid()) {
            Some(1..) => &self.seen_an_engine,
            Some(_) | None => &self.missed_an_engine,
        };
        flag.store(true, Ordering::Relaxed);
    }

    pub async fn look(&self) -> Users {
        let sees_engines = self.seen_an_engine.load(Ordering::Relaxed)
            && !self.missed_an_engine.load(Ordering::Relaxed);
        let read = spawn_blocking(move || Tables::read(sees_engines)).await;
        let read = read.unwrap_or_else(|error| Err(error.into()));
        Users(read.map_err(|error| format!("cannot see every process: {error}")))
    }
}

/// Every mount on the machine, or why they are not known.
pub struct Users(Result<Tables, String>);

impl Users {
    pub fn of(&self, publication: &Publication) -> Use {
        // Some drivers make a file system for each target, so every one is looked at.
        let up = (publication.targets.iter()).filter(|(_, target)| target.mark == Mark::Up);
        let uses = up.map(|(slot, _)| match &self.0 {
            Ok(tables) => tables.user(&publication.target_path(*slot)),
            Err(why) => Use::Unknown(why.clone()),
        });
        uses.reduce(|first, next| if first == Use::Unused { next } else { first })
            .unwrap_or(Use::Unpublished)
    }
}

struct Tables {
    ours: Vec<Entry>,
    /// Each with one process that has it.
    all: HashMap<Entry, u32>,
}

impl Tables {
    fn read(sees_engines: bool) -> io::Result<Self> {
        if !sees_engines && fs::read_link("/proc/self/ns/pid")? != Path::new(FIRST_PID_NAMESPACE) {
            return Err(io::Error::other("diskward has a PID namespace of its own"));
        }
        // This fails where `/proc` hides the processes of others.
        fs::File::open("/proc/1/mountinfo")?;
        let (mut all, mut views) = (HashMap::new(), HashSet::new());
        for process in fs::read_dir("/proc")? {
            let dir = process?.path();
            let Some(pid) = dir.file_name().and_then(|it| it.to_str()?.parse().ok()) else {
                continue;
            };
            // `docker cp` mounts a volume in the namespace of a single thread.
            for thread in threads_of(&dir)? {
                // Threads with the same namespace and root have the same table.
                let link = |name| fs::read_link(thread.join(name)).ok();
                let view = link("ns/mnt").zip(link("root"));
                if view.as_ref().is_some_and(|view| views.contains(view)) {
                    continue;
                }
                if let Some(table) = unless_ended(fs::read(thread.join("mountinfo")))? {
                    all.extend(mount_table::parse(&table).map(|entry| (entry, pid)));
                    views.extend(view);
                }
            }
        }
        let ours = mount_table::parse(&fs::read(mount_table::OURS)?).collect();
        Ok(Self { ours, all })
    }

    fn user(&self, target: &Path) -> Use {
        // The disk's directory has a unique name, by which its staging and target paths
        // are known through a link, or in a container that is shown the host's root.
        let disk_dir = |path: &Path| path.parent()?.file_name().map(PathBuf::from);
        let is_ours = |entry: &Entry| disk_dir(&entry.point) == disk_dir(target);
        let is_target =
            |entry: &&Entry| is_ours(entry) && entry.point.file_name() == target.file_name();
        let Some(volume) = self.ours.iter().rfind(is_target) else {
            return Use::Unknown(format!("{} is not a mount point", target.display()));
        };
        let user = self.all.iter().find(|(entry, _)| {
            entry.device == volume.device && entry.root.starts_with(&volume.root) && !is_ours(entry)
        });
        user.map_or(Use::Unused, |(_, pid)| Use::By(*pid))
    }
}

fn threads_of(process: &Path) -> io::Result<Vec<PathBuf>> {
    let list = || {
        fs::read_dir(process.join("task"))?
            .map(|thread| Ok(thread?.path()))
            .collect()
    };
    Ok(unless_ended(list())?.unwrap_or_default())
}

/// `None` if the process or thread that was read has ended.
fn unless_ended<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    let has_ended = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput)
            || Errno::from_io_error(error) == Some(Errno::SRCH)
    };
    match read {
        Err(error) if has_ended(&error) => Ok(None),
        read => read.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "1 0 8:1 / / rw\n\
                        2 1 8:1 /pool/v1 /real/mounts/id/staging rw\n\
                        3 1 8:1 /pool/v1 /real/mounts/id/target rw\n";

    fn user(target: &str, container: &str) -> Use {
        let entries = |table: &str| mount_table::parse(table.as_bytes()).collect::<Vec<_>>();
        let of = |table, pid| entries(table).into_iter().map(move |entry| (entry, pid));
        let tables = Tables {
            ours: entries(HOST),
            all: of(HOST, 1).chain(of(container, 7)).collect(),
        };
        tables.user(Path::new(target))
    }

    #[test]
    fn only_a_mount_of_the_volume_or_a_part_of_it_is_a_use() {
        for (container, expected) in [
            ("9 8 8:1 /pool/v1 /data rw", Use::By(7)),
            ("9 8 8:1 /pool/v1/sub /data rw", Use::By(7)),
            ("9 8 8:1 /pool/v10 /data rw", Use::Unused),
            ("9 8 8:2 /pool/v1 /data rw", Use::Unused),
            (
                "9 8 8:1 /pool/v1 /host/real/mounts/id/target rw",
                Use::Unused,
            ),
        ] {
            assert_eq!(user("/link/id/target", container), expected, "{container}");
        }
        assert!(matches!(user("/link/other/target", ""), Use::Unknown(_)));
    }
}
