//! What the end of an unpublish means, and calling one off.

use super::*;

#[test]
fn a_waiting_unpublish_can_be_cancelled_even_after_a_restart() {
    let Some((plugin, mut sidecar)) = started_as_root("", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    let user = user(sidecar.world(), false, "cd $0", &path);
    let id = sidecar.begin("disk unpublish data --holder web");
    wait_waiting(&sidecar, &id, "process");
    let destroy = sidecar.begin("disk destroy data");
    assert_contains(
        sidecar.run(format!("op cancel {id}")).refused("too_late"),
        &["destroy"],
    );
    sidecar.run(format!("op cancel {destroy}")).ok();
    sidecar.restart();

    assert_eq!(
        sidecar.run(format!("op cancel {id}")).ok()["state"],
        "cancelled"
    );
    drop(user);
    sidecar.assert_settled(&plugin);
    assert_eq!(
        sidecar.run("disk show data").ok()["holds"].column("state"),
        ["published"]
    );
    assert!(holds_data(&path));
    assert_eq!(steps(&plugin), UP);
}

#[test]
fn a_cancelled_unpublish_brings_back_what_had_come_down() {
    let (plugin, sidecar) = started();
    let (_, path) = in_service(&sidecar, "");
    for rpc in DOWN {
        let earlier = plugin.calls(rpc).len();
        plugin.inject(refuse(rpc, Code::Unavailable));
        let id = sidecar.begin("disk unpublish data --holder web");
        plugin.wait_answered(rpc, earlier + 1);
        sidecar.run(format!("op cancel {id}")).ok();
        sidecar.wait_for("disk show data", |it| {
            it["holds"][0]["state"] == "published"
        });
        assert!(holds_data(&path), "{rpc:?}");
        plugin.heal();
    }
}

#[test]
fn a_path_is_guarded_again_when_its_unpublish_is_cancelled_during_the_call() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    let held = Fault::on(Rpc::NodeUnpublishVolume).times(1);
    plugin.inject(held.before(Step::hold("asked")));
    let id = sidecar.begin("disk unpublish data --holder web");
    plugin.wait_held("asked");
    sidecar.run(format!("op cancel {id}")).ok();
    unmount(&path, UnmountFlags::DETACH).unwrap();
    write(&path).unwrap_err();
    plugin.release("asked");
    assert!(holds_data(&publish(&sidecar, "data", "web")));
    unpublish(&sidecar, "data", "web");
    assert_down(&sidecar, &plugin);
}

#[test]
fn an_unpublish_that_a_publish_overtakes_is_not_finished() {
    let (plugin, sidecar) = started();
    let (_, path) = in_service(&sidecar, "");
    sidecar.run("plugin pause fake").ok();
    let id = sidecar.begin("disk unpublish data --holder web");
    assert_eq!(publish(&sidecar, "data", "web"), path);
    let ended = sidecar.run(format!("op wait {id}")).exits(1);
    assert_eq!(ended["state"], "cancelled");
    assert_contains(ended.text("message"), &["published the disk again"]);
    assert_eq!(steps(&plugin), UP);
}

#[test]
fn a_mistyped_holder_is_told_the_real_ones() {
    let (_plugin, sidecar) = started();
    in_service(&sidecar, "");
    let said = sidecar.run_plain("disk unpublish data --holder wbe");
    assert_contains(
        said.stdout + &said.stderr,
        &["wbe does not hold", "held by web"],
    );
}

#[test]
fn cancelling_one_publish_does_not_fail_another_of_the_same_holder() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    plugin.inject(
        Fault::on(Rpc::NodeStageVolume)
            .times(1)
            .before(Step::hold("stage")),
    );
    let [first, second] = [(); 2].map(|()| sidecar.begin("disk publish data --holder web"));
    plugin.wait_held("stage");
    sidecar.run(format!("op cancel {first}")).ok();
    plugin.release("stage");
    let path = sidecar.run(format!("op wait {second}")).ok().text("path");
    write(Path::new(&path)).unwrap();
    unpublish(&sidecar, "data", "web");

    sidecar.run("plugin pause fake").ok();
    for id in [(); 2].map(|()| sidecar.begin("disk publish data --holder web")) {
        sidecar.run(format!("op cancel {id}")).ok();
    }
    sidecar.run("plugin resume fake").ok();
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_mount_keeps_its_place_at_a_busy_plugin_until_it_is_done() {
    let (plugin, sidecar) = started_with("max_in_flight = 1");
    let disks = ["a", "b"];
    disks.iter().for_each(|disk| drop(sidecar.create(disk)));
    plugin.inject(Fault::on(Rpc::ControllerPublishVolume).before(Step::hold("first")));
    for disk in disks {
        (sidecar.run(format!(
            "disk publish {disk} --holder web --id {disk} --no-wait"
        )))
        .ok();
        plugin.wait_held("first");
    }
    plugin.release("first");
    disks
        .iter()
        .for_each(|disk| drop(sidecar.run(format!("op wait {disk}")).ok()));
    assert_eq!(steps(&plugin), [UP, UP].concat());
}
