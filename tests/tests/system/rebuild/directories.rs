//! Recovery with a driver whose volumes are directories, as NFS's are.

use fake_plugin::{Fault, Rpc, Step};

use super::*;
use crate::using::*;

fn nfs() -> (Plugin, Sidecar) {
    let world = World::new();
    let mut plugin = world.plugin("fake");
    plugin.flags("--imitate nfs").start();
    let mut sidecar = world.sidecar("sidecar");
    let profile = "profiles.p.parameters = { server = 'nas', share = '/export' }";
    sidecar.attach(&plugin).configure(profile).start();
    (plugin, sidecar)
}

/// Another id of the same directory.
fn respelled(id: &str) -> &str {
    assert!(id.ends_with('#'), "{id}");
    id.trim_end_matches('#')
}

#[test]
fn a_copy_that_was_under_way_in_the_backup_is_finished_and_never_made_again() {
    for (has_inventory, how) in [(true, ""), (false, ""), (true, "--afresh")] {
        let (plugin, mut sidecar) = nfs();
        sidecar.create("a --profile p");
        fs::write(publish(&sidecar, "a", "db").join("file"), "old").unwrap();
        sidecar.run("snapshot create s --disk a").ok();
        plugin.inject(
            Fault::on(Rpc::CreateVolume)
                .times(1)
                .after(Step::hold("made")),
        );
        let create = sidecar.begin("disk create b --from-snapshot s");
        plugin.wait_held("made");
        let backup = back_up(&sidecar);
        plugin.release("made");
        let volume = sidecar
            .run(format!("op wait {create}"))
            .ok()
            .text("volume_id");
        let file = publish(&sidecar, "b", "db").join("file");
        fs::write(&file, "new").unwrap();
        wait_inventory(&sidecar, &["disk/a", "disk/b", "snapshot/s"]);
        sidecar.stop();
        if !has_inventory {
            fs::remove_dir_all(inventory_dir(&sidecar)).unwrap();
        }
        fs::copy(backup, sidecar.ledger()).unwrap();
        sidecar.start();

        sidecar.run("plugin resume fake").ok();
        sidecar.wait_for(format!("op show {create}"), |it| {
            it["last_error"].to_string().contains("diskward recover")
        });
        sidecar
            .run(format!("op cancel {create}"))
            .refused("wrong_state");
        sidecar.run("disk destroy b").refused("wrong_state");
        let report = sidecar.run(format!("recover --yes {how}")).ok();
        assert_eq!(results(&report)[0], "b=recovered");
        let finished = sidecar.run(format!("op wait {create}")).ok();
        assert_eq!(finished["volume_id"], volume);
        assert_eq!(publish(&sidecar, "b", "db").join("file"), file);
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 2);
    }
}

#[test]
fn nor_is_it_made_again_once_its_volume_has_another_name() {
    for is_cancelled in [true, false] {
        let (plugin, mut sidecar) = nfs();
        sidecar.create("a --profile p");
        fs::write(publish(&sidecar, "a", "db").join("file"), "old").unwrap();
        let fault = Fault::on(Rpc::CreateVolume).times(1);
        plugin.inject(fault.after(Step::hold("made")));
        let create = sidecar.begin("disk create b --from-disk a");
        plugin.wait_held("made");
        let backup = back_up(&sidecar);
        plugin.release("made");
        let made = sidecar.run(format!("op wait {create}")).ok();
        sidecar.run("disk forget b --yes").ok();
        let id = made.text("volume_id");
        sidecar
            .run(format!("disk adopt c --profile p --volume-id {id}"))
            .ok();
        let file = publish(&sidecar, "c", "db").join("file");
        fs::write(&file, "new").unwrap();
        wait_inventory(&sidecar, &["disk/a", "disk/c"]);
        restore(&mut sidecar, &backup);

        if is_cancelled {
            sidecar.run(format!("op cancel {create}")).ok();
        }
        sidecar.run("plugin resume fake").ok();
        sidecar.wait_for(format!("op show {create}"), |it| {
            it["history"].to_string().contains("diskward recover")
        });
        sidecar.run("recover --yes").ok();
        sidecar.wait_for(format!("op show {create}"), |it| it["state"] != "pending");
        sidecar.wait_for("leftover list", |list| list.items().is_empty());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 2);
    }
}

#[test]
fn a_directory_adopted_under_another_id_is_the_one_that_is_mounted() {
    let (plugin, mut sidecar) = nfs();
    let volume = sidecar.create("a --profile p");
    let path = publish(&sidecar, "a", "db");
    write(&path).unwrap();
    lose_ledger(&mut sidecar);
    sidecar.start();
    let id = respelled(&volume);
    sidecar
        .run(format!("disk adopt a --profile p --volume-id {id}"))
        .ok();
    sidecar.create("the-wait-has-ended --profile p");
    sidecar.run("disk unprotect a").ok();
    sidecar.run("disk destroy a").refused("held");
    let plan = sidecar.run("recover --dry-run").ok();
    assert_eq!(results(&plan), ["a=taken_over"]);

    // The fake knows a mount only by the id that it was made with, so this goes no further.
    let mounts = sidecar.world().mounts();
    let before = plugin.calls(Rpc::NodePublishVolume).len();
    let again = sidecar.begin("disk publish a --holder db");
    plugin.wait_answered(Rpc::NodePublishVolume, before + 1);
    sidecar.run(format!("op cancel {again}")).ok();
    sidecar.wait_for("disk show a", |it| it["holders"].items().is_empty());
    assert_eq!(sidecar.world().mounts(), mounts);
    assert!(holds_data(&path));
}

#[test]
fn no_id_deletes_the_files_of_a_disk_that_is_newer_than_the_backup() {
    let (plugin, mut sidecar) = nfs();
    let backup = back_up(&sidecar);
    let volume = sidecar.create("a --profile p");
    restore(&mut sidecar, &backup);
    sidecar.run("plugin resume fake").ok();
    for end in ["", "#", "##", "/within"] {
        let delete = format!("untracked delete {}{end} --yes", respelled(&volume));
        assert_contains(sidecar.run(delete).refused("wrong_state"), &["disk a"]);
    }
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
}
