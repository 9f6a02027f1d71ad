//! What happens to the machines and the plugin, apart from faults in single calls.

use diskward::{
    model::{Access, CsiName, Item, Map, Order, Placement},
    rules::retention,
};
use uuid::Uuid;

use super::{
    World, gibibytes,
    scenario::{RETENTION, one_of},
    world::trace,
};

impl World {
    pub(super) fn make_trouble(&mut self) {
        let node = self.rng.usize(..self.machines.len());
        if self.is_cluster() && self.chance(30) {
            return self.trouble_the_cluster(node);
        }
        match self.rng.u8(..14) {
            0..=2 => self.crash(node),
            3 | 4 => self.reboot(node),
            // Members of a cluster share the database's clock.
            5 | 6 if self.machines.len() == 1 => {
                if self.chance(30) {
                    self.reboot(node);
                }
                let seconds = one_of(&mut self.rng, [-86_400, -15, 15, 86_400]);
                self.set_clock(node, seconds);
            }
            5 | 6 => self.trouble_the_cluster(node),
            7 | 8 => self.stop_plugin(),
            9 => self.make_behind_our_back(),
            10 => self.remove_behind_our_back(),
            11 | 12 if self.scenario.framework_share > 0 => self.fail_over(),
            _ => self.prune(),
        }
    }

    pub fn reboot(&mut self, node: usize) {
        self.crash(node);
        trace!(self, "node-{node} reboots");
        if self
            .backend
            .objects
            .values()
            .any(|made| made.is_on_a_node())
        {
            self.reach("reboot", "with a volume in use");
        }
        self.drop_node_calls(node);
        self.backend.reboot(node, self.rng.bool());
        self.machines[node].boots += 1;
        self.machines[node].booted_at = self.now;
    }

    /// The clock never jumps under a running sidecar, so this restarts it.
    pub fn set_clock(&mut self, node: usize, seconds_ahead: i64) {
        self.crash(node);
        trace!(self, "node-{node}'s clock jumps by {seconds_ahead} s");
        self.reach(
            "clock",
            if seconds_ahead > 0 {
                "set forward"
            } else {
                "set back"
            },
        );
        self.machines[node].skew += seconds_ahead * 1_000_000;
    }

    fn stop_plugin(&mut self) {
        trace!(self, "the plugin goes down");
        self.backend.is_up = false;
        for node in 0..self.machines.len() {
            let delay = self.any_pause();
            self.in_process(node, delay, move |world| {
                if let (false, Some(process)) =
                    (world.backend.is_up, &mut world.machines[node].process)
                {
                    process.facts = None;
                    world.review_soon(node);
                }
            });
        }
        let downtime = self.any_pause() * 2;
        self.after(downtime, |world| {
            trace!(world, "the plugin is up");
            world.backend.is_up = true;
            (0..world.machines.len()).for_each(|node| world.connect(node));
        });
    }

    pub fn make_behind_our_back(&mut self) {
        let name = CsiName::generated(Uuid::from_u128(self.rng.u128(..)));
        let item = Item::Volume {
            size: gibibytes(1),
            access: Access::default(),
            placement: Placement::Anywhere,
            source: None,
        };
        let order = Order::new(name, Map::new(), item);
        trace!(self, "somebody else makes v{}", self.backend.names.len());
        self.oracle.excuse(&order.csi_name);
        let node = self.rng.usize(..self.machines.len());
        drop(self.backend.create(node, &order));
    }

    pub fn remove_behind_our_back(&mut self) {
        let node = self.rng.usize(..self.machines.len());
        let Some((_, id)) = self.any_object(node) else {
            return;
        };
        trace!(self, "somebody else removes {id}");
        self.oracle.vanish(&id);
        if let Some(made) = self.backend.objects.remove(&id) {
            self.oracle.excuse(&made.name);
        }
    }

    pub fn prune(&mut self) {
        if let Some(node) = self.any_running() {
            drop(self.transact(node, |tx, env| {
                retention::prune(tx, env.now, env.now - RETENTION)
            }));
        }
    }
}
