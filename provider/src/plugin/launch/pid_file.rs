//! The record of a plugin's run, by which a later sidecar finds it.
//!
//! Each run has a file with its boot id, process id and start time, which together never name
//! another process. We could be killed between starting the plugin and writing that, so the file
//! is first locked and made the plugin's standard input: while it is empty, whoever holds it is
//! the plugin. Nothing is synced, because a plugin does not outlive the machine.
//!
//! The file also holds its own device and inode. A copy of it, in a copied state directory,
//! names a plugin that is another sidecar's, and finds nothing.

use std::{
    ffi::OsStr,
    fs::{self, File, OpenOptions, TryLockError},
    io::{self, ErrorKind, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    thread::sleep,
    time::Instant,
};

use serde::{Deserialize, Serialize};
use serde_json::json;
use uuid::Uuid;

use crate::{
    config::{Command, PluginConfig, Program},
    host::{
        boot,
        mounts::servers::terminate_idle,
        permissions::make_private_dir,
        process::{self, GRACE, POLL, Process},
    },
    model::PluginName,
};

/// Under the state directory.
const DIRECTORY: &str = "plugins";
/// In the name of a run that is set aside, before its process id. No plugin's name has it.
const ASIDE: char = '@';

/// Where a run's files are.
#[derive(Clone, PartialEq)]
pub(in crate::plugin) struct Files {
    pub(super) pid: PathBuf,
}

impl Files {
    pub fn of(state_dir: &Path, plugin: &PluginName) -> Self {
        let pid = state_dir.join(DIRECTORY).join(format!("{plugin}.pid"));
        Self { pid }
    }

    /// Those of every run. A plugin may keep a pid file of its own here, which is left out.
    pub(super) fn all(state_dir: &Path) -> Vec<Self> {
        let is_ours = |text: Vec<u8>| {
            text.is_empty() || Record::parse(&String::from_utf8_lossy(&text)).is_some()
        };
        let entries = fs::read_dir(state_dir.join(DIRECTORY));
        (entries.into_iter().flatten().flatten())
            .filter(|entry| entry.file_type().is_ok_and(|it| it.is_file()))
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|it| it == "pid"))
            .filter(|path| fs::read(path).is_ok_and(is_ours))
            .map(|pid| Self { pid })
            .collect()
    }

    /// What the plugin writes while no sidecar reads it.
    pub(super) fn spool(&self) -> PathBuf {
        self.pid.with_extension("spool")
    }

    /// Whether an operator has stopped the plugin.
    pub fn is_stopped(&self) -> bool {
        self.stop_mark().exists()
    }

    pub fn mark_stopped(&self, is_stopped: bool) -> io::Result<()> {
        let mark = self.stop_mark();
        let marked = match (is_stopped, self.is_stopped()) {
            (true, false) => (self.make_directory()).and_then(|()| File::create(&mark)?.sync_all()),
            (false, true) => fs::remove_file(&mark),
            _ => Ok(()),
        };
        marked.map_err(unusable(&mark))
    }

    fn stop_mark(&self) -> PathBuf {
        self.pid.with_extension("stopped")
    }

    fn stem(&self) -> String {
        let stem = self.pid.file_stem().unwrap_or_default();
        stem.to_string_lossy().into_owned()
    }

    pub(super) fn plugin(&self) -> String {
        self.stem().split(ASIDE).take(1).collect()
    }

    pub(super) fn is_aside(&self) -> bool {
        self.stem().contains(ASIDE)
    }

    /// Names that leave the plugin's own free for another run.
    pub(super) fn aside(&self, group: u32) -> Self {
        let name = format!("{}{ASIDE}{group}.pid", self.plugin());
        let pid = self.pid.with_file_name(name);
        Self { pid }
    }

    pub(super) fn move_to(&self, other: &Self) -> io::Result<()> {
        // Whoever finds no spool makes one.
        let _ = fs::rename(self.spool(), other.spool());
        fs::rename(&self.pid, &other.pid).map_err(unusable(&self.pid))
    }

    pub(super) fn make_directory(&self) -> io::Result<()> {
        self.pid.parent().map_or(Ok(()), make_private_dir)
    }

    /// The run that they describe, if any of it is left.
    pub(super) fn find(&self) -> io::Result<Option<Run>> {
        match self.read()? {
            Some((file, text)) => Run::find(&file, &text).map_err(unusable(&self.pid)),
            None => Ok(None),
        }
    }

    fn read(&self) -> io::Result<Option<(File, String)>> {
        let mut file = match File::open(&self.pid) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(unusable(&self.pid))?,
        };
        let mut text = Vec::new();
        file.read_to_end(&mut text).map_err(unusable(&self.pid))?;
        Ok(Some((file, String::from_utf8_lossy(&text).into_owned())))
    }

    /// Ends the run and removes its pid file. If a mount depends on a part of it, that part is
    /// spared and the file is set aside.
    pub(super) fn retire(&self) -> io::Result<()> {
        let Some((file, text)) = self.read()? else {
            return Ok(());
        };
        let run = Run::find(&file, &text).map_err(unusable(&self.pid))?;
        let spared = match (&run, Record::parse(&text)) {
            (_, None) => end_unrecorded(&file)?,
            (Some(run), Some(_)) => terminate_idle(|it| it.group == run.group)?,
            (None, Some(_)) => false,
        };
        match run.filter(|_| spared) {
            // It is to be taken back, so it keeps its name.
            Some(run) if run.leader.is_some_and(|it| it.is_alive()) => {
                return Err(io::Error::other(
                    "the plugin has just begun to serve a mount",
                ));
            }
            Some(run) => fs::rename(&self.pid, self.aside(run.group).pid),
            None => fs::remove_file(&self.pid),
        }
        .map_err(unusable(&self.pid))
    }
}

