//! Each finding, and each repair.

use diskward_tests::harness::*;
use fake_plugin::{Access, Code, Fault, Quirk, Rpc, Step};

fn stranger(plugin: &Plugin) -> String {
    let volume = plugin
        .control()
        .create_volume("stranger", 2 << 30, Access::Mount);
    volume.unwrap().id
}

/// The only finding, which must say since when and what to do.
#[track_caller]
fn only_finding(sidecar: &Sidecar, kind: &str) -> Value {
    let findings = &sidecar.run("reconcile").exits(3)["findings"];
    assert_eq!(findings.column("kind"), [kind], "{findings:#}");
    assert!(findings[0]["since"].is_string());
    assert_contains(findings[0].text("repair"), &["diskward "]);
    findings[0].clone()
}

/// Runs a destructive repair, after checking that it does nothing unconfirmed or in a dry run.
#[track_caller]
fn repair(plugin: &Plugin, sidecar: &Sidecar, line: &str) {
    let everything = || (plugin.volumes(), sidecar.run("op list").ok().column("id"));
    let before = everything();
    assert_contains(sidecar.run(line).refused("not_confirmed"), &["--yes"]);
    let forecast = sidecar.run(format!("{line} --dry-run")).ok();
    assert_contains(forecast.text("message"), &["would"]);
    assert_eq!(everything(), before);

    let done = sidecar.run(format!("{line} --yes")).ok();
    assert!(
        everything().1.contains(&done.text("id")),
        "not in the history"
    );
}

/// A create that made its volume, and whose replays get `code` for ever. Returns the leftover.
fn fail_with_leftover(plugin: &Plugin, sidecar: &Sidecar, code: Code) -> String {
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .times(1)
            .after(Step::Fail(Code::DeadlineExceeded)),
    );
    plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Fail(code)));
    let leftover = sidecar
        .run("disk create data --size 1GiB")
        .exits(1)
        .text("leftover");
    sidecar.wait_for("leftover list", |list| list.column("state") == ["parked"]);
    leftover
}

#[test]
fn an_untracked_volume_is_reported_until_adopted_and_then_protected() {
    let (plugin, mut sidecar) = started();
    let volume = stranger(&plugin);
    let finding = only_finding(&sidecar, "untracked");
    assert_eq!(finding["volume_id"], volume);
    sidecar.restart();
    assert_eq!(
        only_finding(&sidecar, "untracked")["since"],
        finding["since"]
    );
    assert_eq!(sidecar.run("status").ok()["plugins"][0]["findings"], 1);

    sidecar
        .run(format!("disk adopt found --volume-id {volume}"))
        .ok();
    assert_eq!(
        sidecar.run("disk show found").ok()["size_bytes"],
        2_u64 << 30
    );
    sidecar.run("reconcile").ok();
    sidecar.run("disk destroy found").refused("protected");
    assert_eq!(plugin.volumes(), [volume]);
    sidecar.run("disk unprotect found").ok();
    sidecar.run("disk destroy found").ok();
    assert!(plugin.volumes().is_empty());
}

#[test]
fn adoption_needs_a_volume_that_exists_and_is_nobodys() {
    let (plugin, sidecar) = started();
    let taken = sidecar.create("data");
    sidecar
        .run(format!("disk adopt twin --volume-id {taken}"))
        .refused("volume_taken");
    let ghost = sidecar.run("disk adopt ghost --volume-id nowhere").exits(1);
    assert_contains(ghost.text("message"), &["NOT_FOUND"]);
    assert_eq!(sidecar.run("disk list").ok().column("name"), ["data"]);
    sidecar.assert_settled(&plugin);
}

#[test]
fn a_protected_disk_cannot_be_destroyed_by_any_name() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    sidecar.run("disk protect data").ok();
    assert_contains(
        sidecar.run("disk destroy data").refused("protected"),
        &["unprotect"],
    );
    sidecar
        .run(format!("untracked delete {volume} --yes"))
        .refused("volume_taken");
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn an_untracked_volume_is_deleted_only_on_request() {
    let (plugin, sidecar) = started();
    let volume = stranger(&plugin);
    only_finding(&sidecar, "untracked");
    repair(&plugin, &sidecar, &format!("untracked delete {volume}"));
    assert!(plugin.volumes().is_empty());
    sidecar.run("reconcile").ok();
}

