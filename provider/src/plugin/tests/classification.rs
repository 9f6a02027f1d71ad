use csi::CreateVolumeRequest as Create;
use strum::VariantArray;

use super::*;
use crate::plugin::connection::{Connection, MAX_REPLY_BYTES};

async fn failure_when(answer: Answer) -> Failure {
    let host = Host::new();
    let stub = host.stub("good");
    stub.answer::<Create>(answer);
    failure_of_create(&*host.connect().await).await
}

#[tokio::test]
async fn what_the_plugin_answers_is_the_plugins() {
    for &code in Code::VARIANTS {
        let status = Status::new((code as i32).into(), "no");
        assert_eq!(
            failure_when(Answer::Status(status)).await,
            Failure::Plugin(code, Text::new("no"))
        );
    }
    let bad_details = Answer::Http(
        200,
        &[("grpc-status", "5"), ("grpc-status-details-bin", "!")],
    );
    for answer in [Answer::Trailer("5"), bad_details] {
        assert_eq!(
            failure_when(answer).await,
            Failure::Plugin(Code::NotFound, Text::new(""))
        );
    }
}

#[tokio::test]
async fn a_status_that_a_library_made_is_never_a_refusal() {
    let unsendable =
        Status::resource_exhausted("grpc: trying to send message larger than max (9 vs. 8)");
    for (answer, expected) in [
        (
            Answer::Bytes(vec![0; MAX_REPLY_BYTES + 1].into()),
            Code::OutOfRange,
        ),
        (Answer::Bytes(vec![0xff; 4].into()), Code::Internal),
        (Answer::Trailer("0"), Code::Internal),
        (Answer::Http(404, &[]), Code::Unimplemented),
        (Answer::Status(unsendable), Code::ResourceExhausted),
    ] {
        let failure = failure_when(answer).await;
        assert!(
            matches!(failure, Failure::Transport(code, _) if code == expected),
            "{failure}"
        );
    }
}

#[tokio::test]
async fn ok_without_an_id_is_unusable() {
    for volume in [None, Some(csi::Volume::default())] {
        let reply = csi::CreateVolumeResponse { volume }.encode_to_vec();
        assert!(matches!(
            failure_when(Answer::Bytes(reply.into())).await,
            Failure::Unusable(_)
        ));
    }
}

#[tokio::test]
async fn a_timeout_is_deadline_exceeded_whichever_timer_fires_first() {
    let mut host = Host::new();
    host.config.rpc_timeout = Duration::from_millis(5);
    let stub = host.stub("good");
    stub.answer::<Create>(Answer::Hang);
    let plugin = host.connect().await;
    for _ in 0..15 {
        let failure = failure_of_create(&plugin).await;
        assert!(
            matches!(failure, Failure::Transport(Code::DeadlineExceeded, _)),
            "{failure}"
        );
    }
}

#[tokio::test]
async fn a_call_is_in_doubt_if_the_plugin_dies_during_it_and_unsent_after() {
    let host = Host::new();
    let mut stub = host.stub("good");
    stub.answer::<Create>(Answer::Hang);
    let plugin = host.connect().await;
    let connection = Connection::open(&host.config.endpoint).await.unwrap();
    let kill = async move {
        let arrived = stub
            .requests
            .wait_for(|log| log.iter().any(|(path, _)| path == Create::PATH));
        arrived.await.map(drop).unwrap();
        drop(stub);
    };
    let (failure, ()) = tokio::join!(failure_of_create(&plugin), kill);
    assert!(matches!(failure, Failure::Transport(..)), "{failure}");

    until(&plugin, |health| health.facts.is_err()).await;
    assert!(matches!(
        failure_of_create(&plugin).await,
        Failure::NotSent(_)
    ));
    connection.closed().await;
    let late = connection
        .send(Create::default(), PATIENCE, &Redactor::default())
        .await;
    assert!(matches!(late, Err(Failure::NotSent(_))), "{late:?}");
}

#[tokio::test]
async fn secrets_are_read_for_each_attempt_and_redacted_from_errors() {
    let mut host = Host::new();
    let (own, other) = (host.path("own.env"), host.path("other.env"));
    host.config.offer.secrets_file = Some(own.clone());
    let stub = host.stub("good");
    stub.answer::<Create>(Answer::Status(Status::internal(
        "hunter1 hunter2 hunter3 hunter4",
    )));
    let plugin = host.connect().await;
    assert!(matches!(
        failure_of_create(&plugin).await,
        Failure::NotSent(_)
    ));

    for secret in ["K=hunter1", "K=hunter2"] {
        std::fs::write(&own, secret).unwrap();
        failure_of_create(&plugin).await;
    }
    std::fs::write(&other, "K=hunter3").unwrap();
    let flags = MountFlags(vec!["pass=hunter4".into()]);
    let access = Access {
        form: Form::Mount {
            fs_type: None,
            flags,
        },
        ..Access::default()
    };
    let failure = plugin
        .call(
            &create(access),
            &crate::model::SecretFiles {
                general: Some(other),
                ..Default::default()
            },
        )
        .await
        .unwrap_err();
    assert_eq!(
        failure.to_string(),
        "INTERNAL: <hidden> <hidden> <hidden> <hidden>"
    );
    let sent: Vec<_> = stub
        .received::<Create>()
        .iter()
        .map(|request| request.secrets["K"].clone())
        .collect();
    assert_eq!(sent, ["hunter1", "hunter2", "hunter3"]);
}
