//! Whether this machine has what a plugin's command needs. Every call blocks.

use std::{env, ffi::OsString, io, path::PathBuf};

use super::{Command, Container, Program};

const RUNTIMES: [&str; 2] = ["runc", "crun"];
/// Where Debian has runc, which an ordinary user's `PATH` lacks.
const SYSTEM_PATH: &str = ":/usr/sbin:/sbin";

/// The program to run, which for an image is the runtime.
pub fn find_program(command: &Command) -> io::Result<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    match &command.program {
        Program::Image(container) => runtime(container, path),
        Program::File(file) => {
            let path = command.env.get("PATH").map_or(path, OsString::from);
            which::which_in(&file.path, Some(path), &file.dir).map_err(|_| {
                let why = match (file.path.is_absolute(), file.path.exists()) {
                    (false, _) => "it is not on the PATH",
                    (true, false) => "it does not exist",
                    (true, true) => "it is not an executable file",
                };
                io::Error::other(format!(
                    "cannot run {}: {why}; check command in the configuration",
                    file.path.display()
                ))
            })
        }
    }
}

fn runtime(container: &Container, mut path: OsString) -> io::Result<PathBuf> {
    // Not made for it, since it may be a file system that has yet to be mounted.
    if let Some(bind) = container.host_paths.iter().find(|it| !it.source.exists()) {
        return Err(io::Error::other(format!(
            "{} does not exist; create it, or remove it from host_paths",
            bind.source.display()
        )));
    }
    path.push(SYSTEM_PATH);
    let names = match &container.runtime {
        Some(chosen) => vec![chosen.clone()],
        None => RUNTIMES.map(PathBuf::from).into(),
    };
    let found = (names.iter()).find_map(|it| which::which_in(it, Some(&path), "/").ok());
    found.ok_or_else(|| {
        let names = Vec::from_iter(names.iter().map(|it| it.to_string_lossy()));
        io::Error::other(format!(
            "an image needs a container runtime; install {}",
            names.join(" or ")
        ))
    })
}
