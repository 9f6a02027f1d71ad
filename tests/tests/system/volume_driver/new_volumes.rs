//! What a Create makes: its size, its empty root, and a new disk under an old name.

use super::*;

/// Where the plugin keeps a volume's files.
fn data_of(plugin: &Plugin, sidecar: &Sidecar, name: &str) -> PathBuf {
    let disk = sidecar.run(format!("disk show {name}")).ok();
    let state = plugin.state();
    let volume = state.volume(&disk.text("volume_id")).unwrap();
    volume.data_path.clone().unwrap()
}

/// As both engines do it.
fn get_or_create(driver: &VolumeDriver) -> Option<UnixStream> {
    let create = || driver.send("VolumeDriver.Create", json!({ "Name": "data" }));
    driver.get("data").is_err().then(create)
}

fn abandon_remove(plugin: &Plugin, driver: &VolumeDriver) {
    let remove = driver.send("VolumeDriver.Remove", json!({ "Name": "data" }));
    plugin.wait_held("deleting");
    abandon(remove);
}

#[test]
fn a_create_after_a_slow_remove_makes_a_new_disk() {
    let (plugin, sidecar, driver) = with_volume();
    let old = plugin.volumes();
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::hold("deleting")));
    abandon_remove(&plugin, &driver);
    assert!(driver.names().is_empty());
    let create = get_or_create(&driver).unwrap();
    driver.mount("data", "a").unwrap_err();
    plugin.release("deleting");
    VolumeDriver::receive(create).unwrap();
    sidecar.assert_settled(&plugin);
    assert!(plugin.volumes().len() == 1 && plugin.volumes() != old);
}

#[test]
fn podman_makes_a_new_disk_under_the_name_of_one_that_is_being_destroyed() {
    let (plugin, sidecar, driver) = serving("");
    let Some(podman) = ContainerEngine::podman(&sidecar, &driver) else {
        return;
    };
    let create = "volume create --driver diskward -o size=2g data";
    podman.ok(create);
    podman.container("--rm -v data:/data", "echo old > /data/file");
    plugin.inject(Fault::on(Rpc::DeleteVolume).before(Step::hold("deleting")));
    let removing = sidecar.world().spawn(&mut podman.command("volume rm data"));
    plugin.wait_held("deleting");
    drop(removing);
    podman.ok("volume reload");
    let creating = sidecar.world().spawn(&mut podman.command(create));
    sidecar.wait_for("disk show data", |disk| disk["state"] == "destroying");
    plugin.release("deleting");
    assert!(creating.wait().status.success());
    podman.container("--rm -v data:/data", "! test -e /data/file");
    assert_eq!(plugin.state().volumes[0].capacity_bytes, 2 << 30);
}

#[test]
fn sizes_are_binary_and_a_disk_that_was_made_in_decimal_still_matches() {
    let (plugin, sidecar, driver) = serving("");
    sidecar.run("disk create earlier --size 10g").ok();
    for _ in 0..2 {
        for (name, size) in [("earlier", "10g"), ("a", "10g"), ("b", "10GB")] {
            driver.create(name, json!({ "size": size })).unwrap();
        }
    }
    (driver.create("earlier", json!({ "size": "10GiB" }))).unwrap_err();
    let volumes = plugin.state().volumes;
    let mut sizes: Vec<_> = volumes.iter().map(|it| it.capacity_bytes).collect();
    sizes.sort();
    assert_eq!(sizes, [10_000_000_000, 10 << 30, 10 << 30]);
}

#[test]
fn lost_and_found_goes_only_if_it_and_the_rest_of_the_disk_are_empty() {
    let (plugin, sidecar, driver) = with_volume();
    for (name, file, stays) in [
        ("data", None, false),
        ("by-hand", None, false),
        ("used", Some(".file"), true),
        ("repaired", Some("lost+found/#12"), true),
    ] {
        if name != "data" {
            sidecar.create(name);
        }
        let data = data_of(&plugin, &sidecar, name);
        fs::create_dir(data.join("lost+found")).unwrap();
        let file = file.inspect(|file| fs::write(data.join(file), "kept").unwrap());
        let path = driver.mount(name, "a").unwrap();
        assert_eq!(path.join("lost+found").exists(), stays, "{name}");
        assert!(file.is_none_or(|file| path.join(file).exists()));
    }
}

#[test]
fn podman_seeds_a_new_disk_that_had_lost_and_found() {
    let (plugin, sidecar, driver) = serving("");
    let Some(podman) = ContainerEngine::podman(&sidecar, &driver) else {
        return;
    };
    podman.ok("volume create --driver diskward data");
    let data = data_of(&plugin, &sidecar, "data");
    fs::create_dir(data.join("lost+found")).unwrap();
    // The container's shell can only have come from the image.
    podman.container("--rm -v data:/bin", "true");
    assert!(data.join("busybox").exists() && !data.join("lost+found").exists());
}
