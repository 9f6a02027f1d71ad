//! Touching a mount: to see that it answers and how full it is, to flush it, or to set its owner.
//!
//! Only a probe of a local device runs in this process. The rest is left to a [`helper`].

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Mutex,
    time::Duration,
};

use rustix::{
    fs::{
        AtFlags, CWD, StatVfs, StatVfsMountFlags, StatxFlags, getxattr, statfs, statvfs, statx,
        sync, syncfs,
    },
    io::Errno,
};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::{
    helper::{self, timed_out},
    ownership::{self, Root},
    path::{self, PathKind},
    scan,
};
use crate::{
    host::devices::{self, generation, has_sysfs},
    model::{Inodes, Ownership, Space},
    support::{blocking, sync::lock},
};

/// How long a mount has to answer.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A flush that takes longer goes on, so that asking again finds less to do.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(25);
const FUSE_MAGIC: u32 = 0x6573_5546;

/// The probes under way, by path, mount id and start.
static UNDER_WAY: Mutex<BTreeSet<(PathBuf, u64, Instant)>> = Mutex::new(BTreeSet::new());

/// What identifies the volume at a path. It is stored in a disk's mount records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub mount: u64,
    pub device: u64,
    pub inode: u64,
    /// The block device that it is.
    pub node: Option<u64>,
    /// Of that device, or of the one that it is on. A device's number is used again.
    pub generation: Option<u64>,
    pub is_dir: bool,
    pub is_fuse: bool,
    pub read_only: bool,
}

impl Fingerprint {
    /// Some drivers mount again by themselves when their FUSE server has died.
    pub fn is_of_same_volume(&self, other: &Self) -> bool {
        match (self.node, self.is_fuse && other.is_fuse) {
            (Some(_), _) => (self.node, self.generation) == (other.node, other.generation),
            (None, true) => self.inode == other.inode,
            (None, false) => {
                (self.device, self.inode, self.generation)
                    == (other.device, other.inode, other.generation)
            }
        }
    }

    /// Whether the device that it had is still the same one.
    pub fn is_current(&self) -> bool {
        generation(self.node.unwrap_or(self.device)) == self.generation
    }

    /// A link to a directory enforces nothing, and is all that an unprivileged driver can give.
    pub fn is_writable(&self, kind: PathKind) -> bool {
        !self.read_only && (self.node.is_some() || kind == PathKind::Mount)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Alive(Fingerprint, Option<Space>),
    /// It will never work again.
    Dead(String),
    /// It may come back.
    Unresponsive(String),
}

#[derive(Serialize, Deserialize)]
enum Job {
    Probe,
    Flush,
    Own(Root, Ownership),
}

fn touch(path: &Path, is_local: bool) -> Answer {
    match fingerprint(path, is_local) {
        Ok((fingerprint, _))
            if fingerprint.node.is_some() && fingerprint.generation.is_none() && has_sysfs() =>
        {
            Answer::Dead("its device no longer exists".to_owned())
        }
        Ok((fingerprint, space)) => Answer::Alive(fingerprint, space),
        Err(error) if is_fatal(error, is_local) => Answer::Dead(error.to_string()),
        Err(error) => Answer::Unresponsive(error.to_string()),
    }
}

/// EIO from a server is often only a timeout.
fn is_fatal(error: Errno, is_local: bool) -> bool {
    use Errno as E;
    let gone = [
        E::NOTCONN,
        E::CONNABORTED,
        E::STALE,
        E::NODEV,
        E::NXIO,
        E::NOENT,
    ];
    gone.contains(&error) || (is_local && error == E::IO)
}

pub(super) fn fingerprint(
    path: &Path,
    is_local: bool,
) -> rustix::io::Result<(Fingerprint, Option<Space>)> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::NLINK | StatxFlags::MNT_ID;
    let found = match statx(CWD, path, AtFlags::STATX_FORCE_SYNC, wanted) {
        // A refusal is an answer too.
        Err(Errno::ACCESS) => path::cached(path, AtFlags::empty())?,
        found => found?,
    };
    let (device, node) = (path::device(&found), path::block_node(&found));
    if is_local && node.is_none() {
        if found.stx_nlink == 0 {
            return Err(Errno::NOENT);
        }
        // ext4 answers everything else from memory, even when it has shut down.
        if getxattr(path, "user.diskward", &mut [0u8; 0][..]) == Err(Errno::IO) {
            return Err(Errno::IO);
        }
    }
    let (is_fuse, is_read_only, space) = match statfs(path).and_then(|it| Ok((it, statvfs(path)?)))
    {
        Ok((kind, mount)) => (
            u32::try_from(kind.f_type) == Ok(FUSE_MAGIC),
            mount.f_flag.contains(StatVfsMountFlags::RDONLY),
            space(&mount).filter(|_| node.is_none()),
        ),
        Err(error) if is_fatal(error, is_local) => return Err(error),
        // Not every server can say how full it is.
        Err(error) => {
            let entry = path::entry(path).ok().flatten().ok_or(error)?;
            (entry.fs_type.starts_with("fuse"), entry.read_only, None)
        }
    };
    let is_read_only = is_read_only || (is_local && devices::has_stopped_ext4(device));
    let fingerprint = Fingerprint {
        mount: found.stx_mnt_id,
        device,
        inode: found.stx_ino,
        node,
        generation: generation(node.unwrap_or(device)),
        is_dir: path::file_type(&found).is_dir(),
        is_fuse,
        // A read-only mount does not stop writes to a device.
        read_only: node.and_then(devices::is_read_only).unwrap_or(is_read_only),
    };
    Ok((fingerprint, space))
}

