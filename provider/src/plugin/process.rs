//! One run of a supervised plugin.

use std::{
    fs::{self, DirBuilder},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileTypeExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::{UnixStream, unix::pipe},
    process::Child,
    task::JoinHandle,
    time::timeout,
};
use tracing::Instrument;

use super::{
    blocking,
    reaper::{self, LIMIT, PidFile},
    scrub::Scrubber,
};
use crate::{config::Command, model::Text};

/// Far more than is shown, so that a secret which straddles the cut is still recognised.
const MAX_LINE_BYTES: u64 = 64 << 10;
/// A helper that the plugin detached may hold its output open for ever.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub(super) struct Process {
    child: Child,
    group: u32,
    /// Ends with the last line.
    output: JoinHandle<Option<Text>>,
}

impl Process {
    pub async fn start(
        command: &Command,
        endpoint: &Path,
        pid_file: &Path,
        scrubber: Arc<Scrubber>,
    ) -> Result<Self, Text> {
        let path = pid_file.to_owned();
        let pid_file = blocking("ending the plugin's earlier copy", LIMIT, move || {
            PidFile::take_over(&path)
        })
        .await?;
        if UnixStream::connect(endpoint).await.is_ok() {
            return Err(Text::new(format!(
                "a process that we did not start listens on {}; stop it, or remove command to use it",
                endpoint.display()
            )));
        }
        let (command, endpoint, span) = (
            command.clone(),
            endpoint.to_owned(),
            tracing::Span::current(),
        );
        blocking("starting the plugin", LIMIT, move || {
            let _entered = span.enter();
            clear(&endpoint).map_err(|error| {
                format!(
                    "cannot prepare the socket {}: {error}; choose another endpoint",
                    endpoint.display()
                )
            })?;
            Self::spawn(&command, &endpoint, pid_file, scrubber).map_err(|error| {
                format!(
                    "cannot run {}: {error}; check command in the configuration",
                    command.program.display()
                )
            })
        })
        .await
    }

    fn spawn(
        command: &Command,
        endpoint: &Path,
        pid_file: PidFile,
        scrubber: Arc<Scrubber>,
    ) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let reader = pipe::Receiver::from_owned_fd(reader.into())?;
        let child = tokio::process::Command::new(&command.program)
            .args(&command.args)
            .current_dir(&command.dir)
            // Or the plugin could tell systemd that we are ready.
            .env_remove("NOTIFY_SOCKET")
            .envs(&command.env)
            .env("CSI_ENDPOINT", format!("unix://{}", endpoint.display()))
            .stdin(pid_file.as_stdin()?)
            .stdout(writer.try_clone()?)
            .stderr(writer)
            // Ctrl-C reaches only us, and we stop the plugin when we have finished with it.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        let group = child.id().ok_or(ErrorKind::NotFound)?;
        if let Err(error) = pid_file.write(group) {
            // A full disk must not keep the plugin down; the lock still marks it.
            tracing::warn!(%error, "cannot record the plugin's process id");
        }
        tracing::info!(pid = group, "started the plugin");
        let output = tokio::spawn(relay(reader, scrubber).in_current_span());
        Ok(Self {
            child,
            group,
            output,
        })
    }

    pub async fn exited(&mut self) {
        let _ = self.child.wait().await;
    }

    /// Ends whatever is left of its process group, and says how the plugin ended.
    pub async fn end(mut self) -> Text {
        let group = self.group;
        if let Err(why) = blocking("stopping the plugin", LIMIT, move || {
            reaper::end_group(group)
        })
        .await
        {
            tracing::warn!(%why, "cannot stop the plugin");
            return why;
        }
        let how = match timeout(LAST_WORDS, self.child.wait()).await {
            Ok(Ok(status)) => format!("the plugin ended with {status}"),
            Ok(Err(_)) | Err(_) => "the plugin ended".to_owned(),
        };
        match timeout(LAST_WORDS, self.output).await {
            Ok(Ok(Some(line))) => Text::new(format!("{how}, and its last output was: {line}")),
            _ => Text::new(how),
        }
    }
}

/// Makes the socket's directory, and removes a stale socket but nothing else.
fn clear(socket: &Path) -> io::Result<()> {
    if let Some(dir) = socket.parent() {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    }
    match fs::symlink_metadata(socket) {
        Ok(found) if found.file_type().is_socket() => fs::remove_file(socket),
        Ok(_) => Err(io::Error::other("something that is not a socket is there")),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}

/// Copies the plugin's output to our log, and returns the last line.
async fn relay(output: pipe::Receiver, scrubber: Arc<Scrubber>) -> Option<Text> {
    let mut output = BufReader::new(output);
    let (mut bytes, mut last, mut at_line_start) = (Vec::new(), None, true);
    while let Ok(1..) = (&mut output)
        .take(MAX_LINE_BYTES)
        .read_until(b'\n', &mut bytes)
        .await
    {
        if at_line_start && !bytes.trim_ascii().is_empty() {
            let line =
                scrubber.clean(String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']));
            tracing::info!(target: "diskward::plugin::output", "{line}");
            last = Some(line);
        }
        at_line_start = bytes.ends_with(b"\n");
        bytes.clear();
    }
    last
}
