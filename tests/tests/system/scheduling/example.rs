//! The example scheduler, across its own failovers.

use fake_plugin::{Code, Fault, Rpc, Step};

use super::*;

/// `cargo test` builds it, unless it is told to build only some tests.
fn scheduler(sidecar: &Sidecar, epoch: u64) -> Process {
    let mut command = sidecar.world().command(binary("examples/scheduler"));
    command.arg(sidecar.socket()).arg(epoch.to_string());
    sidecar.world().spawn(&mut command)
}

#[track_caller]
fn wait_said(scheduler: &Process, what: &str) {
    eventually(what, || scheduler.stdout().contains(what));
}

#[test]
fn the_example_ends_with_one_disk_however_its_leaders_die() {
    let (plugin, mut sidecar) = started();
    let refusal = Step::Fail(Code::ResourceExhausted);
    plugin.inject(Fault::on(Rpc::CreateVolume).times(1).before(refusal));

    // The first leader's first order fails. It is killed with its second made but unanswered.
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    let first = scheduler(&sidecar, 1);
    plugin.wait_held("made");
    assert_contains(first.stdout(), &["create-data-1-0 made no disk"]);
    drop(first);
    sidecar.restart();

    // The second is replaced while it lives.
    let second = scheduler(&sidecar, 2);
    wait_said(&second, "waiting for create-data-1-1");
    let third = scheduler(&sidecar, 3);
    assert_contains(second.wait().stderr, &["its epoch is 3"]);

    sidecar.restart();
    plugin.heal();
    wait_said(&third, "data-1-1 is volume");
    eventually("the acknowledgements", || unacknowledged(&sidecar) == 0);

    // With no update left to hear, a fourth still finds the disk.
    let [volume] = &plugin.volumes()[..] else {
        panic!("not one volume: {:?}", plugin.volumes());
    };
    wait_said(
        &scheduler(&sidecar, 4),
        &format!("data-1-1 is volume {volume}"),
    );
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [volume.as_str()]);
}
