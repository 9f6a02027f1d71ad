//! A driver whose secrets choose an account, where the wrong one answers OK to any delete.

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

use super::hosting;

fn with_two_accounts() -> (Plugin, Sidecar) {
    let (plugin, mut sidecar) = hosting("--quirk accounts=token", "");
    for account in ["ours", "theirs"] {
        (sidecar.world()).write(
            &format!("sidecar/{account}.env"),
            format!("token={account}"),
        );
    }
    let toml = "plugins.fake.secrets_file = 'theirs.env'\nprofiles.p.secrets_file = 'ours.env'";
    sidecar.configure(toml).restart();
    (plugin, sidecar)
}

#[test]
fn disks_snapshots_and_leftovers_keep_their_account_whatever_becomes_of_the_profile() {
    for is_removed in [true, false] {
        let (plugin, mut sidecar) = with_two_accounts();
        sidecar.create("a --profile p");
        sidecar.run("snapshot create s --disk a").ok();
        plugin.inject(
            Fault::on(Rpc::CreateVolume)
                .times(1)
                .after(Step::hold("made")),
        );
        let create = sidecar.begin("disk create b --size 1GiB --profile p");
        plugin.wait_held("made");
        sidecar.run(format!("op cancel {create}")).ok();
        sidecar.kill();
        plugin.release("made");
        match is_removed {
            true => sidecar.unset("profiles.p"),
            false => sidecar.configure("profiles.p.secrets_file = 'theirs.env'"),
        };
        sidecar.start();
        sidecar.create("c --from-snapshot s");
        for line in ["disk destroy c", "snapshot destroy s", "disk destroy a"] {
            sidecar.run(line).ok();
        }
        eventually("the plugin to be empty", || {
            plugin.volumes().is_empty() && plugin.snapshots().is_empty()
        });
    }
}

/// Stops the sidecar, and leaves its records as the first release wrote them.
fn age_the_ledger(sidecar: &mut Sidecar) {
    sidecar.stop();
    let sql = "UPDATE assets SET body = json_remove(body, '$.spec.secrets');
        UPDATE members SET body = json_remove(body, '$.has_recorded_secrets')";
    let ledger = rusqlite::Connection::open(sidecar.ledger()).unwrap();
    ledger.execute_batch(sql).unwrap();
}

#[test]
fn an_older_record_whose_profile_has_gone_is_not_destroyed_with_the_plugins_secrets() {
    let (plugin, mut sidecar) = with_two_accounts();
    sidecar.create("a --profile p");
    age_the_ledger(&mut sidecar);
    sidecar.unset("profiles.p").start();
    assert_contains(
        sidecar.run("disk destroy a").refused("wrong_state"),
        &["profile p"],
    );
    sidecar
        .configure("profiles.p.secrets_file = 'ours.env'")
        .restart();
    sidecar.run("disk destroy a").ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn an_older_record_keeps_the_secrets_that_its_profile_had_at_the_upgrade() {
    let (plugin, mut sidecar) = with_two_accounts();
    sidecar.create("a --profile p");
    age_the_ledger(&mut sidecar);
    sidecar.start();
    // It queues behind the one page that there is to bring up to date.
    sidecar.run("disk unprotect a").ok();
    sidecar.unset("profiles.p.secrets_file").restart();
    sidecar.run("disk destroy a").ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_forgotten_disks_volume_is_deleted_in_its_own_account() {
    let (plugin, sidecar) = with_two_accounts();
    let id = sidecar.create("a --profile p");
    sidecar.run("disk forget a --yes").ok();
    sidecar.run(format!("untracked delete {id} --yes")).ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_create_that_waits_for_a_mistyped_secrets_file_goes_on_once_that_is_corrected() {
    let (plugin, mut sidecar) = with_two_accounts();
    sidecar
        .configure("profiles.p.secrets_file = 'uors.env'")
        .restart();
    let create = sidecar.begin("disk create a --size 1GiB --profile p");
    sidecar.wait_for(format!("op show {create}"), |it| {
        it["last_error"].is_string()
    });
    sidecar
        .configure("profiles.p.secrets_file = 'ours.env'")
        .signal(Signal::HUP);
    sidecar.run(format!("op wait {create}")).ok();
    sidecar.run("disk destroy a").ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_dismissed_leftovers_volume_is_deleted_in_its_own_account() {
    let (plugin, sidecar) = with_two_accounts();
    let refuse = Fault::on(Rpc::DeleteVolume).times(1);
    plugin.inject(refuse.before(Step::Fail(Code::InvalidArgument)));
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::hold("made")),
    );
    let create = sidecar.begin("disk create a --size 1GiB --profile p");
    plugin.wait_held("made");
    let cancelled = sidecar.run(format!("op cancel {create}")).ok();
    plugin.release("made");
    sidecar.wait_for("leftover list", |list| list[0]["state"] == "parked");
    let leftover = cancelled.text("leftover");
    sidecar
        .run(format!("leftover dismiss {leftover} --yes"))
        .ok();
    let id = plugin.volumes().remove(0);
    sidecar.run(format!("untracked delete {id} --yes")).ok();
    assert!(plugin.volumes().is_empty());
}
