//! Two failures of Apache Mesos, replayed with a `kill -9` between each pair of steps.

use diskward::proto::OperationState;
use fake_plugin::{Fault, Rpc, Step};

use super::*;

/// A query said "lost" while the result was on its way, and the acknowledgement of a deposed
/// leader stopped the retries, so that the new leader never heard the result.
#[test]
fn mesos_1389_the_new_leader_gets_the_result_whatever_the_old_one_does() {
    let (plugin, mut sidecar) = started();
    let state = |sidecar: &Sidecar, epoch| reconcile(sidecar, epoch, &["data"]).unwrap()[0].state();
    let both = ["data Pending", "data Finished"];

    // The first leader subscribes, and orders a disk. The plugin's answer is delayed.
    Feed::open(&sidecar, 1);
    sidecar.restart();
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    block_on(client(&sidecar).submit(create("data", leader(1)))).unwrap();
    plugin.wait_held("made");
    sidecar.restart();

    // It asks before the result, and again while the result is undelivered.
    assert_eq!(state(&sidecar, 1), OperationState::Pending);
    sidecar.restart();
    plugin.heal();
    let volume = (sidecar.run("op wait data --framework web").ok()).text("volume_id");
    sidecar.restart();
    assert_eq!(state(&sidecar, 1), OperationState::Finished);
    sidecar.restart();

    // It hears the result, and is replaced before its acknowledgements arrive.
    let heard = Feed::open(&sidecar, 1).expect(both);
    sidecar.restart();
    Feed::open(&sidecar, 2);
    for update in &heard {
        sidecar.restart();
        let refusal = ack(&sidecar, 1, &update.id).refused("stale_epoch");
        assert_contains(refusal, &["its epoch is 2"]);
    }
    sidecar.restart();

    // The new leader is told the same, by asking and by listening.
    assert_eq!(state(&sidecar, 2), OperationState::Finished);
    sidecar.restart();
    assert_eq!(Feed::open(&sidecar, 2).expect(both), heard);
    for update in &heard {
        sidecar.restart();
        ack(&sidecar, 2, &update.id).ok();
    }
    sidecar.restart();

    assert_eq!(unacknowledged(&sidecar), 0);
    assert_eq!(state(&sidecar, 2), OperationState::Finished);
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [volume]);
}

/// A subscription was answered 503 with no log line, and the client library swallowed it.
#[test]
fn mesos_9690_an_early_subscriber_is_told_why_it_waits_and_then_served() {
    let (plugin, mut sidecar) = started();
    sidecar.create(format!("data --id data {}", web(1)));
    sidecar.kill();

    // A subscription arrives while the sidecar recovers. The answer is typed, and logged.
    let stuck = StuckLedger::new(&sidecar);
    sidecar.launch();
    wait_listening(&sidecar);
    let refusal = Feed::try_open(&sidecar, 2).err().unwrap();
    assert_eq!(word(&refusal), "starting");
    assert!(refusal.metadata().contains_key("diskward-retry-after-ms"));
    wait_logged(&sidecar, &["not now", "Subscribe", "starting"]);
    sidecar.kill();

    // A query is not answered either, least of all with "dropped".
    sidecar.launch();
    wait_listening(&sidecar);
    let impatient = client(&sidecar).patience(std::time::Duration::ZERO);
    let answer = block_on(impatient.reconcile_operations(&leader(2), &["data".into()]));
    assert_eq!(answer.unwrap_err().code(), "starting");
    sidecar.kill();

    // The client passes on each reason as it changes.
    let watch = sidecar.spawn(format!("watch --ack {}", web(2)));
    let told = |what: &str| eventually(what, || watch.stderr().contains(what));
    told("cannot reach the sidecar");
    sidecar.launch();
    told("not now (starting)");
    sidecar.kill();

    // It is served as soon as that is possible, without anybody's help.
    stuck.mend();
    sidecar.start();
    told("connected to the sidecar");
    eventually("the result", || unacknowledged(&sidecar) == 0);
    assert_contains(
        watch.stdout(),
        &[r#""state":"pending""#, r#""state":"finished""#],
    );
    sidecar.assert_settled(&plugin);
}

#[test]
fn what_was_committed_but_never_answered_stands() {
    let (plugin, mut sidecar) = started();
    sidecar.create(format!("data --id data {}", web(1)));
    let [pending, _] = Feed::open(&sidecar, 1).expect(["data Pending", "data Finished"]);
    let mut across = |point: &str, call: &dyn Fn(&Sidecar) -> bool| {
        sidecar.kill();
        sidecar.start_crashing_at(point);
        assert!(!call(&sidecar), "it was answered in spite of {point}");
        sidecar.wait_crashed();
        sidecar.start();
    };
    across("subscribed", &|sidecar| Feed::try_open(sidecar, 2).is_ok());
    across("acknowledged", &|sidecar| {
        assert_eq!(ack(sidecar, 1, &pending.id).code(), Some(1));
        block_on(client(sidecar).acknowledge(&leader(2), &pending.id)).is_ok()
    });
    across("reconciled", &|sidecar| {
        reconcile(sidecar, 2, &["late"]).is_ok()
    });

    let late = block_on(client(&sidecar).submit(create("late", leader(2))));
    assert_eq!(late.unwrap_err().code(), "dropped");
    Feed::open(&sidecar, 2).expect(["data Finished", "late Dropped"]);
    assert_eq!(plugin.volumes().len(), 1);
}
