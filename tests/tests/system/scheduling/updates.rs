//! Status updates, epochs and operation reconciliation.

use diskward::proto::OperationState;
use fake_plugin::{Code, Fault, Rpc, Step};

use super::*;

#[test]
fn updates_come_in_order_without_acknowledgement_and_again_until_they_have_it() {
    let (plugin, sidecar) = started();
    let mut feed = Feed::open(&sidecar, 1);
    sidecar.create("nobodys");
    sidecar.create(format!("a --id a {}", web(1)));
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Fail(Code::InvalidArgument)));
    let failing = format!("disk create b --size 1GiB --id b {}", web(1));
    sidecar.run(failing).exits(1);
    let all = ["a Pending", "a Finished", "b Pending", "b Failed"];
    let heard = feed.expect(all);
    eventually("a repeat on the same stream", || feed.update() == heard[3]);
    assert_eq!(Feed::open(&sidecar, 1).expect(all), heard);

    // Out of order, and twice.
    for update in [&heard[2], &heard[0], &heard[0]] {
        ack(&sidecar, 1, &update.id).ok();
    }
    assert_eq!(unacknowledged(&sidecar), 2);
    Feed::open(&sidecar, 1).expect(["a Finished", "b Failed"]);
}

#[test]
fn acknowledging_an_unknown_update_or_anothers_is_an_error() {
    let (_plugin, sidecar) = started();
    sidecar.create(format!("a --id a {}", web(1)));
    let update = Feed::open(&sidecar, 1).update();
    for unknown in ["nonsense", "00000000-0000-0000-0000-000000000000"] {
        assert_contains(ack(&sidecar, 1, unknown).refused("not_found"), &[unknown]);
    }
    let other = format!("ack {} --framework zoo --epoch 1", update.id);
    sidecar.run(other).refused("not_found");
    assert_eq!(unacknowledged(&sidecar), 2);
}

#[test]
fn an_idle_stream_carries_heartbeats() {
    let (_plugin, sidecar) = started();
    let event = Feed::open(&sidecar, 1).event().unwrap();
    assert!(matches!(event, event::Event::Heartbeat(_)), "{event:?}");
}

#[test]
fn a_higher_epoch_ends_older_streams_and_refuses_every_write_of_theirs() {
    let (plugin, mut sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::hold("asked")));
    sidecar.begin(format!("disk create a --size 1GiB --id a {}", web(1)));
    let mut old = Feed::open(&sidecar, 1);
    let update = old.update();
    let watch = sidecar.spawn(format!("watch {}", web(1)));
    eventually("watch to hear", || watch.stdout().contains(&update.id));

    Feed::open(&sidecar, 7);
    let end = old.end();
    assert_eq!(word(&end), "stale_epoch");
    assert_eq!(end.metadata().get("diskward-epoch").unwrap(), "7");
    let watch = watch.wait();
    assert_eq!(watch.code(), Some(1), "{watch}");
    assert_contains(watch.stderr, &["its epoch is 7"]);

    sidecar.restart();
    let ack = format!("ack {}", update.id);
    for line in [
        "disk create b --size 1GiB",
        "disk destroy a",
        "op cancel a",
        &ack,
        "watch",
    ] {
        let refusal = sidecar.run(format!("{line} {}", web(6)));
        assert_contains(refusal.refused("stale_epoch"), &["its epoch is 7"]);
    }
    for ids in [&["b"][..], &[]] {
        assert_eq!(
            reconcile(&sidecar, 6, ids).unwrap_err().code(),
            "stale_epoch"
        );
    }
    plugin.heal();
    sidecar.run("op wait a --framework web").ok();
    assert_eq!(sidecar.run("op list").ok().column("id"), ["a"]);
    assert_eq!(plugin.volumes().len(), 1);
}

#[test]
fn an_id_that_was_reported_dropped_never_makes_a_disk() {
    let (plugin, mut sidecar) = started();
    sidecar.create(format!("a --id a {}", web(1)));
    let states = |operations: Vec<Operation>| -> Vec<_> {
        let state = |it: &Operation| format!("{} {:?}", it.id, it.state());
        operations.iter().map(state).collect()
    };
    let answer = reconcile(&sidecar, 1, &["late", "a", "late"]).unwrap();
    assert_eq!(
        states(answer),
        ["late Dropped", "a Finished", "late Dropped"]
    );
    sidecar.restart();

    let late = "disk create late --size 1GiB --id late";
    sidecar.run(format!("{late} {}", web(1))).refused("dropped");
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 1);
    // The id is written off for that framework alone.
    sidecar
        .run(format!("{late} --framework zoo --epoch 1"))
        .ok();
    let all = reconcile(&sidecar, 1, &[]).unwrap();
    assert_eq!(states(all), ["a Finished", "late Dropped"]);
}

#[test]
fn an_id_that_joined_an_earlier_operation_stands_for_it() {
    let (plugin, mut sidecar) = started();
    let run = |sidecar: &Sidecar, line: &str| {
        (sidecar.run(format!("{line} {} --no-wait", web(1))).ok()).text("id")
    };
    let create = "disk create data --size 1GiB --id";
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::hold("asked")));
    assert_eq!(run(&sidecar, &format!("{create} c1")), "c1");
    assert_eq!(run(&sidecar, &format!("{create} c2")), "c1");
    assert_eq!(sidecar.run("op wait c2 --framework web").ok()["id"], "c1");
    assert_eq!(run(&sidecar, "disk destroy data --id d1"), "d1");
    assert_eq!(run(&sidecar, "disk destroy data --id d2"), "d1");
    sidecar.restart();

    let answer = reconcile(&sidecar, 1, &["c1", "c2", "d2"]).unwrap();
    let answer: Vec<_> = (answer.iter())
        .map(|it| (it.id.as_str(), it.alias.as_deref(), it.state()))
        .collect();
    let expected = [
        ("c1", None, OperationState::Finished),
        ("c1", Some("c2"), OperationState::Finished),
        ("d1", Some("d2"), OperationState::Pending),
    ];
    assert_eq!(answer, expected);
    plugin.heal();
    sidecar.run("op wait d2 --framework web").ok();

    // Late copies neither bring the disk back nor destroy its successor.
    assert_eq!(run(&sidecar, &format!("{create} c2")), "c1");
    sidecar.run("disk show data").refused("not_found");
    let successor = sidecar.create(format!("data {}", web(1)));
    assert_eq!(run(&sidecar, "disk destroy data --id d2"), "d1");
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [successor]);
}

#[test]
fn watch_outlives_restarts_and_says_why_it_waits() {
    let (_plugin, mut sidecar) = started();
    let watch = sidecar.spawn(format!("watch --ack {}", web(1)));
    let hear = |sidecar: &Sidecar, name: &str| {
        sidecar.create(format!("{name} --id {name} {}", web(1)));
        eventually("the acknowledgements", || unacknowledged(sidecar) == 0);
        let stdout = watch.stdout();
        let mut updates = stdout.lines().map(|line| line.parse::<Value>().unwrap());
        assert!(updates.any(|it| it["operation"] == name && it["state"] == "finished"));
    };
    hear(&sidecar, "a");
    sidecar.kill();
    eventually("a reason", || watch.stderr().contains("cannot reach"));
    sidecar.start();
    hear(&sidecar, "b");
    sidecar.stop();
    sidecar.start();
    hear(&sidecar, "c");
}