/// What a run was started with.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Launch {
    pub endpoint: PathBuf,
    pub node_endpoint: Option<PathBuf>,
    /// A digest, since arguments and the environment can hold credentials.
    pub command: Uuid,
}

impl Launch {
    pub fn new(config: &PluginConfig, command: &Command) -> Self {
        let args = command.args.iter().map(|it| it.as_os_str());
        let whole = match &command.program {
            Program::File(file) => {
                let paths = [&file.dir, &file.path].map(|it| it.as_os_str());
                let words = paths.into_iter().chain(args).map(OsStr::to_string_lossy);
                json!([Vec::from_iter(words), command.env])
            }
            Program::Image(it) => {
                let args = Vec::from_iter(args.map(OsStr::to_string_lossy));
                let binds = Vec::from_iter(it.host_paths.iter().map(ToString::to_string));
                let paths = (binds, it.mount_root.to_string_lossy());
                json!([
                    it.image.to_string(),
                    it.entrypoint,
                    args,
                    command.env,
                    paths
                ])
            }
        };
        Self {
            endpoint: config.endpoint.clone(),
            node_endpoint: config.node_endpoint.clone(),
            command: Uuid::new_v5(&Uuid::NAMESPACE_OID, whole.to_string().as_bytes()),
        }
    }
}

/// A process group that we started, and that still has members.
pub(super) struct Run {
    pub group: u32,
    /// The process that we started.
    pub leader: Option<Process>,
    /// Earlier releases did not record it, and a full disk may not have.
    pub launch: Option<Launch>,
}

impl Run {
    fn find(file: &File, text: &str) -> io::Result<Option<Self>> {
        let Some(record) = Record::parse(text) else {
            let first = (process::others().filter(|it| it.has(0, file)))
                .min_by_key(|it| (it.started, it.pid));
            return Ok(first.map(|it| Self {
                group: it.group,
                leader: Some(it).filter(|it| it.pid == it.group),
                launch: None,
            }));
        };
        if record.file_id != file_id(file)? {
            return Ok(None);
        }
        let leader = Process::read(record.pid).filter(|it| identity(it) == record.identity);
        let launch: Option<Launch> =
            (text.lines().nth(1)).and_then(|it| serde_json::from_str(it).ok());
        // A wrapper script may have died and left the real plugin in its group.
        let is_ours = |it: Process| {
            let told = |launch: &Launch| endpoint(&it).as_ref() == Some(&launch.endpoint);
            it.group == record.pid && (it.has(0, file) || launch.as_ref().is_some_and(told))
        };
        let is_running = leader.is_some() || process::others().any(is_ours);
        Ok(is_running.then_some(Self {
            group: record.pid,
            leader,
            launch,
        }))
    }

    pub fn endpoint(&self) -> Option<PathBuf> {
        match &self.launch {
            Some(launch) => Some(launch.endpoint.clone()),
            None => endpoint(&self.leader?),
        }
    }
}

/// The first line in the file: `PID STARTED BOOT DEVICE:INODE`. The second is the [`Launch`].
struct Record<'a> {
    pid: u32,
    identity: &'a str,
    file_id: (u64, u64),
}

impl<'a> Record<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (identity, file_id) = text.split_once('\n')?.0.rsplit_once(' ')?;
        let (device, inode) = file_id.split_once(':')?;
        let [pid, _started, _boot] = identity.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            pid: pid.parse().ok()?,
            identity,
            file_id: (device.parse().ok()?, inode.parse().ok()?),
        })
    }
}

/// It never names another process.
fn identity(Process { pid, started, .. }: &Process) -> String {
    format!("{pid} {started} {}", boot::id().unwrap_or_default())
}

