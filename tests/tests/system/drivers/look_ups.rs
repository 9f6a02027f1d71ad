//! Drivers whose answer about one id means little, or something else than it says.

use diskward_tests::harness::*;
use fake_plugin::Access;

use super::{hosting, publish};

const NO_LISTING: &str = "--disable LIST_VOLUMES --disable GET_VOLUME";

fn state(sidecar: &Sidecar, disk: &str) -> String {
    sidecar.run(format!("disk show {disk}")).ok().text("state")
}

#[test]
fn a_driver_that_confirms_any_id_is_not_said_to_have_checked_anything() {
    let (plugin, sidecar) = hosting(&format!("--quirk confirm-any-id {NO_LISTING}"), "");
    plugin.control().remove(&sidecar.create("a")).unwrap();
    let seen = &sidecar.run("reconcile").ok()["plugins"][0];
    assert_eq!((seen.number("checked_by_id"), seen.number("unchecked")), (0, 1));
    assert_contains(seen.text("detail"), &["answers alike"]);
    let adopted = sidecar.run("disk adopt b --volume-id no-such-thing").ok();
    assert_contains(adopted.text("message"), &["cannot say whether"]);
}

#[test]
fn if_it_can_list_then_the_listing_speaks_but_takes_no_disk_out_of_use() {
    let (plugin, sidecar) = hosting("--quirk confirm-any-id --disable GET_VOLUME", "");
    plugin.control().remove(&sidecar.create("a")).unwrap();
    assert_eq!(sidecar.run("reconcile").exits(3)["findings"].column("kind"), ["missing"]);
    assert_eq!(state(&sidecar, "a"), "ready");
    sidecar.run("disk adopt b --volume-id no-such-thing").exits(1);
    let real = plugin.control().create_volume("real", 1 << 30, Access::Mount);
    let adopt = format!("disk adopt b --volume-id {}", real.unwrap().id);
    assert!(sidecar.run(adopt).ok()["message"].is_null());
}

#[test]
fn internal_for_a_deleted_volume_is_told_from_a_fault() {
    let unknown = "--quirk missing-is-internal";
    for (flags, expected) in [("--imitate hetzner", "missing"), (unknown, "ready")] {
        let (plugin, sidecar) = hosting(flags, "");
        sidecar.create("kept");
        plugin.control().remove(&sidecar.create("a")).unwrap();
        let report = sidecar.run("reconcile").exits(3);
        assert_eq!(report["plugins"][0]["listing"], "complete", "{flags}");
        assert_eq!(report["findings"].column("disk"), ["a"]);
        assert_eq!(state(&sidecar, "a"), expected, "{flags}");
    }
}

#[test]
fn a_driver_that_forgets_its_volumes_when_it_restarts_makes_no_disk_unusable() {
    let unknown = format!("--quirk forget-on-restart {NO_LISTING}");
    for (flags, exit) in [("--imitate juicefs", 0), (&unknown, 3)] {
        let (mut plugin, sidecar) = hosting(flags, "");
        sidecar.create("a");
        let since = sidecar.run("plugin list").ok()[0]["since"].clone();
        plugin.restart();
        sidecar.wait_for("plugin list", |it| it[0]["up"] == true && it[0]["since"] != since);
        sidecar.run("reconcile").exits(exit);
        assert_eq!(state(&sidecar, "a"), "ready");
        assert!(publish(&sidecar, "a").is_dir());
    }
}
