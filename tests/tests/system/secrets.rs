//! Secrets reach the plugin, and nothing else.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step, digest};

use crate::using::*;

const SECRET: &str = "s3cr3t-0f-the-plugin";

fn with_secret() -> (Plugin, Sidecar) {
    let (plugin, mut sidecar) = prepared();
    let file = (sidecar.world()).write("fake.env", format!("password={SECRET}\n"));
    sidecar.configure(format!("plugins.fake.secrets_file = {file:?}"));
    (plugin, sidecar)
}

/// Makes every call that carries secrets. Options may follow the disk's name.
fn lifecycle(sidecar: &Sidecar, options: &str) {
    sidecar.create(format!("data {options}"));
    for line in [
        "disk publish data --holder web",
        "disk expand data --size 2GiB",
        "disk modify data --param iops=1",
        "snapshot create nightly --disk data",
        "disk create copy --from-snapshot nightly",
        "disk unpublish data --holder web",
        "disk destroy copy",
    ] {
        sidecar.run(line).ok();
    }
    for line in ["snapshot destroy nightly", "disk destroy data"] {
        eventually(line, || sidecar.run(line).code() == Some(0));
    }
}

fn assert_nowhere_in(path: &Path) {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        entries.for_each(|entry| assert_nowhere_in(&entry.unwrap().path()));
    } else if path.is_file() {
        let bytes = fs::read(path).unwrap();
        assert!(
            !String::from_utf8_lossy(&bytes).contains(SECRET),
            "{path:?}"
        );
    }
}

#[test]
fn a_secret_that_the_plugin_echoes_is_in_no_ledger_log_metric_or_output() {
    let (plugin, mut sidecar) = with_secret();
    let address = format!("127.0.0.1:{}", free_port());
    sidecar.configure(format!("metrics_listen = {address:?}"));
    sidecar.env("DISKWARD_LOG", "trace").start();
    let control = plugin.control();
    let demand = [("password".to_owned(), SECRET.to_owned())];
    control.configure(|it| it.secrets = demand.into()).unwrap();
    let changing = [
        Rpc::CreateVolume,
        Rpc::DeleteVolume,
        Rpc::CreateSnapshot,
        Rpc::DeleteSnapshot,
        Rpc::ControllerExpandVolume,
        Rpc::NodeExpandVolume,
        Rpc::ControllerModifyVolume,
    ];
    let echo = Fault::on_any(changing.into_iter().chain(UP).chain(DOWN));
    let echo = echo.attempt(1).before(Step::Fail(Code::Internal));
    plugin.inject(echo.message(format!("cannot log in with {SECRET}")));
    lifecycle(&sidecar, "");

    let operations = sidecar.run("op list").ok();
    for operation in operations.items() {
        assert_contains(operation.text("first_error"), &["log in with <hidden>"]);
        let shown = sidecar.run_plain(format!("op show {}", operation.text("id")));
        assert_eq!(shown.code(), Some(0));
    }
    let mut metrics = String::new();
    let mut stream = TcpStream::connect(address).unwrap();
    let request = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
    stream.write_all(request).unwrap();
    stream.read_to_string(&mut metrics).unwrap();
    assert!(metrics.contains("INTERNAL") && !metrics.contains(SECRET));
    sidecar.kill();
    assert!(sidecar.log().contains("<hidden>") && !sidecar.log().contains(SECRET));
    assert_nowhere_in(&sidecar.state_dir());
    assert_nowhere_in(&sidecar.world().path("output"));
}

#[test]
fn a_secret_from_before_a_restart_is_hidden_in_a_call_that_carries_none() {
    let (plugin, mut sidecar) = with_secret();
    // Listing snapshots would read the secrets first.
    let control = plugin.control();
    control
        .disable(fake_plugin::Capability::ListSnapshots)
        .unwrap();
    sidecar.start();
    sidecar.create("data");
    publish(&sidecar, "data", "web");
    sidecar.restart();
    let echo = refuse(Rpc::NodeUnpublishVolume, Code::Internal).times(1);
    plugin.inject(echo.message(format!("umount //user:{SECRET}@server")));
    let ended = unpublish(&sidecar, "data", "web");
    assert_contains(ended.text("first_error"), &["user:<hidden>@server"]);
}

#[test]
fn each_attempt_reads_the_secret_afresh() {
    let (plugin, mut sidecar) = with_secret();
    sidecar.start();
    let first = Fault::on(Rpc::CreateVolume)
        .times(1)
        .after(Step::hold("made"));
    plugin.inject(first.after(Step::Fail(Code::Unavailable)));
    let id = sidecar.begin("disk create data --size 1GiB");
    plugin.wait_held("made");
    sidecar.world().write("fake.env", "password=rotated\n");
    plugin.release("made");
    sidecar.run(format!("op wait {id}")).ok();

    let calls = plugin.calls(Rpc::CreateVolume);
    let sent: Vec<_> = calls
        .iter()
        .map(|it| it.secrets["password"].clone())
        .collect();
    assert_eq!(sent, [digest(SECRET), digest("rotated")]);
    assert_eq!(calls[0].request_digest, calls[1].request_digest);
}

#[test]
fn a_profiles_secrets_follow_its_disks_their_snapshots_and_their_copies() {
    let (plugin, mut sidecar) = with_secret();
    let file = sidecar.world().write("tenant.env", "token=tenant\n");
    sidecar.configure(format!("profiles.tenant.secrets_file = {file:?}"));
    sidecar.start();
    lifecycle(&sidecar, "--profile tenant");
    let mut calls = plugin.control().calls().unwrap().calls;
    calls.retain(|call| call.id.is_some() && !call.secrets.is_empty());
    assert!(calls.len() >= 13, "{calls:#?}");
    for call in calls {
        assert_eq!(call.secrets, [("token".into(), digest("tenant"))].into());
    }
    sidecar.create("plain");
    let last = plugin.calls(Rpc::CreateVolume).pop().unwrap();
    assert_eq!(last.secrets["password"], digest(SECRET));
}

#[test]
fn a_check_refuses_a_malformed_secrets_file_and_warns_of_an_absent_one() {
    let (_plugin, sidecar) = with_secret();
    let check = || sidecar.run(format!("config check {}", sidecar.config_file().display()));
    let sound = check();
    sound.ok();
    assert_eq!(sound.stderr, "");

    let file = (sidecar.world()).write("fake.env", format!("user=me\n{SECRET}\n"));
    let malformed = check();
    assert_contains(
        malformed.error(2, "invalid_argument"),
        &["fake.env, line 2"],
    );
    assert!(!malformed.to_string().contains(SECRET));

    fs::remove_file(file).unwrap();
    let absent = check();
    absent.ok();
    assert_contains(absent.stderr, &["warning", "fake.env"]);
}

#[test]
fn a_check_reads_the_secrets_file_of_a_profile() {
    let (_plugin, mut sidecar) = prepared();
    let file = sidecar.world().write("tenant.env", "no equals sign\n");
    sidecar.configure(format!("profiles.tenant.secrets_file = {file:?}"));
    let check = sidecar.run(format!("config check {}", sidecar.config_file().display()));
    assert_contains(check.error(2, "invalid_argument"), &["tenant.env, line 1"]);
}
