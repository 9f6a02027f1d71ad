//! `diskward reconcile`.

use std::path::PathBuf;

use serde::Serialize;

use super::{
    Context, Exit, Failure, Outcome,
    output::{self, flag, optional, phrase},
};
use crate::{
    model::{PluginName, Text},
    proto::{Finding, Listing},
    serve::{self, Source},
};

#[derive(clap::Args)]
pub struct Args {
    /// Only this plugin
    #[arg(long)]
    plugin: Option<PluginName>,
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
                let socket = context.options.socket.clone();
                serve::reconcile_offline(Source::File { path, socket }, self.plugin.as_ref())
                    .await?
            }
            None => {
                let client = context.client()?;
                (
                    client.reconcile(plugin).await?,
                    client.findings().all().await?,
                )
            }
        };
        if let Some(plugin) = plugin {
            plugins.retain(|listing| listing.name == plugin);
            findings.retain(|finding| finding.plugin == plugin);
            if plugins.is_empty() {
                return Err(Failure::usage(format!(
                    "there is no plugin {plugin}; name one from the configuration"
                )));
            }
        }
        let report = Report { plugins, findings };
        context.show(&report, Report::describe)?;
        let settled = report.findings.is_empty() && !report.is_incomplete();
        Ok(if settled { Exit::Done } else { Exit::Unsettled })
    }
}

impl Report {
    fn is_incomplete(&self) -> bool {
        let mut listings = self
            .plugins
            .iter()
            .flat_map(|p| [&p.listing, &p.snapshot_listing]);
        listings.any(|listing| listing == "incomplete")
    }

    fn describe(&self) -> String {
        let listings = self.plugins.iter().map(|plugin| {
            let seen = |listing: &str, count| match listing {
                "complete" | "incomplete" => format!("{count}, {listing}"),
                _ => listing.to_owned(),
            };
            let notes = [
                optional(&plugin.detail),
                flag(
                    plugin.checked_by_id > 0,
                    &format!("{} checked by id", plugin.checked_by_id),
                ),
                flag(
                    plugin.unchecked > 0,
                    &format!("{} not checked", plugin.unchecked),
                ),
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
        let findings = self.findings.iter().map(describe);
        phrase(
            [table]
                .into_iter()
                .chain(findings)
                .chain([format!("{verdict}{caveat}.")]),
            "\n\n",
        )
    }
}

/// A block rather than a row, so that the repair is never wrapped and can be copied.
fn describe(finding: &Finding) -> String {
    let subjects = [
        ("disk", &finding.disk),
        ("snapshot", &finding.snapshot),
        ("volume", &finding.volume_id),
        ("snapshot id", &finding.snapshot_id),
        ("leftover", &finding.leftover),
    ];
    let subjects = subjects
        .iter()
        .filter_map(|(what, id)| Some(format!("{what} {}", id.as_ref()?)));
    let lines = [
        format!(
            "{} on {}: {}",
            finding.kind,
            finding.plugin,
            phrase(subjects, ", ")
        ),
        finding.detail.clone(),
        flag(
            finding.since.is_some(),
            &format!("since:  {}", output::moment(finding.since)),
        ),
        flag(
            !finding.repair.is_empty(),
            &format!("repair: {}", finding.repair),
        ),
    ];
    phrase(lines.map(|line| Text::new(line).to_string()), "\n  ")
}
