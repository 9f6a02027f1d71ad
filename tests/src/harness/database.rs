//! A throwaway PostgreSQL server, on loopback and behind a password.

use std::{
    fs,
    os::unix::{fs::chown, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use super::{Need, Output, Process, Signal, World, eventually, free_port};

/// The server refuses to run as root.
const NOBODY: u32 = 65534;

pub struct Database {
    process: Option<Process>,
    bin: PathBuf,
    dir: PathBuf,
    port: u16,
    world: World,
}

impl Database {
    /// A running server. On `None` the test has been reported as not run, and should return.
    #[track_caller]
    pub fn new(world: &World) -> Option<Self> {
        fs::create_dir(world.path("postgres")).unwrap();
        Self::in_dir(world, &world.path("postgres"))
    }

    /// The same, in an empty directory.
    #[track_caller]
    pub fn in_dir(world: &World, dir: &Path) -> Option<Self> {
        let initdb = Need::POSTGRESQL.meet()?.canonicalize().unwrap();
        let mut database = Self {
            process: None,
            bin: initdb.parent().unwrap().to_owned(),
            dir: dir.to_owned(),
            port: 0,
            world: world.clone(),
        };

        database.give(&database.dir());
        database.give(&world.write("password", format!("{}\n", uuid::Uuid::new_v4())));
        // Where it can be had, a collation that does not sort bytewise, as is usual.
        let made = ["--locale-provider=icu --icu-locale=en", ""]
            .iter()
            .any(|collation| {
                let flags =
                    "--no-sync --auth=password --pwfile=password -U diskward -E UTF8 --locale=C";
                let mut initdb = database.command("initdb");
                initdb.args(flags.split(' ').chain(collation.split_whitespace()));
                world.serve("postgres", &mut initdb).wait().status.success()
            });
        assert!(made, "initdb failed");
        database.port = free_port();
        database.start();
        Some(database)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn dir(&self) -> PathBuf {
        self.dir.clone()
    }

    /// A second server, on a copy of its directory.
    #[track_caller]
    pub fn start_copy(&self, dir: &Path) -> Self {
        // It names the first server, which is running.
        fs::remove_file(dir.join("postmaster.pid")).unwrap();
        let mut copy = Self {
            process: None,
            bin: self.bin.clone(),
            dir: dir.to_owned(),
            port: free_port(),
            world: self.world.clone(),
        };
        copy.start();
        copy
    }

    pub fn password_file(&self) -> PathBuf {
        self.world.path("password")
    }

    /// The `[cluster]` table of a member that reaches the server through this port.
    pub fn table(&self, member: &str, lease: &str, port: u16) -> String {
        format!(
            "[cluster]\npostgres = 'postgresql://diskward@127.0.0.1:{port}/postgres'\n\
             password_file = {:?}\nmember = '{member}'\nlease = '{lease}'",
            self.password_file()
        )
    }

    /// Hands a file to the server's user.
    pub fn give(&self, path: &Path) {
        if rustix::process::geteuid().is_root() {
            chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    #[track_caller]
    pub fn start(&mut self) {
        let settings = "-h 127.0.0.1 -c unix_socket_directories=. -c shared_buffers=32MB";
        let mut postgres = self.command("postgres");
        postgres
            .args(settings.split(' '))
            .args(["-p", &self.port.to_string()]);
        let mut process = self.world.serve("postgres", &mut postgres);
        eventually("PostgreSQL to be ready", || {
            assert_eq!(process.status(), None, "PostgreSQL ended");
            let lock = fs::read_to_string(self.dir().join("postmaster.pid"));
            lock.is_ok_and(|lock| lock.lines().any(|line| line.trim() == "ready"))
        });
        self.process = Some(process);
    }

    /// Stops it as a crash would, so that its next start replays the log.
    #[track_caller]
    pub fn crash(&mut self) {
        if let Some(mut process) = self.process.take()
            && process.status().is_none()
        {
            process.signal(Signal::QUIT);
            drop(process.wait());
        }
    }

    /// Runs SQL, and returns what it prints.
    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.client("psql", &["-X", "-A", "-t", "-c", sql])
    }

    /// The statements that would make the database again.
    #[track_caller]
    pub fn dump(&self) -> String {
        let dump = self.client("pg_dump", &["--column-inserts", "--no-owner"]);
        let is_noise = |line: &str| {
            line.is_empty()
                || ["--", "\\", "SET ", "SELECT "]
                    .iter()
                    .any(|start| line.starts_with(start))
        };
        dump.split_inclusive('\n')
            .filter(|line| !is_noise(line.trim_end()))
            .collect()
    }

    #[track_caller]
    fn client(&self, program: &str, args: &[&str]) -> String {
        let output: Output = self.spawn_client(program, args).wait();
        assert!(output.status.success(), "{output}");
        output.stdout.trim().to_owned()
    }

    /// Starts one of PostgreSQL's client programs.
    pub fn spawn_client(&self, program: &str, args: &[&str]) -> Process {
        let password = fs::read_to_string(self.password_file()).unwrap();
        let mut client = self.command(program);
        client
            .args("-h 127.0.0.1 -U diskward -d postgres".split(' '))
            .args(["-p", &self.port.to_string()])
            .args(args)
            .env("PGPASSWORD", password.trim());
        self.world.spawn(&mut client)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.world.command(self.bin.join(program));
        command.env("PGDATA", self.dir()).env("HOME", self.dir());
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Database {
    /// A server that is simply killed leaves its shared memory behind.
    fn drop(&mut self) {
        self.crash();
    }
}
