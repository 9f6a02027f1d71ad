//! The sidecar, the agent or the master goes away at a bad moment.

use std::fs;

use fake_plugin::{Access, Capability, Fault, Rpc, Step};

use super::*;

const STAGES: [&str; 3] = ["before", "after", "committed"];

impl Site {
    /// Sends an operation that makes the sidecar kill itself at `point`, and sees it finish.
    fn run_crashing_at(&mut self, point: &str, kind: &str, payload: Value) -> Value {
        let uuid = self.crash_at(point, kind, payload);
        self.resume_and_finish(&uuid)
    }

    /// Returns the operation's UUID, with the sidecar dead.
    fn crash_at(&mut self, point: &str, kind: &str, payload: Value) -> String {
        self.sidecar.stop();
        self.agent.wait_deserted();
        self.sidecar.start_crashing_at(point);
        self.agent.wait_offer(|_| true);
        self.agent.behave(|it| it.cut_off = true);
        let uuid = self.agent.apply(kind, payload);
        self.sidecar.wait_crashed();
        self.agent.behave(|it| it.cut_off = false);
        uuid
    }

    fn resume_and_finish(&mut self, uuid: &str) -> Value {
        self.resume();
        let result = self.agent.wait_status(uuid, "FINISHED")["converted_resources"][0].clone();
        self.assert_settled();
        let count = "SELECT count(*) FROM sequences";
        assert_eq!(self.ledger().query_row(count, [], |row| row.get(0)), Ok(0));
        result
    }

    fn ledger(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.sidecar.ledger()).unwrap()
    }

    /// Leaves the steps on record without a sequence, as release 0.1 does.
    fn drop_sequence(&self) {
        assert_eq!(self.ledger().execute("DELETE FROM sequences", []), Ok(1));
    }

    /// A CREATE_DISK whose volume is made, and whose answer is held at `made`.
    fn begin_slow_create(&self) -> String {
        (self.plugin).inject(
            Fault::on(Rpc::CreateVolume)
                .times(1)
                .after(Step::hold("made")),
        );
        let create = self.agent.apply("CREATE_DISK", self.creation("MOUNT"));
        self.plugin.wait_held("made");
        create
    }
}

#[test]
fn a_kill_at_any_point_of_a_create_leaves_one_disk() {
    let points = STAGES.map(|stage| format!("{stage}:CreateVolume"));
    for point in points.iter().map(String::as_str).chain(["accepted"]) {
        let mut site = Site::started();
        let disk = site.run_crashing_at(point, "CREATE_DISK", site.creation("MOUNT"));
        assert_eq!(site.plugin.volumes(), [source(&disk).text("id")], "{point}");
    }
}

#[test]
fn a_kill_at_any_point_of_a_destroy_leaves_no_disk() {
    let mut site = Site::started();
    let methods = ["NodeUnpublishVolume", "DeleteVolume"];
    let points = methods.map(|method| STAGES.map(|stage| format!("{stage}:{method}")));
    for point in points
        .as_flattened()
        .iter()
        .map(String::as_str)
        .chain(["accepted"])
    {
        let disk = site.create_disk("MOUNT");
        assert!(site.agent.publish(&disk));
        site.run_crashing_at(point, "DESTROY_DISK", json!({ "source": disk }));
        assert!(site.plugin.volumes().is_empty(), "{point}");
    }
}

#[test]
fn a_destroy_goes_on_without_its_provider_and_keeps_its_result() {
    let mut site = Site::started();
    let disk = site.create_disk("MOUNT");
    assert!(site.agent.publish(&disk));
    let payload = json!({ "source": disk });
    let destroy = site.crash_at("before:NodeUnpublishVolume", "DESTROY_DISK", payload);
    site.sidecar.unset("mesos").start();
    eventually("the volume to be deleted", || {
        site.plugin.volumes().is_empty()
    });
    site.sidecar.assert_settled(&site.plugin);
    site.sidecar.stop();
    site.configure_mesos();
    site.resume_and_finish(&destroy);
    assert_eq!(site.plugin.calls(Rpc::DeleteVolume).len(), 1);
}

#[test]
fn steps_that_an_older_release_began_are_finished_once() {
    for point in ["accepted", "committed:CreateVolume"] {
        let mut site = Site::started();
        let create = site.crash_at(point, "CREATE_DISK", site.creation("MOUNT"));
        site.drop_sequence();
        let disk = site.resume_and_finish(&create);
        assert_eq!(site.plugin.volumes(), [source(&disk).text("id")]);
    }

    let mut site = Site::started();
    for point in ["before:NodeUnpublishVolume", "committed:DeleteVolume"] {
        let disk = site.create_disk("MOUNT");
        assert!(site.agent.publish(&disk));
        let destroy = site.crash_at(point, "DESTROY_DISK", json!({ "source": disk }));
        site.drop_sequence();
        site.resume_and_finish(&destroy);
        assert!(site.plugin.volumes().is_empty(), "{point}");
    }

    let create = site.crash_at("after:CreateVolume", "CREATE_DISK", site.creation("MOUNT"));
    site.drop_sequence();
    site.sidecar
        .unset("profiles.fast")
        .configure("profiles.other = {}");
    site.resume();
    let disk = &site.agent.wait_status(&create, "FINISHED")["converted_resources"][0];
    assert_eq!(site.plugin.volumes(), [source(disk).text("id")]);
}

