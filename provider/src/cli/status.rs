//! `diskward status`: the sidecar as a whole.

use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    Context, Exit, Failure, Outcome,
    context::PATIENCE,
    output::{self, flag, optional, phrase},
};
use crate::{
    model::Text,
    proto::{PluginStatus, Status},
};

const STARTING_POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    /// For a monitor: print one line, and exit 3 unless the sidecar is healthy
    #[arg(long)]
    check: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let status = fetch(context).await?;
        context.show(&as_json(&status)?, |_| match self.check {
            true => phrase(
                [
                    health(&status).to_owned(),
                    output::safe_phrase(problems(&status), "; "),
                ],
                ": ",
            ),
            false => describe(&status),
        })?;
        let is_well = status.healthy && (!self.check || health(&status) == "healthy");
        if context.json && !is_well {
            problems(&status).for_each(|problem| output::note(Text::new(problem)));
        }
        Ok(Exit::done_if(is_well))
    }
}

fn health(status: &Status) -> &str {
    match (status.health.as_str(), status.healthy) {
        // A member of the cluster that is yet to be upgraded has no word for it.
        ("", true) => "healthy",
        ("", false) => "unhealthy",
        (word, _) => word,
    }
}

/// The message cannot have null for a count.
fn as_json(status: &Status) -> Result<Value, Failure> {
    let mut json = serde_json::to_value(status)?;
    for (nth, _) in status
        .plugins
        .iter()
        .enumerate()
        .filter(|(_, it)| it.counts_unknown)
    {
        for key in ["pending", "leftovers", "findings"] {
            json["plugins"][nth][key] = Value::Null;
        }
    }
    Ok(json)
}

/// The status, after giving a sidecar that has only just started a moment to get ready.
pub async fn fetch(context: &Context) -> Result<Status, Failure> {
    let client = context.client()?;
    let deadline = Instant::now() + PATIENCE;
    loop {
        let status = client.status().await?;
        let started = status.started_at.map_or(0, |time| time.seconds);
        let uptime = jiff::Timestamp::now().as_second().abs_diff(started);
        if !is_starting(&status) || uptime > PATIENCE.as_secs() || Instant::now() >= deadline {
            return Ok(status);
        }
        sleep(STARTING_POLL).await;
    }
}

fn is_starting(status: &Status) -> bool {
    status.not_ready.is_some() || status.plugins.iter().any(|plugin| plugin.starting)
}

pub fn plugin_state(plugin: &PluginStatus) -> String {
    let state = match (plugin.up, plugin.stopped) {
        (true, _) => "up",
        (false, true) => "stopped",
        (false, false) => "down",
    };
    let paused = flag(plugin.paused.is_some(), "paused");
    let outdated = flag(plugin.outdated.is_some(), "outdated");
    phrase([state.to_owned(), paused, outdated], ", ")
}

fn ledger_format(status: &Status) -> String {
    match (status.ledger_format, status.members_to_upgrade.join(", ")) {
        (0, _) => String::new(),
        (format, older) if older.is_empty() => format.to_string(),
        (format, older) => {
            format!("{format}, until these members are upgraded or removed: {older}")
        }
    }
}

fn describe(status: &Status) -> String {
    let health = health(status);
    let uptime = output::age(status.started_at);
    let summary = format!("{health}, version {}, up {uptime}", status.version);
    let sidecar = [
        ("Sidecar", summary),
        ("Member", status.member.clone()),
        ("Ledger", status.ledger.clone()),
        ("Format", ledger_format(status)),
    ];
    let front_ends = status.front_ends.iter().map(|front_end| {
        let state = if front_end.up { "up" } else { "down" };
        let detail = phrase([state.to_owned(), front_end.detail.clone()], ", ");
        (front_end.name.as_str(), detail)
    });
    let header = [
        "PLUGIN",
        "STATE",
        "RESTARTS",
        "PENDING",
        "OLDEST",
        "LEFTOVERS",
        "FINDINGS",
        "RECONCILED",
    ];
    let plugins = status.plugins.iter().map(|plugin| {
        let reconciled = (plugin.reconciled.as_ref())
            .map(|round| format!("{}, {}", output::relative(round.at), round.listing));
        let count = |count: u64| match plugin.counts_unknown {
            true => "unknown".to_owned(),
            false => count.to_string(),
        };
        [
            plugin.name.clone(),
            plugin_state(plugin),
            flag(plugin.supervised, &plugin.restarts.to_string()),
            count(plugin.pending),
            output::age(plugin.oldest_pending_at),
            count(plugin.leftovers),
            count(plugin.findings),
            optional(&reconciled),
        ]
    });
    let sections = [
        output::fields(sidecar.into_iter().chain(front_ends)),
        output::table(header, plugins),
        output::safe_phrase(problems(status), "\n"),
    ];
    phrase(sections, "\n\n")
}

/// Whatever needs an operator's attention, one line each.
fn problems(status: &Status) -> impl Iterator<Item = String> {
    let not_ready = (status.not_ready.iter()).map(|why| format!("not ready: {why}"));
    not_ready
        .chain(status.problems.iter().cloned())
        .chain(status.plugins.iter().flat_map(|plugin| {
            let PluginStatus { name, endpoint, .. } = plugin;
            let down = (!plugin.up).then(|| {
                let since = output::labelled(" for", &plugin.since.map(|at| output::age(Some(at))));
                let why = optional(&plugin.error);
                format!("plugin {name} at {endpoint} is down{since}: {why}")
            });
            let paused = plugin.paused.as_ref().map(|why| {
                format!(
                    "plugin {name} is paused: {why}; `diskward plugin resume {name}` resumes it"
                )
            });
            let stuck = (plugin.outdated.iter().chain(&plugin.stuck))
                .map(move |work| format!("plugin {name}: {work}"));
            down.into_iter().chain(paused).chain(stuck)
        }))
}
