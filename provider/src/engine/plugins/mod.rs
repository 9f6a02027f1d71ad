//! The plugins that this sidecar hosts.

mod capacity;
mod control;
mod hosting;
mod presence;
mod secrets;
mod status;

pub use self::{
    capacity::Pool,
    control::PluginAction,
    hosting::{Cursors, Hosted, stop_all},
    status::PluginStatus,
};
