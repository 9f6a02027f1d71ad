//! Many submissions over one stream, which is opened again whenever it breaks.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Error;
use crate::{
    proto::{
        Operation, SubmitRequest, TaggedAnswer, TaggedRequest, diskward_client::DiskwardClient,
        tagged_answer::Answer,
    },
    support::sync::lock,
};

pub type Stub = DiskwardClient<tonic::transport::Channel>;
type Caller = oneshot::Sender<Result<Box<Operation>, Error>>;
type Queued = (SubmitRequest, Caller);

/// A request that is too large for the sidecar would end the stream for all the others.
pub const MAX_PIPELINED_BYTES: usize = 64 << 10;

/// The stream ends when this is dropped.
pub struct Pipeline {
    stub: Stub,
    address: Arc<str>,
    queue: Mutex<Option<mpsc::UnboundedSender<Queued>>>,
}

impl Pipeline {
    pub fn new(stub: Stub, address: Arc<str>) -> Self {
        Self {
            stub,
            address,
            queue: Mutex::default(),
        }
    }

    /// One attempt.
    pub async fn submit(&self, request: SubmitRequest) -> Result<Operation, Error> {
        let (caller, answer) = oneshot::channel();
        self.enqueue((request, caller));
        answer
            .await
            .unwrap_or_else(|_| Err(closed(&self.address)))
            .map(|it| *it)
    }

    fn enqueue(&self, queued: Queued) {
        let mut queue = lock(&self.queue);
        queue.take_if(|it| it.is_closed());
        let open = || {
            let (queue, requests) = mpsc::unbounded_channel();
            tokio::spawn(run(self.stub.clone(), self.address.clone(), requests));
            queue
        };
        let _ = queue.get_or_insert_with(open).send(queued);
    }
}

/// Runs one stream. Whatever ends it is the answer of all who have none.
async fn run(stub: Stub, address: Arc<str>, mut queue: mpsc::UnboundedReceiver<Queued>) {
    let mut waiting = HashMap::new();
    let Err(error) = exchange(stub, &address, &mut queue, &mut waiting).await else {
        return;
    };
    queue.close();
    let unsent = std::iter::from_fn(|| Some(queue.try_recv().ok()?.1));
    for caller in waiting.into_values().chain(unsent) {
        let _ = caller.send(Err(error.clone()));
    }
}

async fn exchange(
    mut stub: Stub,
    address: &str,
    queue: &mut mpsc::UnboundedReceiver<Queued>,
    waiting: &mut HashMap<u64, Caller>,
) -> Result<(), Error> {
    let failed = |status| Error::from_status(&status, address);
    let (requests, stream) = mpsc::unbounded_channel();
    let opened = stub.submit_stream(UnboundedReceiverStream::new(stream));
    let (mut answers, mut tag) = (opened.await.map_err(failed)?.into_inner(), 0);
    loop {
        tokio::select! {
            queued = queue.recv() => {
                let Some((request, caller)) = queued else { return Ok(()) };
                tag += 1;
                waiting.insert(tag, caller);
                let _ = requests.send(TaggedRequest { tag, request: Some(request) });
            }
            answer = answers.message() => {
                let TaggedAnswer { tag, answer } = answer.map_err(failed)?.ok_or_else(|| closed(address))?;
                if let Some(caller) = waiting.remove(&tag) {
                    let _ = caller.send(result(answer));
                }
            }
        }
    }
}

fn result(answer: Option<Answer>) -> Result<Box<Operation>, Error> {
    match answer {
        Some(Answer::Operation(operation)) => Ok(operation),
        Some(Answer::Refusal(refusal)) => Err(Error::from_refusal(refusal)),
        None => Err(Error::Protocol(
            "an answer in the stream is empty".to_owned(),
        )),
    }
}

fn closed(address: &str) -> Error {
    Error::unreachable(address, "it closed the stream")
}
