//! Starting a plugin's image with runc or crun, and clearing up after it. Every call blocks.
//!
//! The runtime starts the container and exits. Each run has a bundle, `runs/ID` in its image's
//! directory, which stays until the runtime has been told to forget it.

use std::{
    fs::{self, File},
    io,
    os::unix::{fs::symlink, process::CommandExt},
    path::Path,
    process::{self, Stdio},
};

use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};
use uuid::Uuid;

use super::bundle;
use crate::{
    config::{BindMode, Command, Container, find_program},
    host::{
        mount_dirs,
        mounts::{propagation, servers::terminate_idle},
        process::{Process, others},
    },
    plugin::image::{Store, root::make_private},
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
    let binds = bundle::binds(container, endpoint);
    for bind in binds.iter().filter(|it| it.mode == BindMode::Shared) {
        propagation::share(&bind.source)?;
    }
    let config = bundle::config(command, container, &image.settings, endpoint, &binds)?;

    let id = format!("diskward-{}", Uuid::new_v4().simple());
    let bundle = store.dir.join(RUNS).join(&id);
    let root = bundle.join(ROOT);
    make_private(&root)?;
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

/// Ends what is left in the plugin's containers, in whatever process group, unless a mount needs it.
pub fn end(store: &Store) -> io::Result<()> {
    if let Ok(root) = File::open(store.root()) {
        terminate_idle(|it| it.has_root(&root))?;
    }
    forget_runs(store);
    Ok(())
}

/// Frees the space of the images that no plugin has or runs from.
pub fn clear_unused(state_dir: &Path, used: &[Store]) {
    for store in Store::all(state_dir).filter(|it| !used.contains(it)) {
        if forget_runs(&store)
            && let Err(error) = store.clear()
        {
            tracing::warn!(%error, "cannot remove the image in {}", store.dir.display());
        }
    }
}

/// Says whether it could: a runtime kills whatever is left in a container that it deletes.
fn forget_runs(store: &Store) -> bool {
    if File::open(store.root()).is_ok_and(|root| others().any(|it| it.has_root(&root))) {
        return false;
    }
    let runs = store.dir.join(RUNS);
    for entry in fs::read_dir(&runs).into_iter().flatten().flatten() {
        let bundle = entry.path();
        if let Ok(runtime) = fs::read_link(bundle.join(RUNTIME)) {
            // It fails for a container from before a reboot.
            let _ = (runtime_command(&runtime).args(["delete", "--force"]))
                .arg(entry.file_name())
                .stdin(Stdio::null())
                .output();
        }
        let _ = unmount(bundle.join(ROOT), UnmountFlags::DETACH);
        for file in [CONFIG, PID, RUNTIME] {
            let _ = fs::remove_file(bundle.join(file));
        }
        let _ = fs::remove_dir(bundle.join(ROOT)).and_then(|()| fs::remove_dir(bundle));
    }
    let _ = fs::remove_dir(runs);
    true
}
