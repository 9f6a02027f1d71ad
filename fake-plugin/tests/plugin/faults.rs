use std::{
    error::Error,
    os::unix::process::ExitStatusExt,
    time::{Duration, Instant},
};

use csi_proto::{identity_client::IdentityClient, *};
use fake_plugin::{Code, Fault, HANG, Quirk, Rpc, Step};

use crate::harness::{Plugin, code, volume};

fn create() -> Fault {
    Fault::on(Rpc::CreateVolume)
}

#[tokio::test(flavor = "multi_thread")]
async fn work_outlives_its_caller_and_a_duplicate_is_aborted() {
    let plugin = Plugin::start(&[]);
    plugin.inject(create().times(1).before(Step::hold("gate")));
    plugin.inject(
        create()
            .times(1)
            .before(Step::Fail(Code::ResourceExhausted)),
    );
    let first = plugin.begin(volume("a"));
    plugin.control.wait_held("gate", 1).unwrap();
    first.abort();
    plugin.control.wait_for_call(|call| call.abandoned).unwrap();
    assert_eq!(code(plugin.create("a").await), Code::Aborted);
    assert_eq!(plugin.count(), 0);

    plugin.control.release("gate").unwrap();
    let done = plugin
        .control
        .wait_for_call(|call| call.code() == Some(Code::Ok))
        .unwrap();
    // The aborted call did not use up the second fault.
    assert_eq!(code(plugin.create("a").await), Code::ResourceExhausted);
    assert_eq!(plugin.create("a").await.ok(), done.id);
    assert_eq!(plugin.control.calls().unwrap().peak_overlap["a"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_create_held_before_the_lock_lands_after_its_delete() {
    let plugin = Plugin::start(&[]);
    plugin.inject(create().times(1).on_arrival(Step::hold("gate")));
    let stalled = plugin.begin(volume("a"));
    plugin.control.wait_held("gate", 1).unwrap();
    let id = plugin.create("a").await.unwrap();
    assert_eq!(plugin.delete(&id).await, Code::Ok);
    plugin.control.release_one("gate").unwrap();
    assert_ne!(stalled.await.unwrap().unwrap().volume_id, id);
    assert_eq!(plugin.count(), 1);
    assert_eq!(plugin.control.calls().unwrap().peak_overlap["a"], 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_lock_overlapping_creates_make_two_volumes() {
    let plugin = Plugin::start(&["--quirk", "no-lock"]);
    plugin.inject(create().before(Step::hold("gate")));
    let (one, two) = (plugin.begin(volume("a")), plugin.begin(volume("a")));
    plugin.control.wait_held("gate", 2).unwrap();
    plugin.control.release("gate").unwrap();
    assert_ne!(one.await.unwrap().unwrap(), two.await.unwrap().unwrap());
    plugin.create("a").await.unwrap();
    assert_eq!(plugin.count(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_lock_aborts_calls_for_other_volumes() {
    let plugin = Plugin::start(&["--quirk", "lock-node"]);
    plugin.inject(create().name("a").before(Step::Hang));
    let _first = plugin.begin(volume("a"));
    plugin.control.wait_held(HANG, 1).unwrap();
    assert_eq!(code(plugin.create("b").await), Code::Aborted);
}

#[tokio::test(flavor = "multi_thread")]
async fn many_hung_or_abandoned_calls_do_not_harm_their_connection() {
    let plugin = Plugin::start(&["--in-memory"]);
    plugin.inject(create().times(1000).before(Step::Hang));
    let mut client = plugin.controller();
    let mut calls = tokio::task::JoinSet::new();
    for number in 0..1000 {
        let mut client = client.clone();
        calls.spawn(async move { client.create_volume(volume(&number.to_string())).await });
    }
    plugin.control.wait_held(HANG, 1000).unwrap();
    assert_eq!(code(client.create_volume(volume("a")).await), Code::Ok);
    calls.shutdown().await;
    assert_eq!(code(client.create_volume(volume("b")).await), Code::Ok);
    plugin.control.release(HANG).unwrap();
    plugin
        .control
        .wait_for_state(|state| state.volumes.len() == 1002)
        .unwrap();
}

#[tokio::test]
async fn a_script_matches_attempts_for_each_volume() {
    let plugin = Plugin::scripted(
        r#"
        [[fault]]
        rpc = "CreateVolume"
        attempt = 1
        after = [{ delay = "20ms" }, { fail = "INTERNAL" }]
        message = "lost it"

        [[fault]]
        rpc = ["DeleteVolume"]
        parameters = { tag = "sticky" }
        from_attempt = 2
        before = [{ fail = "DATA_LOSS" }]
        "#,
    );
    for (tag, second) in [("sticky", Code::DataLoss), ("plain", Code::Ok)] {
        let parameters = [("tag".into(), tag.into())].into();
        let request = CreateVolumeRequest {
            parameters,
            ..volume(tag)
        };
        let start = Instant::now();
        let failure = plugin.send(request.clone()).await.unwrap_err();
        assert!(start.elapsed() >= Duration::from_millis(20));
        assert_eq!(
            (failure.code(), failure.message()),
            (Code::Internal, "lost it")
        );
        assert_eq!(plugin.count(), 1);
        let id = plugin.send(request).await.unwrap().volume_id;
        assert_eq!(plugin.delete(&id).await, Code::Ok);
        assert_eq!(plugin.delete(&id).await, second);
    }
}

#[tokio::test]
async fn a_seed_picks_the_same_calls_even_across_a_restart() {
    let run = async |seed, restart_at| {
        let mut plugin = Plugin::start(&[]);
        plugin.inject(
            create()
                .skip(2)
                .probability(0.5, seed)
                .before(Step::Fail(Code::Unknown)),
        );
        let mut hits = Vec::new();
        for call in 0..40 {
            if Some(call) == restart_at {
                plugin.restart();
            }
            hits.extend(plugin.create("a").await.err().map(|_| call));
        }
        hits
    };
    let hits = run(1, None).await;
    assert!((10..30).contains(&hits.len()) && hits[0] >= 2, "{hits:?}");
    assert_eq!(run(1, Some(20)).await, hits);
    assert_ne!(run(2, None).await, hits);
}

#[tokio::test]
async fn a_crash_after_the_effect_keeps_the_volume_and_happens_once() {
    let mut plugin = Plugin::scripted("[[fault]]\nrpc='CreateVolume'\ntimes=1\nafter=['crash']");
    plugin.create("a").await.unwrap_err();
    assert_eq!(plugin.child.wait().unwrap().signal(), Some(9));
    let made = plugin.control.state().unwrap().volumes.remove(0).id;
    plugin.restart();
    assert_eq!(plugin.create("a").await.unwrap(), made);
    let log = plugin.control.calls().unwrap();
    let calls: Vec<_> = log
        .calls
        .iter()
        .map(|it| (it.faulted, it.code(), it.overlap))
        .collect();
    assert_eq!(calls, [(true, None, 1), (false, Some(Code::Ok), 1)]);
    assert_eq!(log.starts, 2);
}

#[tokio::test]
async fn a_reply_can_be_lost_oversized_or_garbled_after_the_effect() {
    let plugin = Plugin::start(&[]);
    plugin.inject(create().name("lost").after(Step::Disconnect));
    plugin.inject(create().name("huge").quirk(Quirk::Pad(5 << 20)));
    plugin.inject(create().name("garbled").quirk(Quirk::Garble));
    assert!(plugin.create("lost").await.unwrap_err().source().is_some());
    assert_eq!(code(plugin.create("huge").await), Code::OutOfRange);
    assert_eq!(code(plugin.create("garbled").await), Code::Internal);
    assert_eq!(plugin.count(), 3);
    let mut roomy = plugin.controller().max_decoding_message_size(6 << 20);
    assert_eq!(code(roomy.create_volume(volume("huge")).await), Code::Ok);
}

#[tokio::test]
async fn a_delete_can_answer_ok_and_leave_the_volume() {
    let plugin = Plugin::start(&[]);
    let id = plugin.create("a").await.unwrap();
    plugin.inject(Fault::on(Rpc::DeleteVolume).id(&id).quirk(Quirk::SkipWork));
    assert_eq!(plugin.delete(&id).await, Code::Ok);
    let kept = plugin.control.state().unwrap().volumes.remove(0);
    assert!(kept.data_path.unwrap().is_dir());
    plugin.control.clear_faults().unwrap();
    plugin.delete(&id).await;
    assert_eq!(plugin.count(), 0);
}

#[tokio::test]
async fn probe_can_be_unready_for_a_while() {
    let plugin = Plugin::start(&[]);
    plugin.inject(Fault::on(Rpc::Probe).times(1).quirk(Quirk::NotReady));
    plugin.inject(Fault::on(Rpc::Probe).times(1).quirk(Quirk::ReadyUnset));
    let mut client = IdentityClient::new(plugin.channel("csi.sock"));
    for ready in [Some(false), None, Some(true)] {
        assert_eq!(
            client.probe(ProbeRequest {}).await.unwrap().get_ref().ready,
            ready
        );
    }
}
