//! `diskward disk`.

use clap::{Subcommand, builder::NonEmptyStringValueParser};

use super::{
    Context, Outcome,
    args::{self, AssetFilter, Pair, named},
    example,
    output::{self, flag, optional, phrase, word},
    submit::{Destructive, Start},
};
use crate::{
    model::{AssetName, HolderName, MemberName, PluginName, ProfileName, Size},
    proto::{
        AdoptDisk, CreateDisk, DestroyDisk, DetachDisk, Disk, ExpandDisk, ModifyDisk, PublishDisk,
        UnpublishDisk, Usage, create_disk::Source, submit_request::Request,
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
        /// Restore this snapshot
        #[arg(long, value_name = "SNAPSHOT", conflicts_with = "from_disk")]
        from_snapshot: Option<AssetName>,
        /// Clone this disk
        #[arg(long, value_name = "DISK")]
        from_disk: Option<AssetName>,
        #[command(flatten)]
        start: Start,
    },
    /// List disks
    #[command(after_help = example!("disk list --state ready"))]
    List(AssetFilter),
    /// Show a disk, its holders and its usage
    #[command(after_help = example!("disk show data"))]
    Show {
        /// The disk's name
        name: AssetName,
    },
    /// Destroy a disk and its data, without asking
    #[command(after_help = example!("disk destroy data"))]
    Destroy {
        /// The disk's name
        name: AssetName,
        /// Refuse unless the disk holds this volume
        // An empty id, from an unset shell variable, must not switch the check off.
        #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
        if_volume_id: Option<String>,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Make a disk usable on this node, and print its path
    #[command(after_help = example!("disk publish data --holder web"))]
    Publish {
        /// The disk's name
        name: AssetName,
        /// Who uses it; the disk stays published until its last holder unpublishes
        #[arg(long)]
        holder: HolderName,
        /// Allow no writes
        #[arg(long)]
        read_only: bool,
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
    /// Grow a disk
    #[command(after_help = example!("disk expand data --size 20GiB"))]
    Expand {
        /// The disk's name
        name: AssetName,
        /// The new size, such as 20GiB
        #[arg(long, allow_hyphen_values = true)]
        size: Size,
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

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        let (start, request) = match self {
            Self::List(filter) => return list(context, filter).await,
            Self::Show { name } => {
                return context.show(&context.client()?.disk(name.as_str()).await?, describe);
            }
            Self::Create {
                name,
                size,
                placement,
                parameters,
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
                };
                (start, Request::CreateDisk(create))
            }
            Self::Destroy {
                name,
                if_volume_id,
                destructive,
            } => {
                let destroy = DestroyDisk {
                    name: name.to_string(),
                    if_volume_id: if_volume_id.unwrap_or_default(),
                };
                (destructive.start, Request::DestroyDisk(destroy))
            }
            Self::Publish {
                name,
                holder,
                read_only,
                start,
            } => {
                let publish = PublishDisk {
                    name: name.to_string(),
                    holder: holder.to_string(),
                    read_only,
                };
                (start, Request::PublishDisk(publish))
            }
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
                let expand = ExpandDisk {
                    name: name.to_string(),
                    size_bytes: size.bytes(),
                };
                (start, Request::ExpandDisk(expand))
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

async fn list(context: &Context, filter: AssetFilter) -> Outcome {
    let disks = context.client()?.disks(filter.into()).all().await?;
    let header = ["NAME", "STATE", "SIZE", "PLUGIN", "HOLDERS", "VOLUME ID"];
    context.list(&disks, header, |disk| {
        [
            disk.name.clone(),
            word(disk.state()),
            output::size(disk.size_bytes),
            disk.plugin.clone(),
            disk.holders.join(","),
            optional(&disk.volume_id),
        ]
    })
}

fn describe(disk: &Disk) -> String {
    let kind = if disk.block { "block" } else { "mount" };
    let access = [
        kind.into(),
        optional(&disk.fs_type),
        disk.access_mode.clone(),
    ];
    let usage = disk.usage.clone().unwrap_or_default();
    let fields = output::fields([
        ("Disk", disk.name.clone()),
        ("State", word(disk.state())),
        ("Protected", flag(disk.protected, "yes")),
        ("Scratch", flag(disk.scratch, "yes, from a plugin check")),
        ("Size", output::size(disk.size_bytes)),
        ("Usage", describe_usage(&usage)),
        ("Condition", optional(&usage.condition)),
        ("Plugin", disk.plugin.clone()),
        ("Profile", optional(&disk.profile)),
        ("Volume id", optional(&disk.volume_id)),
        ("CSI name", optional(&disk.csi_name)),
        ("Access", phrase(access, ", ")),
        ("Parameters", output::pairs(&disk.parameters)),
        ("Modified", output::pairs(&disk.mutable_parameters)),
        ("From snapshot", optional(&disk.from_snapshot)),
        ("From disk", optional(&disk.from_disk)),
        ("Made by", optional(&disk.made_by)),
        ("Framework", optional(&disk.framework)),
        ("Member", optional(&disk.member)),
        ("Created", output::moment(disk.created_at)),
        ("Operation", disk.operation.clone()),
    ]);
    if disk.holds.is_empty() {
        return fields;
    }
    let holds = disk.holds.iter().map(|hold| {
        let differs = "mount flags differ from the profile's";
        let state = [
            hold.state.clone(),
            flag(hold.read_only, "read-only"),
            flag(hold.mount_flags_differ, differs),
        ];
        [
            hold.holder.clone(),
            hold.member.clone(),
            phrase(state, ", "),
            output::age(hold.since),
            optional(&hold.path),
        ]
    });
    let holds = output::table(["HOLDER", "MEMBER", "STATE", "AGE", "PATH"], holds);
    format!("{fields}\n\n{holds}")
}

fn describe_usage(usage: &Usage) -> String {
    let bytes = |count: Option<u64>, what| Some(format!("{} {what}", output::bytes(count?)));
    let inodes = usage.used_inodes.zip(usage.total_inodes);
    let parts = [
        bytes(usage.used_bytes, "used"),
        bytes(usage.available_bytes, "free"),
        bytes(usage.total_bytes, "in all"),
        inodes.map(|(used, total)| format!("{used} of {total} inodes")),
    ];
    phrase(parts.into_iter().flatten(), ", ")
}
