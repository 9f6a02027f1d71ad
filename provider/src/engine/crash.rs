//! Named points at which a test can have the process killed, or held up. Debug builds only.

use std::{env, fmt::Display, fs, path::PathBuf, sync::LazyLock, time::Duration};

use rustix::process::{Signal, getpid, kill_process};

static CRASH_AT: LazyLock<Option<String>> = LazyLock::new(|| env::var("DISKWARD_CRASH_AT").ok());

pub fn point(name: impl Display) {
    if cfg!(debug_assertions) && CRASH_AT.as_ref().is_some_and(|at| *at == name.to_string()) {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}

/// Waits while the directory `DISKWARD_HOLDS` has a file of this name, and says so in the file.
pub async fn hold(name: &str) {
    let Some(holds) = env::var_os("DISKWARD_HOLDS").filter(|_| cfg!(debug_assertions)) else {
        return;
    };
    let file = PathBuf::from(holds).join(name);
    if let Ok(mut held) = fs::File::options().append(true).open(&file) {
        let _ = std::io::Write::write_all(&mut held, b"held");
    }
    while file.exists() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn imitated_boot_id() -> Option<String> {
    env::var("DISKWARD_BOOT_ID")
        .ok()
        .filter(|_| cfg!(debug_assertions))
}
