//! Loop devices. They are found by asking the kernel, and never by a remembered number. Every
//! call blocks.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use rustix::{
    fs::{Mode, OFlags, open, sync, syncfs},
    io::Errno,
};

use super::{
    children,
    devices::{self, BY_NAME, attribute},
    mounts::mount,
    tools::Tool,
    within,
};
use crate::support::sync::lock;

const LOSETUP: Tool = Tool("losetup", "mount (util-linux)");
/// So that direct I/O works on any drive, and on a file with reflinks.
pub const SECTOR_BYTES: u64 = 4096;
const CONTROL: &str = "/dev/loop-control";
/// A device whose discards were turned off keeps that until the next boot, whatever its file. So
/// ours are numbered above those that other programs get, and the even ones are for that.
const FIRST_NUMBER: u32 = 1000;
/// Other programs may take the device that we are about to.
const ATTEMPTS: usize = 16;
/// How long udev and the like may keep a device open after its last real user.
const RELEASE: Duration = Duration::from_secs(1);

/// The numbers that our other threads are attaching.
static TAKING: Mutex<Vec<u32>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
pub struct Options {
    pub read_only: bool,
    /// Whether a discard frees space in the file.
    pub discards: bool,
}

/// It is held open, so the kernel cannot give its number to another file.
pub struct Loop {
    node: File,
    pub path: PathBuf,
    pub device: u64,
    sysfs: PathBuf,
}

/// Fails with what is missing, if this process cannot use loop devices.
pub fn check() -> io::Result<()> {
    let control = File::open(CONTROL).map_err(|error| {
        io::Error::other(format!(
            "there are no loop devices ({CONTROL}: {error}); run `modprobe loop`, or in a container give it the host's /dev and access to its devices"
        ))
    })?;
    LOSETUP.succeed(&[&"--version"], &control).map(drop)
}

/// The file of a device, if that is a loop device.
pub fn file_of(device: u64) -> Option<PathBuf> {
    devices::backing_file(&devices::sysfs(device))
}

impl Loop {
    /// Those that a file is attached to.
    pub fn of(path: &Path) -> io::Result<Vec<Self>> {
        Self::of_among(children(BY_NAME), path)
    }

    /// The device with this number, if the file is attached to it. No other is looked at.
    pub fn numbered(device: u64, path: &Path) -> io::Result<Option<Self>> {
        let dir =
            devices::path(device).and_then(|it| Some(Path::new(BY_NAME).join(it.file_name()?)));
        Ok(Self::of_among(dir.into_iter(), path)?.pop())
    }

    fn of_among(dirs: impl Iterator<Item = PathBuf>, path: &Path) -> io::Result<Vec<Self>> {
        let file = File::open(path)?;
        let mut found = Vec::new();
        for candidate in Self::with_file(dirs, |it| it.file_name() == path.file_name())? {
            if candidate.has(&file)? {
                found.push(candidate);
            }
        }
        Ok(found)
    }

    /// Those that still have a file which was deleted from this path.
    pub fn of_deleted(path: &Path) -> io::Result<Vec<Self>> {
        let mut deleted = path.as_os_str().to_owned();
        deleted.push(" (deleted)");
        Self::with_file(children(BY_NAME), |it| it == deleted)
    }

