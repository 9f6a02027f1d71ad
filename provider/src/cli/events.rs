//! `diskward events`.

use std::time::{Duration, SystemTime};

use prost_types::Timestamp;

use super::{
    Context, Exit, Outcome, args,
    output::{self, optional},
    wording::short_id,
};
use crate::{
    model::{AssetName, Text},
    proto::{HistoryEvent, ListEventsRequest},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only those about a disk of this name, even if it is gone
    #[arg(long, value_name = "NAME")]
    disk: Option<AssetName>,
    /// Only those of the last 1h, for example, or from a time such as 2027-01-31T08:00Z
    #[arg(long, value_name = "WHEN", value_parser = since)]
    since: Option<Timestamp>,
    /// Go on printing events as they come, across sidecar restarts
    #[arg(long, short)]
    follow: bool,
}

fn since(text: &str) -> Result<Timestamp, String> {
    match (args::duration(text), text.parse::<jiff::Timestamp>()) {
        (Ok(ago), _) => Ok(SystemTime::now()
            .checked_sub(ago)
            .unwrap_or(SystemTime::UNIX_EPOCH)
            .into()),
        (_, Ok(time)) => Ok(Timestamp {
            seconds: time.as_second(),
            nanos: time.subsec_nanosecond(),
        }),
        _ => Err(
            "give a duration such as 1h, or a time with its zone such as 2027-01-31T08:00Z".into(),
        ),
    }
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let filter = ListEventsRequest {
            disk: optional(&self.disk),
            since: self.since,
            page: None,
        };
        let client = context.client()?;
        if !self.follow {
            let events = client.events(filter).all().await?;
            return context.list(&events, ["TIME", "KIND", "DISK", "EVENT"], cells);
        }
        let mut events = client.patience(Duration::MAX).follow_events(filter);
        loop {
            let event = events.next().await?;
            let line = match (context.json, cells(&event)) {
                (true, _) => output::safe_json(&serde_json::to_string(&event)?),
                (false, [time, kind, disk, text]) => {
                    let disk = if disk.is_empty() { "-" } else { &disk };
                    Text::new(format!("{time}  {kind:14}  {disk:12}  {text}")).to_string()
                }
            };
            if !output::deliver(line)? {
                return Ok(Exit::Done);
            }
        }
    }
}

fn cells(event: &HistoryEvent) -> [String; 4] {
    let operation = event
        .operation
        .as_deref()
        .map(|id| format!(" (operation {})", short_id(id)));
    [
        output::time(event.time),
        event.kind.clone(),
        optional(&event.disk),
        event.message.clone() + &optional(&operation),
    ]
}
