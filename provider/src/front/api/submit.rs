//! Submissions, each as a call of its own or many over one stream.

use std::{pin::Pin, sync::Arc, time::Duration};

use futures_util::stream::FuturesUnordered;
use prost::Message;
use tokio::{sync::mpsc, time::sleep};
use tokio_stream::{Stream, StreamExt, wrappers::UnboundedReceiverStream};
use tonic::{Request, Status, Streaming};
use uuid::Uuid;

use super::{
    access::Role,
    errors,
    identity::Identity,
    offline_publish::OfflinePublish,
    replies,
    requests::{self, optional},
    slots::{Slot, Slots},
};
use crate::{
    engine::{Mode, shutting_down},
    front::gate::{Awaiting, CALL_BYTES, Charge, Gate, Peer},
    model::{OperationId, Reason, Refusal, Result, Submission},
    proto::{self, tagged_answer::Answer},
};

/// A stream with nothing to do is ended after this, since it keeps its connection from being idle.
const IDLE: Duration = Duration::from_secs(30);

pub type Answers = Pin<Box<dyn Stream<Item = Result<proto::TaggedAnswer, Status>> + Send>>;

/// One caller's way in.
pub struct Submitter {
    gate: Arc<Gate>,
    calls: Slots,
    streams: Slots,
    role: Role,
    identity: Identity,
}

impl Submitter {
    pub fn new<M>(request: &Request<M>, gate: &Arc<Gate>, calls: &Slots, streams: &Slots) -> Self {
        Self {
            gate: gate.clone(),
            calls: calls.clone(),
            streams: streams.clone(),
            role: Role::of(request),
            identity: Identity::of(request),
        }
    }

    pub async fn submit(&self, message: proto::SubmitRequest) -> Result<proto::Operation, Refusal> {
        let offline_publish = OfflinePublish::asked_by(&self.role, &message);
        let refusal: Refusal = match self.try_submit(message).await {
            Ok(operation) => return Ok(operation),
            Err(error) => error.into(),
        };
        if let Some(publish) = offline_publish
            && let Some(operation) = Box::pin(publish.answer(&self.gate, refusal.reason)).await
        {
            // The outage must still be logged and counted.
            self.gate.refused("Submit", &refusal);
            return Ok(operation);
        }
        Err(refusal)
    }

    async fn try_submit(&self, message: proto::SubmitRequest) -> Result<proto::Operation> {
        let (message, engine) = (self.role.changing(message)?, self.gate.engine()?);
        let limits = engine.config().catalog.limits;
        let _slot = self.calls.reserve(limits.calls)?;
        let mut submission = Submission {
            caller: requests::caller(message.leader.as_ref())?,
            id: optional(&message.id)?.unwrap_or_else(|| OperationId::generated(Uuid::now_v7())),
            request: requests::request(message.request)?,
            requested_by: self.identity.name().await,
        };
        (self.identity)
            .complete(&mut submission.request, || engine.config())
            .await?;
        let (mode, _waiting) = self.mode(message.dry_run, message.wait_ms, limits.streams);
        Ok(replies::operation(engine.submit(submission, mode).await?))
    }

    /// A wait counts as a stream. At that limit it is skipped, so that waits cannot use up the
    /// calls that would end them.
    fn mode(&self, dry_run: bool, wait_ms: u32, limit: u64) -> (Mode, Option<Slot>) {
        if dry_run {
            return (Mode::DryRun, None);
        }
        if wait_ms > 0
            && let Ok(slot) = self.streams.reserve(limit)
        {
            let wait = Duration::from_millis(wait_ms.into());
            return (Mode::Wait(wait), Some(slot));
        }
        (Mode::Wait(Duration::ZERO), None)
    }

    /// Each request is limited and charged as a call of its own would be. Every one that has
    /// been read is answered before the stream ends.
    pub fn serve(self, peer: Peer, mut requests: Streaming<proto::TaggedRequest>) -> Answers {
        let (caller, answers) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let (mut running, mut ending) = (FuturesUnordered::new(), None);
            let mut closing = std::pin::pin!(self.gate.closing());
            while ending.is_none() || !running.is_empty() {
                tokio::select! {
                    biased;
                    Some(answer) = running.next() => drop(caller.send(Ok(answer))),
                    () = &mut closing, if ending.is_none() => ending = Some(Err(shutting_down().into())),
                    request = requests.message(), if ending.is_none() => match request {
                        Ok(Some(request)) => running.push(self.answer(&peer, request)),
                        end => ending = Some(end.map(drop)),
                    },
                    () = sleep(IDLE), if running.is_empty() => {
                        let idle = Reason::Busy.because("the stream was idle; open another");
                        ending = Some(Err(idle.into()));
                    }
                    () = caller.closed() => return,
                }
            }
            if let Some(Err(status)) = ending {
                let _ = caller.send(Err(status));
            }
        });
        let answers = UnboundedReceiverStream::new(answers);
        Box::pin(answers.map(|answer| answer.map(|(answer, _charge)| answer)))
    }

    async fn answer(
        &self,
        peer: &Peer,
        tagged: proto::TaggedRequest,
    ) -> (proto::TaggedAnswer, Charge) {
        let charge = peer.charge(Awaiting::Work, tagged.encoded_len());
        let answer = match self.submit(tagged.request.unwrap_or_default()).await {
            Ok(operation) => Answer::Operation(operation.into()),
            Err(refusal) => {
                self.gate.refused("Submit", &refusal);
                Answer::Refusal(errors::message(&refusal))
            }
        };
        let answer = proto::TaggedAnswer {
            tag: tagged.tag,
            answer: Some(answer),
        };
        charge.set(Awaiting::Reader, CALL_BYTES + answer.encoded_len());
        (answer, charge)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_submission_that_waits_counts_as_a_stream() {
        let (gate, slots) = (Arc::new(Gate::new(Arc::default())), Slots::new("streams"));
        let submitter = Submitter::new(&Request::new(()), &gate, &slots, &slots);
        let _under_way = [submitter.mode(true, 500, 1), submitter.mode(false, 0, 1)];
        let waiting = submitter.mode(false, 500, 1);
        assert!(matches!(waiting, (Mode::Wait(wait), Some(_)) if wait.as_millis() == 500));
        let crowded_out = submitter.mode(false, 500, 1);
        assert!(matches!(crowded_out, (Mode::Wait(Duration::ZERO), None)));
    }
}
