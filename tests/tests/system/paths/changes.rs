//! Profiles and drivers that change under a disk.

use super::*;

const NO_STEPS: &str = "--disable PUBLISH_UNPUBLISH_VOLUME,STAGE_UNSTAGE_VOLUME";

#[test]
fn mount_flags_follow_the_profile_at_the_next_mount() {
    let (mut plugin, mut sidecar) = prepared();
    plugin.flags("--quirk refuse-flag=noatiem").restart();
    let set_flag = |sidecar: &mut Sidecar, flag: &str| {
        sidecar.configure(format!("profiles.fast.mount_flags = ['{flag}']"));
    };
    let differ = |sidecar: &Sidecar| {
        sidecar.run("disk show data").ok()["holds"][0]["mount_flags_differ"] == true
    };
    set_flag(&mut sidecar, "noatiem");
    sidecar.start();
    let volume = sidecar.create("data --profile fast");
    sidecar.run("disk publish data --holder web").exits(1);

    set_flag(&mut sidecar, "noatime");
    sidecar.run("config reload").ok();
    let path = publish(&sidecar, "data", "web");
    write(&path).unwrap();
    assert!(!differ(&sidecar));

    set_flag(&mut sidecar, "noatiem");
    sidecar.run("config reload").ok();
    assert_eq!(publish(&sidecar, "data", "web"), path);
    assert_contains(
        sidecar.run_plain("disk show data").stdout,
        &["mount flags differ"],
    );
    plugin.control().lose_mounts(&volume, None).unwrap();
    eventually("the repair to fail", || {
        (broken(&sidecar).iter()).any(|it| it.text("detail").contains("INVALID_ARGUMENT"))
    });

    set_flag(&mut sidecar, "nodev");
    sidecar.run("config reload").ok();
    sidecar.wait_for("disk show data", |it| {
        it["holds"][0]["state"] == "published"
    });
    assert!(holds_data(&path) && !differ(&sidecar));
}

#[test]
fn a_teardown_follows_a_driver_that_no_longer_attaches_or_stages() {
    let (mut plugin, sidecar) = started();
    in_service(&sidecar, "");
    plugin.flags(NO_STEPS).restart();
    unpublish(&sidecar, "data", "web");
    assert_eq!(steps(&plugin)[3..], DOWN[..1]);
    assert_eq!(sidecar.world().mounts(), [] as [PathBuf; 0]);
}

#[test]
fn a_teardown_that_was_parked_goes_on_once_the_driver_says_what_it_has_dropped() {
    let (mut plugin, sidecar) = started();
    in_service(&sidecar, "");
    plugin.inject(refuse(Rpc::ControllerUnpublishVolume, Code::Unimplemented));
    let id = sidecar.begin("disk unpublish data --holder web");
    wait_waiting(&sidecar, &id, "an operator");
    plugin.flags("--disable PUBLISH_UNPUBLISH_VOLUME").restart();
    sidecar.run(format!("op wait {id}")).ok();
}

#[test]
fn a_driver_that_has_begun_to_attach_and_stage_is_followed_at_the_next_mount() {
    let (mut plugin, mut sidecar) = prepared();
    let control = plugin.control().clone();
    let steps_taken = [
        fake_plugin::Capability::PublishUnpublishVolume,
        fake_plugin::Capability::StageUnstageVolume,
    ];
    (steps_taken.iter()).for_each(|it| control.disable(*it).unwrap());
    sidecar.start();
    let (volume, path) = in_service(&sidecar, "");
    (steps_taken.iter()).for_each(|it| control.enable(*it).unwrap());
    plugin.restart();
    sidecar.wait_for("plugin list", |it| {
        it[0]["capabilities"].to_string().contains("STAGE_UNSTAGE")
    });
    assert_eq!(publish(&sidecar, "data", "web"), path);
    assert_eq!(steps(&plugin), UP[2..]);

    control.lose_mounts(&volume, None).unwrap();
    publish(&sidecar, "data", "web");
    assert!(holds_data(&path) && steps(&plugin).ends_with(&UP));
    unpublish(&sidecar, "data", "web");
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_driver_that_never_attaches_need_not_answer_node_get_info() {
    let (mut plugin, mut sidecar) = prepared();
    plugin
        .flags("--quirk no-node-info --disable PUBLISH_UNPUBLISH_VOLUME")
        .restart();
    sidecar.start();
    let (volume, _) = in_service(&sidecar, "");
    assert_eq!(plugin.state().stagings.len(), 1);
    assert!(holds_data(&backing(&plugin, &volume)));
}

#[test]
fn a_node_step_that_is_only_suspected_does_not_stay_due() {
    let (mut plugin, mut sidecar) = prepared();
    plugin.flags("--quirk no-node-step").restart();
    sidecar.start();
    in_service(&sidecar, "");
    plugin.inject(refuse(Rpc::NodeExpandVolume, Code::Internal));
    let lost = Fault::on(Rpc::ControllerExpandVolume).times(1);
    plugin.inject(lost.after(Step::Fail(Code::DeadlineExceeded)));
    for size in ["2GiB", "2GiB", "3GiB"] {
        sidecar.run(format!("disk expand data --size {size}")).ok();
    }
    publish(&sidecar, "data", "web");
    assert_eq!(plugin.calls(Rpc::NodeExpandVolume).len(), 1);
}
