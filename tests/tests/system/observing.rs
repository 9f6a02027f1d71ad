//! Logs and metrics.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

pub fn scrape(port: u16) -> String {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    page
}

#[track_caller]
pub fn value(page: &str, series: &str) -> f64 {
    let prefix = format!("diskward_{series} ");
    let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
    value
        .unwrap_or_else(|| panic!("no {series} in {page}"))
        .parse()
        .unwrap()
}

#[test]
fn json_log_lines_name_their_operation_disk_and_plugin() {
    let (plugin, mut sidecar) = prepared();
    sidecar.env("DISKWARD_LOG_FORMAT", "json").start();
    let failure = Step::Fail(Code::Internal);
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(failure)
            .message("two\nlines"),
    );
    sidecar.create("data --id first");
    sidecar.stop();

    let log = sidecar.log();
    for line in log.lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok(), "{line}");
    }
    for event in ["INTERNAL", "finished"] {
        let line = log.lines().find(|line| line.contains(event));
        let fields = [
            r#""operation":"first""#,
            r#""disk":"data""#,
            r#""plugin":"fake""#,
        ];
        assert_contains(
            line.unwrap_or_else(|| panic!("{event} is not logged")),
            &fields,
        );
    }
}

#[test]
fn metrics_tell_what_happened_and_what_waits_without_naming_unmounted_disks() {
    let world = World::new();
    let (mut plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
    let port = free_port();
    sidecar
        .supervise(&plugin)
        .configure(format!("metrics_listen = '127.0.0.1:{port}'"));
    sidecar.start();
    plugin.kill();
    sidecar.wait_for("status", |status| {
        status["healthy"] == true && status["plugins"][0]["restarts"] == 1
    });

    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(2)
            .after(Step::Fail(Code::Internal)),
    );
    plugin
        .control()
        .remove(&sidecar.create("secret-lost"))
        .unwrap();
    sidecar.run("reconcile").exits(3);
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Hang));
    sidecar.begin("disk create secret-stuck --size 1GiB");
    let withdrawn = sidecar.begin("disk create secret-withdrawn --size 1GiB");
    plugin.control().wait_held(fake_plugin::HANG, 2).unwrap();
    sidecar.run(format!("op cancel {withdrawn}")).ok();

    let page = scrape(port);
    let expected = [
        (
            r#"operations_total{kind="CREATE_DISK",state="finished"}"#,
            1.0,
        ),
        (
            r#"operations_total{kind="CREATE_DISK",state="cancelled"}"#,
            1.0,
        ),
        (
            r#"rpcs_total{plugin="fake",method="CreateVolume",code="INTERNAL"}"#,
            2.0,
        ),
        (
            r#"rpc_duration_seconds_count{plugin="fake",method="CreateVolume"}"#,
            3.0,
        ),
        (r#"retries_total{plugin="fake"}"#, 2.0),
        (r#"pending_operations{plugin="fake"}"#, 1.0),
        (r#"leftovers{plugin="fake"}"#, 1.0),
        (r#"findings{plugin="fake",kind="missing"}"#, 1.0),
        (r#"plugin_up{plugin="fake"}"#, 1.0),
        (r#"plugin_restarts_total{plugin="fake"}"#, 1.0),
    ];
    for (series, expected) in expected {
        assert_eq!(value(&page, series), expected, "{series}");
    }
    assert!(value(&page, r#"oldest_pending_seconds{plugin="fake"}"#) > 0.0);
    assert!(value(&page, "commit_duration_seconds_count") > 0.0);
    assert!(!page.contains("secret"), "{page}");
}
