//! Copies a plugin's output to our log. Its runs share one pipe, since a daemon may outlive one.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    sync::Arc,
    thread::sleep,
    time::{Duration, Instant},
};

use tokio::{
    net::unix::pipe::Receiver,
    sync::{mpsc, oneshot},
    task::{JoinHandle, yield_now},
};
use tracing::Instrument;

use super::{
    blocking,
    log_keeper::{self, CHUNK_BYTES, both_ends, reader_of},
    pid_file::Files,
};
use crate::{
    host::process::{POLL, Process},
    plugin::{log::Log, redact::Redactor},
};

/// Far more than is shown, so that a secret which straddles the cut is still recognised.
const MAX_LINE_BYTES: usize = 64 << 10;
/// How long a keeper is given to let go of the spool, or to exit.
const HANDOVER: Duration = Duration::from_millis(500);

pub(in crate::plugin) struct Output {
    files: Files,
    pipe: File,
    /// Locked, which keeps the keeper asleep.
    spool: Option<File>,
    flushes: mpsc::Sender<oneshot::Sender<()>>,
    /// Ends with the line that is unfinished.
    relay: JoinHandle<Vec<u8>>,
}

impl Output {
    /// Starts with what was written while no sidecar ran, if that `can_be_redacted`.
    pub async fn open(
        files: &Files,
        plugin: Option<Process>,
        redactor: Arc<Redactor>,
        log: Arc<Log>,
        can_be_redacted: bool,
    ) -> io::Result<Self> {
        let files = files.clone();
        let open = move || {
            // A full disk must not keep the plugin down.
            let spool = log_keeper::open_spool(&files).ok();
            wait_until(|| spool.as_ref().is_none_or(|it| it.try_lock().is_ok()));
            let pipe = match log_keeper::existing_pipe(spool.as_ref(), plugin) {
                Some(pipe) => pipe,
                None => both_ends(&crate::host::of_open(&io::pipe()?.0))?,
            };
            log_keeper::ensure(&files, &pipe);
            let reader = Receiver::from_file(reader_of(&crate::host::of_open(&pipe))?)?;
            let mut backlog = spool.as_ref().map(take).unwrap_or_default();
            if !can_be_redacted && !backlog.is_empty() {
                tracing::warn!(
                    "a secrets file cannot be read, so the plugin's output from while diskward was stopped is dropped, since it may contain secrets"
                );
                backlog.clear();
            }
            let (flushes, asked) = mpsc::channel(1);
            let lines = Lines {
                redactor,
                log,
                line: Vec::new(),
            };
            let relay = tokio::spawn(relay(backlog, reader, lines, asked).in_current_span());
            Ok(Self {
                files,
                pipe,
                spool,
                flushes,
                relay,
            })
        };
        blocking(open).await.map_err(|error| {
            io::Error::other(format!(
                "cannot open a pipe for the plugin's output: {error}"
            ))
        })
    }

    /// With flags of its own, so that a run which changes them leaves the next alone.
    pub(super) fn writer(&self) -> io::Result<File> {
        both_ends(&crate::host::of_open(&self.pipe))
    }

    /// Logs all that a run which has ended wrote.
    pub async fn flush(&self) {
        let (tell, told) = oneshot::channel();
        if self.flushes.send(tell).await.is_ok() {
            let _ = told.await;
        }
    }

    /// Hands the pipe to the keeper, which exits unless the plugin `is_left` running.
    pub async fn close(self, is_left: bool) {
        drop(self.flushes);
        let unfinished = self.relay.await.unwrap_or_default();
        let (files, pipe, spool) = (self.files, self.pipe, self.spool);
        let close = move || {
            let Some(mut spool) = spool else {
                return Ok(());
            };
            if is_left {
                let _ = spool.write_all(&unfinished);
                log_keeper::ensure(&files, &pipe);
                return Ok(());
            }
            let keeper = log_keeper::find(&spool);
            drop((pipe, spool));
            // It stays for a helper that the plugin detached.
            let is_gone = || keeper.is_none_or(|it| !it.is_alive());
            wait_until(is_gone);
            if is_gone() {
                let _ = fs::remove_file(files.spool());
            }
            Ok(())
        };
        let _ = blocking(close).await;
    }
}

fn wait_until(is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + HANDOVER;
    while !is_done() && Instant::now() < deadline {
        sleep(POLL / 5);
    }
}

/// Empties the spool, and returns what it held.
fn take(spool: &File) -> Vec<u8> {
    let length = spool.metadata().map_or(0, |it| it.len());
    let mut backlog = vec![0; length.min(log_keeper::MAX_SPOOL_BYTES * 2) as usize];
    if spool.read_exact_at(&mut backlog, 0).is_err() {
        backlog.clear();
    }
    let _ = spool.set_len(0);
    backlog
}

async fn relay(
    backlog: Vec<u8>,
    pipe: Receiver,
    mut lines: Lines,
    mut flushes: mpsc::Receiver<oneshot::Sender<()>>,
) -> Vec<u8> {
    if !backlog.is_empty() {
        tracing::info!("the plugin wrote the following while diskward was stopped");
    }
    for chunk in backlog.chunks(CHUNK_BYTES) {
        lines.add(chunk);
        yield_now().await;
    }
    drop(backlog);

    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        tokio::select! {
            Ok(()) = pipe.readable() => {
                lines.add(pipe.try_read(&mut chunk).map_or(&[], |length| &chunk[..length]));
                yield_now().await;
            }
            flush = flushes.recv() => {
                let Some(tell) = flush else { return lines.line };
                // The runtime may not have heard yet that there is more.
                let read = rustix::io::read(&pipe, chunk.as_mut_slice());
                lines.add(read.map_or(&[], |length| &chunk[..length]));
                lines.finish();
                let _ = tell.send(());
            }
        }
    }
}

struct Lines {
    redactor: Arc<Redactor>,
    log: Arc<Log>,
    line: Vec<u8>,
}

impl Lines {
    fn add(&mut self, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let room = MAX_LINE_BYTES - self.line.len();
            self.line.extend(piece.iter().take(room));
            if piece.ends_with(b"\n") {
                self.finish();
            }
        }
    }

    fn finish(&mut self) {
        if !self.line.trim_ascii().is_empty() {
            let raw = String::from_utf8_lossy(&self.line);
            let line = self.redactor.clean(raw.trim_end_matches(['\r', '\n']));
            self.log.output(line);
        }
        self.line.clear();
    }
}
