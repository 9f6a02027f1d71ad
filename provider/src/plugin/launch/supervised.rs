//! One run of a supervised plugin, which we started or took back.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::FileTypeExt,
    path::Path,
    time::Duration,
};

use tokio::{
    net::{UnixStream, unix::pipe::Receiver},
    process::Child,
    time::{sleep, timeout},
};

use super::{
    blocking, container, log_keeper,
    output::Output,
    pid_file::{Files, Launch, PidFile, Run},
};
use crate::{
    config::{Command, Container, Executable, Lifetime, PluginConfig, Program},
    host::{
        mounts::servers,
        permissions::make_private_dir,
        process::{self, Process},
    },
    plugin::image::Store,
};

/// How often we look, where the kernel has no way to tell us.
const WATCH: Duration = Duration::from_secs(1);
const REAPING: Duration = Duration::from_millis(500);
const NO_GROUP: u32 = u32::MAX;
const ENDED: &str = "the plugin ended";

#[derive(derive_more::Display)]
#[display("process {group}")]
pub(in crate::plugin) struct Supervised {
    main: Main,
    group: u32,
    /// What it was started with.
    launch: Launch,
    /// How that differs from the configuration.
    outdated: Option<&'static str>,
    /// Where its image is, if it runs from one.
    store: Store,
    is_left: bool,
}

enum Main {
    Started(Child),
    /// Not our child: an earlier sidecar started it, or a container runtime.
    Found(Process),
}

impl Supervised {
    /// The run that an earlier supervisor left, if it is not to be ended. An outdated one stays
    /// until its successor `is_ready`.
    pub async fn take_back(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
        store: &Store,
        is_ready: bool,
    ) -> io::Result<Option<Self>> {
        let Some(run) = Self::find(config, command, files, store).await? else {
            return Ok(None);
        };
        let is_wanted =
            config.lifetime == Lifetime::Always && (run.outdated.is_none() || !is_ready);
        if !is_wanted && !run.serves().await {
            return Ok(None);
        }
        tracing::info!(pid = run.group, "took back the running plugin");
        Ok(Some(run))
    }

    async fn find(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
        store: &Store,
    ) -> io::Result<Option<Self>> {
        let files = files.clone();
        let find = move || {
            let run = files.find()?;
            if let Some(leader) = run.as_ref().and_then(|it| it.leader) {
                log_keeper::attach(&files, leader);
            }
            Ok(run.map(|run| (run.endpoint(), run)))
        };
        let (endpoint, run) = match blocking(find).await? {
            Some(found) => found,
            // A container's init may have died, and left the plugin in a group of its own.
            None => match own_listener(&config.endpoint, NO_GROUP, store).await {
                Some(it) => (
                    None,
                    Run {
                        group: it.group,
                        leader: Some(it),
                        launch: None,
                    },
                ),
                None => return Ok(None),
            },
        };
        let wanted = Launch::new(config, command);
        let outdated = match &run.launch {
            None => Some("its command is not on record"),
            Some(it) if it.command != wanted.command => {
                Some("its command, image or env has changed")
            }
            Some(it) if it.endpoint != wanted.endpoint => Some("its endpoint has changed"),
            Some(_) => None,
        };
        let endpoint = endpoint.unwrap_or(wanted.endpoint.clone());
        let launch =
            (run.launch.filter(|_| outdated.is_some())).unwrap_or(Launch { endpoint, ..wanted });
        let main = match run.leader {
            Some(leader) => Some(leader),
            // A wrapper script may have died and left the real plugin in its group.
            None => own_listener(&launch.endpoint, run.group, store).await,
        };
        Ok(main.map(|main| {
            let mut found = Self::new(Main::Found(main), main.group, launch, store.clone());
            found.outdated = outdated;
            found
        }))
    }

    fn new(main: Main, group: u32, launch: Launch, store: Store) -> Self {
        Self {
            main,
            group,
            launch,
            outdated: None,
            store,
            is_left: false,
        }
    }

    /// Ends the earlier run first.
    pub async fn start(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
        store: &Store,
        output: &Output,
    ) -> io::Result<Self> {
        let (files, earlier) = (files.clone(), store.clone());
        let take_over = move || {
            let pid_file = PidFile::take_over(&files)?;
            container::end(&earlier).map(|_| pid_file)
        };
        let pid_file = blocking(take_over).await?;
        // What is in the pipe is the earlier run's.
        output.flush().await;
        if UnixStream::connect(&config.endpoint).await.is_ok() {
            return Err(io::Error::other(format!(
                "a process that diskward did not start listens on {}; stop it, or remove command and image to use it",
                config.endpoint.display()
            )));
        }
        if let Some(Container { image, .. }) = command.container() {
            (store.install(image).await)
                .map_err(|why| io::Error::other(format!("cannot install {image}: {why}")))?;
        }
        let (launch, output) = (Launch::new(config, command), output.writer()?);
        let (command, store) = (command.clone(), store.clone());
        blocking(move || {
            let endpoint = &launch.endpoint;
            clear(endpoint).map_err(|error| {
                io::Error::other(format!(
                    "cannot prepare the socket {}: {error}; choose another endpoint",
                    endpoint.display()
                ))
            })?;
            let streams = [pid_file.as_stdin()?, output];
            let (main, group) = match &command.program {
                Program::File(file) => spawn(&command, file, endpoint, streams)?,
                Program::Image(it) => {
                    let failed = |why| io::Error::other(format!("cannot run {}: {why}", it.image));
                    let started = container::start(&store, &command, it, endpoint, streams);
                    let main = started
                        .map_err(failed)?
                        .ok_or_else(|| io::Error::other(ENDED))?;
                    (Main::Found(main), main.pid)
                }
            };
            if let Err(error) = pid_file.write(group, &launch) {
                // A full disk must not keep the plugin down; the lock still marks it.
                tracing::warn!(%error, "cannot record the plugin's process id");
            }
            tracing::info!(pid = group, "started the plugin");
            Ok(Self::new(main, group, launch, store))
        })
        .await
    }