/// The socket that a process was told to serve.
fn endpoint(process: &Process) -> Option<PathBuf> {
    let url = process.env_var("CSI_ENDPOINT")?;
    Some(OsStr::from_bytes(url.as_bytes().strip_prefix(b"unix://")?).into())
}

fn file_id(file: &File) -> io::Result<(u64, u64)> {
    file.metadata().map(|it| (it.dev(), it.ino()))
}

/// The locked file of a run that is about to start.
pub(super) struct PidFile(File);

impl PidFile {
    /// Retires the run that the files describe, and puts an empty file in its place.
    pub fn take_over(files: &Files) -> io::Result<Self> {
        // A new file, since a helper that the old run detached may keep the old one locked.
        files.retire()?;
        Self::create(files).map_err(unusable(&files.pid))
    }

    fn create(files: &Files) -> io::Result<Self> {
        files.make_directory()?;
        let mut options = OpenOptions::new();
        options.read(true).write(true).create_new(true).mode(0o600);
        let file = options.open(&files.pid)?;
        file.try_lock()?;
        Ok(Self(file))
    }

    /// It shares our lock, and our position at the end of the file, so it reads as empty.
    pub fn as_stdin(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub fn write(self, pid: u32, launch: &Launch) -> io::Result<()> {
        Process::read(pid).map_or(Ok(()), |it| self.record(&it, launch))
    }

    fn record(mut self, process: &Process, launch: &Launch) -> io::Result<()> {
        let (device, inode) = file_id(&self.0)?;
        let launch = serde_json::to_string(launch).unwrap_or_default();
        let lines = format!("{} {device}:{inode}\n{launch}\n", identity(process));
        self.0.write_all(lines.as_bytes())
    }
}

fn unusable(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    let path = path.display();
    move |error| io::Error::other(format!("cannot use {path}: {error}; check state_dir"))
}

/// Says whether any process was spared.
fn end_unrecorded(file: &File) -> io::Result<bool> {
    let deadline = Instant::now() + GRACE;
    while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        if Instant::now() > deadline {
            return Err(io::Error::other(
                "an earlier copy of the plugin is still running, and diskward cannot stop it; stop it by hand",
            ));
        }
        let leaders: Vec<_> = process::others()
            .filter(|it| it.has(0, file))
            .map(|it| it.pid)
            .collect();
        if terminate_idle(|it| leaders.contains(&it.group) || it.has(0, file))? {
            return Ok(true);
        }
        sleep(POLL);
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use std::{
        os::unix::process::{CommandExt, ExitStatusExt},
        process::{Child, Command, Stdio},
    };

    use rustix::process::Signal;

    use super::*;

    fn files(dir: &tempfile::TempDir, plugin: &str) -> Files {
        let files = Files::of(dir.path(), &plugin.parse().unwrap());
        files.make_directory().unwrap();
        files
    }

    fn launch() -> Launch {
        Launch {
            endpoint: "/csi.sock".into(),
            node_endpoint: None,
            command: Uuid::nil(),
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
        let path = files(&dir, "p");
        let mut old = Sleeper::start(Stdio::null());
        PidFile::take_over(&path)
            .unwrap()
            .write(old.0.id(), &launch())
            .unwrap();
        PidFile::take_over(&path).unwrap();
        assert_eq!(old.ending_signal(), Some(Signal::TERM.as_raw()));
    }

    #[test]
    fn a_copy_that_we_died_too_soon_to_record_is_ended() {
        let dir = tempfile::tempdir().unwrap();
        let path = files(&dir, "p");
        let mut old = Sleeper::start(PidFile::take_over(&path).unwrap().as_stdin().unwrap());
        PidFile::take_over(&path).unwrap();
        assert_eq!(old.ending_signal(), Some(Signal::TERM.as_raw()));
    }

    #[test]
    fn another_process_with_the_recorded_pid_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = files(&dir, "p");
        let mut stranger = Sleeper::start(Stdio::null());
        let mut earlier = Process::read(stranger.0.id()).unwrap();
        earlier.started -= 1;
        PidFile::create(&path)
            .unwrap()
            .record(&earlier, &launch())
            .unwrap();
        PidFile::take_over(&path).unwrap();
        assert_eq!(stranger.0.try_wait().unwrap(), None);
    }

    #[test]
    fn a_copy_of_the_file_ends_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let (path, copy) = (files(&dir, "p"), files(&dir, "copy"));
        let file = PidFile::take_over(&path).unwrap();
        let mut live = Sleeper::start(file.as_stdin().unwrap());
        file.write(live.0.id(), &launch()).unwrap();
        fs::copy(&path.pid, &copy.pid).unwrap();
        PidFile::take_over(&copy).unwrap();
        assert_eq!(live.0.try_wait().unwrap(), None);

        path.retire().unwrap();
        assert_eq!(live.ending_signal(), Some(Signal::TERM.as_raw()));
    }
}
