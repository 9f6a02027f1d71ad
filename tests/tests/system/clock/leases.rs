//! A member's machine is suspended.

use diskward_tests::harness::*;
use fake_plugin::{Fault, Rpc, Step};

use super::{fake_date, set_offset};

/// The monotonic clock leaves a suspension out, so it is set back while the member is stopped.
#[test]
fn a_member_that_wakes_after_its_lease_knows_so_without_the_database() {
    let Some(mut cluster) = Cluster::prepared(2, "4s") else {
        return;
    };
    if fake_date(&mut cluster.members[0]).is_none() {
        return;
    }
    set_offset(&cluster.members[0], "+1d");
    cluster.members[0].env("FAKETIME_DONT_FAKE_MONOTONIC", "0");
    cluster.start();
    cluster.members[1].create("data");
    let hold = Fault::on(Rpc::NodePublishVolume).before(Step::hold("asked"));
    cluster.plugin.inject(hold);
    cluster.members[0].begin("disk publish data --holder app");
    cluster.plugin.wait_held("asked");

    cluster.members[0].signal(Signal::STOP);
    cluster.cables[0].cut();
    cluster.wait_state(1, 0, "unreachable");
    set_offset(&cluster.members[0], "+0");
    cluster.members[0].signal(Signal::CONT);
    eventually("the call under way to be dropped", || {
        cluster.plugin.calls(Rpc::NodePublishVolume)[0].abandoned
    });
    let refusal = cluster.members[0].run("disk list");
    assert_contains(refusal.error(3, "ledger_unavailable"), &["lease"]);
}
