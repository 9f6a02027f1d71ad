//! Something on the node that uses a disk, and has not let go when its holder unpublishes.

use std::{fs::File, path::Path, time::SystemTime};

use super::strikes::Reach;
use crate::harness::{Process, World, eventually_some};

/// The directory in the world at which each namespace has its bind mount.
pub const INSIDE: &str = "inside";

/// It lets go when dropped.
pub enum Occupant {
    OpenFile { _file: File },
    Namespace { _process: Process },
}

/// A time throughout which a volume had an occupant.
pub struct Stay {
    pub volume: String,
    pub reaches: [Reach; 3],
    /// When the publish that gave the path was asked for.
    pub asked: SystemTime,
    pub from: SystemTime,
    pub until: SystemTime,
}

impl Occupant {
    pub fn open(file: &Path) -> Option<Self> {
        File::open(file).ok().map(|_file| Self::OpenFile { _file })
    }

    /// As a container has it.
    pub fn bind(world: &World, path: &Path) -> Option<Self> {
        let script = format!("mount --bind $0 {INSIDE} && echo ready && exec sleep 600");
        let mut command = world.command("unshare");
        let mut process = world.spawn(command.args(["--mount", "sh", "-c", &script]).arg(path));
        let is_ready = eventually_some("a bind mount in a new namespace", || {
            let is_ready = process.stdout().contains("ready");
            (is_ready || process.status().is_some()).then_some(is_ready)
        });
        is_ready.then_some(Self::Namespace { _process: process })
    }
}
