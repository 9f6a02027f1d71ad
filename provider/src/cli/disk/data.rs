//! The commands that give a disk another name or volume, or take its data out or in.

use std::path::PathBuf;

use clap::Subcommand;

use super::{
    Placement,
    archive::{Input, Output},
    copying,
};
use crate::{
    cli::{
        Context, Outcome,
        args::{self, Pair},
        example,
        output::optional,
        submit::{Destructive, Start},
    },
    model::{AssetName, PluginName, ProfileName, Size},
    proto::{CreateDisk, ExportDisk, MoveDisk, RestoreDisk, submit_request::Request},
};

#[derive(Subcommand)]
pub enum Command {
    /// Give a disk another name
    #[command(after_help = example!("disk rename data old-data"))]
    Rename {
        /// The disk's name
        name: AssetName,
        /// Its new name
        new_name: AssetName,
        #[command(flatten)]
        start: Start,
    },
    /// Replace a disk's data with a snapshot's; asks first
    #[command(after_help = example!("disk restore data --snapshot nightly --yes"))]
    Restore {
        /// The disk's name; it keeps that, its labels and its path
        name: AssetName,
        /// A snapshot, or a group that has one of this disk
        #[arg(long)]
        snapshot: AssetName,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Copy a disk to another plugin or profile, verify the copy, and switch to it
    #[command(after_help = example!("disk move data --plugin nfs", "disk move data --profile fast"))]
    Move {
        /// The disk's name; it keeps that, its labels and its path
        name: AssetName,
        /// The plugin to move it to
        #[arg(long, required_unless_present = "profile")]
        plugin: Option<PluginName>,
        /// The profile to give it
        #[arg(long)]
        profile: Option<ProfileName>,
        /// The new volume's size [default: the disk's]
        #[arg(long, allow_hyphen_values = true)]
        size: Option<Size>,
        /// A parameter for the new volume, added to the profile's; may be repeated
        #[arg(long = "param", value_name = "KEY=VALUE", value_parser = args::pair)]
        parameters: Vec<Pair>,
        #[command(flatten)]
        destructive: Destructive,
    },
    /// Write a disk's files as a tar, or a block disk as a raw image
    #[command(after_help = example!("disk export data --output data.tar.zst", "disk export data --output - | ssh other diskward disk import data --input - --size 10GiB"))]
    Export {
        /// The disk's name
        name: AssetName,
        /// A new file, compressed if it ends in .zst or .gz; - writes to standard output
        #[arg(long, short, value_name = "FILE")]
        output: PathBuf,
        /// Read a held disk as it is, and not from a snapshot; its files may be from different moments
        #[arg(long)]
        live: bool,
    },
    /// Create a disk from a tar, a directory, or with --block a raw image
    #[command(after_help = example!("disk import data --input data.tar.zst --size 10GiB", "disk import db --input /var/lib/docker/volumes/db/_data --size 10GiB"))]
    Import {
        /// The new disk's name
        name: AssetName,
        /// A directory, or a file that is compressed if it ends in .zst or .gz; - reads standard input
        #[arg(long, short, value_name = "FILE")]
        input: PathBuf,
        /// Such as 10GiB or 500MB
        #[arg(long, allow_hyphen_values = true)]
        size: Size,
        #[command(flatten)]
        placement: Placement,
        /// A parameter for the plugin, added to the profile's; may be repeated
        #[arg(long = "param", value_name = "KEY=VALUE", value_parser = args::pair)]
        parameters: Vec<Pair>,
        /// A label of your own, which no plugin sees; may be repeated
        #[arg(long = "label", value_name = "KEY=VALUE", value_parser = args::pair)]
        labels: Vec<Pair>,
    },
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        match self {
            Self::Rename {
                name,
                new_name,
                start,
            } => {
                start
                    .run(context, Request::RenameDisk(args::rename(name, new_name)))
                    .await
            }
            Self::Restore {
                name,
                snapshot,
                destructive,
            } => {
                let (name, snapshot) = (name.to_string(), snapshot.to_string());
                destructive
                    .asking()
                    .run(
                        context,
                        Request::RestoreDisk(RestoreDisk { name, snapshot }),
                    )
                    .await
            }
            Self::Move {
                name,
                plugin,
                profile,
                size,
                parameters,
                destructive,
            } => {
                let request = MoveDisk {
                    name: name.to_string(),
                    plugin: optional(&plugin),
                    profile: optional(&profile),
                    size_bytes: size.map_or(0, Size::bytes),
                    parameters: args::map(parameters)?,
                };
                destructive
                    .start
                    .run(context, Request::MoveDisk(request))
                    .await
            }
            Self::Export { name, output, live } => {
                copying::export(
                    context,
                    ExportDisk {
                        name: name.to_string(),
                        live,
                    },
                    Output::open(&output)?,
                )
                .await
            }
            Self::Import {
                name,
                input,
                size,
                placement,
                parameters,
                labels,
            } => {
                let disk = CreateDisk {
                    name: name.to_string(),
                    size_bytes: size.bytes(),
                    profile: optional(&placement.profile),
                    plugin: optional(&placement.plugin),
                    parameters: args::map(parameters)?,
                    block: placement.block,
                    source: None,
                    labels: args::map(labels)?,
                };
                copying::import(context, disk, Input::open(&input)?).await
            }
        }
    }
}
