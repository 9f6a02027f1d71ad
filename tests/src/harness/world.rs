//! One test's directory, and everything that runs in it.

use std::{
    cmp::Reverse,
    env,
    ffi::OsStr,
    fs,
    net::TcpListener,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use fake_plugin::Control;
use rustix::{
    fs::{IFlags, ioctl_getflags, ioctl_setflags, major, minor},
    mount::{UnmountFlags, unmount},
    process::{Pid, Signal, kill_process},
};

use super::{Output, PATIENCE, Plugin, Process, Sidecar, process::read};

/// Inherited by every process of a world, so that those whose parent was killed are found.
const MARK: &str = "TEST_WORLD";
/// Set this variable to keep each world's directory.
const KEEP: &str = "KEEP_WORLDS";
const NEW_MACHINE: &str = r#"
    for dir in /etc /usr /var; do
        mkdir -p upper$dir work$dir
        mount -t overlay new -o lowerdir=$dir,upperdir=upper$dir,workdir=work$dir $dir
    done
    mount -t tmpfs new /run; mount -t tmpfs new /dev/shm
    mkdir -p lib/dpkg; mount --bind lib /var/lib; rm -rf /etc/diskward /etc/containers/containers.conf*
    trap 'for image in /var/lib/diskward/pools/*/*/*.img; do
        losetup -nO NAME -j $image | xargs -r losetup -d
    done' EXIT
    sudo() { "$@"; }; PATH=$(dirname "$1"):$PATH
    . ./script"#;
const LOG_LINES: usize = 60;
/// Leaves room for a socket's path, which holds 107 bytes.
const MAX_TEMP_DIR_BYTES: usize = 24;

/// When its last clone, plugin, sidecar and process are dropped, nothing of it is
/// left: no process, mount, loop device or file.
#[derive(Clone)]
pub struct World(Arc<Place>);

struct Place {
    root: PathBuf,
    commands: AtomicUsize,
}

impl World {
    pub fn new() -> Self {
        let short = |dir: &PathBuf| dir.as_os_str().len() <= MAX_TEMP_DIR_BYTES;
        let parent = env::temp_dir().canonicalize().ok().filter(short);
        let dir = tempfile::Builder::new()
            .prefix("dw-")
            .tempdir_in(parent.unwrap_or("/tmp".into()));
        let root = dir.unwrap().keep();
        for folder in ["logs", "output", "plugins"] {
            fs::create_dir(root.join(folder)).unwrap();
        }
        Self(Arc::new(Place {
            root,
            commands: AtomicUsize::new(0),
        }))
    }

    /// A fake plugin that is not running yet.
    pub fn plugin(&self, name: &str) -> Plugin {
        Plugin::new(self, name)
    }

    /// A sidecar that has no plugin, and is not running yet.
    pub fn sidecar(&self, name: &str) -> Sidecar {
        Sidecar::new(self, name)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.root.join(name)
    }

    /// Writes a file, and returns its path. Commands run here, so its name will do too.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// A command that runs in this world, untouched by the user's own settings.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        for (key, _) in env::vars_os() {
            let ours = |prefix: &&str| key.as_bytes().starts_with(prefix.as_bytes());
            if ["DISKWARD_", "FAKE_CSI_", "CSI_"].iter().any(ours) {
                command.env_remove(key);
            }
        }
        let root = &self.0.root;
        command
            .env(MARK, root)
            .current_dir(root)
            .stdin(Stdio::null());
        command
    }

    /// Starts a command whose output the test reads.
    pub fn spawn(&self, command: &mut Command) -> Process {
        let nth = self.0.commands.fetch_add(1, Ordering::Relaxed);
        let files = ["out", "err"].map(|end| self.path(format!("output/{nth}.{end}")));
        Process::spawn(self, command, files)
    }

    /// Runs a script, which ends at its first failing command.
    #[track_caller]
    pub fn try_shell(&self, script: &str, args: &[impl AsRef<OsStr>]) -> Output {
        let mut shell = self.command("sh");
        self.spawn(shell.args(["-ec", script, "sh"]).args(args))
            .wait()
    }

    /// Asserts that a script succeeds, and returns what it prints.
    #[track_caller]
    pub fn shell(&self, script: &str, args: &[impl AsRef<OsStr>]) -> String {
        let output = self.try_shell(script, args);
        assert!(output.status.success(), "{output}");
        output.stdout.trim().to_owned()
    }

    /// Runs a script as root on what looks like a machine that has never had diskward. Its changes
    /// to the system's directories stay in this world. `diskward` is on the `PATH`, and is `$1`.
    #[track_caller]
    pub fn on_a_new_machine(&self, script: &str) -> Output {
        self.start_on_a_new_machine(script).wait()
    }

    pub fn start_on_a_new_machine(&self, script: &str) -> Process {
        self.write("script", script);
        self.write("setup", NEW_MACHINE);
        let mut shell = self.command("unshare");
        self.spawn(
            shell
                .args(["--mount", "sh", "-e", "setup"])
                .arg(binary("diskward")),
        )
    }

    /// Mounts a new file system in a sparse file, and returns where. It needs root.
    #[track_caller]
    pub fn file_system(&self, name: &str, fs_type: &str, size: &str) -> PathBuf {
        let script = r#"truncate -s "$3" "$1.fs"; "mkfs.$2" -q "$1.fs"
            mkdir "$1"; mount -o loop "$1.fs" "$1""#;
        self.shell(script, &[name, fs_type, size]);
        self.path(name)
    }

    /// Starts a server. Its output is added to the log `name`, which is printed if the test fails.
    pub fn serve(&self, name: &str, command: &mut Command) -> Process {
        Process::spawn(self, command, [self.log_path(name), self.log_path(name)])
    }

    /// All that the servers called `name` have printed.
    pub fn log(&self, name: &str) -> String {
        read(&self.log_path(name))
    }

    /// The mount points in this world.
    pub fn mounts(&self) -> Vec<PathBuf> {
        self.0.mounts()
    }

    /// The live processes of this world, whoever their parent, that have this argument.
    pub fn pids_with(&self, argument: impl AsRef<OsStr>) -> Vec<u32> {
        let mut pids = self.0.pids();
        pids.retain(|pid| has_entry(*pid, "cmdline", argument.as_ref().as_bytes()));
        pids
    }

    fn log_path(&self, name: &str) -> PathBuf {
        self.path(format!("logs/{name}.log"))
    }
}

