//! Ends a supervised plugin, including one that outlived us.
//!
//! Each run has a file with its boot id, process id and start time, which together never name
//! another process. We could be killed between starting the plugin and writing that, so the file
//! is first locked and made the plugin's standard input: while it is empty, whoever holds it is
//! the plugin. Nothing is synced, because a plugin does not outlive the machine.
//!
//! The file also holds its own device and inode. A copy of it, in a copied state directory,
//! names a plugin that is another sidecar's, and ends nothing.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::task::JoinSet;

use super::blocking;
use crate::{config::Config, model::PluginName};

/// How long each signal is given to work.
const GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(10);
/// Under the state directory.
const DIRECTORY: &str = "plugins";
/// Longer than ending a run takes, unless the file system hangs.
pub(super) const LIMIT: Duration = Duration::from_secs(30);

/// Ends the runs that no supervisor will take over, because their plugin has been renamed or
/// removed, or has lost its command. The caller holds the state directory's lock.
pub async fn end_strays(config: &Config) {
    let supervised: Vec<_> = (config.plugins.iter())
        .filter(|(_, plugin)| plugin.command.is_some())
        .map(|(name, _)| PidFile::path(&config.state_dir, name))
        .collect();
    let entries = fs::read_dir(config.state_dir.join(DIRECTORY));
    let strays = (entries.into_iter().flatten().flatten())
        .filter(|entry| entry.file_type().is_ok_and(|it| it.is_file()))
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|it| it == "pid"))
        .filter(|path| !supervised.contains(path));
    let end = |path: PathBuf| async move {
        let file = path.display().to_string();
        match blocking("ending the plugin", LIMIT, move || retire_stray(&path)).await {
            Ok(false) => {}
            Ok(true) => tracing::info!(
                file,
                "cleared up after a plugin that we no longer supervise"
            ),
            Err(why) => tracing::warn!(file, %why, "cannot end a plugin that we used to supervise"),
        }
    };
    strays.map(end).collect::<JoinSet<()>>().join_all().await;
}

/// Says whether the file was ours. A plugin may keep a pid file of its own here.
fn retire_stray(path: &Path) -> Result<bool, String> {
    let text = fs::read(path).map_err(unusable(path))?;
    let is_ours = text.is_empty() || Record::parse(&String::from_utf8_lossy(&text)).is_some();
    if is_ours {
        PidFile::retire(path)?;
    }
    Ok(is_ours)
}

/// The line in the file: `PID STARTED BOOT DEVICE:INODE`.
struct Record<'a> {
    pid: u32,
    identity: &'a str,
    place: (u64, u64),
}

impl<'a> Record<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (identity, place) = text.split_once('\n')?.0.rsplit_once(' ')?;
        let (device, inode) = place.split_once(':')?;
        let [pid, _started, _boot] = identity.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            pid: pid.parse().ok()?,
            identity,
            place: (device.parse().ok()?, inode.parse().ok()?),
        })
    }
}

fn place(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|it| (it.dev(), it.ino()))
}

/// The locked file of a run that is about to start.
pub(super) struct PidFile(File);

impl PidFile {
    pub fn path(state_dir: &Path, plugin: &PluginName) -> PathBuf {
        state_dir.join(DIRECTORY).join(format!("{plugin}.pid"))
    }

    /// Ends the run that the file at `path` describes, and puts an empty file in its place.
    pub fn take_over(path: &Path) -> Result<Self, String> {
        // A new file, since a helper that the old run detached may keep the old one locked.
        Self::retire(path)?;
        Self::create(path).map_err(unusable(path))
    }

    /// Ends the run that the file at `path` describes, and removes the file.
    fn retire(path: &Path) -> Result<(), String> {
        let mut old = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            opened => opened.map_err(unusable(path))?,
        };
        let mut text = Vec::new();
        old.read_to_end(&mut text).map_err(unusable(path))?;
        match Record::parse(&String::from_utf8_lossy(&text)) {
            Some(record) if record.place != place(&old).map_err(unusable(path))? => {}
            Some(record) => end_recorded(&old, &record)?,
            None => end_unrecorded(&old)?,
        }
        fs::remove_file(path).map_err(unusable(path))
    }

    fn create(path: &Path) -> io::Result<Self> {
        if let Some(dir) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        }
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        file.try_lock()?;
        Ok(Self(file))
    }

    /// It shares our lock, and our position at the end of the file, so it reads as empty.
    pub fn as_stdin(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub fn write(self, pid: u32) -> io::Result<()> {
        Task::read(pid).map_or(Ok(()), |task| self.record(&task))
    }

    fn record(mut self, task: &Task) -> io::Result<()> {
        let (device, inode) = place(&self.0)?;
        let line = format!("{} {device}:{inode}\n", task.identity());
        self.0.write_all(line.as_bytes())
    }
}

fn unusable(path: &Path) -> impl FnOnce(io::Error) -> String {
    move |error| format!("cannot use {}: {error}; check state_dir", path.display())
}

fn end_recorded(file: &File, record: &Record<'_>) -> Result<(), String> {
    // A wrapper script may have died and left the real plugin in its group.
    let is_ours = |task: Task| {
        task.group == record.pid && (task.identity() == record.identity || task.reads(file))
    };
    match tasks().any(is_ours) {
        true => end_group(record.pid),
        false => Ok(()),
    }
}

