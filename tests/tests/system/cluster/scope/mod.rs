//! Records and members that disagree with a configuration.

mod differences;
mod importing;
mod renaming;
mod rescoping;

use fake_plugin::Code;

use super::*;

/// Waits until a member has exactly one finding of a kind, and returns it.
#[track_caller]
fn wait_finding(member: &Sidecar, kind: &str) -> Value {
    let only = |report: &Value| match findings(report, kind).as_slice() {
        [only] => Some(only.clone()),
        _ => None,
    };
    only(&member.wait_for("reconcile", |report| only(report).is_some())).unwrap()
}

#[track_caller]
fn wait_no_findings(member: &Sidecar) {
    member.wait_for("reconcile", |report| report["findings"].items().is_empty());
}

fn findings(report: &Value, kind: &str) -> Vec<Value> {
    let all = report["findings"].items().iter();
    all.filter(|it| it["kind"] == kind).cloned().collect()
}

/// A finding's repair, as a line to run.
fn repair(finding: &Value) -> String {
    finding.text("repair").replacen("diskward ", "", 1)
}

fn amounts(moved: &Value) -> [u64; 3] {
    ["disks", "snapshots", "unfinished"].map(|key| moved.number(key))
}

/// Two members that reach the same storage.
#[track_caller]
fn pair(scope: &str) -> Option<Cluster> {
    let mut cluster = Cluster::prepared(2, NEVER)?;
    for member in &mut cluster.members {
        let scope = format!("plugins.fake.scope = '{scope}'");
        member.configure(scope).launch();
    }
    for n in 0..2 {
        cluster.members[n].wait_healthy();
        wait_scope(&cluster, n, scope);
    }
    Some(cluster)
}

#[track_caller]
fn reload_with_scope(cluster: &mut Cluster, n: usize, scope: &str) {
    let line = format!("plugins.fake.scope = '{scope}'");
    cluster.members[n].configure(line).signal(Signal::HUP);
    wait_scope(cluster, n, scope);
}

/// Waits until the others can know of a member's scope.
#[track_caller]
fn wait_scope(cluster: &Cluster, n: usize, scope: &str) {
    let query = format!(
        "SELECT body::json->'settings'->>'plugin/fake' FROM members WHERE key = 'node-{n}'"
    );
    eventually("the new scope", || cluster.database.sql(&query) == scope);
    cluster.members[n].wait_healthy();
    cluster.wait_member(n, n, |it| (it["share"] != 0.0) == (scope == "shared"));
}

/// Leaves `pending` with its create held at `gate`, and a leftover whose delete keeps failing.
fn start_unfinished_work(plugin: &Plugin, member: &Sidecar) {
    let create = || Fault::on(Rpc::CreateVolume).times(1);
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::Fail(Code::Unavailable)));
    plugin.inject(create().after(Step::hold("made")));
    member.begin("disk create unwanted --size 1GiB --id unwanted");
    plugin.wait_held("made");
    member.run("op cancel unwanted").ok();
    plugin.release("made");
    plugin.wait_answered(Rpc::DeleteVolume, 1);
    plugin.inject(create().after(Step::hold("gate")));
    member.begin("disk create pending --size 1GiB --id pending");
    plugin.wait_held("gate");
}

/// A volume that no record holds.
fn forgotten(member: &Sidecar) -> String {
    let volume = member.create("stranger");
    member.run("disk forget stranger --yes").ok();
    volume
}
