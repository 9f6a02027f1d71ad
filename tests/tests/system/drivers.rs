//! Drivers that behave as real ones do, and what must never happen with them.

mod accounts;
mod copies;
mod directories;
mod expectations;
mod look_ups;

use diskward_tests::harness::*;

/// A plugin with these flags, and a sidecar with this configuration.
pub fn hosting(flags: &str, toml: &str) -> (Plugin, Sidecar) {
    let world = World::new();
    let mut plugin = world.plugin("fake");
    plugin.flags(flags).start();
    let mut sidecar = world.sidecar("sidecar");
    sidecar.attach(&plugin).configure(toml).start();
    (plugin, sidecar)
}

/// Has the plugin answer under another driver's name from now on. What was made before is
/// then as a release that knew nothing of that driver left it.
fn rename_driver(plugin: &mut Plugin, sidecar: &mut Sidecar, name: &str) {
    sidecar.stop();
    plugin.flags(format!("--driver-name {name}")).restart();
    sidecar
        .configure(format!("plugins.fake.driver = {name:?}"))
        .start();
}

#[track_caller]
pub fn publish(sidecar: &Sidecar, disk: &str) -> std::path::PathBuf {
    let line = format!("disk publish {disk} --holder test");
    sidecar.run(line).ok().text("path").into()
}