#[test]
fn an_ignored_volume_is_kept_and_never_reported_again() {
    let (plugin, mut sidecar) = started();
    let volume = stranger(&plugin);
    only_finding(&sidecar, "untracked");
    sidecar.run(format!("untracked ignore {volume}")).ok();
    sidecar.restart();
    sidecar.run("reconcile").ok();
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_forgotten_disk_keeps_its_volume() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    repair(&plugin, &sidecar, "disk forget data");
    sidecar.run("disk show data").refused("not_found");
    assert_eq!(only_finding(&sidecar, "untracked")["volume_id"], volume);
}

#[test]
fn a_volume_that_a_pending_create_may_have_made_is_unsettled_and_safe() {
    let (plugin, sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    sidecar.begin("disk create data --size 1GiB");
    plugin.wait_held("made");
    let finding = only_finding(&sidecar, "unsettled");
    assert_contains(
        finding.text("repair"),
        &["op list --state pending", "leftover list"],
    );
    let volume = finding.text("volume_id");
    sidecar
        .run(format!("untracked delete {volume} --yes"))
        .refused("in_use");

    plugin.release("made");
    sidecar.assert_settled(&plugin);
    sidecar.run("reconcile").ok();
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_missing_volume_is_ready_again_when_it_returns() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    plugin.control().remove(&volume).unwrap();
    assert_eq!(only_finding(&sidecar, "missing")["disk"], "data");
    assert_eq!(
        sidecar.run("disk list --state missing").ok().column("name"),
        ["data"]
    );

    plugin.control().restore(&volume).unwrap();
    sidecar.run("reconcile").ok();
    assert_eq!(sidecar.run("disk show data").ok()["state"], "ready");
}

#[test]
fn a_missing_disk_can_be_forgotten_or_destroyed() {
    let (plugin, sidecar) = started();
    for command in ["disk forget data --yes", "disk destroy data"] {
        plugin.control().remove(&sidecar.create("data")).unwrap();
        only_finding(&sidecar, "missing");
        sidecar.run(command).ok();
        sidecar.run("reconcile").ok();
    }
}

#[test]
fn a_resized_volume_is_reported_until_its_repair_is_run() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    // Sizes that no unit divides, larger and then smaller.
    for bytes in [(3 << 30) + 1, (2 << 30) + 1] {
        plugin.control().resize(&volume, bytes).unwrap();
        let finding = only_finding(&sidecar, "resized");
        assert_eq!(finding["disk"], "data");
        for command in finding.text("repair").split("&& ") {
            let line = command.trim_start_matches("diskward");
            sidecar.run(line.replace("forget", "forget --yes")).ok();
        }
        sidecar.run("reconcile").ok();
        assert_eq!(sidecar.run("disk show data").ok()["size_bytes"], bytes);
        assert_eq!(plugin.state().volumes[0].capacity_bytes, bytes);
    }
}

#[test]
fn a_volume_that_grew_can_be_adopted_again_instead_of_expanded() {
    let (plugin, sidecar) = started();
    plugin
        .control()
        .resize(&sidecar.create("data"), 2 << 30)
        .unwrap();
    let detail = only_finding(&sidecar, "resized").text("detail");
    for command in detail.split('`').nth(1).unwrap().split("&& ") {
        let line = command.trim_start_matches("diskward");
        sidecar.run(line.replace("forget", "forget --yes")).ok();
    }
    sidecar.run("reconcile").ok();
    assert!(plugin.calls(Rpc::ControllerExpandVolume).is_empty());
}

#[test]
fn a_volume_that_survives_its_delete_is_undeleted() {
    let (plugin, sidecar) = started();
    let volume = sidecar.create("data");
    plugin.inject(Fault::on(Rpc::DeleteVolume).times(1).quirk(Quirk::SkipWork));
    sidecar.run("disk destroy data").ok();
    assert_eq!(only_finding(&sidecar, "undeleted")["volume_id"], volume);
    repair(&plugin, &sidecar, &format!("untracked delete {volume}"));
    assert!(plugin.volumes().is_empty());
    sidecar.run("reconcile").ok();
}

