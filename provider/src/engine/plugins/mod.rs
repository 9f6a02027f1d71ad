//! The plugins that this sidecar hosts.

pub mod capacity;
pub mod hosting;
pub mod secrets;
pub mod status;