fn end_unrecorded(file: &File) -> Result<(), String> {
    let deadline = Instant::now() + GRACE;
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        if Instant::now() > deadline {
            return Err(
                "an earlier copy of the plugin still runs, out of our reach; stop it by hand"
                    .into(),
            );
        }
        let leaders: Vec<_> = tasks()
            .filter(|task| task.reads(file))
            .map(|task| task.pid)
            .collect();
        end(|task| leaders.contains(&task.group) || task.reads(file))?;
        sleep(POLL);
    }
    Ok(())
}

pub(super) fn end_group(group: u32) -> Result<(), String> {
    end(|task| task.group == group)
}

/// SIGTERM, and SIGKILL for what that does not end.
fn end(is_doomed: impl Fn(&Task) -> bool) -> Result<(), String> {
    let mut survivors = Vec::new();
    for signal in [Signal::TERM, Signal::KILL] {
        let deadline = Instant::now() + GRACE;
        let mut signalled = Vec::new();
        while Instant::now() < deadline {
            survivors = tasks().filter(&is_doomed).map(|task| task.pid).collect();
            if survivors.is_empty() {
                return Ok(());
            }
            for &pid in survivors.iter().filter(|pid| !signalled.contains(*pid)) {
                // A failure shows as a survivor.
                let _ = Pid::from_raw(pid.cast_signed()).map(|pid| kill_process(pid, signal));
            }
            signalled.clone_from(&survivors);
            sleep(POLL);
        }
    }
    Err(format!(
        "the plugin's processes {survivors:?} outlived SIGKILL; look for a hung device or mount"
    ))
}

/// A process that has not exited.
struct Task {
    pid: u32,
    group: u32,
    /// In ticks since the boot.
    started: u64,
}

impl Task {
    fn read(pid: u32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        Self::parse(pid, &String::from_utf8_lossy(&stat))
    }

    fn parse(pid: u32, stat: &str) -> Option<Self> {
        // The fields of proc_pid_stat(5) from the third on. The second may hold anything.
        let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3).copied();
        // A zombie's other threads may still hold its files.
        let has_exited = matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1");
        let (group, started) = (field(5)?.parse().ok()?, field(22)?.parse().ok()?);
        (!has_exited).then_some(Self {
            pid,
            group,
            started,
        })
    }

    fn identity(&self) -> String {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        format!("{} {} {}", self.pid, self.started, boot.trim())
    }

    /// Whether `file` is its standard input.
    fn reads(&self, file: &File) -> bool {
        match (
            fs::metadata(format!("/proc/{}/fd/0", self.pid)),
            file.metadata(),
        ) {
            (Ok(stdin), Ok(file)) => (stdin.dev(), stdin.ino()) == (file.dev(), file.ino()),
            _ => false,
        }
    }
}

fn tasks() -> impl Iterator<Item = Task> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|pid| *pid != std::process::id())
        .filter_map(Task::read)
}

#[cfg(test)]
mod tests {
    use std::{
        os::unix::process::{CommandExt, ExitStatusExt},
        process::{Child, Command, Stdio},
    };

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

    struct Sleeper(Child);

    impl Sleeper {
        fn start(stdin: impl Into<Stdio>) -> Self {
            Self(
                Command::new("sleep")
                    .arg("600")
                    .stdin(stdin)
                    .process_group(0)
                    .spawn()
                    .unwrap(),
            )
        }

        fn ending_signal(&mut self) -> Option<i32> {
            self.0.try_wait().unwrap()?.signal()
        }
    }

    impl Drop for Sleeper {
        fn drop(&mut self) {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }

    #[test]
    fn a_recorded_copy_is_ended_even_if_it_let_go_of_the_lock() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("p.pid");
        let mut old = Sleeper::start(Stdio::null());
        PidFile::take_over(&path)
            .unwrap()
            .write(old.0.id())
            .unwrap();
        PidFile::take_over(&path).unwrap();
        assert_eq!(old.ending_signal(), Some(Signal::TERM.as_raw()));
    }

    #[test]
    fn a_copy_that_we_died_too_soon_to_record_is_ended() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("p.pid");
        let mut old = Sleeper::start(PidFile::take_over(&path).unwrap().as_stdin().unwrap());
        PidFile::take_over(&path).unwrap();
        assert_eq!(old.ending_signal(), Some(Signal::TERM.as_raw()));
    }

    #[test]
    fn a_stranger_with_the_recorded_pid_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("p.pid");
        let mut stranger = Sleeper::start(Stdio::null());
        let mut earlier = Task::read(stranger.0.id()).unwrap();
        earlier.started -= 1;
        PidFile::create(&path).unwrap().record(&earlier).unwrap();
        PidFile::take_over(&path).unwrap();
        assert_eq!(stranger.0.try_wait().unwrap(), None);
    }

    #[test]
    fn a_copy_of_the_file_ends_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let (path, copy) = (dir.path().join("p.pid"), dir.path().join("copy.pid"));
        let file = PidFile::take_over(&path).unwrap();
        let mut live = Sleeper::start(file.as_stdin().unwrap());
        file.write(live.0.id()).unwrap();
        fs::copy(&path, &copy).unwrap();
        PidFile::take_over(&copy).unwrap();
        assert_eq!(live.0.try_wait().unwrap(), None);

        assert_eq!(retire_stray(&path), Ok(true));
        assert_eq!(live.ending_signal(), Some(Signal::TERM.as_raw()));
    }
}