    pub fn taken_back(&self) -> Option<Process> {
        match self.main {
            Main::Started(_) => None,
            Main::Found(it) => Some(it),
        }
    }

    /// Where it listens: the controller's socket, and the node's.
    pub fn endpoints(&self) -> (&Path, Option<&Path>) {
        (&self.launch.endpoint, self.launch.node_endpoint.as_deref())
    }

    /// How it differs from the configuration.
    pub fn outdated(&self) -> Option<&'static str> {
        self.outdated
    }

    /// Whether ending it could kill a mount. If we cannot tell, it could.
    pub async fn serves(&self) -> bool {
        serves(self.group).await
    }

    /// Completes once it serves no mount.
    pub fn idle(&self) -> impl Future<Output = ()> + use<> {
        let group = self.group;
        async move {
            while serves(group).await {
                sleep(WATCH).await;
            }
        }
    }

    pub async fn exited(&mut self) {
        match &mut self.main {
            Main::Started(child) => drop(child.wait().await),
            Main::Found(main) => {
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

    /// Ends whatever run there is, as [`Self::halt`] does.
    pub async fn halt_any(
        config: &PluginConfig,
        command: &Command,
        files: &Files,
        store: &Store,
    ) -> io::Result<()> {
        match Self::find(config, command, files, store).await? {
            Some(run) => run.halt().await,
            None => Ok(()),
        }
    }

    /// Ends the plugin even if it serves mounts. Helpers that serve them are spared.
    pub async fn halt(self) -> io::Result<()> {
        let group = self.group;
        let server = own_listener(&self.launch.endpoint, group, &self.store).await;
        let mains = [Process::read(group), server];
        let is_main = move |it: &Process| {
            mains
                .iter()
                .flatten()
                .any(|main| (main.pid, main.started) == (it.pid, it.started))
        };
        blocking(move || process::terminate(is_main)).await?;
        self.end(Lifetime::WhileServing).await.map(drop)
    }

    /// Ends what is left of its process group, and says how the plugin ended. What a mount
    /// depends on is spared, unless the `lifetime` rules that out.
    pub async fn end(mut self, lifetime: Lifetime) -> io::Result<String> {
        let (group, store) = (self.group, self.store.clone());
        let is_member = move |it: &Process| it.group == group;
        let end = move || {
            let spared = match lifetime {
                Lifetime::Never => process::terminate(is_member).map(|()| false),
                Lifetime::WhileServing | Lifetime::Always => servers::terminate_idle(is_member),
            };
            container::end(&store).and(spared)
        };
        let spared = blocking(end).await;
        if spared.inspect_err(|why| tracing::warn!(%why, "cannot stop the plugin"))? {
            tracing::info!(group, "left the plugin's processes that serve mounts");
        }
        if let Main::Started(child) = &mut self.main
            && let Ok(Ok(status)) = timeout(REAPING, child.wait()).await
        {
            return Ok(format!("{ENDED} with {status}"));
        }
        Ok(ENDED.into())
    }
}

/// Returns it with its process group.
fn spawn(
    command: &Command,
    file: &Executable,
    endpoint: &Path,
    [input, output]: [fs::File; 2],
) -> io::Result<(Main, u32)> {
    let child = tokio::process::Command::new(&file.path)
        .arg0(file.name())
        .args(&command.args)
        .current_dir(&file.dir)
        // Or the plugin could tell systemd that we are ready.
        .env_remove("NOTIFY_SOCKET")
        .envs(&command.env)
        .env("CSI_ENDPOINT", format!("unix://{}", endpoint.display()))
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output)
        // Ctrl-C reaches only us, and we stop the plugin when we have finished with it.
        .process_group(0)
        .spawn()
        .map_err(|error| {
            let program = file.path.display();
            io::Error::other(format!(
                "cannot run {program}: {error}; check command in the configuration"
            ))
        })?;
    let group = child.id().ok_or(ErrorKind::NotFound)?;
    Ok((Main::Started(child), group))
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

/// The process that listens on the socket, if it belongs to the run that leads this group.
async fn own_listener(socket: &Path, group: u32, store: &Store) -> Option<Process> {
    let found = Process::read(process::peer_pid(&UnixStream::connect(socket).await.ok()?)?)?;
    let store = store.clone();
    let is_own = move || {
        Ok(found.group == group || found.parent == group || container::members(&store)(&found))
    };
    blocking(is_own).await.ok()?.then_some(found)
}

/// Makes the socket's directory, and removes a stale socket but nothing else.
fn clear(socket: &Path) -> io::Result<()> {
    if let Some(dir) = socket.parent() {
        make_private_dir(dir)?;
    }
    match fs::symlink_metadata(socket) {
        Ok(found) if found.file_type().is_socket() => fs::remove_file(socket),
        Ok(_) => Err(io::Error::other("something that is not a socket is there")),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
