//! A ledger that is away or lost must not read as a volume that is gone.

use rusqlite::{Connection, OpenFlags};

use super::*;

/// One member, with the disks `by-hand` and `data`, and a framework's.
fn member() -> Option<(Cluster, VolumeDriver)> {
    let mut cluster = Cluster::prepared(1, "10m")?;
    let driver = VolumeDriver::configure(&mut cluster.members[0], "");
    cluster.start();
    let sidecar = &cluster.members[0];
    let _leader = sidecar.spawn("watch --framework f --epoch 1 --ack");
    sidecar.wait_for("framework list", |list| !list.items().is_empty());
    sidecar.create("theirs --framework f --epoch 1");
    sidecar.create("by-hand");
    for name in ["data", "removed"] {
        driver.create(name, Value::Null).unwrap();
    }
    driver.remove("removed").unwrap();
    wait_inventory(sidecar, "disk/by-hand disk/data disk/theirs");
    Some((cluster, driver))
}

fn inventory(sidecar: &Sidecar) -> PathBuf {
    sidecar.state_dir().with_file_name("state-inventory")
}

fn wait_inventory(sidecar: &Sidecar, names: &str) {
    let read = || {
        let file = inventory(sidecar).join("inventory.db");
        let query = "SELECT group_concat(name, ' ' ORDER BY name) \
                     FROM entries, pragma_user_version WHERE user_version";
        Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY)?.query_row(
            query,
            [],
            |row| row.get::<_, String>(0),
        )
    };
    eventually("the inventory to follow", || {
        read().is_ok_and(|found| found == names)
    });
}

fn start_without_database(cluster: &mut Cluster, driver: &VolumeDriver) {
    cluster.members[0].launch();
    eventually("the socket to be open", || {
        UnixStream::connect(&driver.socket).is_ok()
    });
}

#[track_caller]
fn assert_recalled(driver: &VolumeDriver) {
    assert_eq!(driver.names(), ["by-hand", "data"]);
    let volume = driver.get("by-hand").unwrap();
    assert_eq!(volume["Status"]["state"], "unknown");
    assert_eq!(volume["Status"]["size"], "1GiB");
    assert_eq!(driver.get("data").unwrap()["Mountpoint"], "");
    let reply = driver.call("Capabilities", json!({})).unwrap();
    assert_eq!(reply["Capabilities"]["Scope"], "global");
}

fn hangs_up(mut call: UnixStream) -> bool {
    call.read(&mut [0]).unwrap() == 0
}

#[test]
fn volumes_are_found_while_the_database_is_silent_or_down_and_during_a_start() {
    let Some((mut cluster, driver)) = member() else {
        return;
    };
    driver.mount("data", "a").unwrap();
    cluster.cables[0].cut();
    assert_recalled(&driver);
    cluster.cables[0].mend();

    cluster.database.crash();
    assert_recalled(&driver);
    cluster.members[0].kill();
    start_without_database(&mut cluster, &driver);
    assert_recalled(&driver);
    for name in ["removed", "theirs", "one-of-dockers-own"] {
        driver.get(name).unwrap_err();
    }
    // Nothing else goes by what was last known.
    driver.mount("data", "b").unwrap_err();
    driver.remove("data").unwrap_err();

    cluster.database.start();
    cluster.wait_whole();
    assert_eq!(holders(&driver), json!(["docker:a"]));
    assert_eq!(cluster.plugin.volumes().len(), 3);
}

#[test]
fn a_volume_that_the_inventory_lacks_is_found_if_the_engine_was_told_of_it() {
    let Some((mut cluster, driver)) = member() else {
        return;
    };
    (cluster.plugin).inject(Fault::on(Rpc::CreateVolume).before(Step::hold("making")));
    cluster.members[0].begin("disk create slow --size 1GiB");
    driver.get("slow").unwrap();
    cluster.database.crash();
    driver.get("slow").unwrap();
    assert_eq!(driver.names(), ["by-hand", "data", "slow"]);
}

#[test]
fn with_nothing_to_go_by_docker_is_hung_up_on_and_so_is_its_empty_repeat() {
    let Some((mut cluster, driver)) = member() else {
        return;
    };
    cluster.members[0].kill();
    cluster.database.crash();
    fs::remove_dir_all(inventory(&cluster.members[0])).unwrap();
    start_without_database(&mut cluster, &driver);
    let get = |body: &str| driver.send("VolumeDriver.Get", body);
    assert!(hangs_up(get(r#"{"Name":"data"}"#)));
    assert!(hangs_up(get("")));
    driver.call("List", json!({})).unwrap_err();
}

#[test]
fn a_disk_that_the_ledger_has_lost_is_there_but_unusable_until_it_is_recovered() {
    let (plugin, mut sidecar, driver) = with_volume();
    wait_inventory(&sidecar, "disk/data");
    sidecar.stop();
    for end in ["db", "db-wal", "db-shm"] {
        let _ = fs::remove_file(sidecar.ledger().with_extension(end));
    }
    sidecar.start_unhealthy();
    assert_eq!(driver.names(), ["data"]);
    assert_eq!(driver.get("data").unwrap()["Status"]["state"], "lost");
    assert_contains(driver.get("other").unwrap_err(), &["no such volume"]);
    assert_contains(driver.mount("data", "a").unwrap_err(), &["recover"]);
    assert_contains(driver.remove("data").unwrap_err(), &["recover"]);

    sidecar.run("recover --yes").ok();
    assert_eq!(driver.names(), ["data"]);
    driver.mount("data", "a").unwrap();
    assert!(is_published(&plugin, &sidecar));
}

#[test]
fn podman_keeps_its_volumes_through_a_reload_and_a_removal_in_an_outage() {
    let Some((mut cluster, driver)) = member() else {
        return;
    };
    let Some(podman) = ContainerEngine::podman(&cluster.members[0], &driver) else {
        return;
    };
    podman.ok("volume create --driver diskward --label kept=yes data");
    podman.container("--rm -v data:/data", "echo one > /data/file");
    cluster.database.crash();
    podman.ok("volume reload");
    assert!(!podman.run("volume rm data").status.success());
    cluster.members[0].kill();
    start_without_database(&mut cluster, &driver);
    podman.ok("volume reload");
    assert_eq!(podman.ok("volume ls --quiet --filter label=kept"), "data");

    cluster.database.start();
    cluster.wait_whole();
    let read = podman.container("--rm -v data:/data", "cat /data/file");
    assert_eq!(read, "one");
}
