//! Creating disks when nothing goes wrong, and asking twice.

use diskward_tests::harness::*;
use fake_plugin::{Access, Capability, Fault, Quirk, Rpc, Step};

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

#[test]
fn a_csi_name_is_short_and_never_used_twice() {
    let (plugin, sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::RefuseDeletedNames));
    let name = "A-rather.long_name-that-no-backend-with-a-limit-would-keep";
    sidecar.create(name);
    sidecar.run(format!("disk destroy {name}")).ok();
    assert_eq!([sidecar.create(name)], *plugin.volumes());

    for call in plugin.calls(Rpc::CreateVolume) {
        let name = call.name.unwrap();
        let plain = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '-');
        assert!(name.len() <= 31 && name.chars().all(plain), "{name}");
        assert!(name.starts_with(char::is_alphabetic), "{name}");
    }
}

#[test]
fn the_plugin_gets_the_profile_with_the_request_on_top() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(
        "[profiles.fast]
         fs_type = 'xfs'
         parameters = { stripes = '2', tier = 'ssd' }",
    );
    sidecar.start();
    let files = sidecar.create("files --profile fast --param stripes=4");
    let raw = sidecar.create("raw --block");

    let state = plugin.state();
    let (files, raw) = (state.volume(&files).unwrap(), state.volume(&raw).unwrap());
    assert_eq!((files.access, raw.access), (Access::Mount, Access::Block));
    assert_eq!(files.parameters["stripes"], "4");
    assert_eq!(files.parameters["tier"], "ssd");
    assert!(raw.parameters.is_empty());
    assert_contains(&plugin.calls(Rpc::CreateVolume)[0].request, &["xfs"]);
}

#[test]
fn equal_volume_ids_in_two_plugins_are_two_disks() {
    let (first, mut sidecar) = prepared();
    let mut second = sidecar.world().plugin("second");
    second.start();
    sidecar
        .attach(&second)
        .configure("profiles.far.plugin = 'second'");
    sidecar.start();
    for plugin in [&first, &second] {
        plugin.inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::NewId("same".into())));
    }

    let vague = sidecar.run("disk create a --size 1GiB");
    assert_contains(vague.error(2, "invalid_argument"), &["fake", "second"]);
    sidecar.create("a --plugin fake");
    sidecar.create("b --profile far");
    sidecar.run("disk destroy a").ok();
    assert!(first.volumes().is_empty());
    assert_eq!(second.volumes(), ["same"]);
    sidecar.assert_settled(&first);
    sidecar.assert_settled(&second);
}

#[test]
fn a_stuck_volume_delays_no_other_until_max_in_flight() {
    let (plugin, sidecar) = started_with("max_in_flight = 2");
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .parameter("slow", "yes")
            .before(Step::hold("slow")),
    );
    sidecar.begin("disk create slow-1 --size 1GiB --param slow=yes");
    plugin.wait_held("slow");
    sidecar.create("quick");

    sidecar.begin("disk create slow-2 --size 1GiB --param slow=yes");
    plugin.control().wait_held("slow", 2).unwrap();
    let queued = sidecar
        .run("disk create queued --size 1GiB --timeout 300ms")
        .exits(3);
    assert!(!queued.text("waiting_on").is_empty());
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 3);

    plugin.release("slow");
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), 4);
}

#[test]
fn a_destroy_for_another_volume_deletes_nothing() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    sidecar
        .run("disk destroy data --if-volume-id other")
        .refused("volume_mismatch");
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
    sidecar
        .run(format!("disk destroy data --if-volume-id {volume}"))
        .ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_request_that_the_plugin_cannot_serve_is_refused_at_once() {
    let (plugin, mut sidecar) = prepared();
    plugin
        .control()
        .disable(Capability::CreateDeleteVolume)
        .unwrap();
    sidecar.start();
    let message = sidecar
        .run("disk create data --size 1GiB")
        .refused("unsupported");
    assert_contains(message, &["CREATE_DELETE_VOLUME"]);
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
}
