//! The sidecar's status, and the one word that sums it up.

use std::sync::Arc;

use super::replies;
use crate::{
    engine::{Engine, PluginStatus},
    front::gate::Gate,
    model::{Member, MemberState},
    proto,
};

/// Findings that put no disk at risk. A storage system that others use too always has some.
const HARMLESS: [&str; 3] = ["untracked", "unsettled", "undeleted"];

pub async fn status(gate: Arc<Gate>) -> proto::Status {
    let mut status = proto::Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        started_at: replies::timestamp(gate.started_at()),
        front_ends: gate.front_ends(),
        ..Default::default()
    };
    let is_known = match gate.engine() {
        Ok(engine) => add_engine(&mut status, &engine).await,
        Err(refusal) => {
            status.not_ready = Some(refusal.to_string());
            false
        }
    };
    let down = status.front_ends.iter().filter(|it| !it.up);
    status
        .problems
        .extend(down.map(|it| format!("{} is down: {}", it.name, it.detail)));
    status.problems.extend(
        gate.reload_refusal()
            .map(|why| format!("the last reload was refused, and {why}")),
    );

    status.healthy = status.not_ready.is_none() && status.plugins.iter().all(|plugin| plugin.up);
    let is_troubled = |it: &proto::PluginStatus| it.paused.is_some() || !it.stuck.is_empty();
    let is_degraded = !status.problems.is_empty() || status.plugins.iter().any(is_troubled);
    status.health = match (is_known, status.healthy, is_degraded) {
        (false, ..) => "unknown",
        (_, false, _) => "unhealthy",
        (_, _, true) => "degraded",
        (_, _, false) => "healthy",
    }
    .to_owned();
    status
}

/// Says whether the records could be read.
async fn add_engine(status: &mut proto::Status, engine: &Engine) -> bool {
    let ((plugins, readable), format, members) =
        tokio::join!(engine.status(), engine.format(), engine.roster());
    let is_known = members.is_ok() && plugins.iter().all(|it| it.load.is_some());
    status.problems.extend(plugins.iter().flat_map(problems_of));
    status
        .problems
        .extend(members.iter().flatten().filter_map(absence));
    status.plugins = plugins.into_iter().map(replies::plugin).collect();
    status.ledger = engine.ledger_location();
    let (format, older) = format.unwrap_or_default();
    status.ledger_format = format;
    status.members_to_upgrade = older.iter().map(ToString::to_string).collect();
    status.member = engine.member().to_string();
    let unwritable =
        (engine.ledger_fault()).map(|fault| format!("the ledger cannot be written: {fault}"));
    let unreadable = readable.and(members).err();
    status.not_ready =
        unwritable.or(unreadable.map(|error| format!("the ledger cannot be read: {error}")));
    is_known
}

fn problems_of(plugin: &PluginStatus) -> Vec<String> {
    let (name, Some(load)) = (&plugin.name, &plugin.load) else {
        return Vec::new();
    };
    let findings = load
        .backlog
        .findings
        .iter()
        .filter(|(kind, _)| !HARMLESS.contains(kind));
    let findings =
        Vec::from_iter(findings.map(|(kind, count)| format!("{count} {kind}"))).join(", ");
    let parked = load.backlog.parked;
    let findings = (!findings.is_empty()).then(|| {
        format!(
            "plugin {name} has findings: {findings}; `diskward reconcile --last` says what to do"
        )
    });
    let parked = (parked > 0).then(|| {
        format!("plugin {name} has parked leftovers: {parked}; `diskward leftover list` shows them")
    });
    findings.into_iter().chain(parked).collect()
}

/// One that was drained first is away on purpose.
fn absence(member: &Member) -> Option<String> {
    let (name, state) = (&member.name, member.state);
    let is_expected =
        state == MemberState::Active || (state == MemberState::Left && member.draining);
    (!is_expected).then(|| {
        let state = if state == MemberState::Left {
            "has left"
        } else {
            "is unreachable"
        };
        format!("member {name} {state}; start it, or see `diskward cluster members`")
    })
}
