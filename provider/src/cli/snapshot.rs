//! `diskward snapshot`.

use clap::{Subcommand, builder::NonEmptyStringValueParser};

use super::{
    Context, Outcome,
    args::{self, AssetFilter, Pair, named},
    disk::Placement,
    example, output,
    submit::{Destructive, Start},
};
use crate::{
    model::{AssetName, Size},
    proto::{
        AdoptSnapshot, CreateGroupSnapshot, CreateSnapshot, ListRequest, Snapshot,
        submit_request::Request,
    },
};

#[derive(Subcommand)]
pub enum Command {
    /// Snapshot a disk, or several at one instant, and wait until the snapshot is ready to use
    #[command(after_help = example!("snapshot create nightly --disk data", "snapshot create pair --disk db --disk wal"))]
    Create {
        /// The snapshot's name
        name: AssetName,
        /// The disk to snapshot; several make a group, if their driver can
        #[arg(long, required = true)]
        disk: Vec<AssetName>,
        /// A parameter for the plugin; may be repeated
        #[arg(long = "param", value_name = "KEY=VALUE", value_parser = args::pair)]
        parameters: Vec<Pair>,
        #[command(flatten)]
        start: Start,
    },
    /// List snapshots
    #[command(after_help = example!("snapshot list --disk data"))]
    List {
        #[command(flatten)]
        filter: AssetFilter,
        /// Only those of this disk
        #[arg(long, value_name = "NAME")]
        disk: Option<AssetName>,
    },
    /// Show a snapshot
    #[command(after_help = example!("snapshot show nightly"))]
    Show {
        /// The snapshot's name
        name: AssetName,
    },
    /// Give a snapshot another name; its schedule then no longer prunes it
    #[command(after_help = example!("snapshot rename nightly before-upgrade"))]
    Rename {
        /// The snapshot's name
        name: AssetName,
        /// Its new name
        new_name: AssetName,
        #[command(flatten)]
        start: Start,
    },
    /// Refuse to destroy a snapshot until it is unprotected
    #[command(after_help = example!("snapshot protect nightly"))]
    Protect {
        /// The snapshot's name
        name: AssetName,
        #[command(flatten)]
        start: Start,
    },
    /// Allow a snapshot to be destroyed again
    #[command(after_help = example!("snapshot unprotect nightly"))]
    Unprotect {
        /// The snapshot's name
        name: AssetName,
        #[command(flatten)]
        start: Start,
    },
    /// Destroy a snapshot, without asking
    #[command(after_help = example!("snapshot destroy nightly"))]
    Destroy {
        /// The snapshot's name
        name: AssetName,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Record a snapshot that the plugin already has
    #[command(after_help = example!("snapshot adopt nightly --snapshot-id snap-0a1b --disk data"))]
    Adopt {
        /// The snapshot's name
        name: AssetName,
        /// The plugin's id for the snapshot
        #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
        snapshot_id: String,
        /// The disk that it was taken of, whose plugin, profile and size it takes
        #[arg(long)]
        disk: Option<AssetName>,
        /// The size that its disk had, which a restore then takes
        #[arg(long, allow_hyphen_values = true)]
        size: Option<Size>,
        #[command(flatten)]
        placement: Placement,
        #[command(flatten)]
        start: Start,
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
        let (start, request) = match self {
            Self::List { filter, disk } => {
                let disk = output::optional(&disk);
                return list(
                    context,
                    ListRequest {
                        disk,
                        ..filter.into()
                    },
                )
                .await;
            }
            Self::Show { name } => {
                return context.show(&context.client()?.snapshot(name.as_str()).await?, describe);
            }
            Self::Protect { name, start } => (start, Request::ProtectSnapshot(named(name))),
            Self::Unprotect { name, start } => (start, Request::UnprotectSnapshot(named(name))),
            Self::Create {
                name,
                disk,
                parameters,
                start,
            } => {
                let (name, parameters) = (name.to_string(), args::map(parameters)?);
                let disks = Vec::from_iter(disk.iter().map(ToString::to_string));
                match <[_; 1]>::try_from(disks) {
                    Ok([disk]) => (
                        start,
                        Request::CreateSnapshot(CreateSnapshot {
                            name,
                            disk,
                            parameters,
                        }),
                    ),
                    Err(disks) => (
                        start,
                        Request::CreateGroupSnapshot(CreateGroupSnapshot {
                            name,
                            disks,
                            parameters,
                        }),
                    ),
                }
            }
            Self::Rename {
                name,
                new_name,
                start,
            } => (start, Request::RenameSnapshot(args::rename(name, new_name))),
            Self::Destroy { name, destructive } => {
                (destructive.start, Request::DestroySnapshot(named(name)))
            }
            Self::Adopt {
                name,
                snapshot_id,
                disk,
                size,
                placement,
                start,
            } => {
                let adopt = AdoptSnapshot {
                    name: name.to_string(),
                    snapshot_id,
                    disk: output::optional(&disk),
                    plugin: output::optional(&placement.plugin),
                    profile: output::optional(&placement.profile),
                    block: placement.block,
                    size_bytes: size.map_or(0, Size::bytes),
                };
                (start, Request::AdoptSnapshot(adopt))
            }
            Self::Forget { name, destructive } => {
                (destructive.asking(), Request::ForgetSnapshot(named(name)))
            }
        };
        start.run(context, request).await
    }
}

async fn list(context: &Context, filter: ListRequest) -> Outcome {
    let snapshots = context.client()?.snapshots(filter).all().await?;
    let header = ["NAME", "DISK", "STATE", "SIZE", "AGE", "SNAPSHOT ID"];
    context.list(&snapshots, header, |snapshot| {
        [
            snapshot.name.clone(),
            disk_of(snapshot),
            output::word(snapshot.state()),
            output::size(snapshot.size_bytes),
            output::age(snapshot.created_at),
            output::optional(&snapshot.snapshot_id),
        ]
    })
}

fn disk_of(snapshot: &Snapshot) -> String {
    match &snapshot.former_disk {
        Some(name) => format!("(former {name})"),
        None if !snapshot.members.is_empty() => format!("(group of {})", snapshot.members.len()),
        None => snapshot.disk.clone(),
    }
}

fn describe(snapshot: &Snapshot) -> String {
    output::fields([
        ("Snapshot", snapshot.name.clone()),
        ("State", output::word(snapshot.state())),
        ("Protected", output::flag(snapshot.protected, "yes")),
        ("Disk", disk_of(snapshot)),
        ("Snapshots", snapshot.members.join(", ")),
        ("Group", output::optional(&snapshot.group)),
        ("Schedule", output::optional(&snapshot.schedule)),
        ("Size", output::size(snapshot.size_bytes)),
        ("Restores to", output::size(snapshot.disk_size_bytes)),
        ("Plugin", snapshot.plugin.clone()),
        ("Profile", output::optional(&snapshot.profile)),
        ("Snapshot id", output::optional(&snapshot.snapshot_id)),
        ("Framework", output::optional(&snapshot.framework)),
        ("Created", output::moment(snapshot.created_at)),
        ("Operation", snapshot.operation.clone()),
    ])
}
