//! `diskward reconcile`.

use std::path::PathBuf;

use serde::Serialize;

use super::{
    Context, Exit, Failure, Outcome,
    output::{self, flag, labelled, optional, phrase},
};
use crate::{
    model::PluginName,
    proto::{Finding, Listing},
    serve::{self, Source},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this plugin
    #[arg(long)]
    plugin: Option<PluginName>,
    /// Show what the last round found instead of starting one, which read-only access allows
    #[arg(long, conflicts_with = "offline")]
    last: bool,
    /// Report while the sidecar is stopped, changing nothing
    #[arg(long, requires = "config")]
    offline: bool,
    /// The stopped sidecar's configuration
    #[arg(long, requires = "offline", value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    plugins: Vec<Listing>,
    findings: Vec<Finding>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let plugin = self.plugin.as_ref().map(PluginName::as_str);
        let (mut plugins, mut findings) = match self.config {
            Some(path) => {
                let socket = context.socket_for(&path);
                serve::reconcile_offline(Source::File { path, socket }, self.plugin.as_ref())
                    .await?
            }
            None => {
                let client = context.client()?;
                let listings = match self.last {
                    true => client
                        .status()
                        .await?
                        .plugins
                        .into_iter()
                        .filter_map(|it| it.reconciled)
                        .collect(),
                    false => client.reconcile(plugin).await?,
                };
                (listings, client.findings().all().await?)
            }
        };
        if let Some(plugin) = plugin {
            plugins.retain(|listing| listing.name == plugin);
            findings.retain(|finding| finding.plugin == plugin);
            if plugins.is_empty() && !self.last {
                return Err(Failure::usage(format!(
                    "there is no plugin {plugin}; name one from the configuration"
                )));
            }
        }
        let report = Report { plugins, findings };
        context.show(&report, Report::describe)?;
        let is_clean = report.findings.is_empty() && !report.is_incomplete();
        Ok(Exit::done_if(is_clean))
    }
}

impl Report {
    fn is_incomplete(&self) -> bool {
        (self.plugins.iter())
            .any(|it| it.listing == "incomplete" || it.snapshot_listing == "incomplete")
    }

    fn describe(&self) -> String {
        let listings = self.plugins.iter().map(|plugin| {
            let seen = |listing: &str, count| match listing {
                "complete" | "incomplete" => format!("{count}, {listing}"),
                _ => listing.to_owned(),
            };
            let counted = |count, what| flag(count > 0, &format!("{count} {what}"));
            let notes = [
                optional(&plugin.detail),
                counted(plugin.checked_by_id, "checked by id"),
                counted(plugin.unchecked, "not checked"),
            ];
            [
                plugin.name.clone(),
                seen(&plugin.listing, plugin.volumes),
                seen(&plugin.snapshot_listing, plugin.snapshots),
                phrase(notes, "; "),
            ]
        });
        let verdict = match self.findings.len() {
            0 => "No findings".to_owned(),
            1 => "1 finding".to_owned(),
            count => format!("{count} findings"),
        };
        let caveat = flag(self.is_incomplete(), ", but a listing is incomplete");
        let table = output::table(["PLUGIN", "VOLUMES", "SNAPSHOTS", "NOTE"], listings);
        let findings = phrase(self.findings.iter().map(describe), "\n\n");
        phrase([table, findings, format!("{verdict}{caveat}.")], "\n\n")
    }
}

/// A block rather than a row, so that the repair is never wrapped and can be copied.
fn describe(finding: &Finding) -> String {
    let subjects = [
        labelled("disk", &finding.disk),
        labelled("snapshot", &finding.snapshot),
        labelled("volume", &finding.volume_id),
        labelled("snapshot id", &finding.snapshot_id),
        labelled("leftover", &finding.leftover),
    ];
    let title = format!("{} on {}", finding.kind, finding.plugin);
    let since = finding.since.map(|at| output::moment(Some(at)));
    let repair = Some(&finding.repair).filter(|it| !it.is_empty());
    let lines = [
        phrase([title, phrase(subjects, ", ")], ": "),
        finding.detail.clone(),
        labelled("since: ", &since),
        labelled("repair:", &repair),
    ];
    output::safe_phrase(lines, "\n  ")
}