#[test]
fn already_exists_for_our_own_volume_stays_visible_until_an_operator_gives_the_id() {
    let (plugin, sidecar) = started_with("give_up_after = '1ms'\npark_after = '100ms'");
    let bystander = sidecar.create("bystander");
    let leftover = fail_with_leftover(&plugin, &sidecar, Code::AlreadyExists);
    let csi_name = sidecar.run("leftover list").ok()[0].text("csi_name");
    let made = plugin
        .state()
        .volumes
        .into_iter()
        .find(|it| it.name == csi_name);
    let findings = &sidecar.run("reconcile").exits(3)["findings"];
    assert_eq!(findings.column("leftover"), [leftover.as_str()]);

    let settle = format!("leftover settle {leftover} --volume-id");
    sidecar
        .run(format!("{settle} {bystander} --yes"))
        .refused("volume_taken");
    repair(&plugin, &sidecar, &format!("{settle} {}", made.unwrap().id));
    eventually_eq(|| plugin.volumes(), [bystander]);
}

#[test]
fn a_parked_leftover_waits_for_a_retry_whatever_listings_say() {
    let (plugin, mut sidecar) = started();
    let leftover = fail_with_leftover(&plugin, &sidecar, Code::InvalidArgument);
    plugin.heal();
    plugin.inject(Fault::on(Rpc::ListVolumes).quirk(Quirk::Omit(plugin.volumes().remove(0))));
    sidecar.restart();
    let finding = only_finding(&sidecar, "leftover");
    assert_eq!(finding["leftover"], leftover);
    assert_contains(
        finding.text("detail"),
        &["leftover settle", "leftover dismiss"],
    );
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 2);

    sidecar.run(format!("leftover retry {leftover}")).ok();
    sidecar.assert_settled(&plugin);
    assert!(sidecar.run("disk list").ok().items().is_empty());
}

#[test]
fn a_dismissed_leftover_leaves_its_volume_untracked() {
    let (plugin, sidecar) = started();
    let leftover = fail_with_leftover(&plugin, &sidecar, Code::InvalidArgument);
    repair(&plugin, &sidecar, &format!("leftover dismiss {leftover}"));
    assert_eq!(
        [only_finding(&sidecar, "untracked").text("volume_id")],
        *plugin.volumes()
    );
}

#[test]
fn clean_up_spares_a_volume_that_was_adopted_meanwhile() {
    let (plugin, sidecar) = started();
    let leftover = fail_with_leftover(&plugin, &sidecar, Code::InvalidArgument);
    let volume = plugin.volumes().remove(0);
    sidecar
        .run(format!("disk adopt rescued --volume-id {volume}"))
        .ok();
    plugin.heal();
    sidecar.run(format!("leftover retry {leftover}")).ok();
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_renamed_plugins_volumes_cannot_be_deleted_as_untracked() {
    let (plugin, mut sidecar) = started();
    let volume = sidecar.create("data");
    sidecar.stop();
    sidecar.unset("plugins.fake");
    sidecar
        .configure(format!(
            "plugins.renamed.endpoint = {:?}",
            plugin.endpoint()
        ))
        .start();
    for line in ["untracked delete --yes", "disk adopt twin --volume-id"] {
        let refusal = sidecar
            .run(format!("{line} {volume}"))
            .refused("volume_taken");
        assert_contains(refusal, &["disk data", "plugin fake"]);
    }
    assert_eq!(plugin.volumes(), [volume]);
}

#[test]
fn a_refused_destroy_leaves_a_missing_disk_missing() {
    let (plugin, sidecar) = started();
    plugin.control().remove(&sidecar.create("data")).unwrap();
    only_finding(&sidecar, "missing");
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::Fail(Code::PermissionDenied)));
    sidecar.run("disk destroy data").exits(1);
    assert_eq!(sidecar.run("disk show data").ok()["state"], "missing");
    assert_eq!(sidecar.run("status").ok()["plugins"][0]["findings"], 1);
}

#[test]
fn an_adopted_volume_gets_its_context_from_the_listing() {
    let (mut plugin, mut sidecar) = prepared();
    plugin.flags("--disable GET_VOLUME").restart();
    let context = [("server".to_owned(), "nas".to_owned())].into();
    plugin
        .control()
        .configure(|it| it.volume_context = context)
        .unwrap();
    sidecar.start();
    sidecar
        .run(format!(
            "disk adopt found --volume-id {}",
            stranger(&plugin)
        ))
        .ok();
    // The plugin refuses to publish without it.
    sidecar.run("disk publish found --holder app").ok();
}
