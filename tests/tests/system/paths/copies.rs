//! Snapshots and clones of a disk that is in use.

use std::io::Write;

use super::*;

const COPIES: [&str; 2] = [
    "snapshot create copy --disk data",
    "disk create copy --from-disk data",
];

#[test]
fn a_copy_holds_what_was_written_before_it_was_asked_for() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let made = sidecar.run("disk create data --block --size 16MiB").ok();
    let (volume, path) = (made.text("volume_id"), publish(&sidecar, "data", "web"));
    // While a device is open, what is written to it stays in memory.
    let mut device = fs::File::options().write(true).open(&path).unwrap();
    for (nth, line) in COPIES.into_iter().enumerate() {
        let text = format!("written before copy {nth}");
        device.write_all(text.as_bytes()).unwrap();
        sidecar.run(line).ok();
        let stored = fs::read(backing(&plugin, &volume)).unwrap();
        assert_contains(String::from_utf8_lossy(&stored[..100]), &[&text]);
    }
}

#[test]
fn a_copy_and_any_other_call_about_its_source_take_turns() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    let creates = [Rpc::CreateSnapshot, Rpc::CreateVolume];
    plugin.inject(
        Fault::on(Rpc::NodeStageVolume)
            .times(1)
            .before(Step::hold("stage")),
    );
    plugin.inject(Fault::on_any(creates).times(1).before(Step::hold("copy")));
    let publish = sidecar.begin("disk publish data --holder web");
    plugin.wait_held("stage");
    let copies = COPIES.map(|line| sidecar.begin(line));
    for id in &copies {
        wait_waiting(&sidecar, id, "NodeStageVolume of the same disk");
    }
    plugin.release("stage");
    plugin.wait_held("copy");
    sidecar.run(format!("op wait {publish}")).ok();
    let modify = sidecar.begin("disk modify data --param iops=1");
    wait_waiting(&sidecar, &modify, "of the same disk");
    assert_eq!(
        creates
            .map(|rpc| plugin.calls(rpc).len())
            .iter()
            .sum::<usize>(),
        2
    );
    assert!(plugin.calls(Rpc::ControllerModifyVolume).is_empty());

    plugin.release("copy");
    for id in copies.iter().chain([&modify]) {
        sidecar.run(format!("op wait {id}")).ok();
    }
}