fn space(it: &StatVfs) -> Option<Space> {
    let bytes = |blocks: u64| blocks.saturating_mul(it.f_frsize);
    let (total, used) = (it.f_files, it.f_files.saturating_sub(it.f_ffree));
    (it.f_blocks > 0).then(|| Space {
        total: bytes(it.f_blocks),
        used: bytes(it.f_blocks.saturating_sub(it.f_bfree)),
        available: bytes(it.f_bavail),
        inodes: (total > 0).then_some(Inodes { total, used }),
    })
}

/// The id of the mount at a path, and whether the path is a block device or on one.
fn classify(path: &Path) -> (u64, bool) {
    match path::cached(path, AtFlags::empty()) {
        Ok(it) => (
            it.stx_mnt_id,
            it.stx_dev_major != 0 || path::block_node(&it).is_some(),
        ),
        // Only a local file system fails without having been asked.
        Err(error) => (0, error == Errno::IO),
    }
}

/// A probe's place in [`UNDER_WAY`].
struct Probing((PathBuf, u64, Instant));

impl Probing {
    /// `None` if an earlier probe is stuck in the same mount, since one each is enough.
    fn begin(path: &Path, mount: u64, since: Instant) -> Option<Self> {
        let (key, mut all) = ((path.to_owned(), mount, since), lock(&UNDER_WAY));
        let earlier = all.range(..&key).rev();
        let oldest = earlier
            .take_while(|it| it.0 == path && it.1 == mount)
            .last();
        if oldest.is_some_and(|it| since - it.2 >= PROBE_TIMEOUT) {
            return None;
        }
        all.insert(key.clone());
        Some(Self(key))
    }
}

impl Drop for Probing {
    fn drop(&mut self) {
        lock(&UNDER_WAY).remove(&self.0);
    }
}

/// How far a probe gets in this process.
enum Begun {
    Answered(Answer),
    ForHelper(Probing),
    Stuck,
}

/// Blocks.
fn begin(path: &Path, since: Instant) -> Begun {
    let (mount, is_local) = classify(path);
    match Probing::begin(path, mount, since) {
        Some(_probing) if is_local => Begun::Answered(touch(path, is_local)),
        Some(probing) => Begun::ForHelper(probing),
        None => Begun::Stuck,
    }
}

