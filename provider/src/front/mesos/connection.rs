//! Staying subscribed: when to try again, and when to give a provider id up.

use std::{
    pin::Pin,
    time::{Duration, SystemTime},
};

use tokio::time::sleep;

use super::{
    session::{Session, SubscribeError, Subscriber},
    state::Identity,
    subscription::Subscription,
    wire::Event,
};
use crate::{
    model::{Text, Time},
    support::backoff::{Doubling, doubling, jitter, spread},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// An agent that is stopping ends a stream in the same way, but not twice.
const FAILURES_BEFORE_NEW_ID: u32 = 2;

type Attempt = Pin<Box<dyn Future<Output = Result<Session, SubscribeError>> + Send>>;

pub enum Connection {
    Up(Box<Up>),
    Down(Down),
}

pub struct Up {
    pub session: Session,
    pub subscription: Subscription,
    since: SystemTime,
    /// Carried on if the session is short, so that a call that is always refused backs off.
    pauses: Doubling,
}

pub struct Down {
    attempt: Attempt,
    why: Text,
    since: SystemTime,
    pauses: Doubling,
    next: SystemTime,
    unknown_id: u32,
}

pub enum Received {
    Subscribed(Identity),
    Events(Vec<Event>),
    Failed(SubscribeError),
}

impl Connection {
    pub fn new(subscriber: Subscriber) -> Self {
        let now = SystemTime::now();
        Self::Down(Down {
            attempt: Box::pin(async move { subscriber.subscribe().await }),
            why: Text::new("subscribing"),
            since: now,
            pauses: doubling(FIRST_PAUSE, LONGEST_PAUSE),
            next: now,
            unknown_id: 0,
        })
    }

    /// After [`Received::Failed`], the caller must call [`Self::retry`]. It may be cancelled.
    pub async fn receive(&mut self) -> Received {
        let down = match self {
            Self::Up(up) => {
                let events = up.session.events().await;
                return events.map_or_else(|why| Received::Failed(why.into()), Received::Events);
            }
            Self::Down(down) => down,
        };
        match (&mut down.attempt).await {
            Ok(session) => {
                let identity = session.identity.clone();
                *self = Self::Up(Box::new(Up {
                    subscription: Subscription::new(identity.clone()),
                    session,
                    since: SystemTime::now(),
                    pauses: down.pauses.clone(),
                }));
                Received::Subscribed(identity)
            }
            Err(error) => Received::Failed(error),
        }
    }

    /// Closes the stream, if there is one, and subscribes again after a pause.
    pub fn retry(&mut self, mut subscriber: Subscriber, error: &SubscribeError) {
        let now = SystemTime::now();
        let (since, run, mut pauses, unknown_id) = match self {
            Self::Up(up) => {
                let run = now.duration_since(up.since).unwrap_or_default();
                (now, run, up.pauses.clone(), 0)
            }
            Self::Down(down) => (
                down.since,
                Duration::ZERO,
                down.pauses.clone(),
                down.unknown_id,
            ),
        };
        let unknown_id = match error {
            SubscribeError::UnknownId => unknown_id + 1,
            SubscribeError::Other(_) => 0,
        };
        if unknown_id >= FAILURES_BEFORE_NEW_ID {
            subscriber.identity = None;
        }
        let wait = spread(pauses.pause_after(run), jitter());
        let why = Text::new(error.to_string());
        tracing::warn!(retry_in = ?wait, "not subscribed to the Mesos agent: {why}");
        *self = Self::Down(Down {
            attempt: Box::pin(async move {
                sleep(wait).await;
                subscriber.subscribe().await
            }),
            why,
            since,
            pauses,
            next: now + wait,
            unknown_id,
        });
    }

    pub fn subscription(&mut self) -> Option<&mut Subscription> {
        match self {
            Self::Up(up) => Some(&mut up.subscription),
            Self::Down(_) => None,
        }
    }
}

impl std::fmt::Display for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Up(up) => {
                let (id, since) = (&up.session.identity.provider.value, Time::from(up.since));
                write!(f, "subscribed as {} since {since}", Text::new(id))
            }
            Self::Down(down) => {
                let (since, next) = (Time::from(down.since), Time::from(down.next));
                write!(f, "{} (since {since}, next attempt at {next})", down.why)
            }
        }
    }
}
