//! One run of a supervised plugin, which we started or took back.

use std::{
    fs::{self, DirBuilder},
    io::{self, ErrorKind},
    os::unix::fs::{DirBuilderExt, FileTypeExt},
    path::Path,
    time::Duration,
};

use tokio::{
    net::{UnixStream, unix::pipe::Receiver},
    process::Child,
    time::{sleep, timeout},
};

use super::{
    LIMIT, Output, keeper,
    pid_file::{Files, Launch, PidFile},
    reaper, serving,
    tasks::Task,
};
use crate::{
    config::{Command, Lifetime, PluginConfig},
    model::Text,
    plugin::blocking,
};

/// How often we look, where the kernel has no way to tell us.
const WATCH: Duration = Duration::from_secs(1);
const REAPING: Duration = Duration::from_millis(500);

pub(in crate::plugin) struct Process {
    main: Main,
    group: u32,
    /// What it was started with.
    launch: Launch,
    /// How that differs from the configuration.
    outdated: Option<&'static str>,
    is_left: bool,
}

enum Main {
    Started(Child),
    TakenBack(Task),
}

impl Process {
    /// The run that an earlier supervisor left, if it is not to be ended.
    pub async fn take_back(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
    ) -> Result<Option<Self>, Text> {
        let files = files.clone();
        let find = move || {
            let run = files.find()?;
            if let Some(leader) = run.as_ref().and_then(|it| it.leader) {
                keeper::rescue(&files, leader);
            }
            Ok(run.map(|run| (run.endpoint(), run)))
        };
        let Some((endpoint, run)) = blocking("looking for the plugin", LIMIT, find).await? else {
            return Ok(None);
        };
        let wanted = Launch::new(config, command);
        let outdated = match &run.launch {
            None => Some("its command is not on record"),
            Some(it) if it.command != wanted.command => Some("its command or env has changed"),
            Some(it) if it.endpoint != wanted.endpoint => Some("its endpoint has changed"),
            Some(_) => None,
        };
        let endpoint = endpoint.unwrap_or(wanted.endpoint.clone());
        let launch =
            (run.launch.filter(|_| outdated.is_some())).unwrap_or(Launch { endpoint, ..wanted });
        let main = match run.leader {
            Some(leader) => Some(leader),
            // A wrapper script may have died and left the real plugin in its group.
            None => (listener(&launch.endpoint).await).filter(|it| it.group == run.group),
        };
        let Some(main) = main else { return Ok(None) };
        let process = Self {
            main: Main::TakenBack(main),
            group: run.group,
            launch,
            outdated,
            is_left: false,
        };
        let is_wanted = config.lifetime == Lifetime::Always && outdated.is_none();
        if !is_wanted && !process.serves().await {
            return Ok(None);
        }
        tracing::info!(pid = main.pid, "took back the running plugin");
        Ok(Some(process))
    }

