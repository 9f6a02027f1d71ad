//! What a container runtime is told: the `config.json` of a node plugin.
//!
//! The container has a mount namespace and nothing else of its own. It shares the host's process
//! ids, so that it is supervised like any command, and its helpers can outlive it.

use std::{io, path::Path};

use serde_json::{Value, json};

use crate::{
    config::{Bind, BindMode, Command, Container},
    model::Map,
    plugin::image::Settings,
};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Each is given if the host has it.
const FROM_THE_HOST: [(&str, BindMode); 6] = [
    ("/dev", BindMode::Writable),
    ("/sys", BindMode::Writable),
    ("/run/udev", BindMode::Writable),
    ("/lib/modules", BindMode::ReadOnly),
    ("/etc/hosts", BindMode::ReadOnly),
    ("/etc/resolv.conf", BindMode::ReadOnly),
];

/// In the order in which to mount them.
pub fn binds(container: &Container, endpoint: &Path) -> io::Result<Vec<Bind>> {
    let usual = (FROM_THE_HOST.into_iter())
        .filter(|(path, _)| Path::new(path).exists())
        .map(|(path, mode)| Bind::same_path(path, mode));
    let sockets = (endpoint.parent()).map(|dir| Bind::same_path(dir, BindMode::Writable));
    let mut all = vec![Bind::same_path(&container.mount_root, BindMode::Shared)];
    all.extend(
        container
            .host_paths
            .iter()
            .cloned()
            .chain(sockets)
            .chain(usual),
    );
    all.sort_by_key(|it| it.destination.components().count());

    let mut binds: Vec<Bind> = Vec::new();
    for bind in all {
        // A mount on top of a shared one would be made on the host too.
        let mut shared = binds.iter().filter(|it| it.mode == BindMode::Shared);
        let shown = shared.find_map(|it| {
            Some(
                it.source
                    .join(bind.destination.strip_prefix(&it.destination).ok()?),
            )
        });
        match shown {
            Some(shown) if shown == bind.source && bind.mode != BindMode::ReadOnly => {}
            Some(_) => {
                return Err(io::Error::other(format!(
                    "it would get {bind} beneath a shared path; change host_paths"
                )));
            }
            None if binds.iter().any(|it| it.destination == bind.destination) => {}
            None => binds.push(bind),
        }
    }
    Ok(binds)
}

pub fn config(
    command: &Command,
    container: &Container,
    image: &Settings,
    endpoint: &Path,
    binds: &[Bind],
) -> io::Result<Value> {
    let of_image = |words: &Option<Vec<String>>| words.clone().unwrap_or_default();
    let args = Vec::from_iter(command.args.iter().map(|it| it.to_string_lossy().into()));
    let words = match (container.entrypoint.is_empty(), args.is_empty()) {
        (false, _) => [container.entrypoint.clone(), args],
        (true, false) => [of_image(&image.entrypoint), args],
        (true, true) => [of_image(&image.entrypoint), of_image(&image.cmd)],
    };
    let words = words.concat();
    if words.first().is_none_or(|it| it.starts_with('-')) {
        return Err(io::Error::other(
            "it has no entry point; give its program as command",
        ));
    }

    let mut env = Map::from([("PATH".into(), PATH.into())]);
    let own = image
        .env
        .iter()
        .flatten()
        .filter_map(|it| it.split_once('='));
    env.extend(own.map(|(name, value)| (name.into(), value.into())));
    env.extend(command.env.clone());
    let url = format!("unix://{}", endpoint.display());
    env.insert("CSI_ENDPOINT".into(), url);
    let env = Vec::from_iter(env.iter().map(|(name, value)| format!("{name}={value}")));

    let ours = rustix::thread::capabilities(None)?.permitted;
    let ours = Vec::from_iter(ours.iter_names().map(|(name, _)| format!("CAP_{name}")));
    let mut mounts = vec![
        json!({ "destination": "/proc", "type": "proc", "source": "proc" }),
        // So that no run finds the lock files of the one before.
        json!({
            "destination": "/run", "type": "tmpfs", "source": "tmpfs",
            "options": ["tmpcopyup", "mode=755"],
        }),
    ];
    mounts.extend(binds.iter().map(|bind| {
        let options = match bind.mode {
            BindMode::ReadOnly => ["rbind", "ro", "rslave"],
            BindMode::Writable => ["rbind", "rw", "rslave"],
            BindMode::Shared => ["rbind", "rw", "rshared"],
        };
        json!({
            "destination": bind.destination.to_string_lossy(), "type": "bind",
            "source": bind.source.to_string_lossy(), "options": options,
        })
    }));
    Ok(json!({
        "ociVersion": "1.0.2",
        "root": { "path": "rootfs" },
        "process": {
            "user": { "uid": 0, "gid": 0 },
            "args": words,
            "env": env,
            "cwd": Path::new("/").join(image.working_dir.as_deref().unwrap_or_default()),
            "capabilities": { "bounding": ours, "effective": ours, "permitted": ours },
        },
        "mounts": mounts,
        "linux": {
            "namespaces": [{ "type": "mount" }],
            "rootfsPropagation": "shared",
            "resources": { "devices": [{ "allow": true, "access": "rwm" }] },
        },
    }))
}
