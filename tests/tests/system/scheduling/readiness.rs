//! Every "not now" is typed, has a retry hint, is logged and is counted.

use diskward::proto::{PageRequest, submit_request::Request};
use fake_plugin::{Fault, Rpc, Step};

use super::*;
use crate::observing::{scrape, value};

fn measured(settings: &str) -> (Plugin, Sidecar, u16) {
    let (plugin, mut sidecar) = prepared();
    let port = free_port();
    sidecar.configure(format!("metrics_listen = '127.0.0.1:{port}'\n{settings}"));
    sidecar.start();
    (plugin, sidecar, port)
}

#[track_caller]
fn assert_told(sidecar: &Sidecar, status: &Status, reason: &str) {
    assert_eq!(
        (status.code(), word(status)),
        (tonic::Code::Unavailable, reason)
    );
    let hint = status.metadata().get("diskward-retry-after-ms").unwrap();
    assert!(hint.to_str().unwrap().parse::<u64>().unwrap() > 0);
    wait_logged(sidecar, &["WARN", "not now", reason, status.message()]);
}

#[track_caller]
fn counted(port: u16, reason: &str) -> f64 {
    value(
        &scrape(port),
        &format!("not_now_total{{reason=\"{reason}\"}}"),
    )
}

fn refused_create(sidecar: &Sidecar, name: &str) -> Status {
    block_on(stub(sidecar).submit(create(name, leader(1)))).unwrap_err()
}

#[test]
fn starting() {
    let (_plugin, mut sidecar, port) = measured("");
    sidecar.kill();
    let _stuck = StuckLedger::new(&sidecar);
    sidecar.launch();
    wait_listening(&sidecar);
    assert_told(&sidecar, &refused_create(&sidecar, "a"), "starting");
    assert_eq!(counted(port, "starting"), 1.0);

    let status = block_on(client(&sidecar).status()).unwrap();
    assert!(!status.healthy && status.not_ready().contains("starting"));
    sidecar.run("disk list").error(3, "starting");
}

#[test]
fn shutting_down() {
    let (_plugin, mut sidecar, _) = measured("");
    let feed = Feed::open(&sidecar, 1);
    sidecar.signal(Signal::TERM);
    assert_told(&sidecar, &feed.end(), "shutting_down");
}

#[test]
fn overloaded_with_operations() {
    let (plugin, sidecar, port) = measured("limits.pending_operations = 1");
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("asked")));
    let submit = |request| block_on(stub(&sidecar).submit(request));
    submit(create("a", leader(1))).unwrap();
    assert_told(&sidecar, &refused_create(&sidecar, "b"), "overloaded");
    assert_eq!(counted(port, "overloaded"), 1.0);

    // A repeat still gets its answer, and the client waits its turn under the same id.
    submit(create("a", leader(1))).unwrap();
    let waiting = client(&sidecar).patience(PATIENCE);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| block_on(waiting.submit(create("b", leader(1)))));
        eventually("another refusal", || counted(port, "overloaded") > 1.0);
        plugin.heal();
        assert_eq!(waiting.join().unwrap().unwrap().id, "b");
    });
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), 2);
}

#[test]
fn overloaded_with_streams() {
    let (_plugin, sidecar, port) = measured("limits.streams = 1");
    let first = Feed::open(&sidecar, 1);
    assert_told(
        &sidecar,
        &Feed::try_open(&sidecar, 1).err().unwrap(),
        "overloaded",
    );
    assert_eq!(counted(port, "overloaded"), 1.0);
    drop(first);
    eventually("the place to be free", || {
        Feed::try_open(&sidecar, 1).is_ok()
    });
}

#[test]
fn ledger_unavailable() {
    let (plugin, sidecar, port) = measured("");
    let lock = rusqlite::Connection::open(sidecar.ledger()).unwrap();
    lock.busy_timeout(PATIENCE).unwrap();
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_told(
        &sidecar,
        &refused_create(&sidecar, "a"),
        "ledger_unavailable",
    );
    assert_eq!(counted(port, "ledger_unavailable"), 1.0);
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
    block_on(stub(&sidecar).list_frameworks(PageRequest::default())).unwrap();

    drop(lock);
    sidecar.wait_healthy();
    sidecar.create(format!("a --id a {}", web(1)));
}

#[test]
fn busy() {
    let (plugin, sidecar, port) = measured("");
    sidecar.create("a");
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::hold("asked")));
    sidecar.begin("disk destroy a");
    plugin.wait_held("asked");
    let forget = SubmitRequest {
        request: Some(Request::ForgetDisk(diskward::proto::Named {
            name: "a".into(),
        })),
        ..Default::default()
    };
    let status = block_on(stub(&sidecar).submit(forget)).unwrap_err();
    assert_told(&sidecar, &status, "busy");
    assert_eq!(counted(port, "busy"), 1.0);
}

#[test]
fn standard_tools_find_the_service_and_its_health() {
    use tonic_health::pb::{
        HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
    };
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
    };
    const SERVICE: &str = "diskward.v1.Diskward";

    let (_plugin, sidecar) = started();
    let address =
        tonic::transport::Endpoint::from_shared(format!("unix://{}", sidecar.socket().display()));
    let channel = block_on(address.unwrap().connect()).unwrap();
    for service in ["", SERVICE] {
        let request = HealthCheckRequest {
            service: service.into(),
        };
        let health = block_on(HealthClient::new(channel.clone()).check(request)).unwrap();
        assert_eq!(health.into_inner().status(), ServingStatus::Serving);
    }

    let list = tokio_stream::once(ServerReflectionRequest {
        message_request: Some(MessageRequest::ListServices(String::new())),
        ..Default::default()
    });
    let mut reflection = ServerReflectionClient::new(channel);
    let mut replies = block_on(reflection.server_reflection_info(list)).unwrap();
    let reply = block_on(replies.get_mut().message()).unwrap().unwrap();
    let Some(MessageResponse::ListServicesResponse(list)) = reply.message_response else {
        panic!("{reply:?}");
    };
    assert!(list.service.iter().any(|it| it.name == SERVICE), "{list:?}");
}