    /// Ends the earlier run first.
    pub async fn start(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
        output: &Output,
    ) -> Result<Self, Text> {
        let files = files.clone();
        let pid_file = blocking("ending the plugin's earlier copy", LIMIT, move || {
            PidFile::take_over(&files)
        })
        .await?;
        // They are not this run's.
        output.last_words().await;
        if UnixStream::connect(&config.endpoint).await.is_ok() {
            return Err(Text::new(format!(
                "a process that we did not start listens on {}; stop it, or remove command to use it",
                config.endpoint.display()
            )));
        }
        let (launch, output) = (Launch::new(config, command), output.writer());
        let (command, span) = (command.clone(), tracing::Span::current());
        blocking("starting the plugin", LIMIT, move || {
            let _entered = span.enter();
            clear(&launch.endpoint).map_err(|error| {
                format!(
                    "cannot prepare the socket {}: {error}; choose another endpoint",
                    launch.endpoint.display()
                )
            })?;
            (output.and_then(|it| Self::spawn(&command, launch, pid_file, it))).map_err(|error| {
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
        launch: Launch,
        pid_file: PidFile,
        output: fs::File,
    ) -> io::Result<Self> {
        let child = tokio::process::Command::new(&command.program)
            .args(&command.args)
            .current_dir(&command.dir)
            // Or the plugin could tell systemd that we are ready.
            .env_remove("NOTIFY_SOCKET")
            .envs(&command.env)
            .env(
                "CSI_ENDPOINT",
                format!("unix://{}", launch.endpoint.display()),
            )
            .stdin(pid_file.as_stdin()?)
            .stdout(output.try_clone()?)
            .stderr(output)
            // Ctrl-C reaches only us, and we stop the plugin when we have finished with it.
            .process_group(0)
            .spawn()?;
        let group = child.id().ok_or(ErrorKind::NotFound)?;
        if let Err(error) = pid_file.write(group, &launch) {
            // A full disk must not keep the plugin down; the lock still marks it.
            tracing::warn!(%error, "cannot record the plugin's process id");
        }
        tracing::info!(pid = group, "started the plugin");
        Ok(Self {
            main: Main::Started(child),
            group,
            launch,
            outdated: None,
            is_left: false,
        })
    }

    pub(super) fn taken_back(&self) -> Option<Task> {
        match self.main {
            Main::Started(_) => None,
            Main::TakenBack(task) => Some(task),
        }
    }

    /// Where it listens: the controller's socket, and the node's.
    pub fn endpoints(&self) -> (&Path, Option<&Path>) {
        (&self.launch.endpoint, self.launch.node_endpoint.as_deref())
    }

    pub fn outdated(&self) -> Option<Text> {
        let (why, pid) = (self.outdated?, self.group);
        Some(Text::new(format!(
            "{why}, but its process {pid} serves mounts, and is replaced only once they are unpublished"
        )))
    }

    /// Whether ending it could kill a mount. If we cannot tell, it could.
    pub async fn serves(&self) -> bool {
        serves(self.group).await
    }

    /// Completes if it is outdated, once it can be replaced.
    pub fn replaceable(&self) -> impl Future<Output = ()> + use<> {
        let (group, is_outdated) = (self.group, self.outdated.is_some());
        async move {
            if !is_outdated {
                return std::future::pending().await;
            }
            loop {
                sleep(WATCH).await;
                if !serves(group).await {
                    return;
                }
            }
        }
    }

    pub async fn exited(&mut self) {
        match &mut self.main {
            Main::Started(child) => drop(child.wait().await),
            Main::TakenBack(task) => {
                // No pipe, but it too is only waited on until it is readable.
                let watch = |pidfd| Receiver::from_owned_fd_unchecked(pidfd).ok();
                if let Some(pidfd) = task.pidfd().and_then(watch) {
                    let _ = pidfd.readable().await;
                }
                while task.is_alive() {
                    sleep(WATCH).await;
                }
            }
        }
    }

    /// Lets it go on without us.
    pub fn leave(mut self) {
        self.is_left = true;
    }

    /// Ends what is left of its process group, and says how the plugin ended. What a mount
    /// depends on is spared, unless the `lifetime` rules that out.
    pub async fn end(mut self, lifetime: Lifetime) -> Text {
        let group = self.group;
        let is_member = move |task: &Task| task.group == group;
        let end = move || match lifetime {
            Lifetime::Never => reaper::end(is_member).map(|()| false),
            Lifetime::WhileServing | Lifetime::Always => reaper::end_idle(is_member),
        };
        match blocking("stopping the plugin", LIMIT, end).await {
            Ok(false) => {}
            Ok(true) => tracing::info!(group, "left the plugin's processes that serve mounts"),
            Err(why) => {
                tracing::warn!(%why, "cannot stop the plugin");
                return why;
            }
        }
        if let Main::Started(child) = &mut self.main
            && let Ok(Ok(status)) = timeout(REAPING, child.wait()).await
        {
            return Text::new(format!("the plugin ended with {status}"));
        }
        Text::new("the plugin ended")
    }
}

/// For a sidecar that exits without stopping its plugins, as when its start is interrupted.
impl Drop for Process {
    fn drop(&mut self) {
        if let Main::Started(child) = &mut self.main
            && !self.is_left
            && child.id().is_some()
            && !serving::serves(self.group)
        {
            let _ = child.start_kill();
        }
    }
}

async fn serves(group: u32) -> bool {
    let look = move || Ok(serving::serves(group));
    blocking("looking at the plugin", LIMIT, look)
        .await
        .unwrap_or(true)
}

async fn listener(socket: &Path) -> Option<Task> {
    let peer = UnixStream::connect(socket).await.ok()?.peer_cred().ok()?;
    Task::read(peer.pid()?.try_into().ok()?)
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
