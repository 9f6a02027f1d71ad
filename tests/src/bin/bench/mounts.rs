//! What a publish costs beside its calls, with real mounts.

use std::time::Instant;

use diskward_tests::harness::{Sidecar, need_root, started};

use crate::{
    RUNS,
    bare_node::BareVolume,
    figures::{Figures, Target, quantile},
    holder::Holder,
    load::{RUNTIME, millis},
    reboot, speed,
};

/// In each run.
const PUBLISHES: usize = 50;

pub fn publish(figures: &mut Figures) {
    if !need_root() {
        return;
    }
    let (plugin, sidecar) = started();
    let world = sidecar.world();
    let runs: [_; RUNS] = std::array::from_fn(|run| {
        let bare = |mut volume: BareVolume| {
            let started = Instant::now();
            RUNTIME.block_on(volume.publish());
            let took = millis(started.elapsed());
            RUNTIME.block_on(volume.unmount());
            took
        };
        let volumes = BareVolume::many(world, &plugin, PUBLISHES);
        let calls = quantile(&mut Vec::from_iter(volumes.into_iter().map(bare)), 0.5);
        let commit = speed::commit_ms(&world.path(format!("floor{run}.db")), 2000);
        [publish_ms(&sidecar, PUBLISHES), calls, commit]
    });
    figures.report("publish_ms", runs.map(|[ours, ..]| ours));
    figures.report("publish_calls_ms", runs.map(|[_, calls, _]| calls));
    // One before each of the three calls, and one for the result.
    let ratios = runs.map(|[ours, calls, commit]| ours / (calls + 4.0 * commit));
    figures.report("publish_commit_ms", runs.map(|[.., commit]| commit));
    figures.judge("publish_ratio", ratios, Target::AtMost(1.5));
}

pub fn growth(figures: &mut Figures) {
    if !need_root() {
        return;
    }
    let (_plugin, sidecar) = started();
    let [few, many] = [20, 2000].map(|mounts| {
        // Each disk is staged and published.
        let lacking = (mounts - sidecar.world().mounts().len()) / 2;
        reboot::hold(&sidecar, lacking.try_into().unwrap());
        assert!(sidecar.world().mounts().len() >= mounts - 1);
        // Fewer, since each unpublish reads the whole mount table.
        [(); RUNS].map(|()| publish_ms(&sidecar, PUBLISHES / 5))
    });
    figures.report("publish_20_mounts_ms", few);
    figures.report("publish_2000_mounts_ms", many);
    let ratios = many.iter().zip(few).map(|(many, few)| many / few);
    figures.judge("mounts_growth_ratio", ratios, Target::AtMost(2.0));
}

/// The median first publish of a disk, each of which is unpublished again.
fn publish_ms(sidecar: &Sidecar, count: usize) -> f64 {
    let holder = Holder::new(sidecar);
    let once = |_| {
        let (name, started) = (holder.create(), Instant::now());
        holder.publish(&name);
        let took = millis(started.elapsed());
        holder.unpublish(&name);
        took
    };
    quantile(&mut Vec::from_iter((0..count).map(once)), 0.5)
}
