//! `kill -9` at every step. The work goes on after the restart, and ends whole.

use super::*;

/// Each point at which a call may be cut off, for each of these methods.
fn around(methods: &str) -> impl Iterator<Item = String> {
    methods
        .split(' ')
        .flat_map(|it| ["before", "after", "committed"].map(|when| format!("{when}:{it}")))
}

fn points(methods: &str, others: &str) -> Vec<String> {
    around(methods)
        .chain(others.split(' ').map(Into::into))
        .collect()
}

const MOUNTING: &str = "ControllerPublishVolume NodeStageVolume NodePublishVolume NodeUnpublishVolume NodeUnstageVolume ControllerUnpublishVolume";

/// Has the sidecar die at the point, starts it again, and waits for the work to end.
fn survive(sidecar: &mut Sidecar, point: &str, line: &str) {
    // A failing test's output then shows which point it had reached.
    println!("dying at {point} of `{line}`");
    sidecar.stop();
    sidecar.start_crashing_at(point);
    let command = sidecar.spawn(line);
    sidecar.wait_crashed();
    sidecar.start();
    let output = command.wait();
    assert_eq!(output.code(), Some(0), "at {point}: {output}");
}

#[test]
fn a_restore() {
    let (plugin, mut sidecar) = started();
    disk_with(&sidecar, "a", "good");
    sidecar.run("snapshot create s --disk a").ok();
    for point in points(
        "CreateVolume DeleteVolume",
        "accepted step:COMMIT_DRAFT step:PURGE_TRASH",
    ) {
        write(&sidecar, "a", "bad");
        survive(&mut sidecar, &point, "disk restore a --snapshot s --yes");
        assert_tidy(&sidecar, &plugin);
        eventually_eq(|| contents(&plugin), ["good"]);
    }
}

#[test]
fn a_move() {
    if !need_root() {
        return;
    }
    let (plugin, other, mut sidecar) = two_plugins();
    disk_with(&sidecar, "a --plugin fake", "data");
    let steps = "accepted step:PUBLISH_DISK step:COPY_DATA copied step:UNPUBLISH_DISK step:COMMIT_DRAFT step:PURGE_TRASH";
    let (mut from, mut to) = (&plugin, &other);
    for point in points(&format!("CreateVolume {MOUNTING} DeleteVolume"), steps) {
        survive(
            &mut sidecar,
            &point,
            &format!("disk move a --plugin {}", to.name()),
        );
        assert_tidy(&sidecar, from);
        assert_tidy(&sidecar, to);
        eventually_eq(
            || (from.volumes().len(), contents(to)),
            (0, vec!["data".to_owned()]),
        );
        (from, to) = (to, from);
    }
}

#[test]
fn an_export_of_a_held_disk() {
    if !need_root() {
        return;
    }
    let (plugin, mut sidecar) = started();
    disk_with(&sidecar, "a", "data");
    publish(&sidecar, "a");
    let file = sidecar.world().path("a.tar");
    let steps = "accepted step:CREATE_DISK step:PUBLISH_DISK step:COPY_DATA copied step:UNPUBLISH_DISK step:DESTROY_DISK step:DESTROY_SNAPSHOT";
    for point in points(
        "CreateSnapshot CreateVolume NodePublishVolume NodeUnpublishVolume DeleteVolume DeleteSnapshot",
        steps,
    ) {
        survive(
            &mut sidecar,
            &point,
            &format!("disk export a --output {}", file.display()),
        );
        assert_eq!(
            sidecar.world().shell("tar -xOf $1 ./file; rm $1", &[&file]),
            "data"
        );
        sidecar.assert_settled(&plugin);
        eventually_eq(
            || (plugin.volumes().len(), plugin.snapshots().len()),
            (1, 0),
        );
    }
}

#[test]
fn an_import() {
    if !need_root() {
        return;
    }
    let (plugin, mut sidecar) = started();
    let dir = sidecar.world().path("from");
    sidecar
        .world()
        .shell("mkdir $1; printf data > $1/file", &[&dir]);
    let steps =
        "accepted step:PUBLISH_DISK step:COPY_DATA copied step:UNPUBLISH_DISK step:COMMIT_DRAFT";
    for point in points("CreateVolume NodePublishVolume NodeUnpublishVolume", steps) {
        survive(
            &mut sidecar,
            &point,
            &format!("disk import a --size 1GiB --input {}", dir.display()),
        );
        assert_tidy(&sidecar, &plugin);
        eventually_eq(|| contents(&plugin), ["data"]);
        sidecar.run("disk destroy a --yes").ok();
    }
}

#[test]
fn a_group_and_its_destroy() {
    let (plugin, mut sidecar) = started();
    sidecar.create("a");
    sidecar.create("b");
    for (create, destroy) in
        around("CreateVolumeGroupSnapshot").zip(around("DeleteVolumeGroupSnapshot"))
    {
        survive(&mut sidecar, &create, "snapshot create g --disk a --disk b");
        eventually_eq(|| plugin.snapshots().len(), 2);
        survive(&mut sidecar, &destroy, "snapshot destroy g --yes");
        eventually_eq(|| plugin.snapshots().len(), 0);
        assert_tidy(&sidecar, &plugin);
    }
}

#[test]
fn a_rename_and_the_trash() {
    let (plugin, mut sidecar) = hosting("", "trash_for = '1h'");
    for point in around("DeleteVolume") {
        disk_with(&sidecar, "a", "data");
        for line in [
            "disk rename a b",
            "disk destroy b --yes",
            "trash restore b --as c",
            "disk destroy c --yes",
        ] {
            survive(&mut sidecar, "accepted", line);
        }
        assert_eq!(contents(&plugin), ["data"]);
        survive(&mut sidecar, &point, "trash purge c --yes");
        assert_eq!(plugin.volumes().len(), 0);
        assert_tidy(&sidecar, &plugin);
    }
}

#[test]
fn a_schedule() {
    let (plugin, mut sidecar) = started();
    for (nth, point) in points("CreateSnapshot", "claimed accepted")
        .iter()
        .enumerate()
    {
        sidecar.create(format!("d{nth}"));
        sidecar.stop();
        sidecar.configure(format!(
            "schedules.s{nth} = {{ every = '1h', keep = 1, disks = ['d{nth}'] }}"
        ));
        sidecar.start_crashing_at(point);
        sidecar.wait_crashed();
        sidecar.start();
        sidecar.wait_for("schedule list", |it| !it[nth]["last_success_at"].is_null());
        assert_tidy(&sidecar, &plugin);
        assert_eq!(plugin.snapshots().len(), nth + 1, "{point}");
    }
}
