//! Staying subscribed: when to try again, and when to give a provider id up.

use std::{
    pin::Pin,
    time::{Duration, SystemTime},
};

use tokio::time::sleep;

use super::{
    books::Identity,
    dialogue::Dialogue,
    session::{Applicant, Rebuff, Session},
    wire::Event,
};
use crate::{
    model::{Text, Time},
    support::backoff::{Doubling, doubling, jitter, spread},
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// An agent that is stopping ends a stream in the same way, but not twice.
const REBUFFS_BEFORE_NEW_ID: u32 = 2;

type Attempt = Pin<Box<dyn Future<Output = Result<Session, Rebuff>> + Send>>;

pub enum Link {
    Up(Box<Up>),
    Down(Down),
}

pub struct Up {
    pub session: Session,
    pub dialogue: Dialogue,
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

pub enum News {
    Subscribed(Identity),
    Events(Vec<Event>),
    Failed(Rebuff),
}

impl Link {
    pub fn new(applicant: Applicant) -> Self {
        let now = SystemTime::now();
        Self::Down(Down {
            attempt: Box::pin(async move { applicant.subscribe().await }),
            why: Text::new("subscribing"),
            since: now,
            pauses: doubling(FIRST_PAUSE, LONGEST_PAUSE),
            next: now,
            unknown_id: 0,
        })
    }

    /// After [`News::Failed`], the caller must call [`Self::retry`]. It may be cancelled.
    pub async fn news(&mut self) -> News {
        let down = match self {
            Self::Up(up) => {
                let events = up.session.events().await;
                return events.map_or_else(|why| News::Failed(why.into()), News::Events);
            }
            Self::Down(down) => down,
        };
        match (&mut down.attempt).await {
            Ok(session) => {
                let identity = session.identity.clone();
                *self = Self::Up(Box::new(Up {
                    dialogue: Dialogue::new(identity.clone()),
                    session,
                    since: SystemTime::now(),
                    pauses: down.pauses.clone(),
                }));
                News::Subscribed(identity)
            }
            Err(rebuff) => News::Failed(rebuff),
        }
    }

    /// Closes the stream, if there is one, and subscribes again after a pause.
    pub fn retry(&mut self, mut applicant: Applicant, rebuff: &Rebuff) {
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
        let unknown_id = match rebuff {
            Rebuff::UnknownId => unknown_id + 1,
            Rebuff::Other(_) => 0,
        };
        if unknown_id >= REBUFFS_BEFORE_NEW_ID {
            applicant.identity = None;
        }
        let wait = spread(pauses.pause_after(run), jitter());
        let why = Text::new(rebuff.to_string());
        tracing::warn!(retry_in = ?wait, "not subscribed to the Mesos agent: {why}");
        *self = Self::Down(Down {
            attempt: Box::pin(async move {
                sleep(wait).await;
                applicant.subscribe().await
            }),
            why,
            since,
            pauses,
            next: now + wait,
            unknown_id,
        });
    }

    pub fn dialogue(&mut self) -> Option<&mut Dialogue> {
        match self {
            Self::Up(up) => Some(&mut up.dialogue),
            Self::Down(_) => None,
        }
    }
}

impl std::fmt::Display for Link {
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
