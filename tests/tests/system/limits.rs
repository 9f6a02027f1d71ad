//! Past each limit there is a quick, clear refusal, and work goes on once there is room.

mod callers;
mod files;

use std::{
    fs::{self, File},
    io::Read,
    os::unix::net::UnixStream,
    time::Duration,
};

use diskward::{
    client::{Client, Error},
    proto::{
        CreateDisk, Leader, ListRequest, Operation, OperationState, PageRequest,
        ReconcileOperationsRequest, SubmitRequest, diskward_client::DiskwardClient,
        submit_request::Request,
    },
};
use diskward_tests::harness::*;
use fake_plugin::{Fault, Quirk, Rpc, Step};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

fn limited(limit: &str) -> (Plugin, Sidecar, Client) {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure(format!("[limits]\n{limit}")).start();
    let client = Client::unix(sidecar.socket()).unwrap();
    (plugin, sidecar, client.patience(Duration::ZERO))
}

fn create(name: &str) -> SubmitRequest {
    SubmitRequest {
        id: name.into(),
        request: Some(Request::CreateDisk(CreateDisk {
            name: name.into(),
            size_bytes: 1 << 30,
            ..Default::default()
        })),
        ..Default::default()
    }
}

fn waiting(name: &str) -> SubmitRequest {
    SubmitRequest {
        wait_ms: u32::MAX,
        ..create(name)
    }
}

fn hold_creates(plugin: &Plugin) {
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("busy")));
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(answer: Result<T, Error>, code: &str, parts: &[&str]) {
    let error = answer.unwrap_err();
    assert_eq!(error.code(), code, "{error}");
    assert_contains(error.to_string(), parts);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_oversized_request_is_refused_with_the_limit() {
    let (plugin, sidecar, client) = limited("");
    for (bytes, limit) in [
        (5 << 10, "4096"),
        (300 << 10, "262144"),
        (32 << 20, "262144"),
    ] {
        let mut request = create("data");
        if let Some(Request::CreateDisk(create)) = &mut request.request {
            create.parameters.insert("key".into(), "v".repeat(bytes));
        }
        assert_refused(client.submit(request).await, "invalid_argument", &[limit]);
    }
    let channel = format!("unix://{}", sidecar.socket().display());
    let mut stub = DiskwardClient::connect(channel).await.unwrap();
    let many = ReconcileOperationsRequest {
        leader: Some(Leader {
            framework: "f".into(),
            epoch: 1,
        }),
        ids: (0..1001).map(|nth| nth.to_string()).collect(),
        page: None,
    };
    let refusal = stub.reconcile_operations(many).await.unwrap_err();
    assert_contains(refusal.message(), &["at most 1000"]);
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn past_the_pending_limit_only_repeats_cancels_and_repairs_get_through() {
    let (plugin, sidecar, client) = limited("pending_operations = 3");
    hold_creates(&plugin);
    for name in ["a", "b", "c"] {
        client.submit(create(name)).await.unwrap();
    }
    assert_refused(
        client.submit(create("d")).await,
        "overloaded",
        &["limit is 3"],
    );
    client.submit(create("a")).await.unwrap();
    for line in ["op cancel b", "plugin pause fake", "plugin resume fake"] {
        sidecar.run(line).ok();
    }
    plugin.heal();
    sidecar.assert_settled(&plugin);
    client.submit(create("d")).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn past_the_stream_limit_nobody_more_may_subscribe_or_wait() {
    let (plugin, sidecar, client) = limited("streams = 2");
    hold_creates(&plugin);
    let pending = client.submit(create("a")).await.unwrap();
    let mut streams = [(); 2].map(|()| client.follow((&pending).into()));
    for stream in &mut streams {
        stream.next().await.unwrap();
    }
    let watch = sidecar.spawn("watch --framework f --epoch 1");
    eventually("the subscriber to be told", || {
        watch.stderr().contains("limits.streams")
    });
    let answer = client.submit(waiting("b")).await.unwrap();
    assert_eq!(answer.state(), OperationState::Pending);

    drop(streams);
    sidecar.wait_for("framework list", |list| list[0]["subscribed"] == true);
}

#[tokio::test(flavor = "multi_thread")]
async fn past_the_call_limit_only_status_is_answered() {
    let (plugin, _sidecar, client) = limited("calls = 2");
    hold_creates(&plugin);
    let calls = ["a", "b"].map(|name| {
        let client = client.clone();
        tokio::spawn(async move { client.submit(waiting(name)).await })
    });
    plugin.control().wait_held("busy", 2).unwrap();
    assert_refused(
        client.submit(create("c")).await,
        "overloaded",
        &["limits.calls"],
    );
    assert!(client.status().await.unwrap().healthy);

    plugin.heal();
    for call in calls {
        let ended: Operation = call.await.unwrap().unwrap();
        assert_eq!(ended.state(), OperationState::Finished);
    }
    client.submit(create("c")).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_page_is_bounded_whatever_the_caller_asks_for() {
    let (plugin, sidecar, client) = limited("");
    plugin.control().seed("seed-", 5001, 1 << 20).unwrap();
    client.reconcile(None).await.unwrap();
    let channel = format!("unix://{}", sidecar.socket().display());
    let mut stub = DiskwardClient::connect(channel).await.unwrap();
    let everything = PageRequest {
        page_size: u32::MAX,
        page_token: String::new(),
    };
    let page = stub.list_findings(everything).await.unwrap().into_inner();
    assert_eq!(page.findings.len(), 5000);
    assert_eq!(client.findings().all().await.unwrap().len(), 5001);

    // A token is only ever compared with keys.
    let forged = PageRequest {
        page_size: 0,
        page_token: "'; DROP TABLE assets; --".into(),
    };
    let list = ListRequest {
        page: Some(forged),
        ..Default::default()
    };
    stub.list_disks(list).await.unwrap();
    sidecar.create("data");
}

#[test]
fn an_oversized_reply_is_not_stored_and_its_volume_is_not_forgotten() {
    let huge = "x".repeat(100 << 10);
    for quirk in [Quirk::NewId(huge), Quirk::Pad(17 << 20)] {
        let (plugin, sidecar) = started_with("give_up_after = '1ms'");
        plugin.inject(Fault::on(Rpc::CreateVolume).quirk(quirk));
        sidecar.begin("disk create data --size 1GiB --id create");
        let create = sidecar.wait_for("op show create", |op| op["last_error"].is_string());
        assert_contains(create.text("last_error"), &["limit"]);
        assert!(create.field("volume_id").is_null());
        // It is either still pending, or has failed with a leftover.
        let _ = sidecar.run("op cancel create");
        let leftovers = sidecar.run("leftover list").ok();
        assert_eq!(
            leftovers.column("csi_name"),
            [plugin.state().volumes.remove(0).name]
        );
        assert!(sidecar.run("reconcile").stdout.len() < 10 << 10);
    }
}

#[test]
fn an_oversized_file_is_refused_without_being_read_to_its_end() {
    let (_plugin, sidecar) = started();
    let huge = File::create(sidecar.world().path("huge.toml")).unwrap();
    huge.set_len(1 << 36).unwrap();
    for line in ["config check huge.toml", "apply huge.toml"] {
        let message = sidecar.run(line).error(2, "invalid_argument");
        assert_contains(message, &["huge.toml", "16 MiB"]);
    }
}
