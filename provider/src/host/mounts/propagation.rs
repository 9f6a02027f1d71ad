//! Letting a container's mounts show on the host.

use std::{io, path::Path};

use rustix::mount::{MountPropagationFlags, mount_change};

use super::table;

/// Makes the mount that holds `path` shared, as systemd does with every mount at boot. Blocks.
///
/// A new mount at `path` would leave the rest alone, but would hide the disks published there.
pub fn share(path: &Path) -> io::Result<()> {
    let failed = |why: &dyn std::fmt::Display| {
        let path = path.display();
        io::Error::other(format!("cannot give {path} shared propagation: {why}"))
    };
    let real = path.canonicalize().map_err(|why| failed(&why))?;
    let above = table::ours()?.into_iter();
    // Of several at one point, the last is on top.
    let holder = (above.filter(|it| real.starts_with(&it.point)))
        .max_by_key(|it| it.point.components().count())
        .ok_or_else(|| failed(&"it is on no mount that diskward can see"))?;
    if !holder.is_shared {
        mount_change(&holder.point, MountPropagationFlags::SHARED).map_err(|why| failed(&why))?;
        let point = holder.point.display();
        tracing::info!("made the mount {point} shared, so that the plugin's mounts reach the host");
    }
    Ok(())
}
