//! Creating disks when nothing goes wrong, and asking twice.

use diskward_tests::harness::*;
use fake_plugin::{Access, Fault, Rpc, Step};

#[test]
fn a_disk_is_a_volume_from_create_to_destroy() {
    let (plugin, sidecar) = started();
    let created = sidecar.run("disk create data --size 10GiB").ok();
    assert_eq!(created["kind"], "CREATE_DISK");
    assert_eq!(created["state"], "finished");
    assert_eq!(created["attempts"], 1);
    for key in ["last_error", "next_attempt_at", "leftover"] {
        assert!(created.field(key).is_null(), "{created}");
    }

    let [volume] = &plugin.state().volumes[..] else {
        panic!("not one volume: {:?}", plugin.volumes());
    };
    assert_eq!(
        (volume.access, volume.capacity_bytes),
        (Access::Mount, 10 << 30)
    );
    let disk = sidecar.run("disk show data").ok();
    assert_eq!(disk["state"], "ready");
    assert_eq!(disk["plugin"], "fake");
    assert_eq!(disk["volume_id"], volume.id);
    assert_eq!(disk["size_bytes"], volume.capacity_bytes);
    sidecar.run("reconcile").ok();

    sidecar.run("disk destroy data").ok();
    assert!(plugin.volumes().is_empty());
    sidecar.run("disk show data").refused("not_found");
}

#[test]
fn an_operation_id_joins_the_same_request_and_refuses_another() {
    let (plugin, mut sidecar) = started();
    let create = "disk create data --size 1GiB --id one";
    let first = sidecar.run(create).ok();
    sidecar.restart();
    assert_eq!(sidecar.run(create).ok(), first);
    sidecar
        .run("disk create other --size 1GiB --id one")
        .refused("id_taken");

    // A late repeat of either request must not touch the disk that has the name now.
    sidecar.run("disk destroy data --id two").ok();
    let successor = sidecar.create("data");
    sidecar.run("disk destroy data --id two").ok();
    assert_eq!(sidecar.run(create).ok()["volume_id"], first["volume_id"]);
    assert_eq!(plugin.volumes(), [successor]);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 2);
}

#[test]
fn a_name_joins_the_same_request_and_refuses_another() {
    let (plugin, sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("asked")));
    let create = "disk create data --size 1GiB";
    let racers: Vec<_> = (0..6)
        .map(|_| sidecar.spawn(format!("{create} --no-wait")))
        .collect();
    let ids: Vec<_> = racers
        .into_iter()
        .map(|racer| racer.wait().ok().text("id"))
        .collect();
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    sidecar
        .run("disk create data --size 2GiB")
        .refused("name_taken");

    plugin.release("asked");
    assert_eq!(sidecar.run(create).ok()["id"], ids[0]);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);
    sidecar.assert_settled(&plugin);
}
