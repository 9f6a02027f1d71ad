//! Disks that fill up. Their file systems never follow an expansion, so each may grow only once.

use diskward::{
    model::{AutoExpand, Increment, Publication, Reading, Request, Size, Space},
    rules::{self, health::Checkup},
};

use super::{Guarantee, World};

pub const AUTO_EXPAND: AutoExpand = AutoExpand {
    at_percent: 80,
    by: Increment::Size(Size::GIB),
    up_to: Size::from_bytes(4 << 30).expect("it is positive"),
};
const FULL: Space = Space {
    total: 1 << 30,
    used: 1 << 30,
    available: 0,
    inodes: None,
};

impl World {
    /// What a member sees is recorded a moment later, and the expansion is asked for later still.
    pub(super) fn fill_a_disk(&mut self, node: usize) {
        let member = self.machines[node].name.clone();
        let here = self.any(|it: &Publication| (it.member == member).then_some(it.disk.id));
        let Some(disk) = here.and_then(|id| rules::asset(&self.store, id).ok()?) else {
            return;
        };
        let reading = Reading {
            space: Some(FULL),
            ..Reading::default()
        };
        let (id, seen) = (
            disk.at.id,
            Checkup {
                disk,
                reading,
                is_shared: true,
            },
        );
        let delays = [self.any_pause() / 8, self.any_pause() / 8];
        self.in_process(node, delays[0], move |world| {
            let Ok(Some(expansion)) =
                world.transact(node, |tx, env| rules::health::record(tx, env, &seen))
            else {
                return;
            };
            if let Request::ExpandDisk { size, .. } = expansion.request {
                let first = *world.grown_to.entry(id).or_insert(size);
                if Some(size) > seen.disk.size.max(Some(first)) {
                    let detail = format!(
                        "{} grows to {first} and then to {size} for one crossing",
                        seen.disk.at
                    );
                    world.violate(Guarantee::GrowsOnce, detail);
                }
            }
            world.reach("disk", "grew by itself");
            world.in_process(node, delays[1], move |world| {
                drop(world.submit(node, &expansion))
            });
        });
    }
}
