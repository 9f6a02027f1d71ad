//! The mounts under `mount_root`: what they show, who uses them, and the host's part in making them.
//!
//! Any mount may hang, so the sidecar touches one only in [`probe`]. Everything else asks the kernel in ways that
//! do not reach the file system.

pub(super) mod binds;
pub mod dirs;
pub mod held_path;
mod helper;
mod hollow;
mod index;
pub(super) mod inspect;
pub mod mount;
pub mod mount_point;
mod ownership;
pub(super) mod path;
pub(super) mod probe;
pub mod propagation;
mod records;
mod scan;
pub mod seal;
pub mod servers;
pub mod steps;
mod table;
pub(super) mod users;
