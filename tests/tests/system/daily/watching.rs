//! Used space, health, status and metrics.

use super::*;

const ALERTS: &str = include_str!("../../../../provider/dist/alerts.yml");
const DASHBOARD: &str = include_str!("../../../../provider/dist/dashboard.json");

fn with_metrics(config: &str) -> (Plugin, Sidecar, u16) {
    let ((plugin, mut sidecar), port) = (prepared(), free_port());
    sidecar
        .configure(format!("metrics_listen = '127.0.0.1:{port}'\n{config}"))
        .start();
    (plugin, sidecar, port)
}

#[test]
fn the_list_has_the_figures_of_df() {
    if !Pool::is_possible() {
        return;
    }
    let mut sidecar = World::new().sidecar("sidecar");
    Pool::configure(&mut sidecar, "local");
    sidecar.start();
    sidecar.run("disk create data --size 64MiB").ok();
    let path = publish(&sidecar, "data", "web");
    fs::write(path.join("file"), vec![1; 20 * MIB]).unwrap();
    let df = sidecar.world().shell(
        "sync -f $1; df -B1 --output=used,avail,size,iused,pcent $1 | tail -1",
        &[&path],
    );
    let df = Vec::from_iter(df.split_whitespace());

    let usage = &sidecar.run("disk list").ok()[0]["usage"];
    let ours = [
        "used_bytes",
        "available_bytes",
        "total_bytes",
        "used_inodes",
    ]
    .map(|it| usage.number(it).to_string());
    assert_eq!(ours, df[..4]);
    assert_contains(
        sidecar.run_plain("disk list").stdout,
        &["USE%", &format!(" {} ", df[4])],
    );
}

