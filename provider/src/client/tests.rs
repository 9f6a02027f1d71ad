//! The client against a scripted stand-in for the sidecar, on a real socket.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io,
    path::Path,
    pin::Pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::net::UnixListener;
use tokio_stream::{Stream, StreamExt, wrappers::UnixListenerStream};
use tonic::{
    Request, Response, Status, body::Body, codegen::http, server::Grpc, transport::Server,
};
use tonic_prost::ProstCodec;

use super::{Client, Connection, Error};
use crate::proto::{
    self, CODE_KEY, EPOCH_KEY, Event, Leader, Operation, OperationRef, OperationState,
    RETRY_AFTER_KEY, StatusUpdate, SubmitRequest, Subscribed, event,
};

type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;
type Log<T> = Arc<Mutex<Vec<T>>>;

/// Answers each call of `method` with the next of `script`, and logs the requests.
fn serve<In, Out>(
    socket: &Path,
    method: &'static str,
    script: Vec<Result<Replies<Out>, Status>>,
) -> Log<In>
where
    In: prost::Message + Default + 'static,
    Out: prost::Message + 'static,
{
    let (log, script) = (Log::default(), Arc::new(Mutex::new(VecDeque::from(script))));
    let requests = Arc::clone(&log);
    let answer = tower::service_fn(move |request: Request<In>| {
        requests.lock().unwrap().push(request.into_inner());
        let next = script.lock().unwrap().pop_front();
        async {
            next.unwrap_or_else(|| Err(Status::unavailable("gone")))
                .map(Response::new)
        }
    });
    let service = tower::service_fn(move |request: http::Request<Body>| {
        let answer = answer.clone();
        async move {
            if !request.uri().path().ends_with(method) {
                return Ok(Status::unimplemented("not scripted").into_http());
            }
            let mut grpc = Grpc::new(ProstCodec::<Out, In>::default());
            Ok::<_, Infallible>(grpc.server_streaming(answer, request).await)
        }
    });
    let incoming = UnixListenerStream::new(UnixListener::bind(socket).unwrap());
    tokio::spawn(Server::builder().serve_with_incoming::<_, _, _, io::Error, _>(service, incoming));
    log
}

fn replies<T: Send + 'static>(items: impl Into<Vec<T>>) -> Result<Replies<T>, Status> {
    Ok(Box::pin(tokio_stream::iter(items.into()).map(Ok)))
}

fn refusal(code: &'static str, key: &'static str, value: u64) -> Status {
    let mut status = Status::unavailable("because");
    status
        .metadata_mut()
        .insert(CODE_KEY, code.parse().unwrap());
    status.metadata_mut().insert(key, value.into());
    status
}

/// A client, and the causes of its retries.
fn client(socket: &Path) -> (Client, Log<Error>) {
    let log = Log::default();
    let causes = Arc::clone(&log);
    let client = Client::unix(socket).unwrap().on_connection(move |change| {
        if let Connection::Retrying { cause, .. } = change {
            causes.lock().unwrap().push(cause.clone());
        }
    });
    (client, log)
}

fn codes(causes: &Log<Error>) -> Vec<String> {
    let causes = causes.lock().unwrap();
    causes.iter().map(|it| it.code().to_owned()).collect()
}

fn operation(state: OperationState) -> Operation {
    Operation {
        state: state.into(),
        ..Operation::default()
    }
}

#[tokio::test]
async fn a_submission_is_retried_under_one_id_and_each_retry_is_reported() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("s");
    let script = vec![
        Err(refusal("starting", RETRY_AFTER_KEY, 1)),
        Err(Status::unavailable("lost")),
        replies([operation(OperationState::Pending)]),
    ];
    let sent = serve::<SubmitRequest, _>(&socket, "/Submit", script);
    let (client, causes) = client(&socket);

    client.submit(SubmitRequest::default()).await.unwrap();

    let sent = sent.lock().unwrap();
    assert_eq!(sent.len(), 3);
    assert!(
        sent.iter()
            .all(|request| !request.id.is_empty() && request.id == sent[0].id)
    );
    assert_eq!(codes(&causes), ["starting", "unreachable"]);
}

