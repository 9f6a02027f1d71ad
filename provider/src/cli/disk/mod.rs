//! `diskward disk`.

mod archive;
mod copying;
mod data;
mod run;
mod show;

use clap::{Subcommand, builder::NonEmptyStringValueParser};

use super::{
    Context, Failure, Outcome,
    args::{self, AssetFilter, Pair, named},
    example,
    output::optional,
    submit::{Destructive, Start},
};
use crate::{
    model::{
        AssetName, FileMode, HolderName, MemberName, MountPoint, PluginName, ProfileName, Refusal,
        Size,
    },
    proto::{
        AdoptDisk, CreateDisk, DestroyDisk, DetachDisk, ExpandDisk, LabelDisk, ListRequest,
        ModifyDisk, PublishDisk, UnpublishDisk, create_disk::Source, submit_request::Request,
    },
};

#[derive(Subcommand)]
pub enum Command {
    /// Create a disk: empty, from a snapshot, or as a clone
    #[command(after_help = example!(
        "disk create data --size 10GiB",
        "disk create copy --from-snapshot nightly"
    ))]
    Create {
        /// The disk's name
        name: AssetName,
        /// Such as 10GiB or 500MB [default for a restore or clone: the source's size]
        #[arg(long, required_unless_present_any = ["from_snapshot", "from_disk"])]
        #[arg(allow_hyphen_values = true)]
        size: Option<Size>,
        #[command(flatten)]
        placement: Placement,
        /// A parameter for the plugin, added to the profile's; may be repeated
        #[arg(long = "param", value_name = "KEY=VALUE", value_parser = args::pair)]
        parameters: Vec<Pair>,
        /// A label of your own, which no plugin sees; may be repeated
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = args::pair)]
        labels: Vec<Pair>,
        /// Restore this snapshot
        #[arg(long, value_name = "SNAPSHOT", conflicts_with = "from_disk")]
        from_snapshot: Option<AssetName>,
        /// Clone this disk
        #[arg(long, value_name = "DISK")]
        from_disk: Option<AssetName>,
        #[command(flatten)]
        start: Start,
    },
    /// List disks, and how full they are
    #[command(after_help = example!("disk list --state ready", "disk list --label team=web"))]
    List {
        #[command(flatten)]
        filter: AssetFilter,
        /// Only those with this label; may be repeated
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = args::pair)]
        labels: Vec<Pair>,
    },
    /// Show a disk, with its usage, its snapshots and its holders
    #[command(after_help = example!("disk show data"))]
    Show {
        /// The disk's name
        name: AssetName,
    },
    /// Destroy a disk and its data, without asking; with trash_for, its data goes later
    #[command(after_help = example!("disk destroy data", "disk destroy data --now"))]
    Destroy {
        /// The disk's name
        name: AssetName,
        /// Refuse unless the disk holds this volume
        // An empty id, from an unset shell variable, must not switch the check off.
        #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
        if_volume_id: Option<String>,
        /// Delete the volume at once, past the trash
        #[arg(long)]
        now: bool,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Make a disk usable on this node, and print its path
    #[command(after_help = example!("disk publish data --holder web", "disk publish db --holder postgres --at /srv/db --owner postgres:postgres --mode 0750"))]
    Publish {
        /// The disk's name
        name: AssetName,
        /// Who uses it; the disk stays published until its last holder unpublishes
        #[arg(long)]
        holder: HolderName,
        #[command(flatten)]
        mount: Mount,
        #[command(flatten)]
        start: Start,
    },
    /// Hold a disk for as long as a command runs
    #[command(after_help = example!("disk run data --at /srv/data -- tar -C /srv/data -czf data.tgz ."))]
    Run(run::Args),
    /// Set or remove a disk's labels
    #[command(after_help = example!("disk label data team=web tier=gold", "disk label data --remove tier"))]
    Label {
        /// The disk's name
        name: AssetName,
        /// A label to set. KEY- removes one
        #[arg(value_name = "KEY=VALUE", required_unless_present = "remove")]
        labels: Vec<String>,
        /// A label to remove; may be repeated
        #[arg(long, value_name = "KEY")]
        remove: Vec<String>,
        #[command(flatten)]
        start: Start,
    },
    /// Release a holder's use of a disk
    #[command(after_help = example!("disk unpublish data --holder web"))]
    Unpublish {
        /// The disk's name
        name: AssetName,
        /// Who no longer uses it
        #[arg(long)]
        holder: HolderName,
        /// Release the holder on this other member of the cluster
        #[arg(long)]
        member: Option<MemberName>,
        /// Try each step of the teardown once and go on whatever the answer; asks first
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        destructive: Destructive,
    },
    #[command(flatten)]
    Data(data::Command),
    /// Grow a disk
    #[command(after_help = example!("disk expand data --size 20GiB", "disk expand data --size +10GiB"))]
    Expand {
        /// The disk's name
        name: AssetName,
        /// The new size, such as 20GiB, or how much to add, such as +10GiB
        #[arg(long, allow_hyphen_values = true, value_parser = new_size)]
        size: ExpandDisk,
        #[command(flatten)]
        start: Start,
    },
    /// Change a disk's mutable parameters
    #[command(after_help = example!("disk modify data --param iops=3000"))]
    Modify {
        /// The disk's name
        name: AssetName,
        /// A parameter to set; may be repeated
        #[arg(long = "param", value_name = "KEY=VALUE", value_parser = args::pair, required = true)]
        parameters: Vec<Pair>,
        #[command(flatten)]
        start: Start,
    },
    /// Refuse to destroy a disk until it is unprotected
    #[command(after_help = example!("disk protect data"))]
    Protect {
        /// The disk's name
        name: AssetName,
        #[command(flatten)]
        start: Start,
    },
    /// Allow a disk to be destroyed again
    #[command(after_help = example!("disk unprotect data"))]
    Unprotect {
        /// The disk's name
        name: AssetName,
        #[command(flatten)]
        start: Start,
    },
    /// Record an existing volume as a disk, which starts protected
    #[command(after_help = example!("disk adopt legacy --volume-id vol-0a1b"))]
    Adopt {
        /// The disk's name
        name: AssetName,
        /// The plugin's id for the volume
        #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
        volume_id: String,
        #[command(flatten)]
        placement: Placement,
        /// The volume's context, if the plugin needs one and cannot report it; may be repeated
        #[arg(long = "context", value_name = "KEY=VALUE", value_parser = args::pair)]
        volume_context: Vec<Pair>,
        #[command(flatten)]
        start: Start,
    },
    /// Drop a disk's record and leave its volume alone; asks first
    #[command(after_help = example!("disk forget legacy --dry-run"))]
    Forget {
        /// The disk's name
        name: AssetName,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Take a disk off a member that is down, so that another can publish it
    #[command(after_help = example!("disk detach data --member node-a"))]
    Detach {
        /// The disk's name
        name: AssetName,
        /// The member; make sure that its machine no longer writes to the disk
        #[arg(long)]
        member: MemberName,
        /// Try the plugin's detach once, and go on whatever the answer
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        destructive: Destructive,
    },
}

#[derive(clap::Args)]
pub struct Placement {
    /// A profile from the sidecar's configuration
    #[arg(long)]
    pub profile: Option<ProfileName>,
    /// The plugin, if there are several and no profile names one
    #[arg(long)]
    pub plugin: Option<PluginName>,
    /// A raw block device instead of a file system
    #[arg(long)]
    pub block: bool,
}

/// How a holder wants the disk.
#[derive(clap::Args)]
pub struct Mount {
    /// Allow no writes
    #[arg(long)]
    read_only: bool,
    /// Mount it at this directory, which must be empty or absent
    #[arg(long, value_name = "DIR", value_parser = mount_point)]
    at: Option<MountPoint>,
    /// The owner of a new disk's root, by name or number
    #[arg(long, value_name = "USER[:GROUP]", value_parser = NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// The mode of a new disk's root, in octal, such as 0750
    #[arg(long)]
    mode: Option<FileMode>,
}

impl Mount {
    fn request(&self, name: &AssetName, holder: &str) -> PublishDisk {
        PublishDisk {
            name: name.to_string(),
            holder: holder.to_owned(),
            read_only: self.read_only,
            at: optional(&self.at),
            owner: optional(&self.owner),
            mode: optional(&self.mode),
            until_exit: false,
        }
    }
}

/// The sidecar has a working directory of its own.
fn mount_point(text: &str) -> Result<MountPoint, Refusal> {
    let absolute = std::path::absolute(text).ok();
    absolute
        .as_ref()
        .and_then(|it| it.to_str())
        .unwrap_or(text)
        .parse()
}

/// The request, less the disk's name.
fn new_size(text: &str) -> Result<ExpandDisk, Refusal> {
    let mut request = ExpandDisk::default();
    match text.trim_start().strip_prefix('+') {
        Some(more) => request.add_bytes = more.parse::<Size>()?.bytes(),
        None => request.size_bytes = text.parse::<Size>()?.bytes(),
    }
    Ok(request)
}

fn label(
    name: &AssetName,
    labels: Vec<String>,
    mut remove: Vec<String>,
) -> Result<LabelDisk, Failure> {
    let mut set = Vec::new();
    for text in labels {
        match (args::pair(&text), text.strip_suffix('-')) {
            (Ok(pair), _) => set.push(pair),
            (_, Some(key)) => remove.push(key.to_owned()),
            (Err(why), None) => return Err(Failure::usage(format!("{text:?} is no label; {why}"))),
        }
    }
    Ok(LabelDisk {
        name: name.to_string(),
        set: args::map(set)?,
        remove,
    })
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        let (start, request) = match self {
            Self::List { filter, labels } => {
                let filter = ListRequest {
                    labels: args::map(labels)?,
                    with_usage: true,
                    ..filter.into()
                };
                return show::list(context, filter).await;
            }
            Self::Show { name } => return show::one(context, &name).await,
            Self::Data(command) => return command.run(context).await,
            Self::Run(command) => return command.run(context).await,
            Self::Label {
                name,
                labels,
                remove,
                start,
            } => (start, Request::LabelDisk(label(&name, labels, remove)?)),
            Self::Create {
                name,
                size,
                placement,
                parameters,
                labels,
                from_snapshot,
                from_disk,
                start,
            } => {
                let create = CreateDisk {
                    name: name.to_string(),
                    size_bytes: size.map_or(0, Size::bytes),
                    profile: optional(&placement.profile),
                    plugin: optional(&placement.plugin),
                    parameters: args::map(parameters)?,
                    block: placement.block,
                    source: source(from_snapshot, from_disk),
                    labels: args::map(labels)?,
                };
                (start, Request::CreateDisk(create))
            }
            Self::Destroy {
                name,
                if_volume_id,
                now,
                destructive,
            } => {
                let destroy = DestroyDisk {
                    name: name.to_string(),
                    if_volume_id: if_volume_id.unwrap_or_default(),
                    now,
                };
                (destructive.start, Request::DestroyDisk(destroy))
            }
            Self::Publish {
                name,
                holder,
                mount,
                start,
            } => (
                start,
                Request::PublishDisk(mount.request(&name, holder.as_str())),
            ),
            Self::Unpublish {
                name,
                holder,
                member,
                force,
                destructive,
            } => {
                let unpublish = UnpublishDisk {
                    name: name.to_string(),
                    holder: holder.to_string(),
                    force,
                    member: optional(&member),
                };
                match force {
                    true => (destructive.asking(), Request::UnpublishDisk(unpublish)),
                    false => (destructive.start, Request::UnpublishDisk(unpublish)),
                }
            }
            Self::Expand { name, size, start } => {
                let name = name.to_string();
                (start, Request::ExpandDisk(ExpandDisk { name, ..size }))
            }
            Self::Modify {
                name,
                parameters,
                start,
            } => {
                let modify = ModifyDisk {
                    name: name.to_string(),
                    parameters: args::map(parameters)?,
                };
                (start, Request::ModifyDisk(modify))
            }
            Self::Protect { name, start } => (start, Request::ProtectDisk(named(name))),
            Self::Unprotect { name, start } => (start, Request::UnprotectDisk(named(name))),
            Self::Adopt {
                name,
                volume_id,
                placement,
                volume_context,
                start,
            } => {
                let adopt = AdoptDisk {
                    name: name.to_string(),
                    volume_id,
                    plugin: optional(&placement.plugin),
                    profile: optional(&placement.profile),
                    block: placement.block,
                    context: args::map(volume_context)?,
                };
                (start, Request::AdoptDisk(adopt))
            }
            Self::Detach {
                name,
                member,
                force,
                destructive,
            } => {
                let detach = DetachDisk {
                    name: name.to_string(),
                    member: member.to_string(),
                    force,
                };
                (destructive.asking(), Request::DetachDisk(detach))
            }
            Self::Forget { name, destructive } => {
                (destructive.asking(), Request::ForgetDisk(named(name)))
            }
        };
        start.run(context, request).await
    }
}

pub fn source(snapshot: Option<AssetName>, disk: Option<AssetName>) -> Option<Source> {
    let snapshot = snapshot.map(|name| Source::FromSnapshot(name.to_string()));
    snapshot.or(disk.map(|name| Source::FromDisk(name.to_string())))
}