    fn with_file(
        dirs: impl Iterator<Item = PathBuf>,
        matches: impl Fn(&Path) -> bool,
    ) -> io::Result<Vec<Self>> {
        let is_match = |dir: &Path| devices::backing_file(dir).is_some_and(|it| matches(&it));
        let mut found = Vec::new();
        for dir in dirs.filter(|dir| is_match(dir)) {
            let opened = Self::open(dir.file_name().unwrap_or_default());
            // It may have been detached, and given another file, before it was open.
            match opened {
                _ if !is_match(&dir) => {}
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NXIO) => {}
                opened => found.push(opened?),
            }
        }
        Ok(found)
    }

    fn open(name: &OsStr) -> io::Result<Self> {
        let path = Path::new("/dev").join(name);
        let node = File::open(&path)?;
        Ok(Self {
            device: node.metadata()?.rdev(),
            sysfs: Path::new(BY_NAME).join(name),
            node,
            path,
        })
    }

    fn has(&self, file: &File) -> io::Result<bool> {
        let ours = file.metadata()?;
        let its = devices::backing_file(&self.sysfs).and_then(|it| it.metadata().ok());
        if its.is_some_and(|it| (it.dev(), it.ino()) == (ours.dev(), ours.ino())) {
            return Ok(true);
        }
        // The path is another mount namespace's, or a copy's.
        let (major, minor) = (rustix::fs::major(ours.dev()), rustix::fs::minor(ours.dev()));
        let columns = "--output=BACK-MAJ:MIN,BACK-INO";
        let its = LOSETUP.succeed(&[&"--list", &"--noheadings", &columns, &self.path], file)?;
        Ok(its == format!("{major}:{minor} {}", ours.ino()))
    }

    /// `file` is the one at `path`, and is locked.
    pub fn attach(path: &Path, file: &File, options: Options) -> io::Result<Self> {
        let mut flags = vec![format!("--sector-size={SECTOR_BYTES}")];
        flags.extend(options.read_only.then(|| "--read-only".to_owned()));
        // Or every page would be cached twice.
        let can_bypass_cache = open(path, OFlags::DIRECT | OFlags::CLOEXEC, Mode::empty()).is_ok();
        flags.extend(can_bypass_cache.then(|| "--direct-io=on".to_owned()));

        let mut attempts = 1..=ATTEMPTS;
        let name = loop {
            let number = take_number(options.discards)?;
            let (name, device) = (format!("loop{number}"), format!("/dev/loop{number}"));
            let mut args = Vec::from_iter(flags.iter().map(|it| it as &dyn AsRef<OsStr>));
            args.extend([&device as &dyn AsRef<OsStr>, &path]);
            let attached = LOSETUP.succeed(&args, file);
            lock(&TAKING).retain(|it| *it != number);
            match attached {
                Ok(_) => break name,
                Err(_) if attempts.next().is_some() => {}
                Err(error) => {
                    let advice = "in a container, give it the host's /dev";
                    let why = format!("no loop device could be had: {error}; {advice}");
                    return Err(io::Error::new(ErrorKind::Unsupported, why));
                }
            }
        };
        let attached = Self::open(name.as_ref())?;
        attached.close_to_others()?;
        Ok(attached)
    }

    /// A `chown` of a published device would otherwise carry over to the next file.
    fn close_to_others(&self) -> io::Result<()> {
        fchown(&self.node, Some(0), Some(0))?;
        self.node.set_permissions(Permissions::from_mode(0o600))
    }

    /// Gives it the settings that attaching cannot, and the size that its file has now.
    pub fn prepare(&self, file: &File, options: Options) -> io::Result<()> {
        if !options.discards {
            self.refuse_discards()?;
        }
        self.resize(file)
    }

    /// Keeps `fstrim` from punching holes in the file.
    fn refuse_discards(&self) -> io::Result<()> {
        const LIMIT: &str = "queue/discard_max_bytes";
        match attribute::<u64>(&self.sysfs, LIMIT) {
            Some(0) => Ok(()),
            _ => fs::write(self.sysfs.join(LIMIT), "0").map_err(|error| {
                let path = self.path.display();
                let why = format!("cannot turn off the discards of {path}, which would undo its reservation: {error}; mount /sys writable");
                io::Error::new(ErrorKind::Unsupported, why)
            }),
        }
    }

    /// Has it follow its file's size.
    pub fn resize(&self, file: &File) -> io::Result<()> {
        if attribute(&self.sysfs, "size") != Some(file.metadata()?.len() / 512) {
            LOSETUP.succeed(&[&"--set-capacity", &self.path], file)?;
        }
        Ok(())
    }

    /// Whether it is as we attach them. Other programs get our idle numbers once the low ones are taken.
    pub fn is_ours(&self) -> bool {
        let number = self
            .path
            .to_str()
            .and_then(|it| it.strip_prefix("/dev/loop")?.parse().ok());
        number >= Some(FIRST_NUMBER)
            && attribute(&self.sysfs, "queue/logical_block_size") == Some(SECTOR_BYTES)
    }

    pub fn is_read_only(&self) -> bool {
        devices::is_read_only(self.device) == Some(true)
    }

    /// Whether it was told to detach while in use, and will when that ends.
    pub fn is_leaving(&self) -> bool {
        attribute(&self.sysfs, "loop/autoclear") == Some(1u8)
    }

    /// Whether a file system is mounted from it, in any namespace or in none.
    pub fn is_claimed(&self) -> bool {
        devices::is_claimed(&self.path)
    }

    /// Writes out all that the kernel has for it. Returns a directory in each of its file systems.
    pub fn flush(&self) -> io::Result<Vec<File>> {
        let file_systems = mount::file_systems_on(self.device);
        file_systems.iter().try_for_each(syncfs)?;
        // It was unmounted lazily, or is under another device.
        if file_systems.is_empty() && self.is_claimed() {
            sync();
        }
        self.sync().map(|()| file_systems)
    }

    /// Writes out what is cached for the device itself.
    pub fn sync(&self) -> io::Result<()> {
        self.node.sync_all()
    }

    /// A value that every write changes. `None` while a write is under way.
    pub fn writes(&self) -> Option<[u64; 2]> {
        let numbers = |name| -> Option<Vec<u64>> {
            let line: String = attribute(&self.sysfs, name)?;
            line.split_whitespace().map(|it| it.parse().ok()).collect()
        };
        numbers("inflight").filter(|it| it.get(1) == Some(&0))?;
        // The sectors written, and those discarded.
        let counts = numbers("stat")?;
        Some([*counts.get(6)?, *counts.get(13)?])
    }

    /// It goes when its last user lets go.
    pub fn detach(self) -> io::Result<Leaving> {
        self.close_to_others()?;
        // It takes effect when we close it, so it cannot hit a successor.
        LOSETUP.succeed(&[&"--detach", &self.path], &self.node)?;
        Ok(Leaving {
            file: devices::backing_file(&self.sysfs),
            sysfs: self.sysfs,
        })
    }
}

pub struct Leaving {
    sysfs: PathBuf,
    file: Option<PathBuf>,
}

impl Leaving {
    /// Waits a moment, and says whether it has gone.
    pub fn wait(self) -> bool {
        within(RELEASE, || devices::backing_file(&self.sysfs) != self.file)
    }
}

fn is_attached(number: u32) -> bool {
    Path::new(&format!("{BY_NAME}/loop{number}/loop")).exists()
}

fn take_number(discards: bool) -> io::Result<u32> {
    // A published path that has lost its file must not come to show another.
    let published: HashSet<_> = mount::bound_names()?.collect();
    let mut taking = lock(&TAKING);
    let is_free = |number: &u32| {
        !is_attached(*number)
            && !taking.contains(number)
            && !published.contains(OsStr::new(&format!("loop{number}")))
    };
    let mut numbers = (FIRST_NUMBER + u32::from(discards)..u32::MAX).step_by(2);
    let number = numbers.find(is_free).ok_or(Errno::NODEV)?;
    taking.push(number);
    Ok(number)
}
