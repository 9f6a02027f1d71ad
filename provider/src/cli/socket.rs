//! Where the sidecar's socket is when nobody says.

use std::{
    env, fs, io,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        net::UnixStream,
    },
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use rustix::process::geteuid;

use super::{Exit, Failure};
use crate::{config::DEFAULT_SOCKET, support::parse};

/// How long a sidecar is given to listen, since a script may have only just started it.
pub const GRACE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(20);

/// Reads `unix:///p`, `unix:/p` or a bare path.
pub fn parse(text: &str) -> Result<PathBuf, String> {
    let path = parse::socket_path(text)?;
    parse::check_socket_length(Path::new(path))?;
    Ok(path.into())
}

/// The first of the usual sockets on which something listens.
pub fn discover() -> Result<PathBuf, Failure> {
    await_either(Path::new(DEFAULT_SOCKET), &personal(), GRACE)
}

fn await_either(system: &Path, personal: &Path, grace: Duration) -> Result<PathBuf, Failure> {
    let deadline = Instant::now() + grace;
    loop {
        match either(system, personal) {
            Err(_) if Instant::now() < deadline => thread::sleep(POLL),
            result => return result,
        }
    }
}

fn either(system: &Path, personal: &Path) -> Result<PathBuf, Failure> {
    let system_error = match UnixStream::connect(system) {
        Ok(_) => return Ok(system.into()),
        Err(error) => error,
    };
    match check_folder(personal).and_then(|()| UnixStream::connect(personal)) {
        Ok(_) => Ok(personal.into()),
        Err(error) => Err(Failure::new(
            Exit::Unreachable,
            "unreachable",
            format!(
                "cannot reach a sidecar; tried\n  {}: {system_error}\n  {}: {error}\n\
                 Start one with `sudo diskward serve` or `diskward serve --dev`, or name its socket with --socket or \
                 DISKWARD_SOCKET",
                system.display(),
                personal.display()
            ),
        )),
    }
}

/// Makes the folder of the socket that `serve --dev` listens on, and returns the socket's path.
pub fn prepare_personal() -> Result<PathBuf, Failure> {
    let socket = personal();
    parse::check_socket_length(&socket).map_err(Failure::usage)?;
    let folder = socket.parent().unwrap_or(&socket);
    let made = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder);
    made.and_then(|()| check_folder(&socket)).map_err(|error| {
        Failure::io(format!(
            "cannot listen on {socket:?}: {error}; choose another with --socket"
        ))
    })?;
    Ok(socket)
}

/// Where `serve --dev` listens: short, this user's own, and the same from any directory.
fn personal() -> PathBuf {
    // After `su`, the variable may still name another user's folder.
    let runtime_dir = env::var_os("XDG_RUNTIME_DIR")
        .map(PathBuf::from)
        .filter(|dir| {
            dir.is_absolute() && fs::metadata(dir).is_ok_and(|dir| dir.uid() == geteuid().as_raw())
        });
    let folder = match runtime_dir {
        Some(dir) => dir.join("diskward"),
        None => env::temp_dir().join(format!("diskward-{}", geteuid().as_raw())),
    };
    folder.join("api.sock")
}

/// Anybody can make a folder in the temporary directory, and pose as a sidecar in it.
fn check_folder(socket: &Path) -> io::Result<()> {
    let folder = fs::symlink_metadata(socket.parent().unwrap_or(socket))?;
    if folder.is_dir() && folder.uid() == geteuid().as_raw() && folder.mode() & 0o022 == 0 {
        return Ok(());
    }
    Err(io::Error::other(
        "not trusted, because its folder is not yours alone",
    ))
}

#[cfg(test)]
mod tests {
    use std::os::unix::{
        fs::{PermissionsExt, symlink},
        net::UnixListener,
    };

    use super::*;

    proptest::proptest! {
        #[test]
        fn every_spelling_of_a_socket_gives_its_path(
            scheme in "(unix:|unix://|UNIX://)?",
            path in "/[a-z][^\0]{0,120}[^/\0]",
        ) {
            let expected = (path.len() <= 107).then(|| PathBuf::from(&path));
            assert_eq!(parse(&format!("{scheme}{path}")).ok(), expected);
        }
    }

    #[test]
    fn what_is_not_plainly_a_socket_is_not_taken_for_a_relative_file() {
        for text in ["unix://run/x", "tcp://h:1", "h:1", "unix:", "~/s", ""] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_folder_that_others_can_change_is_not_trusted() {
        let dir = tempfile::tempdir().unwrap();
        let chmod = |mode| fs::set_permissions(dir.path(), fs::Permissions::from_mode(mode));
        chmod(0o700).unwrap();
        check_folder(&dir.path().join("api.sock")).unwrap();

        symlink(dir.path(), dir.path().join("link")).unwrap();
        check_folder(&dir.path().join("link/api.sock")).unwrap_err();

        chmod(0o777).unwrap();
        check_folder(&dir.path().join("api.sock")).unwrap_err();
    }

    #[test]
    fn discovery_waits_for_a_sidecar_to_listen_but_not_for_ever() {
        let dir = tempfile::tempdir().unwrap();
        let (system, folder) = (dir.path().join("system.sock"), dir.path().join("mine"));
        let personal = folder.join("api.sock");
        let began = Instant::now();
        let failure = await_either(&system, &personal, POLL * 3).unwrap_err();
        assert!(failure.exit == Exit::Unreachable && began.elapsed() >= POLL * 3);

        thread::scope(|scope| {
            let found = scope.spawn(|| await_either(&system, &personal, Duration::from_secs(90)));
            fs::DirBuilder::new().mode(0o700).create(&folder).unwrap();
            let _listener = UnixListener::bind(&personal).unwrap();
            assert_eq!(found.join().unwrap().unwrap(), personal);
        });
    }
}