#[tokio::test]
async fn only_a_submission_that_may_have_arrived_is_unconfirmed() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("s");
    let client = client(&socket).0.patience(Duration::ZERO);
    let error = client.submit(SubmitRequest::default()).await.unwrap_err();
    assert_eq!(error.code(), "unreachable");

    let sent = serve::<SubmitRequest, Operation>(&socket, "/Submit", Vec::new());
    let error = client.submit(SubmitRequest::default()).await.unwrap_err();
    let sent_id = sent.lock().unwrap()[0].id.clone();
    assert!(
        matches!(&error, Error::Unconfirmed { id, .. } if *id == sent_id),
        "{error}"
    );
}

#[tokio::test]
async fn a_stream_that_ends_early_is_not_taken_for_the_operations_end() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("s");
    let script = vec![
        replies([operation(OperationState::Pending)]),
        Err(refusal("starting", RETRY_AFTER_KEY, 1)),
        replies([operation(OperationState::Finished)]),
    ];
    serve::<OperationRef, _>(&socket, "/FollowOperation", script);
    let (client, causes) = client(&socket);

    let ended = client
        .patience(Duration::ZERO)
        .follow(OperationRef::default())
        .end()
        .await;

    assert_eq!(ended.unwrap().state(), OperationState::Finished);
    assert_eq!(codes(&causes), ["unreachable", "starting"]);
}

#[tokio::test]
async fn a_subscription_outlives_silence_and_ends_for_good_when_deposed() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("s");
    let event = |event| Event { event: Some(event) };
    let subscribed = |heartbeat_ms| event(event::Event::Subscribed(Subscribed { heartbeat_ms }));
    let update = StatusUpdate {
        update_id: "u".into(),
        ..StatusUpdate::default()
    };
    let silent = tokio_stream::once(Ok(subscribed(1))).chain(tokio_stream::pending());
    let script = vec![
        Ok(Box::pin(silent) as Replies<Event>),
        replies([
            subscribed(60_000),
            event(event::Event::Update(update.clone())),
        ]),
        Err(refusal("stale_epoch", EPOCH_KEY, 8)),
    ];
    let sent = serve::<proto::SubscribeRequest, _>(&socket, "/Subscribe", script);
    let (client, causes) = client(&socket);
    let mut subscription = client.subscribe(Leader::default());

    assert_eq!(subscription.next().await.unwrap(), update);
    assert!(
        causes.lock().unwrap()[0]
            .to_string()
            .contains("no heartbeat")
    );
    for _ in 0..2 {
        let error = subscription.next().await.unwrap_err();
        let Error::Refused { current_epoch, .. } = error else {
            panic!("{error}")
        };
        assert_eq!(current_epoch, Some(8));
    }
    assert_eq!(sent.lock().unwrap().len(), 3);
}

#[tokio::test]
async fn a_list_goes_on_past_an_empty_page() {
    let dir = tempfile::tempdir().unwrap();
    let socket = dir.path().join("s");
    let page = |count, token: &str| {
        let findings = vec![proto::Finding::default(); count];
        replies([proto::ListFindingsResponse {
            findings,
            next_page_token: token.into(),
        }])
    };
    let script = vec![page(2, "a"), page(0, "b"), page(1, "")];
    let sent = serve::<proto::PageRequest, _>(&socket, "/ListFindings", script);

    assert_eq!(client(&socket).0.findings().all().await.unwrap().len(), 3);

    let sent = sent.lock().unwrap();
    let tokens: Vec<_> = sent.iter().map(|page| &page.page_token).collect();
    assert_eq!(tokens, ["", "a", "b"]);
}

#[test]
fn json_has_state_words_rfc_3339_times_and_nulls() {
    let submitted_at = Some(prost_types::Timestamp {
        seconds: 86_400,
        nanos: 0,
    });
    let operation = Operation {
        submitted_at,
        ..operation(OperationState::Cancelled)
    };
    let json = serde_json::to_value(operation).unwrap();
    assert_eq!(json["state"], "cancelled");
    assert_eq!(json["submitted_at"], "1970-01-02T00:00:00Z");
    assert!(json.get("next_attempt_at").unwrap().is_null());
    assert!(json.get("leftover").unwrap().is_null());
}
