//! `diskward trash`.

use clap::Subcommand;

use super::{
    Context, Exit, Outcome,
    args::{AssetFilter, named},
    example, output,
    submit::{Destructive, Start},
};
use crate::{
    model::{AssetName, PluginName},
    proto::{ListRequest, Rename, Trashed, submit_request::Request},
};

#[derive(Subcommand)]
pub enum Command {
    /// List what is in the trash, the first to be purged first
    #[command(after_help = example!("trash list"))]
    List(AssetFilter),
    /// Bring a disk back
    #[command(after_help = example!("trash restore data", "trash restore data --as old-data"))]
    Restore {
        /// The name that it had, or its id if several had that name
        name: AssetName,
        /// Give it this name instead
        #[arg(long = "as", value_name = "NAME")]
        new_name: Option<AssetName>,
        #[command(flatten)]
        start: Start,
    },
    /// Delete one disk in the trash or all of them, with their data; asks first
    #[command(after_help = example!("trash purge data", "trash purge --yes"))]
    Purge {
        /// The name that it had, or its id [default: all]
        name: Option<AssetName>,
        /// All of this plugin's
        #[arg(long, conflicts_with = "name")]
        plugin: Option<PluginName>,
        #[command(flatten)]
        destructive: Destructive,
    },
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::List(filter) => list(
                context,
                &context.client()?.trash(filter.into()).all().await?,
            ),
            Self::Restore {
                name,
                new_name,
                start,
            } => {
                let (name, new_name) = (name.to_string(), output::optional(&new_name));
                start
                    .run(context, Request::RestoreTrash(Rename { name, new_name }))
                    .await
            }
            Self::Purge {
                name: Some(name),
                destructive,
                ..
            } => {
                destructive
                    .asking()
                    .run(context, Request::PurgeTrash(named(name)))
                    .await
            }
            Self::Purge {
                plugin,
                destructive,
                ..
            } => {
                let start = destructive.asking();
                let filter = ListRequest {
                    plugin: output::optional(&plugin),
                    framework: start.framework(),
                    ..Default::default()
                };
                let all = context.client()?.trash(filter).all().await?;
                if all.is_empty() && !context.json {
                    return output::print("the trash is empty").map(|()| Exit::Done);
                }
                start
                    .run_each(
                        context,
                        all.iter()
                            .map(|it| Request::PurgeTrash(named(&it.id)))
                            .collect(),
                    )
                    .await
            }
        }
    }
}

fn list(context: &Context, items: &[Trashed]) -> Outcome {
    let header = ["NAME", "CAUSE", "SIZE", "PLUGIN", "AGE", "ID", "PURGE"];
    context.list(items, header, |it| {
        let purge = match (&it.waiting_on, it.purge_at) {
            (Some(what), _) => format!("waits for {what}"),
            (None, Some(_)) => output::relative(it.purge_at),
            (None, None) => "on request".to_owned(),
        };
        [
            it.name.clone(),
            it.cause.clone(),
            output::size(it.size_bytes),
            it.plugin.clone(),
            output::age(it.trashed_at),
            it.id.clone(),
            purge,
        ]
    })
}
