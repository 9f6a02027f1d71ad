//! Schedules and the trash.

use diskward_tests::harness::*;

use super::{fake_date, set_offset};

#[test]
fn a_start_with_a_later_date_takes_one_snapshot_and_deletes_nothing() {
    let (plugin, mut sidecar) = prepared();
    let Some(()) = fake_date(&mut sidecar) else {
        return;
    };
    sidecar.configure("trash_for = '24h'").start();
    sidecar.create("a");
    sidecar.create("b");
    sidecar.run("disk destroy b --yes").ok();
    sidecar
        .configure("schedules.s = { every = '24h', keep = 1, disks = ['a'] }")
        .run("reload")
        .ok();
    let mut taken = serde_json::Value::Null;
    for (count, offset) in [(1, "+30d"), (2, "+3000d"), (3, "+0")] {
        let listed = sidecar.wait_for("schedule list", |it| it[0]["last_success_at"] != taken);
        taken = listed[0]["last_success_at"].clone();
        assert_eq!(sidecar.run("trash list").ok().column("name"), ["b"]);
        assert_eq!(
            (plugin.snapshots().len(), plugin.volumes().len()),
            (count, 2)
        );
        sidecar.kill();
        set_offset(&sidecar, offset);
        sidecar.start();
    }
    sidecar.run("trash restore b").ok();
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.state().deleted_snapshots, []);
}