#[test]
fn without_the_drivers_figures_it_has_the_kernels_but_never_the_hosts_for_a_lost_mount() {
    let Some((mut plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    plugin
        .control()
        .disable(fake_plugin::Capability::GetVolumeStats)
        .unwrap();
    plugin.restart();
    sidecar.wait_for("plugin list", |it| {
        it[0]["up"] == true && !it[0]["capabilities"].to_string().contains("STATS")
    });
    let volume = sidecar.create("data");
    let path = publish(&sidecar, "data", "web");
    let size = sidecar
        .world()
        .shell("df -B1 --output=size $1 | tail -1", &[&path]);
    assert_eq!(
        sidecar.run("disk list").ok()[0]["usage"]
            .number("total_bytes")
            .to_string(),
        size
    );

    plugin.inject(refuse(Rpc::NodeStageVolume, Code::Unavailable));
    plugin.control().lose_mounts(&volume, None).unwrap();
    assert!(sidecar.run("disk list").ok()[0].field("usage").is_null());
}

#[test]
fn each_mounted_disk_has_metrics_up_to_the_limit_and_the_fullest_come_first() {
    let (_plugin, mut sidecar, port) = with_metrics("limits.disk_metrics = 2");
    for (name, mebibytes) in [("a", 0), ("b", 30), ("c", 15)] {
        sidecar.create(name);
        fs::write(
            publish(&sidecar, name, "web").join("file"),
            vec![1; mebibytes * MIB],
        )
        .unwrap();
    }
    sidecar.run("reconcile").ok();
    let page = scrape(port);
    let of_b = |name: &str| value(&page, &format!(r#"disk_{name}{{disk="b",plugin="fake"}}"#));
    assert_eq!(
        [of_b("used_bytes"), of_b("capacity_bytes"), of_b("healthy")],
        [30 * MIB, 1024 * MIB, 1].map(|it| it as f64)
    );
    assert!(of_b("used_inodes") > 0.0 && of_b("capacity_inodes") > of_b("used_inodes"));
    assert!(page.contains(r#"disk="c""#) && !page.contains(r#"disk="a""#));
    assert_eq!(value(&page, "disks_without_metrics"), 1.0);

    // The manual, the alerts and the dashboard name only metrics that exist.
    sidecar
        .configure("schedules.s = { every = '1h', keep = 1, disks = ['a'] }")
        .run("reload")
        .ok();
    sidecar.wait_for("schedule list", |it| !it[0]["last_success_at"].is_null());
    let page = page + &scrape(port);
    let texts = [
        include_str!("../../../../docs/operations.md"),
        ALERTS,
        DASHBOARD,
    ]
    .concat();
    let words = texts.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in words.filter(|word| word.starts_with("diskward_")) {
        let family = name.trim_end_matches("_total").trim_end_matches("_bucket");
        let is_yet_to_count = ["diskward_retries"].contains(&family);
        assert!(
            is_yet_to_count || page.contains(&format!("# TYPE {family} ")),
            "{name} is not exported"
        );
    }

    unpublish(&sidecar, "b", "web");
    eventually("its series to go", || !scrape(port).contains(r#"disk="b""#));
}

#[test]
fn promtool_takes_the_alerts_and_the_dashboards_queries_and_the_alerts_fire() {
    let Some(promtool) = Need::new("promtool", "prometheus").meet() else {
        return;
    };
    let world = World::new();
    world.write("alerts.yml", ALERTS);
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let targets = dashboard["panels"]
        .items()
        .iter()
        .flat_map(|it| it["targets"].items());
    let rule = |(n, it): (usize, &Value)| serde_json::json!({"record": format!("q{n}"), "expr": it.text("expr").replace("$__rate_interval", "5m")});
    let rules = Vec::from_iter(targets.enumerate().map(rule));
    world.write(
        "queries.yml",
        serde_json::json!({"groups": [{"name": "queries", "rules": rules}]}).to_string(),
    );
    world.write(
        "test.yml",
        r#"
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'diskward_disk_used_bytes{disk="full"}', values: 95x20 }
      - { series: 'diskward_disk_available_bytes{disk="full"}', values: 5x20 }
      - { series: 'diskward_disk_used_bytes{disk="fine"}', values: 50x20 }
      - { series: 'diskward_disk_available_bytes{disk="fine"}', values: 50x20 }
    alert_rule_test:
      - alertname: DiskwardDiskNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: { disk: full, severity: warning }
            exp_annotations: { summary: Disk full is 95% full }
"#,
    );
    world.shell(
        "$1 check rules alerts.yml queries.yml; $1 test rules test.yml",
        &[promtool],
    );
}

#[test]
fn status_is_degraded_by_what_needs_attention_and_only_check_exits_by_that() {
    let (plugin, mut sidecar, port) = with_metrics("");
    let assert_degraded = |sidecar: &Sidecar, words: &[&str]| {
        assert_eq!(sidecar.run("status").ok()["health"], "degraded");
        assert_contains(sidecar.run_plain("status").stdout, &["degraded"]);
        let check = sidecar.run_plain("status --check");
        assert_eq!((check.code(), check.stdout.lines().count()), (Some(3), 1));
        assert_contains(check.stdout, words);
    };
    let assert_healthy = |sidecar: &Sidecar| {
        let check = sidecar.run_plain("status --check");
        assert_eq!((check.code(), check.stdout.trim()), (Some(0), "healthy"));
    };
    let volume = sidecar.create("data");
    plugin
        .control()
        .create_volume("anothers", 1 << 20, fake_plugin::Access::Mount)
        .unwrap();
    sidecar.run("reconcile").exits(3);
    assert_healthy(&sidecar);

    plugin.control().remove(&volume).unwrap();
    sidecar.run("reconcile").exits(3);
    assert_degraded(&sidecar, &["1 missing"]);
    sidecar.run("disk forget data --yes").ok();
    assert_healthy(&sidecar);

    sidecar.run("plugin pause fake").ok();
    assert_degraded(&sidecar, &["paused"]);
    assert_eq!(value(&scrape(port), r#"plugin_paused{plugin="fake"}"#), 1.0);
    sidecar.run("plugin resume fake").ok();

    sidecar.configure("colour = 'red'").run("reload").exits(2);
    assert_degraded(&sidecar, &["reload was refused", "colour"]);
    assert_eq!(value(&scrape(port), "reload_refused"), 1.0);
    sidecar.unset("colour").run("reload").ok();
    assert_healthy(&sidecar);
    assert_eq!(value(&scrape(port), "reload_refused"), 0.0);
}

#[test]
fn a_repair_is_listed_as_pending_and_can_be_shown_retried_and_waited_for() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let volume = sidecar.create("data");
    publish(&sidecar, "data", "web");
    plugin.inject(refuse(Rpc::NodeStageVolume, Code::Unavailable).message("no path"));
    plugin.control().lose_mounts(&volume, None).unwrap();
    sidecar.run("reconcile").exits(3);

    let has_failed = |it: &Value| {
        it[0]["last_error"]
            .as_str()
            .is_some_and(|it| it.contains("no path"))
    };
    let pending = sidecar.wait_for("op list --state pending --disk data", has_failed);
    let status = sidecar.run("status").ok();
    assert_eq!(
        (
            pending.items().len(),
            status["plugins"][0].number("pending")
        ),
        (1, 1)
    );
    assert_eq!(
        [&pending[0]["kind"], &status["health"]],
        ["REPAIR_MOUNT", "degraded"]
    );
    let id = pending[0].text("id");
    sidecar.run(format!("op retry {id}")).ok();
    sidecar.run(format!("op cancel {id}")).refused("too_late");
    let waiting = sidecar.spawn(format!("op wait {id}"));
    eventually("the wait to begin", || waiting.stderr().contains("no path"));
    plugin.heal();
    waiting.wait().ok();
}

#[test]
fn a_drivers_complaint_is_a_finding_with_its_message_until_it_is_withdrawn() {
    let (plugin, sidecar, port) = with_metrics("");
    sidecar.create("mounted");
    sidecar.create("idle");
    publish(&sidecar, "mounted", "web");
    let healthy = || {
        value(
            &scrape(port),
            r#"disk_healthy{disk="mounted",plugin="fake"}"#,
        )
    };

    set_quirks(&plugin, &[Quirk::Unhealthy("one path is down".into())]);
    let found = findings(&sidecar, "abnormal");
    assert_eq!(Value::from(found.clone()).column("disk"), ["mounted"]);
    assert_contains(found[0].text("detail"), &["one path is down"]);
    assert_eq!(
        (
            healthy(),
            sidecar.run("status").ok().text("health").as_str()
        ),
        (0.0, "degraded")
    );

    // No answer is no all-clear.
    plugin.inject(refuse(Rpc::NodeGetVolumeStats, Code::Unavailable));
    assert_eq!(findings(&sidecar, "abnormal").len(), 1);
    plugin.heal();
    assert_eq!((findings(&sidecar, "abnormal").len(), healthy()), (0, 1.0));
    assert_eq!(events(&sidecar, "--disk mounted", "finding").len(), 2);

    set_quirks(
        &plugin,
        &[Quirk::ListedUnhealthy("a replica is lost".into())],
    );
    let found = findings(&sidecar, "abnormal");
    assert_eq!(
        Value::from(found.clone()).column("disk"),
        ["idle", "mounted"]
    );
    assert_contains(found[0].text("detail"), &["a replica is lost"]);
}

#[test]
fn a_file_system_that_the_kernel_turned_read_only_is_a_finding_until_it_can_be_mounted_again() {
    if !Pool::is_possible() {
        return;
    }
    let mut sidecar = World::new().sidecar("sidecar");
    Pool::configure(&mut sidecar, "local");
    sidecar
        .configure("[profiles.p]\nfs_type = 'ext4'\nmount_flags = ['errors=remount-ro']")
        .start();
    sidecar
        .run("disk create data --size 64MiB --profile p")
        .ok();
    let at = publish_at(&sidecar, "data", "web", "srv");
    write(&at).unwrap();
    let occupant = user(sidecar.world(), false, "cd $0", &at);
    sidecar.world().shell(
        "echo test > /sys/fs/ext4/$(basename $(findmnt -no SOURCE $1))/trigger_fs_error",
        &[&at],
    );
    assert!(write(&at).is_err());

    assert_contains(
        findings(&sidecar, "broken_mount")[0].text("detail"),
        &["srv has turned read-only"],
    );
    drop(occupant);
    eventually("the repair", || write(&at).is_ok());
}

#[test]
fn hung_mounts_hold_up_neither_the_list_nor_the_repair_of_another() {
    let Some((stalled, mut sidecar)) = started_as_root("--quirk fuse", "") else {
        return;
    };
    let mut other = sidecar.world().plugin("other");
    other.start();
    sidecar.attach(&other).configure(OFTEN).run("reload").ok();
    for n in 0..6 {
        sidecar.create(format!("hung{n} --plugin fake"));
        publish(&sidecar, &format!("hung{n}"), "web");
    }
    sidecar.create("well --plugin other");
    let at = publish_at(&sidecar, "well", "web", "srv");
    write(&at).unwrap();
    sidecar
        .world()
        .shell("kill -STOP $1", &[stalled.pids()[0].to_string()]);

    sidecar.wait_for("disk list", |it| {
        it[6]["usage"]["used_bytes"].as_u64() > Some(0) && it[0]["holds"][0]["state"] == "broken"
    });
    unmount(&at, UnmountFlags::DETACH).unwrap();
    eventually("the repair", || holds_data(&at));
}
