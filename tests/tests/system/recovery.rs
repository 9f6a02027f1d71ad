//! Being killed, or stopped, at the worst moment.

use diskward_tests::harness::*;
use fake_plugin::{Capability, Fault, Rpc, Step};

fn points_around(method: &str) -> [String; 3] {
    ["before", "after", "committed"].map(|when| format!("{when}:{method}"))
}

fn every_point_of(method: &str) -> impl Iterator<Item = String> {
    ["accepted".to_owned()]
        .into_iter()
        .chain(points_around(method))
}

/// Runs a command across a crash at `point`, and returns its operation.
fn across_a_crash(sidecar: &mut Sidecar, point: &str, line: &str) -> Value {
    sidecar.start_crashing_at(point);
    let caller = sidecar.spawn(line);
    sidecar.wait_crashed();
    sidecar.start();
    caller.wait().ok()
}

#[test]
fn a_kill_at_any_step_of_a_create_leaves_one_volume_and_one_answer() {
    for point in every_point_of("CreateVolume") {
        let (plugin, mut sidecar) = prepared();
        let created = across_a_crash(&mut sidecar, &point, "disk create data --size 1GiB");
        sidecar.assert_settled(&plugin);
        assert_eq!(plugin.volumes(), [created.text("volume_id")], "{point}");
        assert_eq!(
            sidecar.run("op list").ok().column("id"),
            [created.text("id")],
            "{point}"
        );
    }
}

#[test]
fn a_kill_at_any_step_of_a_destroy_deletes_that_volume_alone() {
    for point in every_point_of("DeleteVolume") {
        let (plugin, mut sidecar) = started();
        let bystander = sidecar.create("bystander");
        sidecar.create("data");
        sidecar.stop();
        across_a_crash(&mut sidecar, &point, "disk destroy data");
        sidecar.assert_settled(&plugin);
        assert_eq!(plugin.volumes(), [bystander], "{point}");
    }
}

#[test]
fn a_kill_at_any_step_of_a_clean_up_leaves_no_volume() {
    for point in ["CreateVolume", "DeleteVolume"].map(points_around).concat() {
        let (plugin, mut sidecar) = started();
        plugin.inject(
            Fault::on(Rpc::CreateVolume)
                .times(1)
                .after(Step::hold("made")),
        );
        let create = sidecar.begin("disk create data --size 1GiB");
        plugin.wait_held("made");
        sidecar.run(format!("op cancel {create}")).ok();
        sidecar.kill();
        plugin.release("made");

        sidecar.start_crashing_at(&point);
        sidecar.wait_crashed();
        sidecar.start();
        sidecar.assert_settled(&plugin);
        assert!(sidecar.run("disk list").ok().items().is_empty(), "{point}");
    }
}

#[test]
fn an_accepted_create_needs_no_caller_to_finish() {
    let (plugin, mut sidecar) = prepared();
    sidecar.start_crashing_at("accepted");
    let caller = sidecar.spawn("disk create data --size 1GiB --id create");
    sidecar.wait_crashed();
    drop(caller);
    sidecar.start();
    assert_eq!(
        [sidecar.run("op wait create").ok().text("volume_id")],
        *plugin.volumes()
    );
}

#[test]
fn recovery_needs_no_listing_and_holds_up_no_new_work() {
    let (plugin, mut sidecar) = prepared();
    for capability in [Capability::ListVolumes, Capability::GetVolume] {
        plugin.control().disable(capability).unwrap();
    }
    sidecar.start();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(20)
            .after(Step::hold("made")),
    );
    for nth in 0..20 {
        sidecar.begin(format!("disk create d{nth} --size 1GiB --id c{nth}"));
    }
    plugin.control().wait_held("made", 20).unwrap();
    for nth in 0..10 {
        sidecar.run(format!("op cancel c{nth}")).ok();
    }

    sidecar.restart();
    sidecar.create("new");
    plugin.release("made");
    sidecar.assert_settled(&plugin);
    assert_eq!(
        sidecar.run("disk list --state ready").ok().items().len(),
        11
    );
    assert!(plugin.calls(Rpc::ListVolumes).is_empty());
}

#[test]
fn a_ready_disk_is_never_replayed() {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    plugin.control().remove(&volume).unwrap();
    sidecar.restart();
    // Start-up reconciles by itself.
    sidecar.wait_for("disk show data", |disk| disk["state"] == "missing");
    sidecar
        .run("disk create data --size 1GiB")
        .refused("wrong_state");
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);
}

#[test]
fn sigterm_waits_for_no_call_or_caller_and_loses_nothing() {
    let (plugin, mut sidecar) = started();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    let caller = sidecar.spawn("disk create data --size 1GiB");
    plugin.wait_held("made");
    sidecar.stop();
    sidecar.run("status").error(4, "unreachable");

    plugin.release("made");
    sidecar.start();
    assert_eq!([caller.wait().ok().text("volume_id")], *plugin.volumes());
}

#[test]
fn a_plugin_that_dies_with_the_answer_gives_it_after_its_restart() {
    let (mut plugin, sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).times(1).after(Step::Crash));
    let caller = sidecar.spawn("disk create data --size 1GiB");
    eventually("the plugin to die", || plugin.pids().is_empty());
    plugin.restart();
    assert_eq!([caller.wait().ok().text("volume_id")], *plugin.volumes());
}
