//! `plugin stop`, `start`, `restart` and `logs`.

use std::{fs, path::PathBuf};

use diskward_tests::harness::*;
use fake_plugin::{Fault, Rpc, Step};
use serde_json::json;

use crate::outliving::{supervised, wrap};

#[test]
fn a_stopped_plugin_stays_stopped_and_its_work_waits_for_its_start() {
    let (plugin, mut sidecar) = supervised("");
    sidecar.start();
    for _ in 0..2 {
        assert_eq!(sidecar.run("plugin stop fake").ok()["up"], false);
        assert!(plugin.pids().is_empty());
    }
    let create = sidecar.begin("disk create data --size 1GiB");
    sidecar.kill();
    sidecar.start_unhealthy();
    let shown = sidecar.wait_for("status", |it| it["plugins"][0]["stopped"] == true);
    assert_eq!(shown["healthy"], false);
    sidecar.wait_for(format!("op show {create}"), |it| {
        it.to_string().contains("diskward plugin start fake")
    });
    assert!(plugin.pids().is_empty());

    sidecar.run("plugin start fake").ok();
    let running = plugin.pids();
    sidecar.run("plugin start fake").ok();
    assert_eq!(plugin.pids(), running);
    sidecar.run(format!("op wait {create}")).ok();
    sidecar.restart();
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_restart_repairs_the_mounts_that_it_broke_even_under_a_wrapper_and_an_open_file() {
    if !need_root() {
        return;
    }
    for script in [r#"exec "$@""#, r#""$@"; exit"#] {
        let (plugin, mut sidecar) = supervised("--quirk fuse");
        wrap(&mut sidecar, &plugin, script);
        sidecar.start();
        sidecar.create("data");
        let published = sidecar.run("disk publish data --holder me").ok();
        let file = PathBuf::from(published.text("path")).join("file");
        fs::write(&file, "kept").unwrap();

        let (before, open) = (plugin.pids(), fs::File::open(&file).unwrap());
        let report = sidecar.run("plugin restart fake").ok();
        assert_eq!(
            (&report["repaired"], &report["broken"]),
            (&json!(["data"]), &json!([]))
        );
        assert!(plugin.pids().iter().all(|it| !before.contains(it)));
        assert_eq!(fs::read_to_string(&file).unwrap(), "kept");
        drop(open);

        assert_eq!(
            sidecar.run("plugin stop fake").ok()["broken"],
            json!(["data"])
        );
        assert!(fs::write(&file, "lost").is_err());
        assert_eq!(
            sidecar.run("plugin start fake").ok()["repaired"],
            json!(["data"])
        );
        assert_eq!(fs::read_to_string(&file).unwrap(), "kept");
    }
}

#[test]
fn a_create_that_is_under_way_during_a_restart_makes_one_volume() {
    let (plugin, mut sidecar) = supervised("");
    sidecar.start();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    let create = sidecar.begin("disk create data --size 1GiB");
    plugin.wait_held("made");
    sidecar.run("plugin restart fake").ok();
    let volume = sidecar
        .run(format!("op wait {create}"))
        .ok()
        .text("volume_id");
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_plugin_that_dies_at_its_start_shows_why_and_its_log_hides_secrets() {
    let (plugin, mut sidecar) = supervised("");
    let script = r#"echo token hunter2; [ -e ../mended ] && exec "$@"
        echo flag provided but not defined: -x; seq -f '  -flag%g value' 50; exit 2"#;
    wrap(&mut sidecar, &plugin, script);
    sidecar.world().write("secrets", "token=hunter2");
    sidecar
        .configure("plugins.fake.secrets_file = '../secrets'")
        .start_unhealthy();
    let failure = sidecar.run("plugin restart fake").refused("plugin_down");
    assert_contains(failure, &["exit status: 2", "not defined: -x"]);
    assert_contains(sidecar.run_plain("status").stdout, &["not defined: -x"]);

    let log = sidecar.run_plain("plugin logs fake").stdout;
    assert_contains(
        &log,
        &[
            "token <hidden>\n",
            "\n  -flag50 value\n",
            "[diskward] started",
        ],
    );
    assert_eq!(
        sidecar.run("plugin logs fake --lines 2").ok().items().len(),
        2
    );

    sidecar.run("plugin stop fake").ok();
    let follower = sidecar.spawn("plugin logs fake --lines 1 --follow");
    eventually("the latest line", || follower.stdout().contains("stopped"));
    sidecar.world().write("mended", "");
    sidecar.run("plugin start fake").ok();
    eventually("the new lines", || {
        follower.stdout().contains("token <hidden>")
    });
    assert_eq!(follower.stdout().matches("stopped").count(), 1);
}

#[test]
fn a_command_that_does_not_exist_is_noticed_and_no_running_plugin_is_ended_for_it() {
    let (plugin, mut sidecar) = supervised("");
    let (mut words, link) = (plugin.command_line(), sidecar.world().path("driver"));
    std::os::unix::fs::symlink(&words[0], &link).unwrap();
    words[0] = link.display().to_string();
    sidecar
        .configure(format!("plugins.fake.command = {words:?}"))
        .start();
    let check = format!("config check {}", sidecar.config_file().display());
    assert_eq!(sidecar.run(&check).stderr, "");

    fs::remove_file(link).unwrap();
    assert_contains(
        sidecar.run(&check).stderr,
        &["plugin fake", "driver: it does not exist"],
    );
    let running = plugin.pids();
    assert_contains(
        sidecar.run("plugin restart fake").refused("wrong_state"),
        &["does not exist"],
    );
    assert_eq!(plugin.pids(), running);
}

#[test]
fn a_plugin_that_something_else_runs_is_left_alone() {
    let (plugin, sidecar) = started();
    for verb in ["stop", "start", "restart", "logs"] {
        sidecar
            .run(format!("plugin {verb} fake"))
            .refused("unsupported");
        sidecar
            .run(format!("plugin {verb} other"))
            .error(2, "invalid_argument");
    }
    assert_eq!(plugin.pids().len(), 1);
}
