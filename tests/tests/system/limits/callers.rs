//! Callers that stall, read nothing or do nothing, on every listener.

use std::{
    io::{ErrorKind, Write},
    net::TcpStream,
};

use diskward::proto::{
    GetStatusRequest, ListOperationsRequest, ListPoolsRequest, SubscribeRequest,
};
use serde_json::json;
use tokio::task::JoinSet;
use tonic::transport::{Channel, Endpoint};

use super::*;

const MIB: usize = 1 << 20;

fn allow_descriptors(sidecar: &mut Sidecar, count: u64) {
    let pid = Pid::from_raw(sidecar.process().pid().try_into().unwrap());
    let few = Rlimit {
        current: Some(count),
        ..getrlimit(Resource::Nofile)
    };
    prlimit(pid, Resource::Nofile, few).unwrap();
}

fn peak_bytes(sidecar: &mut Sidecar) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", sidecar.process().pid())).unwrap();
    let mut words = status.split_whitespace().skip_while(|it| *it != "VmHWM:");
    words.nth(1).unwrap().parse::<usize>().unwrap() << 10
}

fn wait_logged(sidecar: &Sidecar, text: &str) {
    eventually(text, || sidecar.log().contains(text));
}

/// The sidecar may hang up at any moment.
fn send(stream: &mut UnixStream, bytes: &[u8]) {
    if let Err(error) = stream.write_all(bytes) {
        let hung_up = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
        assert!(hung_up.contains(&error.kind()), "{error}");
    }
}

/// The bytes of an HTTP/2 connection that begins so many calls, and if `whole` sends each an
/// empty message.
fn calls(method: &str, count: u32, whole: bool) -> Vec<u8> {
    let frame = |kind: u8, flags: u8, stream: u32, payload: &[u8]| {
        let length = u32::try_from(payload.len()).unwrap().to_be_bytes();
        [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    };
    // In HPACK: POST, http, and then the path.
    let path = format!("/diskward.v1.Diskward/{method}");
    let headers = [&[0x83, 0x86, 0x04, path.len() as u8], path.as_bytes()].concat();
    let mut bytes = [
        &b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..],
        &frame(4, 0, 0, &[]),
    ]
    .concat();
    for stream in (0..count).map(|nth| 2 * nth + 1) {
        bytes.extend(frame(1, 4, stream, &headers));
        if whole {
            bytes.extend(frame(0, 1, stream, &[0; 5]));
        }
    }
    bytes
}

async fn stub(sidecar: &Sidecar) -> DiskwardClient<Channel> {
    let address = format!("unix://{}", sidecar.socket().display());
    DiskwardClient::connect(address).await.unwrap()
}

