//! Pools, disks, versions and statuses.

use fake_plugin::{Access, Capability, Code, Fault, Quirk, Rpc, Step};

use super::*;

fn reserved(resource: &Value, role: &str) -> Value {
    let mut resource = resource.clone();
    let reservation =
        json!({ "type": "DYNAMIC", "role": role, "labels": { "labels": [{ "key": "k" }] } });
    (resource["reservations"].as_array_mut().unwrap()).push(reservation);
    resource
}

#[test]
fn a_pipelined_reservation_and_create_need_no_new_version() {
    let site = Site::started();
    let (agent, mut create) = (&site.agent, site.creation("MOUNT"));
    let snapshots = agent.calls("UPDATE_STATE").len();
    create["source"] = reserved(&create["source"], "db/a");
    let reserve = agent.apply("RESERVE", json!({ "resources": [create["source"]] }));
    let disk = agent.run("CREATE_DISK", create);
    agent.wait_status(&reserve, "FINISHED");
    assert_eq!(site.plugin.volumes(), [source(&disk).text("id")]);

    let space = agent.run("DESTROY_DISK", json!({ "source": disk }));
    assert_eq!(space["reservations"][1]["role"], "db/a");
    agent.run("UNRESERVE", json!({ "resources": [space] }));
    site.pool(POOL_MIB);
    site.assert_settled();
    assert_eq!(agent.calls("UPDATE_STATE").len(), snapshots);
    let frameworks = site.sidecar.run("framework list").ok();
    assert_eq!(frameworks[0]["unacknowledged"], 0, "{frameworks}");
}

#[test]
fn a_disk_has_the_requested_size_whatever_the_plugin_made() {
    let site = Site::started();
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::Capacity(2 << 30)));
    let context = [("vg".to_owned(), "a".to_owned())].into();
    (site
        .plugin
        .control()
        .configure(|it| it.volume_context = context))
    .unwrap();
    let disk = site.create_disk("BLOCK");
    assert_eq!((mib(&disk), source(&disk).get("mount")), (1024.0, None));
    assert_eq!(
        source(&disk)["metadata"]["labels"],
        json!([{ "key": "vg", "value": "a" }])
    );
    assert_eq!(site.plugin.state().volumes[0].access, Access::Block);
}

#[test]
fn a_create_stays_pending_through_a_timeout_and_aborted() {
    let site = Site::started_with("plugins.fake.rpc_timeouts.CreateVolume = '300ms'");
    (site.plugin).inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    site.plugin.wait_held("made");
    site.plugin.wait_answered(Rpc::CreateVolume, 2);
    assert!(site.agent.statuses(&create).is_empty());
    site.plugin.release("made");
    site.agent.wait_status(&create, "FINISHED");
    site.assert_settled();
}

#[test]
fn a_failed_create_leaves_neither_a_volume_nor_a_hole_in_the_pool() {
    let site = Site::started_with("plugins.fake.give_up_after = '1ms'");
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).after(Step::Fail(Code::Internal)));
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    assert_contains(
        site.agent.wait_status(&create, "FAILED").text("message"),
        &["INTERNAL"],
    );
    site.plugin.control().clear_faults().unwrap();
    site.assert_settled();
    eventually_eq(|| site.plugin.volumes().len(), 0);
}

#[test]
fn an_operator_can_cancel_a_create_that_stays_pending() {
    let site = Site::started();
    let unavailable = Step::Fail(Code::Unavailable);
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).after(unavailable));
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    site.plugin.wait_answered(Rpc::CreateVolume, 1);
    let pending = site.sidecar.run("op list").ok()[0].clone();
    let (id, framework) = (pending.text("id"), pending.text("framework"));
    site.sidecar
        .run(format!("op cancel {id} --framework {framework} --epoch 1"))
        .ok();
    site.agent.wait_status(&create, "FAILED");
    site.plugin.control().clear_faults().unwrap();
    site.assert_settled();
    eventually_eq(|| site.plugin.volumes().len(), 0);
}

#[test]
fn an_operator_can_move_a_reservation() {
    let mut site = Site::started();
    let from = site.creation("MOUNT")["source"].clone();
    let mut to = from.clone();
    to["reservations"][0]["role"] = json!("web");
    let payload = json!({ "source": [from], "resources": [to] });
    let reserve = site.agent.apply_with("RESERVE", payload.clone(), |event| {
        event["framework_id"].take();
        event["info"] = json!({ "type": "RESERVE", "reserve": payload });
    });
    site.agent.wait_status(&reserve, "FINISHED");
    site.restart();
    assert_eq!(site.pool(1024.0), to);
    site.assert_settled();
}

