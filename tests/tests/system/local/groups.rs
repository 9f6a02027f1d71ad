//! Group snapshots.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use super::*;

/// As a database writes its log before its data, so that no instant has the second ahead.
#[test]
fn a_group_holds_one_instant_of_disks_that_are_being_written() {
    for host in [("ext4", "2G"), ("xfs", "2G")] {
        let Some(local) = Local::started(Some(host)) else {
            return;
        };
        let paths = ["log", "data"].map(|disk| {
            local.create(disk, "ext4", 64);
            local.publish(disk).join("count")
        });
        let is_over = AtomicBool::new(false);
        let count_in = |path: &Path| fs::metadata(path).map_or(0, |it| it.len());
        let taken = thread::scope(|scope| {
            scope.spawn(|| {
                let files = paths.each_ref().map(|it| fs::File::create(it).unwrap());
                while !is_over.load(Ordering::Relaxed) {
                    files.iter().for_each(|mut it| it.write_all(b"x").unwrap());
                }
            });
            eventually("the first writes", || count_in(&paths[1]) > 0);
            let taken = local
                .sidecar
                .run("snapshot create g --disk log --disk data");
            is_over.store(true, Ordering::Relaxed);
            taken
        });
        taken.ok();
        let [log, data] = ["g.log", "g.data"].map(|it| count_in(&local.restore(it).join("count")));
        assert!(
            data > 0 && (data..=data + 1).contains(&log),
            "{log} and {data} on {host:?}"
        );

        local.sidecar.run("reconcile").ok();
        local.sidecar.run("snapshot destroy g --yes").ok();
        assert_eq!(local.pool.files().len(), 2 * 4);
    }
}
