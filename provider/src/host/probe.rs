//! Touching a mount: to see that it answers, or to flush it.
//!
//! A thread that waits for a FUSE server cannot be killed, and would keep this process from ever
//! ending. So whatever is not on a local device is touched by a helper process.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsStr,
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    sync::Mutex,
    time::Duration,
};

use rustix::{
    fs::{
        AtFlags, CWD, FileType, StatVfsMountFlags, StatxFlags, getxattr, major, makedev, minor,
        statfs, statvfs, statx, sync, syncfs,
    },
    io::Errno,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{io::AsyncReadExt, process::Command, task::spawn_blocking, time::timeout};

use super::{blocking, census, path};
use crate::support::sync::lock;

/// How long a mount has to answer.
const ANSWER: Duration = Duration::from_secs(5);
/// A flush that takes longer goes on, so that asking again finds less to do.
const FLUSH: Duration = Duration::from_secs(25);
const PROBE_ARGUMENT: &str = "--probe-mount";
const FLUSH_ARGUMENT: &str = "--flush-mount";
const FUSE_MAGIC: u32 = 0x6573_5546;

/// The mounts that a probe is stuck in, by path and mount id. One each is enough.
static STUCK: Mutex<BTreeSet<(PathBuf, u64)>> = Mutex::new(BTreeSet::new());

/// What shows at a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Face {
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

impl Face {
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
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Answer {
    Shows(Face),
    /// It will never work again.
    Dead(String),
    /// It may come back.
    Silent(String),
}

pub(super) fn sysfs(device: u64) -> PathBuf {
    format!("/sys/dev/block/{}:{}", major(device), minor(device)).into()
}

/// `None` unless there is such a block device, with a medium.
fn generation(device: u64) -> Option<u64> {
    let number = |name| -> Option<u64> {
        let text = fs::read_to_string(sysfs(device).join(name)).ok()?;
        text.trim().parse().ok()
    };
    number("size").filter(|sectors| *sectors > 0)?;
    Some(
        number("diskseq")
            .or_else(|| number("../diskseq"))
            .unwrap_or(0),
    )
}

fn touch(path: &Path) -> Answer {
    let is_local = is_local(path);
    match face(path, is_local) {
        Ok(face) if face.node.is_some() && face.generation.is_none() && has_sysfs() => {
            Answer::Dead("its device has gone".to_owned())
        }
        Ok(face) => Answer::Shows(face),
        Err(error) if is_fatal(error, is_local) => Answer::Dead(error.to_string()),
        Err(error) => Answer::Silent(error.to_string()),
    }
}

fn has_sysfs() -> bool {
    Path::new("/sys/dev/block").exists()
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

fn face(path: &Path, is_local: bool) -> rustix::io::Result<Face> {
    let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::NLINK | StatxFlags::MNT_ID;
    let found = match statx(CWD, path, AtFlags::STATX_FORCE_SYNC, wanted) {
        // A refusal is an answer too.
        Err(Errno::ACCESS) => path::cached(path, AtFlags::empty())?,
        found => found?,
    };
    let kind = FileType::from_raw_mode(found.stx_mode.into());
    let device = makedev(found.stx_dev_major, found.stx_dev_minor);
    let node = (kind == FileType::BlockDevice)
        .then(|| makedev(found.stx_rdev_major, found.stx_rdev_minor));
    if is_local && node.is_none() {
        if found.stx_nlink == 0 {
            return Err(Errno::NOENT);
        }
        // ext4 answers everything else from memory, even when it has shut down.
        if getxattr(path, "user.diskward", &mut [0u8; 0][..]) == Err(Errno::IO) {
            return Err(Errno::IO);
        }
    }
    let (is_fuse, is_read_only) = match statfs(path).and_then(|it| Ok((it, statvfs(path)?))) {
        Ok((kind, mount)) => (
            u32::try_from(kind.f_type) == Ok(FUSE_MAGIC),
            mount.f_flag.contains(StatVfsMountFlags::RDONLY),
        ),
        Err(error) if is_fatal(error, is_local) => return Err(error),
        // Not every server can say how full it is.
        Err(error) => {
            let entry = path::entry(path).ok().flatten().ok_or(error)?;
            (entry.fs_type.starts_with("fuse"), entry.read_only)
        }
    };
    // A read-only mount does not stop writes to a device.
    let flag = node.and_then(|node| fs::read(sysfs(node).join("ro")).ok());
    Ok(Face {
        mount: found.stx_mnt_id,
        device,
        inode: found.stx_ino,
        node,
        generation: generation(node.unwrap_or(device)),
        is_dir: kind == FileType::Directory,
        is_fuse,
        read_only: flag.map_or(is_read_only, |flag| flag != b"0\n"),
    })
}

/// Whether it is a block device, or on one.
fn is_local(path: &Path) -> bool {
    match path::cached(path, AtFlags::empty()) {
        Ok(it) => {
            it.stx_dev_major != 0
                || FileType::from_raw_mode(it.stx_mode.into()) == FileType::BlockDevice
        }
        // Only a local file system fails without having been asked.
        Err(error) => error == Errno::IO,
    }
}

pub async fn probe(path: &Path) -> Answer {
    let asking = async {
        let owned = path.to_owned();
        let (mount, is_local) = blocking(move || {
            let found = path::cached(&owned, AtFlags::empty());
            Ok((found.map_or(0, |it| it.stx_mnt_id), is_local(&owned)))
        })
        .await?;
        let (owned, key) = (path.to_owned(), (path.to_owned(), mount));
        if lock(&STUCK).contains(&key) {
            return Err(silence(ANSWER));
        }
        let mut touching = tokio::spawn(async move {
            match is_local {
                true => Ok(spawn_blocking(move || touch(&owned)).await?),
                false => ask_helper(PROBE_ARGUMENT, &owned, ANSWER).await,
            }
        });
        if let Ok(answer) = timeout(ANSWER, &mut touching).await {
            return answer?;
        }
        lock(&STUCK).insert(key.clone());
        tokio::spawn(async move {
            let _ = touching.await;
            lock(&STUCK).remove(&key);
        });
        Err(silence(ANSWER))
    };
    (asking.await).unwrap_or_else(|error| Answer::Silent(error.to_string()))
}

fn silence(limit: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("no answer within {limit:?}"))
}

/// Writes out what the kernel holds for a volume. A device may have a file system of its user's.
pub async fn flush(path: &Path) -> io::Result<()> {
    let flushing = timeout(FLUSH, ask_helper(FLUSH_ARGUMENT, path, FLUSH));
    let flushed: Result<(), String> = flushing.await.map_err(|_| silence(FLUSH))??;
    flushed.map_err(io::Error::other)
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
    match touch(path) {
        Answer::Shows(Face {
            node: Some(node), ..
        }) => {
            (census::mounts_of_device(node).iter()).try_for_each(|it| sync_fs(it))?;
            File::open(path)?.sync_all()
        }
        Answer::Shows(_) => sync_fs(path),
        // What it held is lost already.
        Answer::Dead(_) => Ok(()),
        Answer::Silent(why) => Err(io::Error::other(why)),
    }
}

/// Past the limit it ends only when the helper has, which may be never.
async fn ask_helper<T: DeserializeOwned>(job: &str, path: &Path, limit: Duration) -> io::Result<T> {
    // This names the running program even when an upgrade has replaced its file.
    let mut helper = Command::new("/proc/self/exe")
        .arg0("diskward")
        .args([OsStr::new(job), path.as_os_str()])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let (mut output, mut text) = (
        helper.stdout.take().ok_or(ErrorKind::BrokenPipe)?,
        Vec::new(),
    );
    if let Ok(read) = timeout(limit, output.read_to_end(&mut text)).await {
        read?;
        helper.wait().await?;
        return Ok(serde_json::from_slice(&text)?);
    }
    helper.kill().await?;
    Err(silence(limit))
}

/// Does the job, if this process was started as a helper.
pub fn serve_as_helper() -> Option<ExitCode> {
    let mut arguments = env::args_os().skip(1);
    let (job, path) = (arguments.next()?, PathBuf::from(arguments.next()?));
    let written = match job.to_str()? {
        PROBE_ARGUMENT => serde_json::to_writer(io::stdout(), &touch(&path)),
        FLUSH_ARGUMENT => serde_json::to_writer(
            io::stdout(),
            &flush_here(&path).map_err(|it| it.to_string()),
        ),
        _ => return None,
    };
    Some(written.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}