#[test]
fn a_stale_operation_is_dropped_and_listed_so_that_it_can_be_acknowledged() {
    let mut site = Site::started();
    let stale = json!({ "value": "MzMzMzMzQzODMzMzMzMzMw==" });
    let create = site.creation("MOUNT");
    let reserve = json!({ "resources": [reserved(&create["source"], "db/a")] });
    site.sidecar.signal(Signal::STOP);
    let uuids = [("CREATE_DISK", create), ("RESERVE", reserve)].map(|(kind, payload)| {
        let alter = |event: &mut Value| event["resource_version_uuid"] = stale.clone();
        site.agent.apply_with(kind, payload, alter)
    });
    uuids.iter().for_each(|uuid| site.agent.forget(uuid));
    site.sidecar.signal(Signal::CONT);
    for uuid in uuids {
        site.agent.wait_status(&uuid, "DROPPED");
    }
    site.assert_settled();
    site.pool(POOL_MIB);
    assert!(site.plugin.calls(Rpc::CreateVolume).is_empty());
}

#[test]
fn a_status_is_resent_unchanged_until_its_own_acknowledgement_comes() {
    let site = Site::started();
    let (agent, provider) = (&site.agent, &site.agent.providers()[0]);
    agent.behave(|it| it.holds_acknowledgements = true);
    let create = agent.apply("CREATE_DISK", site.creation("MOUNT"));
    let status = agent.wait_status(&create, "FINISHED");
    let stranger =
        json!({ "operation_uuid": { "value": create }, "status_uuid": { "value": create } });
    agent.send(provider, "ACKNOWLEDGE_OPERATION_STATUS", stranger);
    let seen = agent.statuses(&create).len();
    eventually("a resend", || agent.statuses(&create).len() > seen);
    assert!(agent.statuses(&create).iter().all(|it| *it == status));
    agent.acknowledge(provider, &create);
    agent.acknowledge(provider, &create);
    site.assert_settled();
}

#[test]
fn only_unknown_operations_are_dropped_by_a_reconciliation() {
    let site = Site::started();
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).before(Step::hold("asked")));
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    let unknown = "ERERERERQRGBEREREREREQ==";
    let uuids = json!({ "operation_uuids": [{ "value": create }, {}, { "value": unknown }] });
    (site.agent).send(&site.agent.providers()[0], "RECONCILE_OPERATIONS", uuids);
    assert_eq!(site.agent.wait_status(unknown, "DROPPED").get("uuid"), None);
    assert!(site.agent.statuses(&create).is_empty());
    site.plugin.release("asked");
    site.agent.wait_status(&create, "FINISHED");
}

#[test]
fn an_operation_that_cannot_be_listed_fails_without_being_listed() {
    let site = Site::started();
    let unknown = (site.agent).apply_with("CREATE_DISK", site.creation("MOUNT"), |event| {
        event["info"]["type"] = json!("GROW_VOLUME");
    });
    site.agent.wait_status(&unknown, "FAILED");
    let ownerless = (site.agent).apply_with("CREATE_DISK", site.creation("MOUNT"), |event| {
        event["framework_id"].take();
    });
    site.agent.wait_status(&ownerless, "FAILED");
    site.assert_settled();
    assert!(site.plugin.volumes().is_empty());
}

#[test]
fn the_pool_follows_the_plugin_but_keeps_what_a_pending_create_consumes() {
    let site = Site::started_with("mesos.refresh_interval = '20ms'");
    let refreshed = || {
        let seen = site.plugin.calls(Rpc::GetCapacity).len();
        site.plugin.wait_answered(Rpc::GetCapacity, seen + 3);
    };
    let snapshots = site.agent.calls("UPDATE_STATE").len();
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    site.plugin.wait_held("made");
    refreshed();
    assert_eq!(site.agent.calls("UPDATE_STATE").len(), snapshots);

    site.set_capacity(9216.0);
    site.pool(8192.0);
    site.set_capacity(1024.0);
    site.pool(1024.0);
    site.plugin.release("made");
    site.agent.wait_status(&create, "FINISHED");
    site.set_capacity(POOL_MIB);
    site.assert_settled();
}

#[test]
fn other_peoples_disks_are_not_offered_and_a_destroyed_one_is_withdrawn() {
    let site = Site::started_with("[mesos]\nrefresh_interval = '20ms'\npreprovisioned = true");
    site.create_disk("MOUNT");
    let name = site.sidecar.run("disk list").ok()[0].text("name");
    site.sidecar.create("mine");
    site.sidecar.create("theirs --framework other --epoch 1");
    site.sidecar.run(format!("disk destroy {name}")).ok();
    site.sidecar.run("reconcile").ok();
    eventually("only a pool", || {
        site.agent
            .resources()
            .iter()
            .map(mib)
            .eq([POOL_MIB - 2048.0])
    });
}

