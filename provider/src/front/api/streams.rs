//! The streaming calls. Each is fed only as fast as its caller reads.

use std::sync::Arc;

use tokio::{fs::File, io::AsyncReadExt, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::{replies, slots::Slot};
use crate::{
    engine::{Delivery, Follower, HEARTBEAT, Subscription},
    front::gate::Gate,
    model::{Error, Reason, Result},
    proto::{self, event::Event},
};

pub type Stream<T> = ReceiverStream<Result<T, Status>>;

/// Where a stream's messages come from, after the first.
pub trait Source: Send + 'static {
    const CALL: &str;
    type Message: Send;

    fn next(&mut self) -> impl Future<Output = Result<Self::Message>> + Send;

    fn is_last(message: &Self::Message) -> bool;
}

/// A stream that cannot continue always ends with the reason.
pub fn open<S: Source>(
    gate: Arc<Gate>,
    slot: Slot,
    first: S::Message,
    mut source: S,
) -> Stream<S::Message> {
    let (caller, stream) = mpsc::channel(1);
    tokio::spawn(async move {
        let (_slot, mut next) = (slot, Ok(first));
        loop {
            let last = next.as_ref().map_or(true, S::is_last);
            let message = next.map_err(|error: Error| {
                let refusal = error.into();
                gate.refused(S::CALL, &refusal);
                Status::from(refusal)
            });
            if caller.send(message).await.is_err() || last {
                return;
            }
            next = tokio::select! {
                next = source.next() => next,
                () = caller.closed() => return,
            };
        }
    });
    ReceiverStream::new(stream)
}

impl Source for Follower {
    const CALL: &str = "FollowOperation";
    type Message = proto::Operation;

    async fn next(&mut self) -> Result<proto::Operation> {
        Follower::next(self).await.map(replies::operation)
    }

    fn is_last(operation: &proto::Operation) -> bool {
        operation.state() != proto::OperationState::Pending
    }
}

impl Source for Subscription {
    const CALL: &str = "Subscribe";
    type Message = proto::Event;

    async fn next(&mut self) -> Result<proto::Event> {
        let event = match Subscription::next(self).await? {
            Delivery::Update(update, latest) => Event::Update(replies::update(&update, latest)),
            Delivery::Heartbeat => Event::Heartbeat(proto::Heartbeat {}),
        };
        Ok(proto::Event { event: Some(event) })
    }

    fn is_last(_: &proto::Event) -> bool {
        false
    }
}

pub struct Backup(pub File);

impl Source for Backup {
    const CALL: &str = "ReadBackup";
    type Message = proto::BackupChunk;

    async fn next(&mut self) -> Result<proto::BackupChunk> {
        let mut data = Vec::with_capacity(64 << 10);
        let read = self.0.read_buf(&mut data).await;
        let read = read
            .map_err(|why| Reason::WrongState.because(format!("cannot read the backup: {why}")))?;
        Ok(proto::BackupChunk {
            data,
            last: read == 0,
        })
    }

    fn is_last(chunk: &proto::BackupChunk) -> bool {
        chunk.last
    }
}

pub fn subscribed() -> proto::Event {
    let heartbeat_ms = u32::try_from(HEARTBEAT.as_millis()).unwrap_or(u32::MAX);
    proto::Event {
        event: Some(Event::Subscribed(proto::Subscribed { heartbeat_ms })),
    }
}
