//! Teardowns that meet a user.

use super::*;

/// Unpublishes and destroys the disk, and sees that nothing happens until `leave` is called.
#[track_caller]
fn waits_for(plugin: &Plugin, sidecar: &Sidecar, name: &str, leave: impl FnOnce()) {
    let before = steps(plugin);
    let unpublish = sidecar.begin("disk unpublish data --holder web");
    wait_waiting(sidecar, &unpublish, name);
    let destroy = sidecar.begin("disk destroy data");
    wait_waiting(sidecar, &destroy, name);
    assert_eq!(steps(plugin), before);
    leave();
    sidecar.run(format!("op wait {destroy}")).ok();
    assert!(plugin.volumes().is_empty());
    assert_down(sidecar, plugin);
}

#[test]
fn a_teardown_waits_for_each_kind_of_user_and_names_it() {
    let bind = "mkdir -p inside && mount --bind $0 inside";
    for flags in [
        "--quirk lazy-unmount",
        "--quirk fuse --disable STAGE_UNSTAGE_VOLUME",
    ] {
        let Some((plugin, sidecar)) = started_as_root(flags, "") else {
            return;
        };
        for (namespace, script) in [
            (false, "cd $0"),
            (false, "exec 3<$0/file"),
            (true, "cd $0"),
            (true, bind),
            (true, "mkdir -p $0/sub inside && mount --bind $0/sub inside"),
        ] {
            let (_, path) = in_service(&sidecar, "");
            let user = user(sidecar.world(), namespace, script, &path);
            let name = format!("process {} (", user.pid());
            waits_for(&plugin, &sidecar, &name, || drop(user));
        }
    }
}

#[test]
fn a_teardown_waits_for_a_bind_mount_on_the_host() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    let bound = sidecar.world().path("bound");
    fs::create_dir(&bound).unwrap();
    rustix::mount::mount_bind(&path, &bound).unwrap();
    waits_for(&plugin, &sidecar, bound.to_str().unwrap(), || {
        unmount(&bound, UnmountFlags::DETACH).unwrap();
    });
}

#[test]
fn a_block_disk_waits_for_an_open_device_and_for_the_file_system_on_it() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let mount = "mkfs.ext4 -qF $0 && mkdir -p inside && mount $0 inside";
    for (namespace, script) in [(false, "exec 3<$0"), (true, mount)] {
        let (_, path) = in_service(&sidecar, "--block");
        let user = user(sidecar.world(), namespace, script, &path);
        let name = format!("process {} (", user.pid());
        waits_for(&plugin, &sidecar, &name, || drop(user));
    }
}

#[test]
fn a_container_counts_even_when_our_own_mounts_are_gone() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (volume, path) = in_service(&sidecar, "");
    let user = user(
        sidecar.world(),
        true,
        "mkdir inside && mount --bind $0 inside",
        &path,
    );
    // The look that this takes has noted where the files are, if nothing had before.
    let first = sidecar.begin("disk unpublish data --holder web");
    let name = format!("process {} (", user.pid());
    wait_waiting(&sidecar, &first, &name);
    plugin.control().lose_mounts(&volume, None).unwrap();

    unpublish(&sidecar, "data", "web --force --yes");
    let history = &sidecar.run(format!("op show {first}")).ok()["history"];
    assert_contains(
        history.column("text").join("\n"),
        &[&format!("in use by {name}")],
    );
    assert_eq!(steps(&plugin), UP);
    plugin.inject(Fault::on(Rpc::DeleteVolume).quirk(Quirk::NoOrderChecks));
    let destroy = sidecar.begin("disk destroy data");
    sidecar.wait_for(format!("op show {destroy}"), |it| {
        it["last_error"]
            .as_str()
            .is_some_and(|why| why.contains(&name))
    });
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
    drop(user);
    sidecar.run(format!("op wait {destroy}")).ok();
}

#[test]
fn a_namespace_that_only_inherited_the_mounts_is_no_user() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let (_, path) = in_service(&sidecar, "");
    sidecar.create("other");
    let other = publish(&sidecar, "other", "web");
    let _bystander = user(
        sidecar.world(),
        true,
        "mkdir in && mount --bind $0 in && cd in",
        &other,
    );
    unpublish(&sidecar, "data", "web");
    assert!(!path.exists());
    sidecar.run("disk destroy data").ok();
    assert_eq!(plugin.volumes().len(), 1);
}

#[test]
fn one_holders_user_holds_up_no_other_holder() {
    let config = "profiles.many.access_mode = 'single-node-multi-writer'";
    let Some((plugin, sidecar)) = started_as_root("", config) else {
        return;
    };
    let (_, path) = in_service(&sidecar, "--profile many");
    let second = publish(&sidecar, "data", "second");
    let user = user(sidecar.world(), false, "cd $0", &path);
    let id = sidecar.begin("disk unpublish data --holder web");
    wait_waiting(&sidecar, &id, &format!("process {}", user.pid()));
    assert!(holds_data(&publish(&sidecar, "data", "third")));
    unpublish(&sidecar, "data", "third");
    unpublish(&sidecar, "data", "second");
    assert!(!second.exists() && holds_data(&path));
    drop(user);
    sidecar.run(format!("op wait {id}")).ok();
    assert_down(&sidecar, &plugin);
}

#[test]
fn a_step_that_mounted_and_then_refused_is_undone_before_the_detach() {
    let (plugin, sidecar) = started();
    sidecar.create("data");
    for code in [
        Code::FailedPrecondition,
        Code::InvalidArgument,
        Code::NotFound,
        Code::Unimplemented,
    ] {
        let rpcs = match code {
            // Only a staging that the kernel has can give this one the lie.
            Code::Unimplemented if !rustix::process::geteuid().is_root() => continue,
            Code::Unimplemented => &UP[1..2],
            _ => &UP[1..],
        };
        for rpc in rpcs {
            plugin.inject(Fault::on(*rpc).times(1).after(Step::Fail(code)));
            sidecar.run("disk publish data --holder web").exits(1);
            assert_down(&sidecar, &plugin);
        }
    }
}

#[test]
fn an_attach_that_lands_after_its_detach_is_undone() {
    let (plugin, sidecar) =
        started_with("settle_window = '8s'\nrpc_timeouts.ControllerPublishVolume = '1s'");
    sidecar.create("data");
    let late = Fault::on(Rpc::ControllerPublishVolume).times(1);
    plugin.inject(late.on_arrival(Step::hold("late")));
    // The window must not pass while the test is held up, so the check is held too.
    let check = Fault::on(Rpc::ControllerUnpublishVolume).skip(1).times(1);
    plugin.inject(check.on_arrival(Step::hold("check")));
    publish(&sidecar, "data", "web");
    unpublish(&sidecar, "data", "web");
    assert_eq!(plugin.state().attachments, []);

    plugin.release("late");
    eventually("the late attach", || plugin.state().attachments.len() == 1);
    plugin.release("check");
    eventually("it to be undone", || plugin.state().attachments.is_empty());
    let path = publish(&sidecar, "data", "web");
    write(&path).unwrap();
    assert_eq!(plugin.state().attachments.len(), 1);
}
