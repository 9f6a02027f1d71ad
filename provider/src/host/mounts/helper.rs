//! The helper processes that touch mounts for the sidecar.
//!
//! A thread that waits for a FUSE server cannot be killed, and would keep this process from ever
//! ending. A helper does one job at a time, so ending one that hangs costs no other job anything.
//! It is kept for a moment afterwards, since starting it takes much longer than a probe.

use std::{
    env,
    ffi::OsString,
    io::{self, ErrorKind, Write},
    path::Path,
    process::{ExitCode, Stdio},
    sync::Mutex,
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
    time::{Instant, sleep, timeout},
};

use crate::{host::tied, support::sync::lock};

const ARGUMENT: &str = "--touch-mounts";
const KEPT_FOR: Duration = Duration::from_secs(1);
const MOST_KEPT: usize = 8;

/// The most recently used is last.
static IDLE: Mutex<Vec<(Helper, Instant)>> = Mutex::new(Vec::new());

struct Helper {
    process: Child,
    jobs: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Helper {
    fn idle_or_new() -> io::Result<Self> {
        while let Some((mut idle, _)) = lock(&IDLE).pop() {
            if idle.process.try_wait()?.is_none() {
                return Ok(idle);
            }
        }
        let mut process = Command::from(tied::helper(ARGUMENT))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (jobs, answers) = pipes.ok_or(ErrorKind::BrokenPipe)?;
        Ok(Self {
            process,
            jobs,
            answers: BufReader::new(answers),
        })
    }

    async fn exchange(&mut self, job: String) -> io::Result<String> {
        self.jobs.write_all((job + "\n").as_bytes()).await?;
        let mut answer = String::new();
        self.answers.read_line(&mut answer).await?;
        Ok(answer)
    }

    fn keep(self) {
        let mut idle = lock(&IDLE);
        if idle.len() < MOST_KEPT {
            idle.push((self, Instant::now()));
            tokio::spawn(async {
                sleep(KEPT_FOR).await;
                lock(&IDLE).retain(|(_, since)| since.elapsed() < KEPT_FOR);
            });
        }
    }
}

pub fn timed_out(limit: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("no answer within {limit:?}"))
}

/// Past the limit it ends only when the helper has, which may be never.
pub async fn ask<T: DeserializeOwned>(
    job: impl Serialize,
    path: &Path,
    limit: Duration,
) -> io::Result<T> {
    let job = serde_json::to_string(&(job, path.as_os_str()))?;
    let mut helper = Helper::idle_or_new()?;
    let Ok(answer) = timeout(limit, helper.exchange(job)).await else {
        helper.process.kill().await?;
        return Err(timed_out(limit));
    };
    let answer = serde_json::from_str(&answer?)?;
    helper.keep();
    Ok(answer)
}

/// Does jobs until the sidecar has no more, if this process was started as a helper.
pub fn serve<J: DeserializeOwned>(
    work: impl Fn(J, &Path) -> serde_json::Result<String>,
) -> Option<ExitCode> {
    env::args_os().nth(1).filter(|it| it == ARGUMENT)?;
    let served = io::stdin().lines().try_for_each(|line| {
        let (job, path): (J, OsString) = serde_json::from_str(&line?)?;
        writeln!(io::stdout(), "{}", work(job, path.as_ref())?)
    });
    Some(served.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}
