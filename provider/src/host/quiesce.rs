//! Running a schedule's `before` and `after`, so that no crash leaves an application quiesced.
//!
//! A helper outside our process group runs both. It runs `after` when its input closes, as that
//! does however we end, or when it has waited too long. Until then a file names the command, for
//! when the helper is killed too. Whoever has that file's lock has the duty.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Write},
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
    sync::mpsc,
    thread,
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};

use super::{process, tied, tools::Output};
use crate::model::Hooks;

const BOTH: &str = "--quiesce";
const AFTER_ALONE: &str = "--resume";
/// The variable by which `before` and all that it starts can be found.
const MARK: &str = "DISKWARD_QUIESCING";

#[derive(Serialize, Deserialize)]
pub struct Duty {
    pub hooks: Hooks,
    pub env: BTreeMap<String, String>,
}

/// What the helper says once each command has run.
#[derive(Default, Serialize, Deserialize)]
pub struct Ran {
    pub error: Option<String>,
    /// `after` did not wait to be asked for.
    pub was_early: bool,
}

/// An application that `before` may have quiesced.
pub struct Quiesced {
    file: PathBuf,
    helper: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Quiesced {
    /// Runs `before`, and also returns why that failed if it did.
    pub async fn begin(file: PathBuf, duty: Duty) -> io::Result<(Self, Option<String>)> {
        resume(&file).await?;
        let path = file.clone();
        super::blocking(move || record(&path, &duty)).await?;
        let mut quiesced = Self::start(BOTH, file)?;
        let ran = quiesced.answer().await;
        Ok((
            quiesced,
            ran.map_or(
                Some("the process that ran `before` was killed".into()),
                |it| it.error,
            ),
        ))
    }

    fn start(argument: &str, file: PathBuf) -> io::Result<Self> {
        let mut helper = Command::from(tied::helper(argument));
        let helper = helper
            .arg(&file)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut helper = helper.process_group(0).spawn()?;
        let answers = BufReader::new(helper.stdout.take().ok_or(ErrorKind::BrokenPipe)?).lines();
        Ok(Self {
            file,
            helper,
            answers,
        })
    }

    async fn answer(&mut self) -> Option<Ran> {
        serde_json::from_str(&self.answers.next_line().await.ok()??).ok()
    }

    /// `None` if the helper was killed.
    async fn last_answer(&mut self) -> Option<Ran> {
        drop(self.helper.stdin.take());
        let ran = self.answer().await;
        let _ = self.helper.wait().await;
        ran
    }

    /// Runs `after`.
    pub async fn end(mut self) -> Ran {
        match self.last_answer().await {
            Some(ran) => ran,
            None => Ran {
                error: resume(&self.file).await.err().map(|it| it.to_string()),
                was_early: true,
            },
        }
    }
}

/// Runs the `after` that a file still names, if there is that file.
pub async fn resume(file: &Path) -> io::Result<()> {
    if !tokio::fs::try_exists(file).await? {
        return Ok(());
    }
    let ran = Quiesced::start(AFTER_ALONE, file.to_owned())?
        .last_answer()
        .await;
    let error = ran.map_or(
        Some("the process that ran `after` was killed".into()),
        |it| it.error,
    );
    error.map_or(Ok(()), |it| Err(io::Error::other(it)))
}

/// Does so for all that an earlier run has left in a directory.
pub async fn resume_all(dir: PathBuf) {
    let is_whole = |it: &PathBuf| it.extension().is_some_and(|it| it == "json");
    let each = super::children(dir)
        .filter(is_whole)
        .map(|file| async move {
            if let Err(error) = resume(&file).await {
                tracing::error!(
                    "an application may still be quiesced for {}: {error}",
                    file.display()
                );
            }
        });
    tokio::task::JoinSet::from_iter(each).join_all().await;
}

fn record(path: &Path, duty: &Duty) -> io::Result<()> {
    let dir = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all(&serde_json::to_vec(duty)?)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    dir.ancestors()
        .take(2)
        .try_for_each(|it| File::open(it)?.sync_all())
}

/// Does the helper's part, if this process was started as one.
pub fn serve() -> Option<ExitCode> {
    let mut words = env::args_os().skip(1);
    let argument = words.next().filter(|it| it == BOTH || it == AFTER_ALONE)?;
    let last = discharge(words.next()?.as_ref(), argument == BOTH);
    say(&last.unwrap_or_else(|error| Ran {
        error: Some(error.to_string()),
        was_early: true,
    }));
    Some(ExitCode::SUCCESS)
}

/// The sidecar may have gone.
fn say(ran: &Ran) {
    let _ = serde_json::to_string(ran).map(|it| writeln!(io::stdout(), "{it}"));
}

fn discharge(path: &Path, with_before: bool) -> io::Result<Ran> {
    let file = File::open(path).and_then(|it| it.lock().map(|()| it));
    let file = match file {
        Ok(file) if file.metadata()?.nlink() > 0 => file,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ if with_before => return Err(io::Error::other("`before` was not run")),
        _ => return Ok(Ran::default()),
    };
    let duty: Duty = serde_json::from_reader(io::BufReader::new(&file))?;
    let mut was_early = false;
    // It is there while `before` may be running.
    let mark = path.with_extension("before");
    if with_before {
        let (closed, is_closed) = mpsc::channel();
        let (mut signals, told) = (Signals::new([SIGTERM, SIGINT, SIGHUP])?, closed.clone());
        thread::spawn(move || signals.forever().try_for_each(|_| told.send(true)));
        File::create(&mark)?;
        let error = duty.run("before", &duty.hooks.before, Some(&mark));
        fs::remove_file(&mark)?;
        say(&Ran { error, was_early });
        thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            closed.send(false)
        });
        was_early = is_closed.recv_timeout(duty.hooks.timeout).unwrap_or(true);
    } else if mark.exists() {
        // What it has started could otherwise take effect after `after`.
        let _ = process::terminate(|it| it.env_var(MARK).is_some_and(|it| it == mark));
        let _ = fs::remove_file(&mark);
    }
    let error = duty.run("after", &duty.hooks.after, None);
    fs::remove_file(path)?;
    Ok(Ran { error, was_early })
}

impl Duty {
    /// Returns why it failed, if it did.
    fn run(&self, name: &str, words: &[String], mark: Option<&Path>) -> Option<String> {
        let (program, arguments) = words.split_first()?;
        let (dir, timeout) = (&self.hooks.dir, self.hooks.timeout);
        let run = || {
            let output = Output::new()?;
            let mut child = tied::command(program)
                .args(arguments)
                .envs(&self.env)
                .envs(mark.map(|it| (MARK, it)))
                .current_dir(if dir.is_dir() { dir } else { Path::new("/") })
                .stdin(Stdio::null())
                .stdout(output.stream()?)
                .stderr(output.stream()?)
                .process_group(0)
                .spawn()?;
            let has_ended = super::within(timeout, || !matches!(child.try_wait(), Ok(None)));
            if !has_ended {
                kill_process_group(Pid::from_child(&child), Signal::KILL)?;
            }
            let how = match (has_ended, child.try_wait()?) {
                (true, Some(status)) if status.success() => return Ok(()),
                (true, Some(status)) => status.to_string(),
                _ => format!("it had not ended after {timeout:?}"),
            };
            Err(io::Error::other(match output.end()? {
                output if output.is_empty() => how,
                output => format!("{how}: {output}"),
            }))
        };
        run()
            .err()
            .map(|why: io::Error| format!("`{name}` failed ({why})"))
    }
}
