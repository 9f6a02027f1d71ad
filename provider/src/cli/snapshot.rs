//! `diskward snapshot`.

use clap::Subcommand;

use super::{
    Context, Outcome,
    args::{self, AssetFilter, Pair, named},
    example, output,
    submit::{Destructive, Start},
};
use crate::{
    model::AssetName,
    proto::{CreateSnapshot, submit_request::Request},
};

#[derive(Subcommand)]
pub enum Command {
    /// Snapshot a disk, and wait until the snapshot is ready to use
    #[command(after_help = example!("snapshot create nightly --disk data"))]
    Create {
        /// The snapshot's name
        name: AssetName,
        /// The disk to snapshot
        #[arg(long)]
        disk: AssetName,
        /// A parameter for the plugin; may be repeated
        #[arg(long = "param", value_name = "KEY=VALUE", value_parser = args::pair)]
        parameters: Vec<Pair>,
        #[command(flatten)]
        start: Start,
    },
    /// List snapshots
    #[command(after_help = example!("snapshot list"))]
    List(AssetFilter),
    /// Destroy a snapshot, without asking
    #[command(after_help = example!("snapshot destroy nightly"))]
    Destroy {
        /// The snapshot's name
        name: AssetName,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Drop a snapshot's record and leave the plugin's snapshot alone; asks first
    #[command(after_help = example!("snapshot forget nightly --dry-run"))]
    Forget {
        /// The snapshot's name
        name: AssetName,
        #[command(flatten)]
        destructive: Destructive,
    },
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::Create {
                name,
                disk,
                parameters,
                start,
            } => {
                let create = CreateSnapshot {
                    name: name.to_string(),
                    disk: disk.to_string(),
                    parameters: args::map(parameters)?,
                };
                start.run(context, Request::CreateSnapshot(create)).await
            }
            Self::List(filter) => {
                let snapshots = context.client()?.snapshots(filter.into()).all().await?;
                let header = ["NAME", "DISK", "STATE", "SIZE", "AGE", "SNAPSHOT ID"];
                context.list(&snapshots, header, |snapshot| {
                    [
                        snapshot.name.clone(),
                        match &snapshot.former_disk {
                            Some(name) => format!("(former {name})"),
                            None => snapshot.disk.clone(),
                        },
                        output::word(snapshot.state()),
                        output::size(snapshot.size_bytes),
                        output::age(snapshot.created_at),
                        output::optional(&snapshot.snapshot_id),
                    ]
                })
            }
            Self::Destroy { name, destructive } => {
                destructive
                    .start
                    .run(context, Request::DestroySnapshot(named(name)))
                    .await
            }
            Self::Forget { name, destructive } => {
                destructive
                    .ask_and_run(context, Request::ForgetSnapshot(named(name)))
                    .await
            }
        }
    }
}
