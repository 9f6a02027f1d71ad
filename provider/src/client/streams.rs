//! The two streams, which are opened again whenever they break or fall silent.

use std::time::Duration;

use tokio::time::timeout;
use tonic::{Response, Status, Streaming};

use super::{Client, Error, link::Retries};
use crate::proto::{
    Event, Leader, Operation, OperationRef, OperationState, StatusUpdate, SubscribeRequest, event,
};

/// What the API promises, until a subscription says otherwise.
const HEARTBEAT: Duration = Duration::from_secs(5);
const MISSED_HEARTBEATS: u32 = 3;

impl Client {
    /// Follows an operation to its end, through any number of sidecar restarts.
    pub fn follow(&self, operation: OperationRef) -> Following {
        Following {
            feed: Feed::new(self),
            operation,
            ended: false,
        }
    }

    /// Receives a framework's status updates for as long as `leader` leads it.
    pub fn subscribe(&self, leader: Leader) -> Subscription {
        Subscription {
            feed: Feed::new(self),
            leader,
            ended: None,
        }
    }
}

/// Refers to an operation in order to read or follow it. Cancel and retry also need the epoch.
impl From<&Operation> for OperationRef {
    fn from(operation: &Operation) -> Self {
        let framework = operation.framework.clone();
        Self {
            abbreviated: false,
            id: operation.id.clone(),
            leader: framework.map(|framework| Leader {
                framework,
                epoch: 0,
            }),
        }
    }
}

/// The states of one operation, from [`Client::follow`].
#[derive(Debug)]
#[must_use = "nothing is followed until it is read"]
pub struct Following {
    feed: Feed<Operation>,
    operation: OperationRef,
    ended: bool,
}

impl Following {
    /// The operation: at once, then when it changes and every few seconds. `None` follows its
    /// terminal state. Cancelling this future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Operation>, Error> {
        if self.ended {
            return Ok(None);
        }
        self.receive().await.map(Some)
    }

    /// Waits for the terminal state, which need not be `Finished`.
    pub async fn end(mut self) -> Result<Operation, Error> {
        loop {
            let operation = self.receive().await?;
            if self.ended {
                return Ok(operation);
            }
        }
    }

    async fn receive(&mut self) -> Result<Operation, Error> {
        loop {
            let (mut stub, request) = (self.feed.client.stub(), self.operation.clone());
            match self.feed.receive(stub.follow_operation(request)).await {
                Ok(operation) => {
                    self.feed.retries = Retries::new();
                    self.ended = operation.state() != OperationState::Pending;
                    return Ok(operation);
                }
                Err(error) if error.is_transient() && self.feed.client.has_answered() => {
                    self.feed.back_off(error).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// A framework's status updates, from [`Client::subscribe`].
#[derive(Debug)]
#[must_use = "nothing is subscribed until it is read"]
pub struct Subscription {
    feed: Feed<Event>,
    leader: Leader,
    ended: Option<Error>,
}

impl Subscription {
    /// The next update. Each comes again until it is passed to [`Client::acknowledge`].
    ///
    /// This waits out any outage. An error, such as `stale_epoch`, ends the subscription for
    /// good. Cancelling this future loses nothing.
    pub async fn next(&mut self) -> Result<StatusUpdate, Error> {
        loop {
            if let Some(error) = &self.ended {
                return Err(error.clone());
            }
            let mut stub = self.feed.client.stub();
            let request = SubscribeRequest {
                leader: Some(self.leader.clone()),
            };
            let message = self.feed.receive(stub.subscribe(request)).await;
            match message.map(|it| it.event) {
                // Not yet a sign of health: a stream that always breaks here must still back off.
                Ok(Some(event::Event::Subscribed(subscribed))) => {
                    if subscribed.heartbeat_ms > 0 {
                        self.feed.heartbeat = Duration::from_millis(subscribed.heartbeat_ms.into());
                    }
                }
                Ok(Some(event::Event::Update(update))) => {
                    self.feed.retries = Retries::new();
                    return Ok(update);
                }
                Ok(Some(event::Event::Heartbeat(_)) | None) => self.feed.retries = Retries::new(),
                Err(error) if error.is_transient() => self.feed.back_off(error).await,
                Err(error) => self.ended = Some(error),
            }
        }
    }
}

/// A stream that may or may not be open.
#[derive(Debug)]
struct Feed<T> {
    client: Client,
    stream: Option<Streaming<T>>,
    heartbeat: Duration,
    retries: Retries,
}

impl<T> Feed<T> {
    fn new(client: &Client) -> Self {
        Self {
            client: client.clone(),
            stream: None,
            heartbeat: HEARTBEAT,
            retries: Retries::new(),
        }
    }

    /// The next message, running `open` first if there is no stream. An error closes the stream.
    async fn receive(
        &mut self,
        open: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
    ) -> Result<T, Error> {
        let limit = self.heartbeat * MISSED_HEARTBEATS;
        let message = async {
            let stream = match &mut self.stream {
                Some(stream) => stream,
                closed => closed.insert(self.client.attempt(open).await?),
            };
            match stream.message().await {
                Ok(Some(message)) => Ok(message),
                Ok(None) => Err(self.client.unreachable("it closed the stream")),
                Err(status) => Err(self.client.error(&status)),
            }
        };
        let result = timeout(limit, message).await.unwrap_or_else(|_| {
            Err(self
                .client
                .unreachable(format!("no heartbeat for {limit:?}")))
        });
        if result.is_err() {
            self.stream = None;
            self.heartbeat = HEARTBEAT;
        }
        result
    }

    async fn back_off(&mut self, cause: Error) {
        self.client.back_off(cause, &mut self.retries).await;
    }
}
