//! Plugins that start late, crash, change, or are not the one we expect.

use diskward_tests::harness::*;
use fake_plugin::{Capability, Fault, Quirk, Rpc, Step};

/// Neither is running yet.
fn supervised() -> (Plugin, Sidecar) {
    let world = World::new();
    let (plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
    sidecar.supervise(&plugin);
    (plugin, sidecar)
}

fn wait_down(sidecar: &Sidecar, why: &str) {
    sidecar.wait_for("status", |status| {
        status["plugins"][0]["error"]
            .as_str()
            .is_some_and(|error| error.contains(why))
    });
}

#[test]
fn a_supervised_plugin_is_started_logged_restarted_and_stopped() {
    let (mut plugin, mut sidecar) = supervised();
    let script = [
        "sh",
        "-c",
        "echo \"$GREETING at $CSI_ENDPOINT\"; exec \"$@\"",
        "sh",
    ];
    let command = [script.map(String::from).to_vec(), plugin.command_line()].concat();
    sidecar.configure(format!(
        "[plugins.fake]\ncommand = {command:?}\nenv.GREETING = 'hello'"
    ));
    sidecar.start();
    let greeting = format!("hello at {}", plugin.endpoint());
    eventually("the plugin's output", || sidecar.log().contains(&greeting));

    plugin.kill();
    sidecar.create("data");
    assert_eq!(sidecar.run("status").ok()["plugins"][0]["restarts"], 1);
    sidecar.stop();
    assert!(plugin.pids().is_empty());
}

#[test]
fn a_plugin_that_outlives_a_killed_sidecar_is_ended_before_the_next_starts() {
    let (plugin, mut sidecar) = supervised();
    sidecar.start();
    for nth in 0..3 {
        let old = plugin.pids();
        sidecar.kill();
        sidecar.launch();
        eventually("a new copy", || {
            let now = plugin.pids();
            assert!(now.len() <= 1, "two copies: {now:?}");
            !now.is_empty() && now != old
        });
        sidecar.wait_healthy();
        sidecar.create(format!("d{nth}"));
    }
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_plugin_that_outlives_a_killed_sidecar_is_ended_even_if_renamed_or_removed() {
    let (plugin, mut sidecar) = supervised();
    let removed = sidecar.world().plugin("removed");
    sidecar.supervise(&removed).start();
    let old = plugin.pids();
    sidecar.kill();
    let (endpoint, command) = (plugin.endpoint(), plugin.command_line());
    sidecar.unset("plugins.fake").unset("plugins.removed");
    sidecar.configure(format!(
        "[plugins.renamed]\nendpoint = {endpoint:?}\ncommand = {command:?}"
    ));
    sidecar.start();
    assert!(removed.pids().is_empty());
    assert!(plugin.pids().iter().all(|pid| !old.contains(pid)));
    assert!(!sidecar.state_dir().join("plugins/removed.pid").exists());
}

#[test]
fn the_sockets_of_killed_processes_are_no_obstacle() {
    let (mut plugin, mut sidecar) = supervised();
    sidecar.start();
    sidecar.kill();
    plugin.kill();
    assert!(plugin.socket().exists() && sidecar.socket().exists());
    sidecar.start();
    sidecar.create("data");
}

#[test]
fn a_plugin_that_crashes_in_a_loop_during_recovery_loses_nothing() {
    let (plugin, mut sidecar) = supervised();
    let mut steady = sidecar.world().plugin("steady");
    steady.start();
    sidecar.attach(&steady).start();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(4)
            .after(Step::hold("made")),
    );
    for nth in 0..4 {
        sidecar.begin(format!(
            "disk create d{nth} --size 1GiB --plugin fake --id c{nth}"
        ));
    }
    plugin.control().wait_held("made", 4).unwrap();
    sidecar.run("op cancel c0").ok();
    sidecar.kill();

    plugin.inject(Fault::on_any([Rpc::CreateVolume, Rpc::ListVolumes]).after(Step::Crash));
    sidecar.start_unhealthy();
    sidecar.wait_for("status", |status| {
        status["plugins"][0].number("restarts") >= 3
    });
    sidecar.create("elsewhere --plugin steady");
    assert_eq!(sidecar.run("op list --state pending").ok().items().len(), 3);

    eventually("the faults to go", || {
        plugin.control().clear_faults().is_ok()
    });
    sidecar.assert_settled(&plugin);
    assert_eq!(
        sidecar.run("disk list --plugin fake").ok().column("name"),
        ["d1", "d2", "d3"]
    );
}

#[test]
fn a_command_that_cannot_run_is_named_in_the_status() {
    let (_plugin, mut sidecar) = supervised();
    sidecar
        .configure("plugins.fake.command = ['./no-such-driver']")
        .start_unhealthy();
    wait_down(&sidecar, "no-such-driver");
    sidecar.run("status").exits(3);
}

#[test]
fn work_for_an_absent_plugin_is_accepted_and_says_what_it_waits_for() {
    let (_present, mut sidecar) = prepared();
    let mut absent = sidecar.world().plugin("absent");
    sidecar.attach(&absent).start_unhealthy();
    let waiting = sidecar.run("disk create a --size 1GiB --plugin absent --timeout 300ms");
    assert_contains(waiting.exits(3).text("waiting_on"), &["absent"]);
    sidecar.create("b --plugin fake");
    let status = sidecar.run_plain("status");
    assert_eq!(status.code(), Some(3));
    let socket = absent.socket().display().to_string();
    assert_contains(status.stdout, &["plugin absent", &socket, "No such file"]);

    absent.start();
    sidecar.assert_settled(&absent);
    assert_eq!(absent.volumes().len(), 1);
    sidecar.run("status").ok();
}

#[test]
fn a_plugin_is_not_used_until_its_probe_says_ready() {
    let (plugin, mut sidecar) = prepared();
    plugin.inject(Fault::on(Rpc::Probe).quirk(Quirk::NotReady));
    sidecar.start_unhealthy();
    let create = sidecar.begin("disk create data --size 1GiB");
    wait_down(&sidecar, "not ready");
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
    plugin.heal();
    sidecar.run(format!("op wait {create}")).ok();

    // The status asks afresh, although the connection is still open.
    plugin.inject(Fault::on(Rpc::Probe).quirk(Quirk::NotReady));
    sidecar.run("status").exits(3);
}

#[test]
fn a_plugin_that_answers_nothing_hangs_neither_status_nor_another_plugin() {
    let (plugin, mut sidecar) = prepared();
    let mut steady = sidecar.world().plugin("steady");
    steady.start();
    sidecar.attach(&steady).start();
    plugin.inject(Fault::on_any([]).on_arrival(Step::Hang));
    sidecar.begin("disk create stuck --size 1GiB --plugin fake");
    let round = sidecar.spawn("reconcile --plugin fake");

    sidecar.create("data --plugin steady");
    sidecar.run("reconcile --plugin steady").ok();
    assert_contains(
        sidecar.run("status").exits(3)["plugins"][0].text("error"),
        &["Probe"],
    );
    sidecar.stop();
    drop(round);
}

#[test]
fn another_driver_on_our_socket_is_not_used() {
    let (mut plugin, sidecar) = started();
    let volume = sidecar.create("data");
    plugin
        .control()
        .configure(|it| it.driver_name = "other.example".into())
        .unwrap();
    plugin.restart();
    wait_down(&sidecar, "other.example");
    assert_contains(sidecar.run_plain("status").stdout, &["fake.csi.diskward"]);
    sidecar
        .run("disk destroy data --id destroy --timeout 300ms")
        .exits(3);
    assert_eq!(plugin.volumes(), [volume]);

    plugin.heal();
    plugin.restart();
    sidecar.run("op wait destroy").ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_renamed_driver_is_used_once_the_configuration_names_it() {
    let (mut plugin, mut sidecar) = started();
    sidecar.create("data");
    plugin.flags("--driver-name new.example").restart();
    wait_down(&sidecar, "new.example");
    sidecar
        .configure("plugins.fake.driver = 'new.example'")
        .signal(Signal::HUP);
    sidecar.run("disk destroy data").ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn capabilities_are_read_again_on_reconnecting() {
    let (mut plugin, sidecar) = started();
    assert_eq!(
        sidecar.run("reconcile").ok()["plugins"].column("listing"),
        ["complete"]
    );
    plugin.control().disable(Capability::ListVolumes).unwrap();
    plugin.restart();
    sidecar.wait_for("plugin list", |plugins| {
        let capabilities = plugins[0]["capabilities"].items();
        plugins[0]["up"] == true && !capabilities.contains(&"LIST_VOLUMES".into())
    });
    assert_eq!(
        sidecar.run("reconcile").ok()["plugins"].column("listing"),
        ["unsupported"]
    );
}

/// The fake plugin, like others not written in Go, rejects a socket's path as the authority.
#[test]
fn controller_and_node_may_have_sockets_of_their_own() {
    let world = World::new();
    let (mut plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
    let node = world.path("node.sock");
    let extra = format!("{},node=far,services=node", node.display());
    plugin
        .flags(format!("--services controller --extra-endpoint {extra}"))
        .start();
    sidecar
        .attach(&plugin)
        .configure(format!("plugins.fake.node_endpoint = {node:?}"));
    sidecar.start();
    assert_eq!(sidecar.run("plugin list").ok()[0]["node_id"], "far");
    sidecar.create("data");
    sidecar.run("disk publish data --holder web").ok();
    assert_eq!(plugin.state().publications[0].node, "far");
}

#[test]
fn a_paused_plugin_gets_no_work_even_after_a_restart() {
    let (plugin, mut sidecar) = started();
    sidecar.run("plugin pause fake").ok();
    sidecar.begin("disk create data --size 1GiB --id create");
    sidecar.restart();
    let waiting = sidecar.run("op wait create --timeout 300ms").exits(3);
    assert_contains(waiting.text("waiting_on"), &["paused"]);
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
    sidecar.run("plugin resume fake").ok();
    assert_eq!(
        [sidecar.run("op wait create").ok().text("volume_id")],
        *plugin.volumes()
    );
}

#[test]
fn sighup_adds_and_removes_plugins_and_profiles_and_restarts_no_other() {
    let (plugin, mut sidecar) = supervised();
    sidecar.start();
    let pids = plugin.pids();
    let added = sidecar.world().plugin("added");
    sidecar
        .supervise(&added)
        .configure("profiles.new.plugin = 'added'")
        .signal(Signal::HUP);
    sidecar.wait_for("plugin list", |list| {
        list.column("name") == ["added", "fake"]
    });
    assert_eq!([sidecar.create("data --profile new")], *added.volumes());
    sidecar.run("disk destroy data").ok();

    sidecar
        .unset("profiles")
        .unset("plugins.added")
        .signal(Signal::HUP);
    sidecar.wait_for("plugin list", |list| list.column("name") == ["fake"]);
    eventually("the removed plugin to stop", || added.pids().is_empty());
    sidecar
        .run("disk create data --size 1GiB --profile new")
        .error(2, "invalid_argument");
    assert_eq!(plugin.pids(), pids);
}

#[test]
fn sighup_with_a_corrected_endpoint_frees_the_work_that_waited() {
    let (plugin, mut sidecar) = prepared();
    sidecar
        .configure("plugins.fake.endpoint = 'typo.sock'")
        .start_unhealthy();
    let create = sidecar.begin("disk create data --size 1GiB");
    sidecar.attach(&plugin).signal(Signal::HUP);
    sidecar.run(format!("op wait {create}")).ok();
    sidecar.assert_settled(&plugin);
}

#[test]
fn sighup_with_a_bad_file_keeps_the_old_configuration() {
    let (plugin, mut sidecar) = prepared();
    sidecar
        .configure("profiles.p.parameters.tier = 'old'")
        .start();
    sidecar.configure("[profiles.p]\nparameters.tier = 'new'\ncolour = 'red'");
    sidecar.signal(Signal::HUP);
    eventually("the complaint", || sidecar.log().contains("colour"));
    sidecar.create("data --profile p");
    assert_eq!(plugin.state().volumes[0].parameters["tier"], "old");
}

#[test]
fn an_offline_round_of_all_plugins_ends_strays_and_keeps_files_that_are_not_ours() {
    let (plugin, mut sidecar) = supervised();
    let removed = sidecar.world().plugin("removed");
    sidecar.supervise(&removed).start();
    sidecar.kill();
    sidecar.unset("plugins.removed");
    let foreign = sidecar.state_dir().join("plugins/daemon.pid");
    std::fs::write(&foreign, format!("{}\n", removed.pids()[0])).unwrap();

    let file = sidecar.config_file();
    let offline = format!("reconcile --offline --config {}", file.display());
    sidecar.run(format!("{offline} --plugin fake")).ok();
    assert!(!removed.pids().is_empty());
    sidecar.run(offline).ok();
    assert!(removed.pids().is_empty() && plugin.pids().is_empty());
    assert!(foreign.exists());
}
