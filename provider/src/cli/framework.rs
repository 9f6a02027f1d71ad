//! `diskward framework`, `diskward watch` and `diskward ack`.

use std::time::Duration;

use clap::Subcommand;
use serde_json::json;

use super::{
    Context, Exit, Failure, Outcome,
    args::{Leadership, named},
    example,
    output::{self, optional},
    submit::Destructive,
    wording,
};
use crate::{
    client::Client,
    model::{FrameworkName, Text},
    proto::{StatusUpdate, submit_request::Request},
};

const DISCOVERY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Command {
    /// List frameworks, with their epochs and unacknowledged updates
    #[command(after_help = example!("framework list"))]
    List,
    /// Retire a framework that will not come back; asks first
    #[command(after_help = example!("framework retire scheduler --dry-run"))]
    Retire {
        /// The framework's name
        name: FrameworkName,
        #[command(flatten)]
        destructive: Destructive,
    },
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::List => {
                let frameworks = context.client()?.frameworks().all().await?;
                let header = ["NAME", "EPOCH", "UNACKNOWLEDGED", "STATE"];
                context.list(&frameworks, header, |framework| {
                    let state = match (framework.retired, framework.subscribed) {
                        (true, _) => "retired",
                        (false, true) => "subscribed",
                        (false, false) => "not subscribed",
                    };
                    [
                        framework.name.clone(),
                        framework.epoch.to_string(),
                        framework.unacknowledged.to_string(),
                        state.to_owned(),
                    ]
                })
            }
            Self::Retire { name, destructive } => {
                let request = Request::RetireFramework(named(name));
                destructive.asking().run(context, request).await
            }
        }
    }
}

#[derive(clap::Args)]
pub struct Watch {
    #[command(flatten)]
    leadership: Leadership,
    /// Acknowledge each update once it is printed
    #[arg(long)]
    ack: bool,
}

impl Watch {
    pub async fn run(self, context: &Context) -> Outcome {
        let leader = self.leadership.leader();
        let client = await_sidecar(context).await?.patience(Duration::MAX);
        let mut subscription = client.subscribe(leader.clone());
        loop {
            let update = subscription.next().await?;
            let line = match context.json {
                true => output::safe_json(&serde_json::to_string(&update)?),
                false => describe(&update).to_string(),
            };
            // An update that nobody could read must stay unacknowledged.
            if !output::deliver(line)? {
                return Ok(Exit::Done);
            }
            if self.ack {
                client.acknowledge(&leader, &update.update_id).await?;
            }
        }
    }
}

/// Waits until there is a socket to use, where none was named.
async fn await_sidecar(context: &Context) -> Result<Client, Failure> {
    let mut told = None;
    loop {
        match context.client() {
            Err(failure) if failure.exit == Exit::Unreachable => {
                let message = failure.message;
                if told.replace(message.clone()).as_ref() != Some(&message) {
                    output::note(format!("{message}. Trying again"));
                }
                tokio::time::sleep(DISCOVERY_INTERVAL).await;
            }
            result => return result,
        }
    }
}

fn describe(update: &StatusUpdate) -> Text {
    let latest = update.latest.clone().unwrap_or_default();
    let parts = [
        output::time(update.at),
        update.update_id.clone(),
        update.operation.clone(),
        output::word(update.state()),
        latest.kind.clone(),
        wording::subject(&latest),
        optional(&latest.message.filter(|_| latest.state == update.state)),
    ];
    Text::new(output::phrase(parts, "  "))
}

#[derive(clap::Args)]
pub struct Ack {
    /// The update's id, as `watch` printed it
    update_id: String,
    #[command(flatten)]
    leadership: Leadership,
}

impl Ack {
    pub async fn run(self, context: &Context) -> Outcome {
        let (id, leader) = (&self.update_id, self.leadership.leader());
        context.client()?.acknowledge(&leader, id).await?;
        context.show(&json!({"update_id": id}), |_| {
            format!("acknowledged {}", Text::new(id))
        })
    }
}
