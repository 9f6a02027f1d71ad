//! Listening on a unix socket that no other user can ever have reached.

use std::{
    fs, io,
    os::unix::{fs::FileTypeExt, net::UnixStream},
    path::{Path, PathBuf},
};

use rustix::fs::Mode;
use tokio::net::{UnixListener, UnixSocket};

use super::Error;
use crate::host::mount_dirs;

/// Removes the socket's file when dropped.
pub struct Socket(PathBuf);

impl Socket {
    pub fn bind(path: &Path) -> Result<(Self, UnixListener), Error> {
        let listener = listen(path).map_err(|source| Error::Listen {
            address: path.display().to_string(),
            source,
        })?;
        Ok((Self(path.to_owned()), listener))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    // Whatever the umask, nobody else may replace the socket, and mount_root may be beside it.
    path.parent().map(mount_dirs::make).transpose()?;
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(io::Error::other(
                "a file that is no socket is in the way; move it, or choose another path",
            ));
        }
        match UnixStream::connect(path) {
            Ok(_) => {
                return Err(io::Error::other(
                    "another process is listening there; stop it, or choose another path",
                ));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                fs::remove_file(path)?
            }
            Err(error) => return Err(error),
        }
    }
    let socket = UnixSocket::new_stream()?;
    // Linux gives the file the socket's mode, so there is no moment at which it is open.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(path)?;
    socket.listen(1024)
}
