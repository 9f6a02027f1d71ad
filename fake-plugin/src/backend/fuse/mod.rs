//! FUSE mounts that this process serves, so that they die and hang with it.
//!
//! The plugin must never look inside one: killed while it waits for its own answer, it could
//! not exit.

mod passthrough;

use std::{ffi::CString, fs::File, io, os::fd::AsRawFd, path::Path, thread};

use fuser::{Config, Session, SessionACL};
use rustix::{
    mount::{self, MountFlags},
    process::{getegid, geteuid},
};

use self::passthrough::Passthrough;

/// Serves `data` at `path` until its last mount is gone.
pub(super) fn mount(data: &Path, path: &Path) -> io::Result<()> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    // Mounted here, because `fuser` would unmount the path when it ends, whatever is there by then.
    let options = CString::new(format!(
        "fd={},rootmode=40000,user_id={},group_id={},allow_other,default_permissions",
        device.as_raw_fd(),
        geteuid().as_raw(),
        getegid().as_raw(),
    ))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount("fake-csi", path, "fuse.fake-csi", flags, options.as_c_str())?;
    let files = Passthrough::new(data);
    let session = Session::from_fd(files, device.into(), SessionACL::All, Config::default())?;
    thread::Builder::new().spawn(|| session.run()).map(drop)
}
