//! Other people's programs that some tests need.
//!
//! ```no_run
//! use diskward_tests::harness::Need;
//!
//! let Some(podman) = Need::PODMAN.meet() else { return };
//! ```

use std::{
    collections::BTreeSet,
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{Mutex, PoisonError},
    thread,
};

/// Set this variable to keep the tests from installing anything.
const NO_INSTALL: &str = "NO_INSTALL";

/// A program, and the Debian package that has it.
pub struct Need {
    program: &'static str,
    package: &'static str,
    /// The program is in the newest `VERSION/bin` under this, rather than on the `PATH`.
    versions: Option<&'static str>,
}

impl Need {
    /// Meeting it gives `initdb`, which has the server's other programs beside it.
    pub const POSTGRESQL: Self = Self {
        versions: Some("/usr/lib/postgresql"),
        ..Self::new("initdb", "postgresql")
    };
    pub const EXT4: Self = Self::new("mkfs.ext4", "e2fsprogs");
    pub const XFS: Self = Self::new("mkfs.xfs", "xfsprogs");
    pub const FINCORE: Self = Self::new("fincore", "util-linux-extra");
    pub const BSDTAR: Self = Self::new("bsdtar", "libarchive-tools");
    pub const ACL: Self = Self::new("setfacl", "acl");
    pub const ATTR: Self = Self::new("setfattr", "attr");
    pub const PODMAN: Self = Self::new("podman", "podman");
    pub const RUNC: Self = Self::new("runc", "runc");
    pub const BUSYBOX: Self = Self::new("busybox", "busybox-static");

    pub const fn new(program: &'static str, package: &'static str) -> Self {
        Self {
            program,
            package,
            versions: None,
        }
    }

    /// The program's path, after installing it if it is missing and we may.
    /// On `None` the test has been reported as not run, and should return.
    #[track_caller]
    pub fn meet(&self) -> Option<PathBuf> {
        static TRIED: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        // Held throughout, so that no test finds a package that is half installed.
        let mut tried = TRIED.lock().unwrap_or_else(PoisonError::into_inner);
        if self.find().is_none() && may_install() && tried.insert(self.package) {
            install(self.package);
        }
        let found = self.find();
        if found.is_none() {
            let (program, package) = (self.program, self.package);
            not_run(&format!(
                "it needs {program}; on Debian, `sudo apt-get install {package}` provides it"
            ));
        }
        found
    }

    /// The program's path, if it is installed.
    pub fn find(&self) -> Option<PathBuf> {
        let versions = self.versions.map(versions).unwrap_or_default();
        let path = env::var_os("PATH").unwrap_or_default();
        let dirs = versions.into_iter().chain(env::split_paths(&path));
        dirs.chain(["/usr/sbin".into()])
            .map(|dir| dir.join(self.program))
            .find(|path| path.is_file())
    }
}

/// Whether this is root. If not, the test has been reported as not run, and should return.
#[track_caller]
pub fn need_root() -> bool {
    if !is_root() {
        not_run("it needs root; `sudo -E make test` runs it");
    }
    is_root()
}

/// The last release of format 1. On `None` the test has been reported as not run, and should return.
#[track_caller]
pub fn released() -> Option<PathBuf> {
    let built = super::binary("diskward");
    let program = built.ancestors().nth(2)?.join("released/debug/diskward");
    if !program.is_file() {
        not_run("it needs the earlier release; `make released` builds it");
    }
    program.is_file().then_some(program)
}

/// Says that the calling test cannot run here, and why. Under CI, that fails it.
#[track_caller]
pub fn not_run(why: &str) {
    assert!(!is_set("CI"), "this test must run under CI, but {why}");
    not_run_even_under_ci(why);
}

/// As [`not_run`], for what no test may install.
pub fn not_run_even_under_ci(why: &str) {
    let thread = thread::current();
    say(&format!(
        "NOT RUN: {}: {why}",
        thread.name().unwrap_or("a test")
    ));
}

/// The test runner hides what a passing test prints with `eprintln!`, but not this.
fn say(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some_and(|value| !["", "0", "false"].iter().any(|no| value == *no))
}

fn may_install() -> bool {
    is_root() && !is_set(NO_INSTALL) && Path::new("/usr/bin/apt-get").is_file()
}

fn install(package: &str) {
    say(&format!(
        "installing Debian's {package} for the tests; {NO_INSTALL}=1 forbids that"
    ));
    let install = ["install", "--yes", "--no-install-recommends", package];
    for words in [&["update"][..], &install] {
        let output = Command::new("apt-get")
            .args(["-o", "DPkg::Lock::Timeout=300"])
            .args(words)
            .env("DEBIAN_FRONTEND", "noninteractive")
            .stdin(Stdio::null())
            .output();
        let problem = match output {
            Ok(output) if output.status.success() => continue,
            Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
            Err(error) => error.to_string(),
        };
        say(&format!("`apt-get {}` failed: {problem}", words.join(" ")));
    }
}

/// Each `VERSION/bin` under a directory, newest first.
fn versions(parent: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let mut found: Vec<(u32, _)> = entries
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
        .collect();
    found.sort();
    let newest_first = found.into_iter().rev();
    newest_first.map(|(_, dir)| dir.join("bin")).collect()
}
