//! Following the history, by asking for what is new.

use std::{collections::BTreeSet, time::Duration};

use prost_types::Timestamp;

use super::{Client, Error, Pages};
use crate::proto::{HistoryEvent, ListEventsRequest};

const POLL: Duration = Duration::from_millis(250);
/// Members of a cluster commit out of order, and their clocks differ. So one poll in this many
/// goes back by [`OVERLAP_SECONDS`].
const LOOK_BACK_EVERY: u32 = 12;
const OVERLAP_SECONDS: i64 = 30;

impl Client {
    /// The events that [`Self::events`] gives, and then each new one, without end.
    pub fn follow_events(&self, filter: ListEventsRequest) -> Events {
        Events {
            pages: self.events(filter.clone()),
            client: self.clone(),
            filter,
            seen: BTreeSet::new(),
            polls: 0,
        }
    }
}

/// The history as it grows, from [`Client::follow_events`].
#[derive(Debug)]
#[must_use = "nothing is followed until it is read"]
pub struct Events {
    client: Client,
    filter: ListEventsRequest,
    pages: Pages<HistoryEvent>,
    /// The second and the id of each event that a poll may bring again.
    seen: BTreeSet<(i64, String)>,
    polls: u32,
}

impl Events {
    /// The next event, when there is one. None is given twice. After an error it can be asked again.
    pub async fn next(&mut self) -> Result<HistoryEvent, Error> {
        loop {
            let Some(event) = self.pages.next().await? else {
                tokio::time::sleep(POLL).await;
                self.poll();
                continue;
            };
            let second = event.time.unwrap_or_default().seconds;
            if self.seen.insert((second, event.id.clone())) {
                // Only so far back is anything asked for again.
                while self
                    .seen
                    .first()
                    .is_some_and(|it| it.0 < second - OVERLAP_SECONDS)
                {
                    self.seen.pop_first();
                }
                return Ok(event);
            }
        }
    }

    fn poll(&mut self) {
        self.polls = (self.polls + 1) % LOOK_BACK_EVERY;
        let back = if self.polls == 0 { OVERLAP_SECONDS } else { 0 };
        let from = self.seen.last().map(|it| Timestamp {
            seconds: it.0 - back,
            nanos: 0,
        });
        let since = from
            .into_iter()
            .chain(self.filter.since)
            .max_by_key(|it| (it.seconds, it.nanos));
        self.pages = self.client.events(ListEventsRequest {
            since,
            ..self.filter.clone()
        });
    }
}
