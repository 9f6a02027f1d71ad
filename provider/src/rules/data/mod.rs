//! Restoring, moving, exporting and importing disks. Each is a list of ordinary operations.

pub mod copying;
pub mod drafts;
pub mod plans;
mod steps;
