//! Many submissions over one stream.

use diskward::proto::{OperationState, TaggedRequest, tagged_answer::Answer};
use fake_plugin::{Fault, Rpc, Step};
use tokio::task::JoinSet;

use super::*;

fn waiting(name: &str) -> SubmitRequest {
    SubmitRequest {
        wait_ms: 60_000,
        ..create(name, leader(2))
    }
}

#[test]
fn each_request_has_its_own_answer_and_a_slow_one_holds_up_no_other() {
    let (plugin, sidecar) = started();
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    let client = client(&sidecar).pipelined();
    let slow = client.clone();
    let slow = block_on(async {
        Some(tokio::spawn(
            async move { slow.submit(waiting("slow")).await },
        ))
    });
    plugin.wait_held("made");

    let taken = SubmitRequest {
        id: "slow".into(),
        ..waiting("other")
    };
    let huge = SubmitRequest {
        id: "x".repeat(1 << 20),
        ..waiting("huge")
    };
    let (quick, taken, stale, huge) = block_on(async {
        let stale = client.submit(create("stale", leader(1)));
        tokio::join!(
            client.submit(waiting("quick")),
            client.submit(taken),
            stale,
            client.submit(huge)
        )
    });
    assert_eq!(quick.unwrap().state(), OperationState::Finished);
    assert_eq!(taken.unwrap_err().code(), "id_taken");
    assert!(
        matches!(
            stale,
            Err(Error::Refused {
                current_epoch: Some(2),
                ..
            })
        ),
        "{stale:?}"
    );
    assert_eq!(huge.unwrap_err().code(), "invalid_argument");

    plugin.release("made");
    let slow = block_on(slow.unwrap()).unwrap().unwrap();
    assert_eq!(
        (slow.state(), plugin.volumes().len()),
        (OperationState::Finished, 2)
    );
}

#[test]
fn what_a_broken_stream_left_unanswered_is_sent_again_and_done_once() {
    for end in [Sidecar::kill, Sidecar::stop] {
        let (plugin, mut sidecar) = started();
        plugin.inject(
            Fault::on(Rpc::CreateVolume)
                .times(1)
                .after(Step::hold("made")),
        );
        let client = client(&sidecar).pipelined().patience(PATIENCE);
        let submit = |n| {
            let client = client.clone();
            let request = SubmitRequest {
                id: String::new(),
                ..waiting(&format!("d{n}"))
            };
            async move {
                client
                    .follow((&client.submit(request).await?).into())
                    .end()
                    .await
            }
        };
        let all = block_on(async { JoinSet::from_iter((0..100).map(submit)) });
        plugin.wait_held("made");
        end(&mut sidecar);
        plugin.release("made");
        sidecar.start();
        for ended in block_on(all.join_all()) {
            assert_eq!(ended.unwrap().state(), OperationState::Finished);
        }
        assert_eq!(plugin.volumes().len(), 100);
    }
}

#[test]
fn a_stream_that_its_caller_has_closed_answers_all_that_it_was_sent() {
    let (plugin, sidecar) = started();
    let requests = [(7, Some(waiting("a"))), (8, None), (9, Some(waiting("b")))];
    let requests =
        tokio_stream::iter(requests.map(|(tag, request)| TaggedRequest { tag, request }));
    let mut answers = block_on(stub(&sidecar).submit_stream(requests))
        .unwrap()
        .into_inner();
    let mut seen = Vec::new();
    while let Some(tagged) = block_on(answers.message()).unwrap() {
        seen.push(match tagged.answer {
            Some(Answer::Operation(it)) => format!("{} {}", tagged.tag, it.id),
            Some(Answer::Refusal(it)) => format!("{} {}", tagged.tag, it.code),
            other => panic!("{other:?}"),
        });
    }
    seen.sort();
    assert_eq!(seen, ["7 a", "8 invalid_argument", "9 b"]);
    assert_eq!(plugin.volumes().len(), 2);
}

#[test]
fn an_idle_stream_is_ended_and_the_client_opens_another() {
    let (plugin, sidecar) = started();
    let client = client(&sidecar).pipelined();
    block_on(client.submit(waiting("a"))).unwrap();
    // Opened later, so it ends later.
    let idle = block_on(stub(&sidecar).submit_stream(tokio_stream::pending()));
    let mut idle = idle.unwrap().into_inner();
    let end = block_on(async { tokio::time::timeout(PATIENCE, idle.message()).await });
    assert_contains(end.unwrap().unwrap_err().message(), &["idle"]);
    block_on(client.submit(waiting("b"))).unwrap();
    assert_eq!(plugin.volumes().len(), 2);
}
