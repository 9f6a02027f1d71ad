//! `diskward plugin` and `diskward pool`.

use clap::Subcommand;

use super::{
    Context, Outcome,
    args::named,
    check, example,
    output::{self, optional},
    process, status,
    submit::Start,
};
use crate::{
    model::{Origin, PluginName, Refusal},
    proto::{MoveRecordsRequest, PluginAction, submit_request::Request},
};

#[derive(Subcommand)]
pub enum Command {
    /// List the configured plugins
    #[command(after_help = example!("plugin list"))]
    List,
    /// Take a scratch disk through everything that a plugin advertises
    #[command(after_help = example!(
        "plugin check lvm",
        "plugin check lvm --profile fast --size 1GiB"
    ))]
    Check(check::Args),
    /// Stop calling a plugin; its operations are accepted and wait
    #[command(after_help = example!("plugin pause lvm"))]
    Pause(Change),
    /// Call a paused plugin again
    #[command(after_help = example!("plugin resume lvm"))]
    Resume(Change),
    /// End a supervised plugin's process and start another, and repair the mounts that this breaks
    #[command(after_help = example!("plugin restart nfs"))]
    Restart(process::Args),
    /// End a supervised plugin's process, and keep it stopped; any mounts that it serves break
    #[command(after_help = example!("plugin stop nfs"))]
    Stop(process::Args),
    /// Start a plugin that was stopped, and repair its mounts
    #[command(after_help = example!("plugin start nfs"))]
    Start(process::Args),
    /// Print a supervised plugin's latest output
    #[command(after_help = example!("plugin logs nfs", "plugin logs nfs --lines 20 --follow"))]
    Logs(process::Logs),
    /// Move a plugin's records to its present name and scope; no volume is touched
    #[command(after_help = example!(
        "plugin move-records san --dry-run",
        "plugin move-records nas --from nfs"
    ))]
    MoveRecords {
        /// The plugin's name in the configuration
        plugin: PluginName,
        /// Its earlier name; add @MEMBER for the disks that live on one member
        #[arg(long, value_name = "OLD", value_parser = origin)]
        from: Option<String>,
        /// Say what it would do and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(clap::Args)]
pub struct Change {
    /// The plugin's name in the configuration
    plugin: PluginName,
    #[command(flatten)]
    start: Start,
}

fn origin(text: &str) -> Result<String, Refusal> {
    text.parse::<Origin>().map(|_| text.to_owned())
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::List => {
                let plugins = status::fetch(context).await?.plugins;
                let header = ["NAME", "STATE", "DRIVER", "VERSION", "ENDPOINT"];
                context.list(&plugins, header, |plugin| {
                    [
                        plugin.name.clone(),
                        status::plugin_state(plugin),
                        optional(&plugin.driver),
                        optional(&plugin.driver_version),
                        plugin.endpoint.clone(),
                    ]
                })
            }
            Self::Check(args) => args.run(context).await,
            Self::Pause(Change { plugin, start }) => {
                let request = Request::PausePlugin(named(plugin));
                start.run(context, request).await
            }
            Self::Resume(Change { plugin, start }) => {
                let request = Request::ResumePlugin(named(plugin));
                start.run(context, request).await
            }
            Self::Restart(args) => args.run(context, PluginAction::Restart).await,
            Self::Stop(args) => args.run(context, PluginAction::Stop).await,
            Self::Start(args) => args.run(context, PluginAction::Start).await,
            Self::Logs(args) => args.run(context).await,
            Self::MoveRecords {
                plugin,
                from,
                dry_run,
            } => {
                let request = MoveRecordsRequest {
                    plugin: plugin.to_string(),
                    from: from.unwrap_or_default(),
                    dry_run,
                };
                context.show(&context.client()?.move_records(request).await?, |moved| {
                    format!(
                        "{} {} to plugin {plugin}, with the scope {}",
                        if dry_run { "would move" } else { "moved" },
                        amounts(moved.disks, moved.snapshots, moved.unfinished),
                        moved.scope
                    )
                })
            }
        }
    }
}

/// A plugin's records, in words.
pub fn amounts(disks: u64, snapshots: u64, unfinished: u64) -> String {
    let count = |count: u64, one: &str, many: &str| match count {
        1 => format!("1 {one}"),
        _ => format!("{count} {many}"),
    };
    format!(
        "{}, {} and {} of unfinished work",
        count(disks, "disk", "disks"),
        count(snapshots, "snapshot", "snapshots"),
        count(unfinished, "piece", "pieces")
    )
}

#[derive(Subcommand)]
pub enum Pool {
    /// Show what each profile has left
    #[command(after_help = example!("pool list"))]
    List,
}

impl Pool {
    pub async fn run(self, context: &Context) -> Outcome {
        let Self::List = self;
        let pools = context.client()?.pools().await?;
        let header = ["PROFILE", "PLUGIN", "AVAILABLE", "LARGEST DISK", "NOTE"];
        context.list(&pools, header, |pool| {
            [
                optional(&pool.profile),
                pool.plugin.clone(),
                optional(&pool.available_bytes.map(output::bytes)),
                optional(&pool.maximum_disk_bytes.map(output::bytes)),
                optional(&pool.error),
            ]
        })
    }
}