/// Operations with long ids, of which a page of 5,000 is about a megabyte.
async fn fill_history(client: &Client) {
    let leader = Leader {
        framework: "f".into(),
        epoch: 1,
    };
    let ids: Vec<_> = (0..5000).map(|nth| format!("{nth:0>128}")).collect();
    client.reconcile_operations(&leader, &ids).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn idle_connections_keep_out_neither_callers_nor_the_work() {
    let (mut plugin, mut sidecar) = prepared();
    let driver = VolumeDriver::configure(&mut sidecar, "");
    let metrics = format!("127.0.0.1:{}", free_port());
    sidecar
        .configure(format!("metrics_listen = {metrics:?}"))
        .start();
    allow_descriptors(&mut sidecar, 200);
    let _scrapers: Vec<_> = (0..200)
        .map(|_| TcpStream::connect(&metrics).unwrap())
        .collect();
    let mut idle = Vec::new();
    for socket in [&sidecar.socket(), &driver.socket] {
        let mut first = UnixStream::connect(socket).unwrap();
        idle.extend((0..200).map(|_| UnixStream::connect(socket).unwrap()));
        first.set_read_timeout(Some(PATIENCE)).unwrap();
        first.read_to_end(&mut Vec::new()).unwrap();
    }
    assert_contains(sidecar.log(), &["closing a connection", "ulimit -n"]);
    sidecar.run("status").ok();
    let (mut scraper, mut scraped) = (TcpStream::connect(&metrics).unwrap(), String::new());
    write!(scraper, "GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    scraper.read_to_string(&mut scraped).unwrap();
    assert_contains(scraped, &["200 OK", "# EOF"]);

    // Reaching the plugin again takes a new descriptor.
    plugin.restart();
    driver.create("data", Value::Null).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn subscribers_cannot_take_the_last_connections_and_are_not_closed_for_them() {
    let (_plugin, mut sidecar) = started();
    allow_descriptors(&mut sidecar, 200);
    let address = format!("unix://{}", sidecar.socket().display());
    let mut streams = Vec::new();
    let refusal = loop {
        assert!(streams.len() < 200);
        let mut stub = DiskwardClient::connect(address.clone()).await.unwrap();
        let leader = Some(Leader {
            framework: format!("f{}", streams.len()),
            epoch: 1,
        });
        match stub.subscribe(SubscribeRequest { leader }).await {
            Ok(stream) => streams.push(stream.into_inner()),
            Err(refusal) => break refusal,
        }
    };
    assert_contains(refusal.message(), &["nearly every connection"]);
    let _idle = [(); 20].map(|()| UnixStream::connect(sidecar.socket()).unwrap());
    sidecar.run("status").ok();

    let mut oldest = streams.swap_remove(0);
    drop(streams);
    sidecar.create("data --framework f0 --epoch 1");
    let is_update = |event| matches!(event, Some(diskward::proto::event::Event::Update(_)));
    while !is_update(oldest.message().await.unwrap().unwrap().event) {}
}

#[test]
fn stalled_bodies_on_the_docker_socket_are_closed_and_a_slow_mount_is_not() {
    let (plugin, mut sidecar) = prepared();
    let driver = VolumeDriver::configure(&mut sidecar, "");
    sidecar.start();
    driver.create("data", Value::Null).unwrap();
    plugin.inject(Fault::on(Rpc::NodePublishVolume).before(Step::hold("slow")));
    let mount = driver.send("VolumeDriver.Mount", json!({ "Name": "data", "ID": "a" }));
    plugin.wait_held("slow");

    let head = format!(
        "POST /VolumeDriver.Get HTTP/1.1\r\nContent-Length: {}\r\n\r\n",
        2 * MIB
    );
    let request = head + &" ".repeat(2 * MIB - 1);
    let stall = |_| {
        let mut stream = UnixStream::connect(&driver.socket).unwrap();
        send(&mut stream, request.as_bytes());
        stream
    };
    let _stalled: Vec<_> = (0..300).map(stall).collect();
    wait_logged(&sidecar, "holds_too_much");
    assert_eq!(driver.names(), ["data"]);
    assert!(peak_bytes(&mut sidecar) < 400 * MIB);
    plugin.release("slow");
    VolumeDriver::receive(mount).unwrap();
}

#[test]
fn stalled_calls_on_the_api_socket_are_closed() {
    let (_plugin, mut sidecar) = started();
    let bytes = calls("Submit", 5000, false);
    let _stalled = [(); 20].map(|()| {
        let mut stream = UnixStream::connect(sidecar.socket()).unwrap();
        send(&mut stream, &bytes);
        stream
    });
    wait_logged(&sidecar, "closed a connection to the API socket");
    sidecar.create("data");
    assert!(peak_bytes(&mut sidecar) < 550 * MIB);
}

/// Asks for many large pages, on a connection that reads none.
async fn leave_pages_unread(sidecar: &Sidecar) -> JoinSet<Result<(), tonic::Status>> {
    let address = format!("unix://{}", sidecar.socket().display());
    let deaf = Endpoint::from_shared(address).unwrap();
    let deaf = deaf.initial_stream_window_size(0).connect().await.unwrap();
    let mut lists = JoinSet::new();
    for _ in 0..200 {
        let mut stub = DiskwardClient::new(deaf.clone());
        let page = Some(PageRequest {
            page_size: 5000,
            page_token: String::new(),
        });
        let request = ListOperationsRequest {
            page,
            ..Default::default()
        };
        lists.spawn(async move { stub.list_operations(request).await.map(drop) });
    }
    lists
}

/// Makes calls whose answers are small, even one that is picked from many.
async fn ask_for_little(sidecar: &Sidecar, client: &Client) {
    assert!(client.status().await.unwrap().healthy);
    let leader = Leader {
        framework: "f".into(),
        epoch: 1,
    };
    let ids = ["lost".to_owned()];
    client.reconcile_operations(&leader, &ids).await.unwrap();
    let mut stub = stub(sidecar).await;
    let leftovers = stub.list_leftovers(PageRequest::default()).await.unwrap();
    assert!(leftovers.into_inner().leftovers.is_empty());
    let search = ListOperationsRequest {
        disk: "data".into(),
        page: Some(PageRequest {
            page_size: 100,
            page_token: String::new(),
        }),
        ..Default::default()
    };
    let found = stub.list_operations(search).await.unwrap().into_inner();
    assert!(found.operations.is_empty() && !found.next_page_token.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn unread_pages_are_dropped_and_hold_up_no_reader_for_good() {
    let (_plugin, mut sidecar, client) = limited("");
    fill_history(&client).await;
    // A slow machine can lose one race against the pages' deadline. Answers that queued
    // behind the pages would lose them all.
    for round in 1.. {
        let mut lists = leave_pages_unread(&sidecar).await;
        ask_for_little(&sidecar, &client).await;
        let disk = format!("disk-{round}");
        client.submit(waiting(&disk)).await.unwrap();
        let came_first = lists.try_join_next().is_none();
        let ended = tokio::time::timeout(PATIENCE, lists.join_all()).await;
        assert!(ended.unwrap().iter().all(Result::is_err));
        if came_first {
            break;
        }
        assert!(round < 5, "small answers waited for the large ones");
    }
    wait_logged(&sidecar, "answer_unread");
    assert_eq!(sidecar.run("disk list").ok().column("name")[0], "disk-1");
    assert!(peak_bytes(&mut sidecar) < 400 * MIB);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_of_calls_on_one_connection_is_answered_whole() {
    let (_plugin, sidecar) = started();
    let stub = stub(&sidecar).await;
    let mut calls = JoinSet::new();
    for _ in 0..1500 {
        let mut stub = stub.clone();
        calls.spawn(async move { stub.list_disks(ListRequest::default()).await });
    }
    for answer in calls.join_all().await {
        answer.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crowd_that_asks_for_the_status_shares_its_probes_and_is_charged() {
    let (plugin, mut sidecar) = started();
    let stub = stub(&sidecar).await;
    let before = plugin.calls(Rpc::Probe).len();
    plugin.inject(Fault::on(Rpc::Probe).before(Step::hold("slow")));
    let mut asked = JoinSet::new();
    for _ in 0..200 {
        let mut stub = stub.clone();
        asked.spawn(async move { stub.get_status(GetStatusRequest {}).await });
    }
    plugin.wait_held("slow");
    let bytes = calls("GetStatus", 1000, true);
    let _crowd = [(); 30].map(|()| {
        let mut stream = UnixStream::connect(sidecar.socket()).unwrap();
        send(&mut stream, &bytes);
        stream
    });
    wait_logged(&sidecar, "holds_too_much");
    assert!(plugin.calls(Rpc::Probe).len() - before < 100);
    plugin.heal();
    plugin.release("slow");
    assert!(asked.join_all().await.iter().all(Result::is_ok));
    sidecar.run("status").ok();
    assert!(peak_bytes(&mut sidecar) < 550 * MIB);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reload_raises_the_limit_on_calls_when_it_is_used_up() {
    let (plugin, sidecar, client) = limited("calls = 1");
    hold_creates(&plugin);
    let mut stub = stub(&sidecar).await;
    let mut waiter = stub.clone();
    let _waiting = tokio::spawn(async move { waiter.submit(waiting("data")).await });
    plugin.wait_held("busy");
    stub.list_pools(ListPoolsRequest {}).await.unwrap_err();
    let file = sidecar.config_file();
    let raised = fs::read_to_string(&file)
        .unwrap()
        .replace("calls = 1", "calls = 9");
    fs::write(file, raised).unwrap();
    client.reload().await.unwrap();
    stub.list_pools(ListPoolsRequest {}).await.unwrap();
}

#[test]
fn options_are_parsed_only_for_a_create_and_only_a_few() {
    let (_plugin, mut sidecar) = prepared();
    let driver = VolumeDriver::configure(&mut sidecar, "");
    sidecar.start();
    driver.create("data", Value::Null).unwrap();
    // Whatever parsed them all would stumble over the last.
    let many: Vec<_> = (0..1000).map(|nth| format!(r#""{nth}":"x""#)).collect();
    let body = format!(
        r#"{{"Name":"data","ID":"a","Opts":{{{},"last":1}}}}"#,
        many.join(",")
    );
    let call = |path| VolumeDriver::receive(driver.send(path, &body));
    assert_contains(
        call("VolumeDriver.Create").unwrap_err(),
        &["more than 32 options"],
    );
    call("VolumeDriver.Mount").unwrap();
}

#[test]
fn calls_that_wait_for_a_plugin_leave_room_on_the_docker_socket() {
    let (plugin, mut sidecar) = prepared();
    let driver = VolumeDriver::configure(&mut sidecar, "");
    sidecar.start();
    driver.create("data", Value::Null).unwrap();
    driver.mount("data", "a").unwrap();
    allow_descriptors(&mut sidecar, 300);
    hold_creates(&plugin);
    let mut waiting = Vec::new();
    while !sidecar.log().contains("nearly every connection") {
        let name = format!("disk{}", waiting.len());
        waiting.push(driver.send("VolumeDriver.Create", json!({ "Name": name })));
        eventually("an answer or a disk", || {
            // Asked over the API, since a List would itself take a connection.
            sidecar.run("disk list").ok().column("name").contains(&name)
                || sidecar.log().contains("nearly every connection")
        });
    }
    let refusals = [
        VolumeDriver::receive(waiting.pop().unwrap()).unwrap_err(),
        driver.mount("data", "b").unwrap_err(),
        driver.remove("data").unwrap_err(),
    ];
    for refusal in refusals {
        assert_contains(refusal, &["nearly every connection"]);
    }
    driver.get("data").unwrap();
    driver.unmount("data", "a");
    plugin.heal();
    plugin.release("busy");
    for create in waiting {
        VolumeDriver::receive(create).unwrap();
    }
    sidecar.assert_settled(&plugin);
    assert!(plugin.state().publications.is_empty());
}

#[test]
fn a_list_that_is_shared_shows_what_its_caller_has_just_made() {
    let (_plugin, mut sidecar) = prepared();
    let driver = &VolumeDriver::configure(&mut sidecar, "");
    sidecar.start();
    std::thread::scope(|scope| {
        for nth in 0..30 {
            scope.spawn(move || {
                let name = format!("disk{nth}");
                driver.create(&name, Value::Null).unwrap();
                assert!(driver.names().contains(&name));
            });
        }
    });
}
