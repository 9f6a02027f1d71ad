//! A child process whose output goes to files, so that it never blocks on a pipe.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{Output, World, eventually_some};

/// Killed when dropped.
pub struct Process {
    child: Child,
    command: String,
    stdout: PathBuf,
    stderr: PathBuf,
    has_faketime: bool,
    /// Keeps the directory for as long as the process may use it.
    _world: World,
}

impl Process {
    /// Output is appended to the files, which may be one and the same.
    pub(super) fn spawn(
        world: &World,
        command: &mut Command,
        [stdout, stderr]: [PathBuf; 2],
    ) -> Self {
        let open = |path| {
            File::options()
                .create(true)
                .append(true)
                .open(path)
                .unwrap()
        };
        let program = Path::new(command.get_program()).file_name();
        let words = program.into_iter().chain(command.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let line = words.join(" ");
        let child = command.stdout(open(&stdout)).stderr(open(&stderr)).spawn();
        Self {
            child: child.unwrap_or_else(|error| panic!("cannot run `{line}`: {error}")),
            command: line,
            stdout,
            stderr,
            has_faketime: command
                .get_envs()
                .any(|(key, _)| key == "FAKETIME_TIMESTAMP_FILE"),
            _world: world.clone(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        // Once the child is reaped, its id may be another process's.
        assert_eq!(self.status(), None, "`{}` has ended", self.command);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// How it ended, if it has.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        let status = eventually_some(&format!("`{}` to end", self.command), || self.status());
        Output {
            command: self.command.clone(),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        // libfaketime leaves these behind, and they trip up a later process with the same id.
        if self.has_faketime {
            for name in ["faketime_shm", "sem.faketime_sem"] {
                let _ = fs::remove_file(format!("/dev/shm/{name}_{}", self.pid()));
            }
        }
    }
}

/// A file that may not exist yet, or may end in half a character.
pub(super) fn read(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}
