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

pub struct Connection {
    state: State,
    /// When it last went up or down.
    since: SystemTime,
    /// Not reset after a short session, so that a call that is always refused backs off.
    pauses: Doubling,
    /// How many attempts in a row have ended with [`SubscribeError::UnknownId`].
    unknown_id: u32,
}

enum State {
    Up(Box<Up>),
    Down {
        attempt: Attempt,
        why: Text,
        next: SystemTime,
    },
}

pub struct Up {
    pub session: Session,
    pub subscription: Subscription,
}

pub enum Received {
    Subscribed(Identity),
    Events(Vec<Event>),
    Failed(SubscribeError),
}

impl Connection {
    pub fn new(subscriber: Subscriber) -> Self {
        let now = SystemTime::now();
        Self {
            state: State::Down {
                attempt: Box::pin(async move { subscriber.subscribe().await }),
                why: Text::new("subscribing"),
                next: now,
            },
            since: now,
            pauses: doubling(FIRST_PAUSE, LONGEST_PAUSE),
            unknown_id: 0,
        }
    }

    /// After [`Received::Failed`], the caller must call [`Self::retry`]. It may be cancelled.
    pub async fn receive(&mut self) -> Received {
        let attempt = match &mut self.state {
            State::Up(up) => {
                let events = up.session.events().await;
                return events.map_or_else(|why| Received::Failed(why.into()), Received::Events);
            }
            State::Down { attempt, .. } => attempt,
        };
        match attempt.await {
            Ok(session) => {
                let identity = session.identity.clone();
                let subscription = Subscription::new(identity.clone());
                self.state = State::Up(Box::new(Up {
                    session,
                    subscription,
                }));
                (self.since, self.unknown_id) = (SystemTime::now(), 0);
                Received::Subscribed(identity)
            }
            Err(error) => Received::Failed(error),
        }
    }

    /// Closes the stream, if there is one, and subscribes again after a pause.
    pub fn retry(&mut self, mut subscriber: Subscriber, error: &SubscribeError) {
        let now = SystemTime::now();
        let mut run = Duration::ZERO;
        if self.is_up() {
            run = now.duration_since(self.since).unwrap_or_default();
            self.since = now;
        }
        self.unknown_id = match error {
            SubscribeError::UnknownId => self.unknown_id + 1,
            SubscribeError::Other(_) => 0,
        };
        if self.unknown_id >= FAILURES_BEFORE_NEW_ID {
            subscriber.identity = None;
        }
        let wait = spread(self.pauses.pause_after(run), jitter());
        let why = Text::new(error.to_string());
        tracing::warn!(retry_in = ?wait, "not subscribed to the Mesos agent: {why}");
        self.state = State::Down {
            attempt: Box::pin(async move {
                sleep(wait).await;
                subscriber.subscribe().await
            }),
            why,
            next: now + wait,
        };
    }

    pub fn is_up(&self) -> bool {
        matches!(self.state, State::Up(_))
    }

    pub fn up(&mut self) -> Option<&mut Up> {
        match &mut self.state {
            State::Up(up) => Some(up),
            State::Down { .. } => None,
        }
    }

    pub fn subscription(&mut self) -> Option<&mut Subscription> {
        Some(&mut self.up()?.subscription)
    }
}

impl std::fmt::Display for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let since = Time::from(self.since);
        match &self.state {
            State::Up(up) => {
                let id = Text::new(&up.session.identity.provider.value);
                write!(f, "subscribed as {id} since {since}")
            }
            State::Down { why, next, .. } => {
                let next = Time::from(*next);
                write!(f, "{why} (since {since}, next attempt at {next})")
            }
        }
    }
}
