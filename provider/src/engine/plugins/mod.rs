//! The plugins that this sidecar hosts.

mod capacity;
mod hosting;
mod presence;
mod secrets;
mod status;

pub use self::{
    capacity::Pool,
    hosting::{Cursors, Hosted, stop_all},
    status::PluginStatus,
};
