//! `diskward plugin restart`, `stop`, `start` and `logs`.

use std::time::Duration;

use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::{Context, Exit, Failure, Outcome, output};
use crate::{
    client::Client,
    model::{PluginName, Text},
    proto::{LogLine, PluginAction},
};

const POLL: Duration = Duration::from_millis(100);
/// How long the mounts are given, once the plugin is up.
const REPAIRS: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// The plugin's name in the configuration
    plugin: PluginName,
}

#[derive(Serialize)]
struct Report {
    plugin: String,
    up: bool,
    /// The disks whose mounts were broken, and are sound again.
    repaired: Vec<String>,
    broken: Vec<String>,
}

impl Args {
    pub async fn run(self, context: &Context, action: PluginAction) -> Outcome {
        let (client, plugin) = (context.client()?, self.plugin.as_str());
        let mut seen = client.plugin_log(plugin, None).await?.pop();
        let report = tokio::select! {
            report = control(&client, plugin, action) => report,
            failure = async {
                loop {
                    sleep(POLL).await;
                    if let Err(failure) = narrate(&client, plugin, &mut seen).await {
                        break failure;
                    }
                }
            } => Err(failure),
        };
        let _ = narrate(&client, plugin, &mut seen).await;
        let report = report?;
        context.show(&report, |it| {
            let state = if it.up { "up" } else { "stopped" };
            output::fields([
                ("Plugin", format!("{plugin} is {state}")),
                ("Repaired", it.repaired.join(", ")),
                ("Broken", it.broken.join(", ")),
            ])
        })?;
        if !report.repaired.is_empty() {
            output::note("restart whatever was using the repaired disks, which has the old mounts");
        }
        Ok(Exit::done_if(!report.up || report.broken.is_empty()))
    }
}

/// Passes on what the sidecar does, such as the progress of a pull.
async fn narrate(client: &Client, plugin: &str, seen: &mut Option<LogLine>) -> Result<(), Failure> {
    for line in client.plugin_log(plugin, seen.as_ref()).await? {
        if line.from_sidecar {
            output::note(Text::new(&line.text));
        }
        *seen = Some(line);
    }
    Ok(())
}

async fn control(client: &Client, plugin: &str, action: PluginAction) -> Result<Report, Failure> {
    let mut report = Report {
        plugin: plugin.to_owned(),
        up: action != PluginAction::Stop,
        repaired: Vec::new(),
        broken: client.control_plugin(plugin, action).await?.broken_disks,
    };
    if !report.up {
        return Ok(report);
    }
    wait_until_up(client, plugin).await?;
    let deadline = Instant::now() + REPAIRS;
    while !report.broken.is_empty() && Instant::now() < deadline {
        sleep(POLL).await;
        let findings = client.findings().all().await?;
        let mounts = Vec::from_iter(findings.iter().filter(|it| it.kind == "broken_mount"));
        let is_sound = |disk: &mut String| mounts.iter().all(|it| it.disk.as_ref() != Some(disk));
        (report.repaired).extend(report.broken.extract_if(.., is_sound));
    }
    Ok(report)
}

async fn wait_until_up(client: &Client, plugin: &str) -> Result<(), Failure> {
    loop {
        let mut plugins = client.status().await?.plugins.into_iter();
        let status = plugins.find(|it| it.name == plugin).unwrap_or_default();
        if status.up {
            return Ok(());
        }
        if !status.starting {
            let why = status.error.unwrap_or_default();
            let message = format!(
                "plugin {plugin} is not up: {why}\n`diskward plugin logs {plugin}` shows its output"
            );
            return Err(Failure::new(Exit::Failed, "plugin_down", message));
        }
        sleep(POLL).await;
    }
}

#[derive(clap::Args)]
pub struct Logs {
    /// The plugin's name in the configuration
    plugin: PluginName,
    /// Start with only this many of the latest lines
    #[arg(long, short = 'n', value_name = "N")]
    lines: Option<usize>,
    /// Keep printing lines as they come; with --json, each is an object on a line of its own
    #[arg(long, short)]
    follow: bool,
}

impl Logs {
    pub async fn run(self, context: &Context) -> Outcome {
        let (client, plugin) = (context.client()?, self.plugin.as_str());
        let mut lines = client.plugin_log(plugin, None).await?;
        let mut seen = lines.last().cloned();
        lines.drain(
            ..self
                .lines
                .map_or(0, |count| lines.len().saturating_sub(count)),
        );
        if context.json && !self.follow {
            return output::print_json(&lines).map(|()| Exit::Done);
        }
        loop {
            for line in &lines {
                let text = match (context.json, line.from_sidecar) {
                    (true, _) => output::safe_json(&serde_json::to_string(line)?),
                    (false, true) => format!("[diskward] {}", Text::new(&line.text)),
                    (false, false) => Text::new(&line.text).to_string(),
                };
                if !output::deliver(text)? {
                    return Ok(Exit::Done);
                }
            }
            if !self.follow {
                return Ok(Exit::Done);
            }
            sleep(POLL * 2).await;
            lines = client.plugin_log(plugin, seen.as_ref()).await?;
            seen = lines.last().cloned().or(seen);
        }
    }
}
