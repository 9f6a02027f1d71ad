//! Named points at which a test can have the process killed. Debug builds only.

use std::{env, fmt::Display, sync::LazyLock};

use rustix::process::{Signal, getpid, kill_process};

static CRASH_AT: LazyLock<Option<String>> = LazyLock::new(|| env::var("DISKWARD_CRASH_AT").ok());

pub fn point(name: impl Display) {
    if cfg!(debug_assertions) && CRASH_AT.as_ref().is_some_and(|at| *at == name.to_string()) {
        let _ = kill_process(getpid(), Signal::KILL);
    }
}

pub fn imitated_boot_id() -> Option<String> {
    env::var("DISKWARD_BOOT_ID")
        .ok()
        .filter(|_| cfg!(debug_assertions))
}
