//! Runs the real binaries in a temporary directory. Everything blocks, and panics
//! when it fails; the logs are then printed.
//!
//! ```no_run
//! use diskward_tests::harness::{Fields, started};
//! use fake_plugin::{Fault, Rpc, Step};
//!
//! let (plugin, mut sidecar) = started();
//! plugin.inject(Fault::on(Rpc::CreateVolume).times(1).after(Step::hold("made")));
//! let id = sidecar.begin("disk create data --size 1GiB");
//! plugin.wait_held("made");
//! sidecar.restart();
//! plugin.release("made");
//! let volume = sidecar.run(format!("op wait {id}")).ok().text("volume_id");
//! sidecar.assert_settled(&plugin);
//! assert_eq!(plugin.volumes(), [volume]);
//! ```

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cable;
mod cluster;
mod containers;
mod database;
mod image;
mod needs;
mod output;
mod plugin;
mod pool;
mod process;
mod sidecar;
mod strace;
mod volume_driver;
mod wait;
mod world;

pub use rustix::process::Signal;
pub use serde_json::Value;

pub use self::{
    cable::Cable,
    cluster::Cluster,
    containers::ContainerEngine,
    database::Database,
    image::{Layout, Registry},
    needs::{Need, need_root, not_run, not_run_even_under_ci, released},
    output::{Fields, Output, assert_contains},
    plugin::{Plugin, arrival},
    pool::Pool,
    process::Process,
    sidecar::Sidecar,
    strace::Strace,
    volume_driver::VolumeDriver,
    wait::{PATIENCE, eventually, eventually_eq, eventually_some},
    world::{World, binary, free_port, unseal},
};

/// A running plugin called `fake`, and a sidecar for it that has yet to be started.
pub fn prepared() -> (Plugin, Sidecar) {
    let world = World::new();
    let mut plugin = world.plugin("fake");
    plugin.start();
    let mut sidecar = world.sidecar("sidecar");
    sidecar.attach(&plugin);
    (plugin, sidecar)
}

/// A running plugin called `fake`, and a healthy sidecar attached to it.
pub fn started() -> (Plugin, Sidecar) {
    started_with("")
}

/// As [`started`], with lines of TOML added to the plugin's table.
pub fn started_with(settings: &str) -> (Plugin, Sidecar) {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(format!("[plugins.fake]\n{settings}"));
    sidecar.start();
    (plugin, sidecar)
}
