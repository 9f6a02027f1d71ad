//! Starting a plugin's image with runc or crun, and clearing up after it. Every call blocks.
//!
//! The runtime starts the container and exits. Each run has a bundle, `runs/ID` in its image's
//! directory, which stays until the runtime has been told to forget it.

use std::{
    fs::{self, File},
    io,
    os::unix::{fs::symlink, process::CommandExt},
    path::{Path, PathBuf},
    process::{self, Stdio},
};

use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use uuid::Uuid;

use super::bundle;
use crate::{
    config::{Command, Container, Image, find_program},
    host::{
        mount_dirs,
        mounts::{propagation, servers::terminate_idle},
        permissions::make_private_dir,
        process::Process,
    },
    plugin::image::Store,
};

const RUNS: &str = "runs";
/// In a bundle.
const ROOT: &str = "rootfs";
const CONFIG: &str = "config.json";
const PID: &str = "pid";
const RUNTIME: &str = "runtime";

/// Returns the plugin's process, unless that has ended already.
pub fn start(
    store: &Store,
    command: &Command,
    container: &Container,
    endpoint: &Path,
    [input, output]: [File; 2],
) -> io::Result<Option<Process>> {
    let runtime = find_program(command)?;
    let image = store.record()?;
    mount_dirs::make(&container.mount_root)?;
    let binds = bundle::binds(container, endpoint)?;
    // A host path too, or the container would keep whatever the host unmounts beneath it.
    let host_paths = container.host_paths.iter().map(|it| &it.source);
    for path in host_paths
        .filter(|it| it.is_dir())
        .chain([&container.mount_root])
    {
        propagation::share(path)?;
    }
    let config = bundle::config(command, container, &image.settings, endpoint, &binds)?;

    let id = format!("diskward-{}", Uuid::new_v4().simple());
    let bundle = store.dir.join(RUNS).join(&id);
    let root = bundle.join(ROOT);
    make_private_dir(&root)?;
    symlink(&runtime, bundle.join(RUNTIME))?;
    fs::write(bundle.join(CONFIG), config.to_string())?;
    // The runtime cuts the mount that holds the root off from the host, and `mount_root` with it
    // if that is on the same one.
    mount_bind(store.root(), &root)?;
    let mut run = runtime_command(&runtime);
    run.args(["run", "--detach", "--pid-file", PID, &id])
        .current_dir(&bundle)
        .stdin(input)
        .stdout(output.try_clone()?)
        .stderr(output);
    let ran = (mount_change(&root, MountPropagationFlags::PRIVATE).map_err(io::Error::from))
        .and_then(|()| run.status());
    let _ = unmount(&root, UnmountFlags::DETACH);
    // It holds the environment, which may hold credentials.
    let _ = fs::remove_file(bundle.join(CONFIG));
    let status = ran?;
    if !status.success() {
        let runtime = runtime.display();
        return Err(io::Error::other(format!("{runtime} ended with {status}")));
    }
    let pid = fs::read_to_string(bundle.join(PID))?.trim().parse();
    Ok(Process::read(pid.map_err(io::Error::other)?))
}

fn runtime_command(runtime: &Path) -> process::Command {
    let mut command = process::Command::new(runtime);
    // The plugin then stays in our cgroup, as a command does. runc has no such option.
    if runtime.ends_with("crun") {
        command.arg("--cgroup-manager=disabled");
    }
    // Or the runtime would pass them on.
    command.env_remove("NOTIFY_SOCKET").env_remove("LISTEN_FDS");
    command.process_group(0);
    command
}

/// Tells the processes of a plugin's containers, in whatever process group. One that has gone to
/// the host's root is known only to the runtime, which would kill it with its container.
pub fn members(store: &Store) -> impl Fn(&Process) -> bool + use<> {
    let list = |bundle: PathBuf| ask_runtime(&bundle, &["ps", "--format", "json"]);
    let lists = bundles(store).filter_map(list);
    let known = lists.filter_map(|it| serde_json::from_slice::<Vec<u32>>(&it).ok());
    let (known, root) = (
        Vec::from_iter(known.flatten()),
        File::open(store.root()).ok(),
    );
    move |it| known.contains(&it.pid) || root.as_ref().is_some_and(|root| it.has_root(root))
}

/// Ends what is left in a plugin's containers, unless a mount needs it. Says whether all has gone.
pub fn end(store: &Store) -> io::Result<bool> {
    if bundles(store).next().is_some() && terminate_idle(members(store))? {
        return Ok(false);
    }
    for bundle in bundles(store) {
        // It fails for a container from before a reboot.
        ask_runtime(&bundle, &["delete", "--force"]);
        let _ = unmount(bundle.join(ROOT), UnmountFlags::DETACH);
        for file in [CONFIG, PID, RUNTIME] {
            let _ = fs::remove_file(bundle.join(file));
        }
        let _ = fs::remove_dir(bundle.join(ROOT)).and_then(|()| fs::remove_dir(bundle));
    }
    let _ = fs::remove_dir(store.dir.join(RUNS));
    Ok(true)
}

/// Gives a renamed plugin its directory, and frees the space of the images that no plugin has.
pub fn reassign(state_dir: &Path, wanted: &[(Store, Image)]) {
    let mut unused = Vec::from_iter(Store::all(state_dir));
    unused.retain(|store| wanted.iter().all(|(it, _)| it != store));
    for store in unused {
        let dir = store.dir.display();
        let is_heir = |(next, image): &&(Store, Image)| !next.dir.exists() && store.has(image);
        let outcome = match wanted.iter().find(is_heir) {
            Some((next, _)) => fs::rename(&store.dir, &next.dir).map(|()| false),
            None => end(&store).and_then(|is_idle| Ok(is_idle && store.clear()?)),
        };
        match outcome {
            Ok(false) => {}
            Ok(true) => tracing::info!("kept what a removed plugin made in {dir}"),
            Err(error) => tracing::warn!(%error, "cannot clear up {dir}"),
        }
    }
}

fn bundles(store: &Store) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(store.dir.join(RUNS));
    entries.into_iter().flatten().flatten().map(|it| it.path())
}

/// What it prints about a bundle's container.
fn ask_runtime(bundle: &Path, words: &[&str]) -> Option<Vec<u8>> {
    let mut command = runtime_command(&fs::read_link(bundle.join(RUNTIME)).ok()?);
    let command = command.args(words).arg(bundle.file_name()?);
    Some(command.stdin(Stdio::null()).output().ok()?.stdout)
}