pub async fn probe(path: &Path) -> Answer {
    let (since, [here, there]) = (Instant::now(), [path; 2].map(Path::to_owned));
    let asking = async {
        match blocking::start(move || begin(&here, since)).await? {
            Begun::Answered(answer) => Ok(answer),
            // A task, since the helper may outlast the time limit.
            Begun::ForHelper(probing) => {
                tokio::spawn(async move {
                    let _probing = probing;
                    helper::ask(Job::Probe, &there, PROBE_TIMEOUT).await
                })
                .await?
            }
            Begun::Stuck => Err(timed_out(PROBE_TIMEOUT)),
        }
    };
    match timeout(PROBE_TIMEOUT, asking).await {
        Ok(Ok(answer)) => answer,
        Ok(Err(error)) => Answer::Unresponsive(error.to_string()),
        Err(_) => Answer::Unresponsive(timed_out(PROBE_TIMEOUT).to_string()),
    }
}

/// Writes out what the kernel holds for a volume. A device may have a file system of its user's.
pub async fn flush(path: &Path) -> io::Result<()> {
    in_helper(Job::Flush, path, FLUSH_TIMEOUT).await
}

/// See [`ownership::set`].
pub async fn set_ownership(
    path: &Path,
    of: &Fingerprint,
    wanted: Ownership,
    has_mount_group: bool,
) -> io::Result<Option<String>> {
    let root = Root {
        device: of.device,
        inode: of.inode,
        read_only: of.read_only,
        has_mount_group,
    };
    in_helper(Job::Own(root, wanted), path, FLUSH_TIMEOUT).await
}

async fn in_helper<T: serde::de::DeserializeOwned>(
    job: Job,
    path: &Path,
    limit: Duration,
) -> io::Result<T> {
    let asking = timeout(limit, helper::ask(job, path, limit));
    let done: Result<T, String> = asking.await.map_err(|_| timed_out(limit))??;
    done.map_err(io::Error::other)
}

fn flush_here(path: &Path) -> io::Result<()> {
    let sync_fs = |path: &Path| match File::open(path) {
        // A server that keeps root out leaves no other way.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            sync();
            Ok(())
        }
        file => Ok(syncfs(file?)?),
    };
    match touch(path, classify(path).1) {
        Answer::Alive(
            Fingerprint {
                node: Some(node), ..
            },
            _,
        ) => {
            (scan::mounts_of_device(node).iter()).try_for_each(|it| sync_fs(it))?;
            File::open(path)?.sync_all()
        }
        Answer::Alive(..) => sync_fs(path),
        // What it held is lost already.
        Answer::Dead(_) => Ok(()),
        Answer::Unresponsive(why) => Err(io::Error::other(why)),
    }
}

/// Does the sidecar's jobs, if this process was started as a helper.
pub fn serve_as_helper() -> Option<ExitCode> {
    fn outcome(done: io::Result<impl Serialize>) -> serde_json::Result<String> {
        serde_json::to_string(&done.map_err(|it| it.to_string()))
    }
    helper::serve(|job, path| match job {
        Job::Probe => serde_json::to_string(&touch(path, classify(path).1)),
        Job::Flush => outcome(flush_here(path)),
        Job::Own(root, wanted) => outcome(ownership::set(path, root, wanted)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mount_that_a_probe_is_stuck_in_takes_no_other_until_that_ends() {
        let (path, start) = (Path::new("/stuck"), Instant::now());
        let stuck = Probing::begin(path, 1, start).unwrap();
        let overlapping = Probing::begin(path, 1, start + PROBE_TIMEOUT / 2);
        assert!(overlapping.is_some());
        let late = start + PROBE_TIMEOUT;
        assert!(Probing::begin(path, 1, late).is_none());
        assert!(Probing::begin(path, 2, late).is_some());
        assert!(Probing::begin(Path::new("/stuck-not"), 1, late).is_some());
        drop(stuck);
        assert!(Probing::begin(path, 1, late).is_some());
    }
}
