//! The process that copies one disk to another for the sidecar, which must never wait for a mount
//! itself. It ends when its input closes, as that does however the sidecar ends.

use std::{
    env,
    fs::File,
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    process::{self, ExitCode, Stdio},
    thread,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::{Meter, Root, duplicate};
use crate::{
    host::{erase::erase, tied},
    model::CopyProgress,
};

const ARGUMENT: &str = "--copy-disk";
const TELL_EVERY: Duration = Duration::from_millis(500);

/// A published path, and whether its plugin mounts.
#[derive(Clone, Serialize, Deserialize)]
pub struct End(pub PathBuf, pub bool);

#[derive(Serialize, Deserialize)]
pub enum Job {
    CheckEmpty(End),
    /// `is_again` if an earlier attempt may have written to `to`.
    Copy {
        from: End,
        to: End,
        is_again: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum News {
    Progress(CopyProgress),
    /// With why it failed, if it did.
    Ended(Option<String>),
}

/// Dropping it ends the work.
pub struct Running {
    _process: Child,
    news: Lines<BufReader<ChildStdout>>,
}

impl Running {
    pub fn start(job: &Job) -> io::Result<Self> {
        let mut command = Command::from(tied::helper(ARGUMENT));
        let command = command
            .arg(serde_json::to_string(job)?)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        let news = BufReader::new(process.stdout.take().ok_or(ErrorKind::BrokenPipe)?).lines();
        Ok(Self {
            _process: process,
            news,
        })
    }

    /// `None` if it was killed.
    pub async fn next(&mut self) -> Option<News> {
        serde_json::from_str(&self.news.next_line().await.ok()??).ok()
    }
}

/// Does the job, if this process was started for one.
pub fn serve() -> Option<ExitCode> {
    let mut words = env::args_os().skip(1);
    words.next().filter(|it| it == ARGUMENT)?;
    let job = serde_json::from_str(words.next()?.to_str()?).ok()?;
    let tell = |news| serde_json::to_string(&news).map(|it| writeln!(io::stdout(), "{it}"));
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    });
    let meter = Meter::start();
    let shown = meter.clone();
    thread::spawn(move || {
        loop {
            thread::sleep(TELL_EVERY);
            let _ = tell(News::Progress(shown.read()));
        }
    });
    let error = work(job, &meter).err();
    if error.is_none() && meter.read().is_verifying {
        let _ = tell(News::Progress(meter.read()));
    }
    let _ = tell(News::Ended(error.map(|it| it.to_string())));
    Some(ExitCode::SUCCESS)
}

fn work(job: Job, meter: &Meter) -> io::Result<()> {
    let (from, End(path, must_mount), is_again) = match job {
        Job::CheckEmpty(End(path, must_mount)) => {
            return Root::disk(&path, false, must_mount)?.check_empty();
        }
        Job::Copy { from, to, is_again } => (from, to, is_again),
    };
    let dir = path.parent().unwrap_or(Path::new("/"));
    // The helper of a sidecar that was killed may not have ended yet.
    let turn = File::open(dir)?;
    turn.lock()?;
    let (from, to) = (
        Root::disk(&from.0, false, from.1)?,
        Root::disk(&path, true, must_mount)?,
    );
    if is_again && to.is_tree() {
        erase(dir, must_mount && !path.is_symlink())?;
        // Or every file would inherit it.
        let _ = rustix::fs::fremovexattr(to.file(), "system.posix_acl_default");
    }
    duplicate(&from, &to, meter)
}