#[test]
fn untracked_volumes_are_offered_only_on_request_and_unsettled_ones_never() {
    let mut site = Site::started_with("mesos.refresh_interval = '20ms'");
    let [kept, doomed] = ["kept", "doomed"].map(|name| {
        let control = site.plugin.control();
        control
            .create_volume(name, 512 << 20, Access::Mount)
            .unwrap()
            .id
    });
    site.sidecar.run("reconcile").exits(3);
    site.pool(POOL_MIB - 1024.0);
    (site.plugin).inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    site.plugin.wait_held("made");
    let findings = site.sidecar.run("reconcile").exits(3)["findings"].column("kind");
    assert_eq!(findings, ["unsettled", "untracked", "untracked"]);
    assert_eq!(site.agent.resources().len(), 1);

    (site.sidecar.configure("mesos.preprovisioned = true")).signal(Signal::HUP);
    let [kept, doomed] =
        [kept, doomed].map(|id| site.agent.wait_offer(|it| source(it)["id"] == id));
    assert_eq!(site.agent.resources().len(), 3);
    site.plugin.release("made");
    site.agent.wait_status(&create, "FINISHED");

    let adoption = json!({ "source": kept, "target_type": "MOUNT", "target_profile": "fast" });
    let disk = site.agent.run("CREATE_DISK", adoption);
    assert_eq!(source(&disk)["id"], source(&kept)["id"]);
    assert_eq!(source(&disk)["profile"], "fast");
    assert!(
        site.agent
            .run("DESTROY_DISK", json!({ "source": doomed }))
            .is_null()
    );
    site.assert_settled();
    site.agent.run("DESTROY_DISK", json!({ "source": disk }));
    site.assert_settled();
    assert_eq!(site.plugin.volumes().len(), 1);
}

#[test]
fn a_disk_that_the_plugin_cannot_delete_becomes_preprovisioned() {
    let mut site = Site::started();
    let disk = site.create_disk("MOUNT");
    (site
        .plugin
        .control()
        .disable(Capability::CreateDeleteVolume))
    .unwrap();
    site.sidecar.configure("mesos.preprovisioned = true");
    site.restart();
    let raw = site.agent.run("DESTROY_DISK", json!({ "source": disk }));
    let id = source(&disk).text("id");
    assert_eq!(
        *source(&raw),
        json!({ "type": "RAW", "vendor": "fake", "id": id })
    );
    assert_eq!(site.plugin.volumes(), [id]);
}

#[test]
fn a_profile_that_protects_its_disks_does_so_for_those_that_a_framework_makes_or_adopts() {
    let mut site = Site::started_with("profiles.fast.protect = true");
    let made = site.create_disk("MOUNT");
    let control = site.plugin.control();
    control
        .create_volume("old", 1 << 30, fake_plugin::Access::Mount)
        .unwrap();
    site.sidecar
        .configure("[mesos]\npreprovisioned = true\nrefresh_interval = '20ms'");
    site.restart();
    let raw = site
        .agent
        .wait_offer(|it| source(it)["id"].is_string() && source(it)["type"] == "RAW");
    let adoption = json!({ "source": raw, "target_type": "MOUNT", "target_profile": "fast" });
    for disk in [made, site.agent.run("CREATE_DISK", adoption)] {
        let destroy = site.agent.apply("DESTROY_DISK", json!({ "source": disk }));
        let failure = site.agent.wait_status(&destroy, "FAILED");
        assert_contains(failure.text("message"), &["protected"]);
    }
    assert_eq!(site.plugin.volumes().len(), 2);
}

#[test]
fn a_profile_mapping_supplies_the_pools_and_the_requests() {
    let mut site = Site::prepared();
    let mapping = |name: &str| {
        let profile = json!({
            "csiPluginTypeSelector": { "pluginType": "org.example" },
            "volumeCapabilities": { "mount": {}, "accessMode": { "mode": 1 } },
            "createParameters": { "stripes": "2" },
        });
        json!({ "profileMatrix": { name: profile } }).to_string()
    };
    let file = site
        .sidecar
        .world()
        .write("mapping.json", mapping("very fast"));
    site.sidecar.unset("profiles.fast").configure(format!(
        "[mesos]\nprofile_mapping = {file:?}\nrefresh_interval = '20ms'\nproviders.fake.plugin_type = 'org.example'"
    ));
    site.sidecar.start();
    let disk = site.create_disk("MOUNT");
    assert_eq!(source(&disk)["profile"], "very fast");
    assert_eq!(source(&disk)["vendor"], "org.example.fake");
    assert_eq!(site.plugin.state().volumes[0].parameters["stripes"], "2");

    site.sidecar.world().write("mapping.json", mapping("new"));
    site.sidecar.signal(Signal::HUP);
    let is_new = |it: &Value| source(it)["profile"] == "new" && mib(it) == POOL_MIB - 1024.0;
    site.agent.wait_offer(is_new);
    assert!(
        site.agent
            .run("DESTROY_DISK", json!({ "source": disk }))
            .is_null()
    );
    site.assert_settled();
}
