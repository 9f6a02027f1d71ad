//! Opening the sockets that the sidecar listens on.

use std::{
    fs::{self, Permissions},
    io,
    net::SocketAddr,
    os::unix::{
        fs::{FileTypeExt, PermissionsExt, lchown},
        net::UnixStream,
    },
    path::{Path, PathBuf},
};

use rustix::fs::Mode;
use tokio::net::{TcpListener, UnixListener, UnixSocket};

use super::Error;
use crate::host::mount_dirs;

/// `key` is the setting that gave the address, and `what` is served there.
pub async fn tcp(address: SocketAddr, key: &str, what: &str) -> Result<TcpListener, Error> {
    let failed = |source| Error::Listen {
        address: format!("{address} ({key})"),
        source,
    };
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    tracing::info!(address = %listener.local_addr().map_err(failed)?, "serving {what}");
    Ok(listener)
}

/// A Unix socket that no other user can connect to, but for those of its group if it is given one.
/// Its file is removed when this is dropped.
pub struct Socket(PathBuf);

impl Socket {
    pub fn bind(path: &Path, group: Option<u32>) -> Result<(Self, UnixListener), Error> {
        let share = |listener| {
            if group.is_some() {
                lchown(path, None, group)?;
                fs::set_permissions(path, Permissions::from_mode(0o660))?;
            }
            Ok(listener)
        };
        let listener = listen(path)
            .and_then(share)
            .map_err(|source| Error::Listen {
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
                "a file that is not a socket is in the way; move it, or choose another path",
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
