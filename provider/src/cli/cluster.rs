//! `diskward cluster`.

use std::path::PathBuf;

use clap::Subcommand;

use super::{
    Context, Outcome,
    args::named,
    example,
    output::{flag, phrase},
    submit::Start,
};
use crate::{
    model::MemberName,
    proto::{Member, submit_request::Request},
    serve,
};

#[derive(Subcommand)]
pub enum Command {
    /// List the members, with their leases and shares
    #[command(after_help = example!("cluster members"))]
    Members,
    /// Move a member's shared work to the others, and give it no more
    #[command(after_help = example!("cluster drain node-a"))]
    Drain(Change),
    /// Let a drained member take shared work again
    #[command(after_help = example!("cluster undrain node-a"))]
    Undrain(Change),
    /// Take a member that has stopped for good off the list
    #[command(after_help = example!("cluster remove node-a"))]
    Remove(Change),
    /// Move a stopped sidecar's SQLite ledger into the cluster
    #[command(after_help = example!("cluster import --config /etc/diskward/diskward.toml"))]
    Import {
        /// The sidecar's configuration, with `[cluster]` added
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
}

#[derive(clap::Args)]
pub struct Change {
    /// The member's name
    member: MemberName,
    #[command(flatten)]
    start: Start,
}

impl Command {
    pub async fn run(self, context: &Context) -> Outcome {
        let (change, request): (_, fn(_) -> _) = match self {
            Self::Members => {
                let members = context.client()?.members().await?;
                let header = [
                    "NAME",
                    "STATE",
                    "LEASE AGE",
                    "SHARE",
                    "WORK",
                    "SHARED PLUGINS",
                    "NOTE",
                ];
                return context.list(&members, header, row);
            }
            Self::Import { config } => {
                return context.show(&serve::import(&config).await?, |done| {
                    let what = match done.records {
                        Some(count) => format!("moved {count} records"),
                        None => "an earlier run moved the records".to_owned(),
                    };
                    format!(
                        "{what} into {}; start the sidecar to join as {}",
                        done.ledger, done.member
                    )
                });
            }
            Self::Drain(change) => (change, Request::DrainMember),
            Self::Undrain(change) => (change, Request::UndrainMember),
            Self::Remove(change) => (change, Request::RemoveMember),
        };
        change
            .start
            .run(context, request(named(change.member)))
            .await
    }
}

fn row(member: &Member) -> [String; 7] {
    let age = member
        .lease_age_ms
        .map(|ms| format!("{:.1}s", ms as f64 / 1000.0));
    let stale = format!("disks with stale mounts: {}", member.stale_disks);
    [
        member.name.clone(),
        member.state.clone(),
        age.unwrap_or_default(),
        format!("{:.0}%", member.share * 100.0),
        member.work.to_string(),
        member.plugins.join(","),
        phrase(
            [
                flag(member.draining, "drained"),
                flag(member.stale_disks > 0, &stale),
            ],
            "; ",
        ),
    ]
}
