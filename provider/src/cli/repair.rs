//! `diskward leftover` and `diskward untracked`.

use clap::{Subcommand, builder::NonEmptyStringValueParser};

use super::{
    Context, Outcome, example,
    output::{self, flag, optional},
    submit::{Destructive, Start},
};
use crate::{
    model::PluginName,
    proto::{self, LeftoverRef, SettleLeftover, submit_request::Request},
};

#[derive(Subcommand)]
pub enum Leftover {
    /// List leftovers, and what each waits for
    #[command(after_help = example!("leftover list"))]
    List,
    /// Replay a leftover's create now, to learn its volume and delete it
    #[command(after_help = example!("leftover retry LEFTOVER_ID"))]
    Retry {
        /// The leftover's id
        id: String,
        #[command(flatten)]
        start: Start,
    },
    /// Name the volume that a leftover made, and have it deleted; asks first
    #[command(after_help = example!("leftover settle LEFTOVER_ID --volume-id vol-0a1b"))]
    Settle {
        /// The leftover's id
        id: String,
        /// The plugin's id for the volume, or snapshot
        #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
        volume_id: String,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Stop tracking a leftover, on your word that it made nothing; asks first
    #[command(after_help = example!("leftover dismiss LEFTOVER_ID --dry-run"))]
    Dismiss {
        /// The leftover's id
        id: String,
        #[command(flatten)]
        destructive: Destructive,
    },
}

impl Leftover {
    pub async fn run(self, context: &Context) -> Outcome {
        let (start, request) = match self {
            Self::List => {
                let leftovers = context.client()?.leftovers().all().await?;
                return context.list(&leftovers, ["ID", "FOR", "STATE", "AGE", "DETAIL"], row);
            }
            Self::Retry { id, start } => (start, Request::RetryLeftover(LeftoverRef { id })),
            Self::Settle {
                id,
                volume_id,
                destructive,
            } => {
                let settle = SettleLeftover { id, volume_id };
                (destructive.asking(), Request::SettleLeftover(settle))
            }
            Self::Dismiss { id, destructive } => (
                destructive.asking(),
                Request::DismissLeftover(LeftoverRef { id }),
            ),
        };
        start.run(context, request).await
    }
}

fn row(leftover: &proto::Leftover) -> [String; 5] {
    let detail = [
        format!("{} on {}", leftover.csi_name, leftover.plugin),
        flag(leftover.r#final, "final check"),
        flag(
            !leftover.waiting_on.is_empty(),
            &format!("waiting on {}", leftover.waiting_on),
        ),
        output::next_try(leftover.next_attempt_at),
        output::labelled("last error:", &leftover.last_error),
    ];
    [
        leftover.id.clone(),
        optional(&leftover.snapshot.as_ref().or(leftover.disk.as_ref())),
        leftover.state.clone(),
        output::age(leftover.since),
        output::phrase(detail, "; "),
    ]
}

#[derive(Subcommand)]
pub enum Untracked {
    /// Delete a volume that no record holds; asks first
    #[command(after_help = example!("untracked delete vol-0a1b --dry-run"))]
    Delete {
        #[command(flatten)]
        volume: Volume,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Stop reporting a volume that belongs to somebody else
    #[command(after_help = example!("untracked ignore vol-0a1b --plugin lvm"))]
    Ignore {
        #[command(flatten)]
        volume: Volume,
        #[command(flatten)]
        start: Start,
    },
}

#[derive(clap::Args)]
pub struct Volume {
    /// The plugin's id for the volume
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    volume_id: String,
    /// The plugin, if there are several
    #[arg(long)]
    plugin: Option<PluginName>,
    /// The id is a snapshot's
    #[arg(long)]
    snapshot: bool,
}

impl From<Volume> for proto::Untracked {
    fn from(volume: Volume) -> Self {
        Self {
            id: volume.volume_id,
            plugin: optional(&volume.plugin),
            snapshot: volume.snapshot,
        }
    }
}

impl Untracked {
    pub async fn run(self, context: &Context) -> Outcome {
        let (start, request) = match self {
            Self::Delete {
                volume,
                destructive,
            } => (
                destructive.asking(),
                Request::DeleteUntracked(volume.into()),
            ),
            Self::Ignore { volume, start } => (start, Request::IgnoreUntracked(volume.into())),
        };
        start.run(context, request).await
    }
}
