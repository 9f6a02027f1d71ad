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
    blocking, log_keeper,
    output::Output,
    pid_file::{Files, Launch, PidFile},
};
use crate::{
    config::{Command, Lifetime, PluginConfig},
    host::{
        mounts::servers,
        process::{self, Process},
    },
    model::Text,
};

/// How often we look, where the kernel has no way to tell us.
const WATCH: Duration = Duration::from_secs(1);
const REAPING: Duration = Duration::from_millis(500);

pub(in crate::plugin) struct Supervised {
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
    TakenBack(Process),
}

impl Supervised {
    /// The run that an earlier supervisor left, if it is not to be ended.
    pub async fn take_back(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
    ) -> io::Result<Option<Self>> {
        let files = files.clone();
        let find = move || {
            let run = files.find()?;
            if let Some(leader) = run.as_ref().and_then(|it| it.leader) {
                log_keeper::attach(&files, leader);
            }
            Ok(run.map(|run| (run.endpoint(), run)))
        };
        let Some((endpoint, run)) = blocking(find).await? else {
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
        let run = Self {
            main: Main::TakenBack(main),
            group: run.group,
            launch,
            outdated,
            is_left: false,
        };
        let is_wanted = config.lifetime == Lifetime::Always && outdated.is_none();
        if !is_wanted && !run.serves().await {
            return Ok(None);
        }
        tracing::info!(pid = main.pid, "took back the running plugin");
        Ok(Some(run))
    }

    /// Ends the earlier run first.
    pub async fn start(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
        output: &Output,
    ) -> io::Result<Self> {
        let files = files.clone();
        let pid_file = blocking(move || PidFile::take_over(&files)).await?;
        // What is in the pipe is the earlier run's.
        output.last_line().await;
        if UnixStream::connect(&config.endpoint).await.is_ok() {
            return Err(io::Error::other(format!(
                "a process that diskward did not start listens on {}; stop it, or remove command to use it",
                config.endpoint.display()
            )));
        }
        let (launch, output) = (Launch::new(config, command), output.writer());
        let command = command.clone();
        blocking(move || {
            let (socket, program) = (launch.endpoint.display(), command.program.display());
            clear(&launch.endpoint).map_err(|error| {
                io::Error::other(format!(
                    "cannot prepare the socket {socket}: {error}; choose another endpoint"
                ))
            })?;
            (output.and_then(|it| Self::spawn(&command, launch, pid_file, it))).map_err(|error| {
                io::Error::other(format!(
                    "cannot run {program}: {error}; check command in the configuration"
                ))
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
        let endpoint = format!("unix://{}", launch.endpoint.display());
        let child = tokio::process::Command::new(&command.program)
            .arg0(command.name())
            .args(&command.args)
            .current_dir(&command.dir)
            // Or the plugin could tell systemd that we are ready.
            .env_remove("NOTIFY_SOCKET")
            .envs(&command.env)
            .env("CSI_ENDPOINT", endpoint)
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

    pub fn taken_back(&self) -> Option<Process> {
        match self.main {
            Main::Started(_) => None,
            Main::TakenBack(it) => Some(it),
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
            Main::TakenBack(main) => {
                // No pipe, but it too is only waited on until it is readable.
                let watch = |pidfd| Receiver::from_owned_fd_unchecked(pidfd).ok();
                if let Some(pidfd) = main.pidfd().and_then(watch) {
                    let _ = pidfd.readable().await;
                }
                while main.is_alive() {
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
        let is_member = move |it: &Process| it.group == group;
        let end = move || match lifetime {
            Lifetime::Never => process::terminate(is_member).map(|()| false),
            Lifetime::WhileServing | Lifetime::Always => servers::terminate_idle(is_member),
        };
        match blocking(end).await {
            Ok(false) => {}
            Ok(true) => tracing::info!(group, "left the plugin's processes that serve mounts"),
            Err(why) => {
                tracing::warn!(%why, "cannot stop the plugin");
                return Text::new(why.to_string());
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
impl Drop for Supervised {
    fn drop(&mut self) {
        if let Main::Started(child) = &mut self.main
            && !self.is_left
            && child.id().is_some()
            && !servers::serves(self.group)
        {
            let _ = child.start_kill();
        }
    }
}

async fn serves(group: u32) -> bool {
    (blocking(move || Ok(servers::serves(group))).await).unwrap_or(true)
}

async fn listener(socket: &Path) -> Option<Process> {
    Process::read(process::peer_pid(&UnixStream::connect(socket).await.ok()?)?)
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
