//! A plugin under a new name.

use diskward_tests::mesos::{Agent, mib};
use serde_json::json;

use super::*;

const MOVE: &str = "plugin move-records renamed --from fake";

fn rename<'a>(sidecar: &'a mut Sidecar, endpoint: &str) -> &'a mut Sidecar {
    sidecar.unset("plugins.fake").configure(format!(
        "[plugins.renamed]\nendpoint = {endpoint:?}\nretry_max = '200ms'\nsettle_window = '500ms'"
    ))
}

#[test]
fn a_renamed_plugins_records_are_one_finding_whose_repair_moves_them_all() {
    let (plugin, mut sidecar) = started();
    let ignored = forgotten(&sidecar);
    sidecar.run(format!("untracked ignore {ignored}")).ok();
    sidecar.create("data");
    sidecar.run("snapshot create nightly --disk data").ok();
    sidecar.run("disk publish data --holder app").ok();
    start_unfinished_work(&plugin, &sidecar);
    sidecar.run("plugin pause fake").ok();
    sidecar.stop();
    plugin.heal();
    rename(&mut sidecar, &plugin.endpoint()).start_unhealthy();

    let finding = wait_finding(&sidecar, "stranded");
    assert_eq!(
        [finding.text("plugin"), repair(&finding)],
        ["renamed", MOVE]
    );
    sidecar.stop();
    let file = sidecar.config_file();
    let offline = sidecar.run(format!("reconcile --offline --config {}", file.display()));
    assert_eq!(repair(&findings(&offline.exits(3), "stranded")[0]), MOVE);
    sidecar.start_unhealthy();

    assert_eq!(amounts(&sidecar.run(MOVE).ok()), [2, 1, 2]);
    sidecar.wait_healthy();
    let waiting = sidecar.run("op show pending").json();
    assert_contains(waiting.text("waiting_on"), &["plugin resume renamed"]);
    sidecar.run("plugin resume renamed").ok();
    let pending = wait_finished(&sidecar, "pending");
    assert_eq!(pending["plugin"], "renamed");
    wait_no_findings(&sidecar);
    sidecar.run("disk unpublish data --holder app").ok();
    sidecar.run("snapshot destroy nightly --yes").ok();
    sidecar.run("disk destroy data --yes").ok();
    let mut left = [ignored, pending.text("volume_id")];
    left.sort();
    eventually("only these volumes", || plugin.volumes() == left);
    assert!(plugin.snapshots().is_empty());
}

#[test]
fn work_for_a_plugin_that_was_never_up_is_found_and_moved_too() {
    let (plugin, mut sidecar) = prepared();
    let nowhere = sidecar.world().plugin("nowhere").endpoint();
    sidecar
        .configure(format!("plugins.fake.endpoint = {nowhere:?}"))
        .start_unhealthy();
    sidecar.begin("disk create data --size 1GiB --id create");
    rename(&mut sidecar, &plugin.endpoint()).signal(Signal::HUP);
    assert_eq!(wait_finding(&sidecar, "stranded")["plugin"], "fake");
    assert_eq!(amounts(&sidecar.run(MOVE).ok()), [1, 0, 1]);
    let volume = wait_finished(&sidecar, "create").text("volume_id");
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn records_do_not_move_to_other_storage_or_from_a_plugin_that_is_configured() {
    let (plugin, mut sidecar) = prepared();
    let world = sidecar.world().clone();
    let [mut twin, mut other] = ["twin", "other"].map(|name| world.plugin(name));
    twin.start();
    other.flags("--driver-name other.example").start();
    sidecar.attach(&twin).attach(&other).start();
    sidecar.create("data --plugin fake");
    let to = |sidecar: &Sidecar, name: &str| {
        let line = format!("plugin move-records {name} --from fake");
        sidecar.run(line).refused("wrong_state")
    };
    assert_contains(to(&sidecar, "twin"), &["still in the configuration"]);

    sidecar.unset("plugins.fake").restart();
    assert_contains(to(&sidecar, "twin"), &["disk data", "other storage"]);
    assert_contains(to(&sidecar, "other"), &["other.example"]);
    twin.kill();
    sidecar.wait_for("status", |status| status["healthy"] == false);
    assert_contains(to(&sidecar, "twin"), &["is down"]);
    let unknown = sidecar.run("plugin move-records fake");
    assert_contains(unknown.error(2, "invalid_argument"), &["--from"]);
    assert_eq!(sidecar.run("disk show data").ok()["plugin"], "fake");
    assert_eq!(plugin.volumes().len(), 1);
}

#[test]
fn a_shared_plugin_is_renamed_once_no_running_member_has_the_old_name() {
    let Some(mut cluster) = pair("shared") else {
        return;
    };
    cluster.members[0].create("data");
    let publish = "disk publish data --holder app";
    cluster.members[1].run(publish).ok();
    let reload = |cluster: &mut Cluster, n: usize| {
        let socket = cluster.members[n].world().path(format!("node-{n}.csi"));
        rename(
            &mut cluster.members[n],
            &format!("unix://{}", socket.display()),
        )
        .configure("plugins.renamed.scope = 'shared'")
        .signal(Signal::HUP);
        cluster.wait_member(0, n, |it| it["plugins"] == json!(["renamed"]));
    };
    reload(&mut cluster, 0);
    assert_contains(
        cluster.members[0].run(MOVE).refused("wrong_state"),
        &["node-1"],
    );
    reload(&mut cluster, 1);
    let first = &cluster.members[0];
    assert_eq!(repair(&wait_finding(first, "stranded")), MOVE);
    assert_eq!(amounts(&first.run(MOVE).ok()), [1, 0, 0]);
    first
        .run("disk unpublish data --holder app --member node-1")
        .ok();
    first.run("disk destroy data --yes").ok();
    assert!(cluster.plugin.volumes().is_empty());
}

#[test]
fn mesos_keeps_its_provider_and_disks_across_a_rename() {
    let (plugin, mut sidecar) = prepared();
    let agent = Agent::start();
    let mesos = format!("mesos.agent = 'http://{}'", agent.address());
    sidecar.configure(&mesos).start();
    let mut pool = agent.wait_offer(|it| mib(it) > 1024.0);
    pool["scalar"]["value"] = json!(1024.0);
    let disk = agent.run(
        "CREATE_DISK",
        json!({ "source": pool, "target_type": "MOUNT" }),
    );
    sidecar.stop();
    agent.wait_deserted();
    rename(&mut sidecar, &plugin.endpoint()).start();
    assert_contains(sidecar.run(MOVE).refused("in_use"), &["without [mesos]"]);

    sidecar.stop();
    agent.wait_deserted();
    sidecar.unset("mesos").start();
    assert_eq!(amounts(&sidecar.run(MOVE).ok()), [1, 0, 0]);
    sidecar.stop();
    let as_before = "mesos.providers.renamed = { name = 'fake', vendor = 'fake' }";
    sidecar.configure(&mesos).configure(as_before).start();
    let offered = agent.wait_offer(|it| it["disk"] == disk["disk"]);
    assert_eq!(offered["provider_id"], disk["provider_id"]);
    agent.run("DESTROY_DISK", json!({ "source": offered }));
    assert!(plugin.volumes().is_empty());
    sidecar.stop();
}
