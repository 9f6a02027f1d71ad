//! Plugins' and members' health, and how much a reconciliation saw.

use super::{text, timestamp};
use crate::{
    engine::{MemberView, PluginStatus, Report},
    plugin::{Coverage, LogLine},
    proto,
};

pub fn plugin(status: PluginStatus) -> proto::PluginStatus {
    let (counts_unknown, load) = (status.load.is_none(), status.load.unwrap_or_default());
    let unconfigured = proto::PluginStatus {
        name: status.name.to_string(),
        error: Some(
            "it has unfinished work, but is not in the configuration; put it back or, if it was renamed, see `diskward reconcile`".to_owned(),
        ),
        paused: text(load.paused.as_ref()),
        pending: load.backlog.pending,
        oldest_pending_at: load.oldest_pending_at.and_then(timestamp),
        leftovers: load.backlog.leftovers,
        findings: load.backlog.findings.values().sum(),
        stuck: load.stuck, counts_unknown,
        ..Default::default()
    };
    let Some(hosting) = status.hosting else {
        return unconfigured;
    };
    let (config, health, probe) = (hosting.config, hosting.health, hosting.probe);
    let facts = health.facts.as_deref().ok();
    proto::PluginStatus {
        endpoint: format!("unix://{}", config.endpoint.display()),
        up: probe.is_ok(),
        error: text(probe.as_ref().err().map(|it| &it.why)),
        // A probe can fail before the connection is given up.
        since: timestamp(health.since.into()).filter(|_| probe.is_ok() == health.facts.is_ok()),
        starting: probe.is_err_and(|it| it.is_starting),
        driver: text(facts.map(|facts| &facts.driver)),
        driver_version: text(facts.map(|facts| &facts.version)),
        node_id: facts.and_then(|facts| Some(facts.node.as_ref()?.id.clone())),
        capabilities: facts
            .iter()
            .flat_map(|facts| &facts.capabilities)
            .map(ToString::to_string)
            .collect(),
        supervised: config.command.is_some(),
        stopped: hosting.is_stopped,
        image: (config.command.as_ref()).and_then(|it| Some(it.container()?.image.to_string())),
        restarts: hosting.restarts,
        outdated: text(hosting.outdated.as_ref()),
        reconciled: hosting.last_round.map(listing),
        ..unconfigured
    }
}

pub fn log_line(line: LogLine) -> proto::LogLine {
    proto::LogLine {
        at: Some(line.at.into()),
        text: line.text.to_string(),
        from_sidecar: line.is_ours,
    }
}

pub fn listing(report: Report) -> proto::Listing {
    let (volumes, snapshots) = (report.volumes, report.snapshots);
    let detail = [&volumes, &snapshots]
        .into_iter()
        .find_map(|extent| match &extent.coverage {
            Coverage::Incomplete(why) => Some(why.to_string()),
            Coverage::Complete | Coverage::Unsupported => (extent.is_blind).then(|| {
                "the plugin answers alike for an id that exists and one that does not".into()
            }),
        });
    proto::Listing {
        name: report.plugin.to_string(),
        listing: volumes.word().to_owned(),
        snapshot_listing: snapshots.word().to_owned(),
        detail,
        volumes: volumes.listed,
        snapshots: snapshots.listed,
        checked_by_id: volumes.checked_by_id + snapshots.checked_by_id,
        unchecked: volumes.unchecked + snapshots.unchecked,
        at: timestamp(report.at),
    }
}

pub fn member(view: MemberView) -> proto::Member {
    let (member, lease_age, workload) = (view.member, view.lease_age, view.workload);
    proto::Member {
        name: member.name.to_string(),
        state: member.state.to_string(),
        incarnation: member.incarnation,
        lease_age_ms: lease_age.and_then(|age| age.as_millis().try_into().ok()),
        share: view.share,
        plugins: member.plugins.iter().map(ToString::to_string).collect(),
        draining: member.draining,
        work: workload.intents,
        stale_disks: workload.evictions,
        format: member.format,
    }
}

/// For a framework: whether things work, and nothing about the machine or anybody's disks.
pub fn health_only(status: proto::Status) -> proto::Status {
    let plugins = (status.plugins.into_iter()).map(|plugin| proto::PluginStatus {
        name: plugin.name,
        up: plugin.up,
        since: plugin.since,
        capabilities: plugin.capabilities,
        ..Default::default()
    });
    proto::Status {
        version: status.version,
        healthy: status.healthy,
        health: status.health,
        not_ready: status.not_ready,
        started_at: status.started_at,
        plugins: plugins.collect(),
        ..Default::default()
    }
}
