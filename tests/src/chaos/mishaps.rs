//! What happens to processes, mounts and machines, beside the plugin's calls.

use std::thread;

use fastrand::Rng;
use rustix::mount::{UnmountFlags, unmount};

use super::{
    Rig,
    holder::directories,
    rig::LEASE,
    strikes::{Reach, Strikes},
};

const VOLUMES_AT_ONCE: usize = 3;

impl Rig {
    /// Kills a process and starts it again, and says what it was.
    pub(super) fn kill_one(&mut self, rng: &mut Rng, strikes: &Strikes) -> &'static str {
        if rng.u8(..3) == 0 {
            return self.kill_plugin(rng, strikes);
        }
        let nth = rng.usize(..self.sidecars.len());
        self.sidecars[nth].kill();
        let what = match rng.u8(..10) {
            0 if self.is_cluster() => {
                thread::sleep(LEASE * 2);
                "sidecar for longer than its lease"
            }
            1..3 if self.powers.mounts => {
                self.reboot(nth, rng, strikes);
                "sidecar with a reboot"
            }
            _ => "sidecar",
        };
        self.sidecars[nth].launch();
        what
    }

    fn kill_plugin(&mut self, rng: &mut Rng, strikes: &Strikes) -> &'static str {
        if let Some(store) = rng.choice(&self.pools) {
            store.pool.driver();
            store.pool.kill_driver();
            return "built-in driver";
        }
        let nth = rng.usize(..self.stores.len());
        let store = &mut self.stores[nth];
        let is_renamed = rng.u8(..4) == 0;
        if is_renamed {
            let node = rng.usize(..store.nodes.len());
            let (old, new) = (&mut store.nodes[node].1, format!("id-{:x}", rng.u64(..)));
            store.plugin.control().rename_node(old, &new).unwrap();
            *old = new;
        }
        match store.is_fuse {
            true => strikes.strike(Reach::Store(nth), || store.plugin.kill()),
            false => store.plugin.kill(),
        }
        store.plugin.start();
        match (store.is_fuse, is_renamed) {
            (false, false) => "plugin",
            (false, true) => "plugin with a new node id",
            (true, false) => "FUSE plugin",
            (true, true) => "FUSE plugin with a new node id",
        }
    }

    /// Half of them keep the boot id, and so show only as lost mounts. A release build
    /// ignores the variable, so there they all do.
    fn reboot(&mut self, sidecar: usize, rng: &mut Rng, strikes: &Strikes) {
        strikes.strike(Reach::Sidecar(sidecar), || {
            let world = self.sidecars[sidecar].world();
            for point in world
                .mounts()
                .iter()
                .filter(|it| it.starts_with(directories(world, sidecar)))
            {
                let _ = unmount(point, UnmountFlags::DETACH);
            }
            for store in &self.pools {
                store.pool.kill_driver();
                store.pool.take_away(|_| true);
            }
            for store in &self.stores {
                for (_, node) in store.nodes.iter().filter(|(it, _)| *it == sidecar) {
                    let control = store.plugin.control();
                    control.reboot_node(Some(node), rng.bool()).unwrap();
                }
            }
        });
        if rng.bool() {
            self.sidecars[sidecar].env("DISKWARD_BOOT_ID", &rng.u64(..).to_string());
        }
    }

    /// Takes a few volumes' mounts or attachments away, and says what it did to each.
    pub(super) fn meddle(&self, rng: &mut Rng, strikes: &Strikes) -> Vec<&'static str> {
        if !self.powers.mounts {
            return Vec::new();
        }
        if let Some(store) = rng.choice(&self.pools) {
            return vec!["detached"; store.meddle(VOLUMES_AT_ONCE, rng, strikes)];
        }
        let plugin = &self.stores[rng.usize(..self.stores.len())].plugin;
        let victims = rng.choose_multiple(plugin.state().stagings, VOLUMES_AT_ONCE);
        let hit = |id: String| {
            let (control, detaches) = (plugin.control(), rng.bool());
            strikes.strike(Reach::Volume(id.clone()), || {
                let done = match detaches {
                    true => control.detach(&id, None),
                    false => control.lose_mounts(&id, None),
                };
                // Its user may have destroyed it since.
                assert!(
                    done.is_ok() || plugin.state().volume(&id).is_none(),
                    "{done:?}"
                );
            });
            if detaches { "detached" } else { "unmounted" }
        };
        let ids = victims.into_iter().map(|it| it.volume_id);
        ids.map(hit).collect()
    }
}
