//! `diskward cluster`.

use std::path::{Path, PathBuf};

use clap::Subcommand;

use super::{
    Context, Outcome,
    args::named,
    example,
    output::{self, flag, phrase},
    plugin::amounts,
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
    #[command(after_help = example!(
        "cluster import --config /etc/diskward/diskward.toml --dry-run",
        "cluster import --config /etc/diskward/diskward.toml"
    ))]
    Import {
        /// The sidecar's configuration, with `[cluster]` added
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Say what it would do and change nothing; the sidecar may still be running
        #[arg(long)]
        dry_run: bool,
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
            Self::Import { config, dry_run } => return import(context, &config, dry_run).await,
            Self::Drain(change) => (change, Request::DrainMember),
            Self::Undrain(change) => (change, Request::UndrainMember),
            Self::Remove(change) => (change, Request::RemoveMember),
        };
        let Change { member, start } = change;
        start.run(context, request(named(member))).await
    }
}

async fn import(context: &Context, config: &Path, dry_run: bool) -> Outcome {
    let imported = serve::import(config, dry_run, |plan| {
        for plugin in &plan.plugins {
            let (name, member, tally) = (&plugin.name, &plan.member, plugin.tally);
            let why = match (plugin.is_configured, plugin.scope_is_written) {
                (true, true) => "",
                (true, false) => " by default, since none is written",
                (false, _) => " by default, since it is not in the configuration",
            };
            let meaning = match plugin.scope {
                "shared" => format!(
                    "Any member may work on them and publish them, so {name} must be the same storage on every member."
                ),
                _ => format!(
                    "Only {member} can work on them or publish them, and nobody takes over while it is down.\n  \
                     If every member reaches this storage, set scope = \"shared\" in [plugins.{name}]. \
                     After the import, that also takes `diskward plugin move-records {name}`."
                ),
            };
            let text = format!(
                "plugin {name}: {}, with the scope {}{why}.\n  {meaning}",
                amounts(tally.disks, tally.snapshots, tally.unfinished),
                plugin.scope
            );
            // A script's log, too, should show a scope that nobody chose.
            match context.json {
                false => drop(output::print(text)),
                true if !plugin.scope_is_written => output::note(text),
                true => {}
            }
        }
    });
    context.show(&imported.await?, |done| {
        let (ledger, member) = (&done.ledger, &done.member);
        let join = format!("start the sidecar to join as {member}");
        match done.records {
            Some(count) if dry_run => {
                format!("would move {count} records into {ledger}; nothing was changed")
            }
            Some(count) => format!("moved {count} records into {ledger}; {join}"),
            None => format!("an earlier run moved the records into {ledger}; {join}"),
        }
    })
}

fn row(member: &Member) -> [String; 7] {
    let age = member
        .lease_age_ms
        .map(|ms| format!("{:.1}s", ms as f64 / 1000.0));
    let stale = format!("disks with stale mounts: {}", member.stale_disks);
    let notes = [
        flag(member.draining, "drained"),
        flag(member.stale_disks > 0, &stale),
    ];
    [
        member.name.clone(),
        member.state.clone(),
        age.unwrap_or_default(),
        format!("{:.0}%", member.share * 100.0),
        member.work.to_string(),
        member.plugins.join(","),
        phrase(notes, "; "),
    ]
}
