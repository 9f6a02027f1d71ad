//! A Remove destroys only what that engine on that node made.

use std::io::Write;

use super::*;

/// A call with the media type by which Podman is known.
#[track_caller]
fn as_podman(driver: &VolumeDriver, method: &str, body: Value) {
    let (mut stream, body) = (
        UnixStream::connect(&driver.socket).unwrap(),
        body.to_string(),
    );
    write!(
        stream,
        "POST /VolumeDriver.{method} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n\
         Content-Type: application/vnd.docker.plugins.v1.1+json\r\n\r\n{body}",
        body.len()
    )
    .unwrap();
    VolumeDriver::receive(stream).unwrap();
}

#[test]
fn a_disk_that_was_made_in_another_way_stays_whatever_the_engine_asked_for() {
    let (plugin, sidecar, driver) = serving("");
    sidecar.create("made");
    let volume = sidecar.create("forgotten");
    sidecar.run("disk forget forgotten --yes").ok();
    sidecar
        .run(format!("disk adopt adopted --volume-id {volume}"))
        .ok();
    // Neither makes the disk the engine's.
    driver.create("made", json!({ "size": "1GiB" })).unwrap();
    driver.create("adopted", Value::Null).unwrap();
    driver.remove("adopted").unwrap();
    sidecar.run("disk unprotect adopted").ok();
    for name in ["made", "adopted"] {
        driver.remove(name).unwrap();
        as_podman(&driver, "Remove", json!({ "Name": name }));
    }
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
    assert!(driver.get("made").unwrap()["Status"]["made_by"].is_null());
    assert_eq!(driver.names(), ["adopted", "made"]);
    assert_contains(sidecar.log(), &["diskward disk destroy made"]);
}

#[test]
fn a_name_that_the_engine_once_had_is_not_its_own_for_ever() {
    let (plugin, sidecar, driver) = with_volume();
    sidecar.create("copy --from-disk data");
    sidecar.run("disk destroy data").ok();
    sidecar.create("data");
    driver.remove("data").unwrap();
    driver.remove("copy").unwrap();
    assert_eq!(plugin.volumes().len(), 2);
}

#[test]
fn neither_engine_destroys_the_others_disk() {
    let (plugin, mut sidecar, driver) = with_volume();
    as_podman(&driver, "Create", json!({ "Name": "podmans" }));
    sidecar.restart();
    for (name, maker) in [("data", "docker"), ("podmans", "podman")] {
        assert_eq!(driver.get(name).unwrap()["Status"]["made_by"], maker);
        assert_eq!(
            sidecar.run(format!("disk show {name}")).ok()["made_by"],
            maker
        );
    }
    driver.remove("podmans").unwrap();
    as_podman(&driver, "Remove", json!({ "Name": "data" }));
    assert_eq!(plugin.volumes().len(), 2);
    driver.remove("data").unwrap();
    as_podman(&driver, "Remove", json!({ "Name": "podmans" }));
    assert!(plugin.volumes().is_empty());
}

#[test]
fn a_disk_that_stays_loses_only_the_holds_of_the_engine_that_removed_it() {
    if !need_root() {
        return;
    }
    let (plugin, sidecar, driver) = serving("");
    sidecar.create("data");
    sidecar.run("disk publish data --holder backup").ok();
    for id in ["a", "a", PODMAN] {
        driver.mount("data", id).unwrap();
    }
    driver.remove("data").unwrap();
    sidecar.assert_settled(&plugin);
    assert_eq!(holders(&driver), json!(["backup", "podman"]));
    as_podman(&driver, "Remove", json!({ "Name": "data" }));
    assert!(is_published(&plugin, &sidecar));
    assert_eq!(holders(&driver), json!(["backup"]));
}

#[test]
fn only_the_member_whose_engine_made_a_disk_destroys_it() {
    let Some(mut cluster) = Cluster::prepared(2, "10m") else {
        return;
    };
    let drivers = [0, 1].map(|n| VolumeDriver::configure(&mut cluster.members[n], ""));
    cluster.start();
    for driver in &drivers {
        driver.create("data", json!({ "size": "2GiB" })).unwrap();
    }
    drivers[1].remove("data").unwrap();
    cluster.assert_settled(0, 1);
    drivers[0].remove("data").unwrap();
    cluster.assert_settled(0, 0);
}