impl Default for World {
    fn default() -> Self {
        Self::new()
    }
}

impl Place {
    fn pids(&self) -> Vec<u32> {
        let mark = format!("{MARK}={}", self.root.display());
        entries(Path::new("/proc"))
            .filter_map(|path| path.file_name()?.to_str()?.parse().ok())
            .filter(|pid| has_entry(*pid, "environ", mark.as_bytes()))
            .collect()
    }

    fn mounts(&self) -> Vec<PathBuf> {
        read(Path::new("/proc/self/mountinfo"))
            .lines()
            .filter_map(|line| line.split(' ').nth(4).map(PathBuf::from))
            .filter(|point| point.starts_with(&self.root))
            .collect()
    }

    fn kill_all(&self) {
        let start = Instant::now();
        loop {
            let pids = self.pids();
            if pids.is_empty() || start.elapsed() > PATIENCE {
                return;
            }
            pids.into_iter().for_each(kill);
            thread::sleep(Duration::from_millis(5));
        }
    }

    fn print_logs(&self) {
        for path in entries(&self.root.join("logs")) {
            let log = read(&path);
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_LINES)..];
            eprintln!("---- end of {} ----\n{}", path.display(), tail.join("\n"));
        }
        eprintln!("note: run with {KEEP}=1 to keep the test's directory");
    }
}

