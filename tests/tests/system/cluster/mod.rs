//! Real sidecars on a throwaway PostgreSQL.

mod batches;
mod contract;
mod failures;
mod mounts;
mod operating;
mod scope;
mod setup;

use diskward_tests::harness::*;
use fake_plugin::{Fault, Rpc, Step};

/// Long enough to be kept on a busy machine. A test in which no lease may end takes `NEVER`.
const LEASE: &str = "4s";
const NEVER: &str = "10m";

/// Starts a create whose first attempt is held as `hold` says, and returns the member
/// that made it, and then the two others.
fn held_create(cluster: &Cluster, hold: fn(Fault, Step) -> Fault) -> [usize; 3] {
    let fault = Fault::on(Rpc::CreateVolume).times(1);
    cluster.plugin.inject(hold(fault, Step::hold("gate")));
    cluster.members[0].begin("disk create data --size 1GiB --id create");
    cluster.plugin.wait_held("gate");
    let calls = cluster.plugin.calls(Rpc::CreateVolume);
    let owner = cluster.caller(calls.iter().rfind(|call| call.faulted).unwrap());
    [owner, (owner + 1) % 3, (owner + 2) % 3]
}

/// Waits until a member other than `owner` has sent the same create, under the same name.
fn wait_taken_over(cluster: &Cluster, owner: usize) {
    eventually("another member to replay the create", || {
        let calls = cluster.plugin.calls(Rpc::CreateVolume);
        assert!(
            calls
                .iter()
                .all(|call| call.request_digest == calls[0].request_digest)
        );
        calls.iter().any(|call| cluster.caller(call) != owner)
    });
}

fn wait_finished(member: &Sidecar, id: &str) -> Value {
    let operation = member.wait_for(format!("op show {id}"), |it| it["state"] != "pending");
    assert_eq!(operation["state"], "finished", "{operation:#}");
    operation
}