#[test]
fn a_disk_that_an_older_release_forgot_in_place_of_deleting_is_reported_as_released() {
    let mut site = Site::started_with("mesos.preprovisioned = true");
    let disk = site.create_disk("MOUNT");
    let control = site.plugin.control();
    control.disable(Capability::CreateDeleteVolume).unwrap();
    site.restart();
    // The listing that follows the forget comes before the status.
    (site.plugin).inject(Fault::on(Rpc::ListVolumes).before(Step::Hang));
    let destroy = site.agent.apply("DESTROY_DISK", json!({ "source": disk }));
    site.sidecar
        .wait_for("disk list", |disks| *disks == json!([]));
    site.sidecar.kill();
    site.drop_sequence();
    site.plugin.heal();
    site.resume();
    let raw = &site.agent.wait_status(&destroy, "FINISHED")["converted_resources"][0];
    assert_eq!(source(raw)["type"], "RAW");
    assert_eq!(site.plugin.volumes(), [source(raw).text("id")]);
}

#[test]
fn a_kill_during_an_adoption_leaves_a_disk_that_its_framework_can_destroy() {
    let mut site = Site::prepared();
    (site
        .plugin
        .control()
        .create_volume("old", 1 << 30, Access::Mount))
    .unwrap();
    (site
        .sidecar
        .configure("[mesos]\npreprovisioned = true\nrefresh_interval = '20ms'"))
    .start();
    let raw = site.agent.wait_offer(|it| source(it)["id"].is_string());
    let adoption = json!({ "source": raw, "target_type": "MOUNT", "target_profile": "fast" });
    let disk = site.run_crashing_at(
        "committed:ValidateVolumeCapabilities",
        "CREATE_DISK",
        adoption,
    );
    site.agent.run("DESTROY_DISK", json!({ "source": disk }));
    assert!(site.plugin.volumes().is_empty());
}

#[test]
fn a_kill_before_erasing_shows_the_next_volume_none_of_the_files() {
    let mut site = Site::started();
    let volume = site.create_volume();
    fs::write(target(&volume).join("secret"), "old").unwrap();
    let disk = site.run_crashing_at("accepted", "DESTROY", volumes(&volume, "p1"));
    let next = site.agent.run("CREATE", volumes(&disk, "p2"));
    assert!(site.agent.publish(&next));
    assert_eq!(fs::read_dir(target(&next)).unwrap().count(), 0);

    fs::write(target(&next).join("kept"), "new").unwrap();
    site.restart();
    assert!(site.agent.publish(&next));
    assert!(site.data().join("kept").exists());
}

#[test]
fn an_unacknowledged_status_outlives_a_kill_and_is_applied_once() {
    let mut site = Site::started();
    site.agent.behave(|it| it.holds_acknowledgements = true);
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    let status = site.agent.wait_status(&create, "FINISHED");
    site.sidecar.kill();
    site.agent.wait_deserted();
    site.agent.behave(|it| it.holds_acknowledgements = false);
    site.resume();
    site.assert_settled();
    assert_eq!(site.agent.statuses(&create).pop(), Some(status));
    assert_eq!(site.agent.providers().len(), 1);
}

#[test]
fn a_create_outlives_a_restart_of_the_agent_and_a_lost_status() {
    let site = Site::started();
    let create = site.begin_slow_create();
    site.agent.behave(|it| it.cut_off = true);
    site.agent.restart();
    site.pool(POOL_MIB);
    site.plugin.release("made");
    eventually("a status", || {
        !site.agent.calls("UPDATE_OPERATION_STATUS").is_empty()
    });
    site.agent.behave(|it| it.cut_off = false);
    site.agent.wait_status(&create, "FINISHED");
    site.assert_settled();
    assert_eq!(site.agent.providers().len(), 1);
}

#[test]
fn a_create_that_ends_while_the_agent_is_down_is_reported_later() {
    let site = Site::started();
    let create = site.begin_slow_create();
    site.agent.behave(|it| it.refusal = Some(404));
    site.agent.restart();
    site.plugin.release("made");
    site.wait_detail(|it| it.contains("404") && it.contains("unacknowledged statuses: 1"));
    site.agent.behave(|it| it.refusal = None);
    site.agent.wait_status(&create, "FINISHED");
    site.assert_settled();
}

#[test]
fn a_new_agent_id_loses_no_volume_and_no_pending_create() {
    let mut site = Site::started();
    let volume = site.create_volume();
    fs::write(target(&volume).join("file"), "data").unwrap();
    let create = site.begin_slow_create();
    site.agent.restart_with_new_id();
    site.pool(POOL_MIB - 2048.0);
    site.restart();
    site.plugin.release("made");
    site.assert_settled();
    assert_eq!(site.plugin.volumes().len(), 2);
    assert!(site.agent.statuses(&create).is_empty());

    let again = site.agent.wait_offer(|it| it["disk"] == volume["disk"]);
    assert_eq!(again["provider_id"]["value"], site.agent.providers()[0]);
    assert!(site.agent.publish(&again));
    assert!(target(&again).join("file").exists());
}

#[test]
fn a_planned_exit_waits_for_acknowledgements() {
    let mut site = Site::started();
    let volume = site.create_volume();
    site.agent.behave(|it| it.holds_acknowledgements = true);
    let create = site.agent.apply("CREATE_DISK", site.creation("MOUNT"));
    site.agent.wait_status(&create, "FINISHED");
    site.sidecar.signal(Signal::TERM);
    eventually("the stop to begin", || {
        site.sidecar.log().contains("shutting down")
    });
    assert!(site.agent.publish(&volume));
    site.agent.acknowledge(&site.agent.providers()[0], &create);
    assert!(site.sidecar.wait().status.success());
}

#[test]
fn a_planned_exit_does_not_wait_for_ever() {
    let mut site = Site::started_with("mesos.drain_timeout = '100ms'");
    site.agent.behave(|it| it.holds_acknowledgements = true);
    site.create_disk("MOUNT");
    site.sidecar.stop();
    assert_contains(site.sidecar.log(), &["drain_timeout"]);
}