/// Never panics, since a second panic would hide the first.
impl Drop for Place {
    fn drop(&mut self) {
        self.kill_all();
        if thread::panicking() {
            self.print_logs();
        }
        for state_dir in entries(&self.root.join("plugins")).filter(|path| path.is_dir()) {
            let _ = Control::new(state_dir).reboot();
        }
        // A file that is in another's file system loses its path when that is unmounted.
        let mut loops = loops_under(&self.root);
        loops.sort_by_key(|(_, file)| Reverse(file.components().count()));
        for (device, file) in loops {
            take_away(&device, &file);
        }
        for point in self.mounts().iter().rev() {
            let _ = unmount(point, UnmountFlags::DETACH);
        }
        if self.mounts().is_empty() {
            unseal(&self.root);
        }
        // Removing would reach through a mount that is still there.
        if env::var_os(KEEP).is_some() || !self.mounts().is_empty() {
            eprintln!("kept {}", self.root.display());
        } else {
            let _ = fs::remove_dir_all(&self.root);
        }
    }
}

/// Each loop device whose file is under a directory, with that file.
pub(super) fn loops_under(dir: &Path) -> Vec<(PathBuf, PathBuf)> {
    let devices = entries(Path::new("/sys/block"));
    let devices = devices.filter_map(|it| Some(Path::new("/dev").join(it.file_name()?)));
    let loops = devices.map(|device| (device.clone(), loop_file(&device)));
    loops.filter(|(_, file)| file.starts_with(dir)).collect()
}

fn loop_file(device: &Path) -> PathBuf {
    let sysfs = Path::new("/sys/block").join(device.file_name().unwrap_or_default());
    read(&sysfs.join("loop/backing_file")).trim_end().into()
}

/// Thaws and unmounts what is on a loop device, and detaches it, if it still has this file.
pub(super) fn take_away(device: &Path, file: &Path) {
    // While it is open, its number cannot go to another test.
    let held = fs::File::open(device).and_then(|it| Ok((it.metadata()?.rdev(), it)));
    let Some((number, _held)) = held.ok().filter(|_| loop_file(device) == file) else {
        return;
    };
    let quietly = |program: &str, flag: &str, path: &Path| {
        let _ = Command::new(program).arg(flag).arg(path).output();
    };
    let number = format!("{}:{}", major(number), minor(number));
    let table = read(Path::new("/proc/self/mountinfo"));
    for line in table.lines().rev() {
        if let [_, _, on, _, point, ..] = line.split(' ').collect::<Vec<_>>()[..]
            && on == number
        {
            if thread::panicking() {
                quietly("fsfreeze", "--unfreeze", point.as_ref());
            }
            let _ = unmount(point, UnmountFlags::DETACH);
        }
    }
    quietly("losetup", "--detach", device);
}

/// The sidecar makes what is under a mount immutable.
pub fn unseal(path: &Path) {
    let Ok(found) = path.symlink_metadata() else {
        return;
    };
    if (found.is_dir() || (found.is_file() && found.len() == 0))
        && let Ok(file) = fs::File::open(path)
        && let Ok(flags) = ioctl_getflags(&file)
        && flags.contains(IFlags::IMMUTABLE)
    {
        let _ = ioctl_setflags(&file, flags - IFlags::IMMUTABLE);
    }
    if found.is_dir() {
        entries(path).for_each(|child| unseal(&child));
    }
}

pub(super) fn kill(pid: u32) {
    if let Some(pid) = pid.try_into().ok().and_then(Pid::from_raw) {
        let _ = kill_process(pid, Signal::KILL);
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// Searches one of a process's lists. Those of a dead process are empty.
fn has_entry(pid: u32, list: &str, entry: &[u8]) -> bool {
    let list = fs::read(format!("/proc/{pid}/{list}")).unwrap_or_default();
    list.split(|byte| *byte == 0).any(|it| it == entry)
}

/// One of the workspace's programs, from the build that this one belongs to.
pub fn binary(name: &str) -> PathBuf {
    let this = env::current_exe().unwrap();
    let mut candidates = this.ancestors().skip(1).take(2).map(|dir| dir.join(name));
    let found = candidates.find(|path| path.is_file());
    found.unwrap_or_else(|| panic!("{name} is not built; run `make build` first"))
}

/// A loopback port that was free a moment ago.
pub fn free_port() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.local_addr().unwrap().port()
}
