//! What a framework that does not keep up can cost, and for how long.

use diskward::proto::{Named, OperationState};
use fake_plugin::{Fault, Rpc, Step};

use super::*;

#[test]
fn a_subscriber_that_never_reads_delays_nobody_and_loses_nothing() {
    /// Far more bytes of updates than the stream's window.
    const COUNT: usize = 1500;
    let (_plugin, sidecar) = started();
    let narrow =
        tonic::transport::Endpoint::from_shared(format!("unix://{}", sidecar.socket().display()))
            .unwrap()
            .initial_stream_window_size(1024);
    let mut stub = DiskwardClient::new(block_on(narrow.connect()).unwrap());
    let request = SubscribeRequest {
        leader: Some(leader(1)),
    };
    let stalled = Feed(block_on(stub.subscribe(request)).unwrap().into_inner());

    let ids: Vec<_> = (0..COUNT).map(|nth| format!("{nth:0>128}")).collect();
    block_on(client(&sidecar).reconcile_operations(&leader(1), &ids)).unwrap();
    sidecar.create(format!("data --id data {}", web(1)));

    let mut feed = Feed::open(&sidecar, 2);
    let mut expected = (ids.iter().map(|id| format!("{id} Dropped")))
        .chain(["data Pending".into(), "data Finished".into()]);
    let mut heard = std::collections::HashSet::new();
    while heard.len() < COUNT + 2 {
        let update = feed.update();
        if heard.insert(update.id) {
            assert_eq!(Some(update.what), expected.next());
        }
    }

    // The sidecar did not queue them all for the stream that was not read.
    let (mut stalled, mut queued) = (stalled, 0);
    let end = loop {
        match stalled.event() {
            Ok(_) => queued += 1,
            Err(end) => break end,
        }
    };
    assert_eq!(word(&end), "stale_epoch");
    assert!(queued < COUNT, "{queued}");
}

#[test]
fn past_the_backlog_limit_only_that_frameworks_new_submissions_are_refused() {
    let (plugin, mut sidecar) = prepared();
    sidecar
        .configure("limits.unacknowledged_updates = 2")
        .start();
    let volume = sidecar.create(format!("a --id a {}", web(1)));
    let more = format!("disk create b --size 1GiB {}", web(1));
    assert_contains(sidecar.run(&more).refused("backlog"), &["limit is 2"]);
    assert_eq!(plugin.volumes(), [volume.as_str()]);

    assert_eq!(sidecar.create(format!("a --id a {}", web(1))), volume);
    sidecar.create("c --framework zoo --epoch 1");
    sidecar.create("d");
    let [first, _] = Feed::open(&sidecar, 1).expect(["a Pending", "a Finished"]);
    ack(&sidecar, 1, &first.id).ok();
    sidecar.run(&more).ok();
}

#[test]
fn retention_prunes_only_what_is_settled_and_acknowledged() {
    let (plugin, mut sidecar) = prepared();
    sidecar.configure("retention = '300ms'").start();
    let is_known = |id: &str| {
        let shown = sidecar.run(format!("op show {id} --framework web"));
        shown.json()["error"]["code"] != "not_found"
    };
    // An operator's operation needs no acknowledgement, so it shows that the time has passed.
    let outlast_retention = |name: &str| {
        let pause = SubmitRequest {
            id: name.into(),
            request: Some(Request::ResumePlugin(Named {
                name: "fake".into(),
            })),
            ..Default::default()
        };
        block_on(client(&sidecar).submit(pause)).unwrap();
        eventually("pruning", || {
            sidecar.run(format!("op show {name}")).json()["error"]["code"] == "not_found"
        });
    };
    sidecar.create(format!("kept --id kept {}", web(1)));
    sidecar.create(format!("gone --id made {}", web(1)));
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::hold("asked")));
    for id in ["destroyed", "joined"] {
        sidecar.begin(format!("disk destroy gone --id {id} {}", web(1)));
    }
    reconcile(&sidecar, 1, &["late"]).unwrap();
    let history = ["made", "destroyed", "joined", "late"];

    outlast_retention("while-pending");
    assert!(history.into_iter().all(is_known));
    plugin.heal();
    sidecar.run("op wait joined --framework web").ok();
    outlast_retention("while-unacknowledged");
    assert!(history.into_iter().all(is_known));

    let _watch = sidecar.spawn(format!("watch --ack {}", web(1)));
    eventually("pruning", || !history.into_iter().any(is_known));
    outlast_retention("afterwards");
    let kept = reconcile(&sidecar, 1, &["kept"]).unwrap();
    assert_eq!(kept[0].state(), OperationState::Finished);
    // This is the bound on idempotence: a pruned id is a new one.
    sidecar.create(format!("late --id late {}", web(1)));
    assert_eq!(plugin.volumes().len(), 2);
}

#[test]
fn retiring_a_framework_ends_it_for_good_and_keeps_its_disks() {
    let (plugin, mut sidecar) = started();
    sidecar.create(format!("a {}", web(1)));
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("asked")));
    sidecar.begin(format!("disk create b --size 1GiB --id b {}", web(1)));
    let feed = Feed::open(&sidecar, 1);
    sidecar
        .run("framework retire nobody --yes")
        .refused("not_found");
    sidecar.run("framework retire web --yes").ok();
    assert_eq!(word(&feed.end()), "retired");

    sidecar.restart();
    plugin.heal();
    sidecar.run("op wait b --framework web").ok();
    assert_eq!(unacknowledged(&sidecar), 0);
    for line in ["disk create c --size 1GiB", "disk destroy a", "watch"] {
        sidecar.run(format!("{line} {}", web(9))).refused("retired");
    }
    assert_eq!(plugin.volumes().len(), 2);
    sidecar.run("disk destroy a").ok();
    sidecar.assert_settled(&plugin);
}
