//! A driver whose volumes are directories, as NFS's are. These tests judge by the share.

use std::{fs, path::Path};

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Rpc, Step};

use super::{hosting, publish, rename_driver};

const NFS: &str = "--imitate nfs";
const UNKNOWN: &str = "--imitate nfs --driver-name other.example";

fn profile(name: &str, more: &str) -> String {
    format!("profiles.{name}.parameters = {{ server = 'nas', share = '/export', {more} }}\n")
}

/// Every directory and file in the share.
fn tree(plugin: &Plugin) -> Vec<String> {
    fn walk(root: &Path, dir: &Path, found: &mut Vec<String>) {
        for entry in fs::read_dir(dir).unwrap() {
            let path = entry.unwrap().path();
            found.push(path.strip_prefix(root).unwrap().display().to_string());
            if path.is_dir() {
                walk(root, &path, found);
            }
        }
    }
    let (share, mut found) = (plugin.control().share("/export").unwrap(), Vec::new());
    walk(&share, &share, &mut found);
    found.sort();
    found
}

fn plant(plugin: &Plugin, dir: &str) {
    let dir = plugin.control().share("/export").unwrap().join(dir);
    fs::create_dir_all(&dir).unwrap();
    fs::write(dir.join("older"), "precious").unwrap();
}

/// Leaves a create in doubt, with its directory made.
fn interrupt_create(plugin: &Plugin, sidecar: &mut Sidecar, options: &str) -> String {
    let fault = Fault::on(Rpc::CreateVolume).times(1);
    plugin.inject(fault.after(Step::hold("made")));
    let id = sidecar.begin(format!("disk create {options} --size 1GiB"));
    plugin.wait_held("made");
    sidecar.kill();
    plugin.release("made");
    id
}

fn wait_for_clean_up(sidecar: &Sidecar) {
    sidecar.wait_for("leftover list", |list| list.items().is_empty());
}

#[test]
fn every_disk_and_copy_of_a_templated_profile_has_a_directory_of_its_own() {
    for template in [
        "${pvc.metadata.name}",
        "${pvc.metadata.namespace}/${pvc.metadata.name}",
        "${pvc.metadata.name}-${pv.metadata.name}",
    ] {
        let (plugin, sidecar) = hosting(NFS, &profile("p", &format!("subDir = '{template}'")));
        for dir in ["a", "default/a"] {
            plant(&plugin, dir);
        }
        let older = tree(&plugin);
        sidecar.create("a --profile p --param csi.storage.k8s.io/pvc/name=a");
        let file = publish(&sidecar, "a").join("file");
        fs::write(&file, "old").unwrap();
        sidecar.run("snapshot create s --disk a").ok();
        fs::write(&file, "new").unwrap();
        let with_a = tree(&plugin);
        assert!(!with_a.concat().contains('$'), "{with_a:?}");

        sidecar.create("b --profile p");
        sidecar.create("restored --from-snapshot s");
        sidecar.create("clone --from-disk a");
        assert!(!publish(&sidecar, "b").join("file").exists());
        assert_eq!(
            fs::read(publish(&sidecar, "restored").join("file")).unwrap(),
            b"old"
        );
        for disk in ["b", "restored", "clone"] {
            sidecar
                .run(format!("disk unpublish {disk} --holder test"))
                .ok();
            sidecar.run(format!("disk destroy {disk}")).ok();
        }
        sidecar
            .run("plugin check fake --profile p --size 1MiB")
            .ok();
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(tree(&plugin), with_a);

        sidecar.run("disk unpublish a --holder test").ok();
        sidecar.run("disk destroy a").ok();
        assert_eq!(tree(&plugin), older);
    }
}

#[test]
fn a_name_that_is_used_again_is_safe_from_its_earlier_leftover() {
    let (plugin, sidecar) = hosting(NFS, &profile("p", "subDir = '${pvc.metadata.name}'"));
    let fault = Fault::on(Rpc::CreateVolume).times(1);
    plugin.inject(fault.after(Step::hold("made")));
    let first = sidecar.begin("disk create a --size 1GiB --profile p");
    plugin.wait_held("made");
    sidecar.run(format!("op cancel {first}")).ok();
    sidecar.create("a --profile p");
    let file = publish(&sidecar, "a").join("file");
    fs::write(&file, "precious").unwrap();
    plugin.release("made");
    wait_for_clean_up(&sidecar);
    assert_eq!(fs::read(file).unwrap(), b"precious");
    assert_eq!(tree(&plugin).len(), 2);
}

#[test]
fn a_directory_that_would_not_be_the_disks_own_is_refused_before_any_call() {
    let (plugin, sidecar) = hosting(NFS, &profile("p", "onDelete = 'delete'"));
    let create = |parameter| {
        let line = format!("disk create a --size 1GiB --profile p --param {parameter}");
        sidecar.run(line).error(2, "invalid_argument")
    };
    assert_contains(create("subDir=team"), &["\"team-${pv.metadata.name}\""]);
    for parameter in [
        "SUBDIR=team",
        "subDir=/",
        "subDir=${pvc.metadata.namespace}",
        "subDir=team#${pv.metadata.name}",
        "subDir=${pv.metadata.name}/..",
        "share=/export#team",
    ] {
        create(parameter);
    }
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
}

#[test]
fn so_is_one_that_was_asked_for_before_the_driver_had_ever_answered() {
    let world = World::new();
    let (mut plugin, mut sidecar) = (world.plugin("fake"), world.sidecar("sidecar"));
    let profiles =
        profile("fixed", "subDir = 'team'") + &profile("own", "subDir = '${pv.metadata.name}'");
    sidecar
        .attach(&plugin)
        .configure(profiles)
        .start_unhealthy();
    let fixed = sidecar.begin("disk create a --size 1GiB --profile fixed");
    let own = sidecar.begin("disk create b --size 1GiB --profile own");
    sidecar.kill();
    plugin.flags(NFS).start();
    sidecar.start();
    assert!(sidecar.run(format!("op wait {fixed}")).exits(1)["leftover"].is_null());
    let name = sidecar.run(format!("op wait {own}")).ok().text("csi_name");
    assert_eq!(tree(&plugin), [name]);
}

#[test]
fn disks_and_leftovers_that_already_share_a_directory_are_reported_and_never_deleted() {
    let (mut plugin, mut sidecar) = hosting(UNKNOWN, &profile("p", "subDir = 'team'"));
    plant(&plugin, "team");
    sidecar.create("a --profile p");
    sidecar.create("b --profile p");
    let doubtful = interrupt_create(&plugin, &mut sidecar, "c --profile p");
    plugin.flags("--driver-name nfs.csi.k8s.io").restart();
    sidecar
        .configure("plugins.fake.driver = 'nfs.csi.k8s.io'")
        .start();

    let leftover = sidecar
        .run(format!("op wait {doubtful}"))
        .exits(1)
        .text("leftover");
    sidecar.wait_for("leftover list", |list| list[0]["state"] == "parked");
    let id = "nas#export#team#c#";
    let settle = format!("leftover settle {leftover} --volume-id {id} --yes");
    sidecar.run(settle).refused("in_use");
    sidecar
        .run(format!("leftover dismiss {leftover} --yes"))
        .ok();

    let findings = sidecar.run("reconcile").exits(3)["findings"].clone();
    assert_eq!(findings.column("kind"), ["shared", "shared"]);
    assert_eq!(findings.column("disk"), ["a", "b"]);
    assert_contains(
        sidecar.run("disk destroy a").refused("in_use"),
        &["disk b", "disk forget a"],
    );
    sidecar.run("disk forget a --yes").ok();
    sidecar.run("reconcile").ok();
    // Even the last one: the directory was there before any of them.
    sidecar.run("disk destroy b").refused("in_use");
    assert_eq!(tree(&plugin), ["team", "team/older"]);
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
}

#[test]
fn a_pending_destroy_of_a_shared_directory_is_never_sent() {
    let (mut plugin, mut sidecar) = hosting(UNKNOWN, &profile("p", "subDir = 'team'"));
    sidecar.create("a --profile p");
    sidecar.create("b --profile p");
    sidecar.run("plugin pause fake").ok();
    let destroy = sidecar.begin("disk destroy a");
    rename_driver(&mut plugin, &mut sidecar, "nfs.csi.k8s.io");
    sidecar.run("plugin resume fake").ok();
    let shown = sidecar.wait_for(format!("op show {destroy}"), |it| {
        it["last_error"].is_string()
    });
    assert_contains(shown.text("last_error"), &["disk b"]);
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
}

#[test]
fn no_other_spelling_of_a_held_id_can_delete_or_adopt_its_directory() {
    let (plugin, sidecar) = hosting(NFS, &profile("p", "subDir = 'ns/${pv.metadata.name}'"));
    let id = sidecar.create("a --profile p");
    let dir = id.split('#').nth(2).unwrap();
    let before = tree(&plugin);
    for alias in [
        id.strip_suffix('#').unwrap().to_owned(),
        format!("nas#/export/#{dir}/"),
        format!("nas/export/{dir}"),
        format!("10.0.0.1#export#{dir}"),
        format!("nas#export#{dir}/within"),
        "nas#export#ns".into(),
        "nas##export".into(),
        "nas#export##name#".into(),
    ] {
        for line in [
            format!("untracked delete {alias} --yes"),
            format!("untracked delete {alias} --snapshot --yes"),
            format!("disk adopt b --profile p --volume-id {alias}"),
        ] {
            let refusal = sidecar.run(line).json()["error"].text("message");
            assert!(
                refusal.contains("disk a") || refusal.contains("names no directory"),
                "{refusal}"
            );
        }
    }
    assert_eq!(tree(&plugin), before);
    plant(&plugin, "other");
    sidecar.run("untracked delete nas#export#other --yes").ok();
    assert_eq!(tree(&plugin), before);
}

#[test]
fn a_check_of_an_unknown_driver_finds_volumes_that_are_not_apart_and_deletes_none() {
    for (has_files, can_publish) in [(false, true), (true, true), (true, false)] {
        let (plugin, sidecar) = hosting(UNKNOWN, &profile("p", "subDir = 'team'"));
        if !can_publish {
            let fault = Fault::on(Rpc::NodePublishVolume);
            plugin.inject(fault.before(Step::Fail(Code::InvalidArgument)));
        }
        sidecar.create("a --profile p");
        if has_files {
            plant(&plugin, "team");
        }
        let report = sidecar
            .run("plugin check fake --profile p --size 1MiB")
            .exits(1);
        let apart = |row: &Value| row["check"] == "apart" && row["result"] == "broken";
        assert!(report["checks"].items().iter().any(apart), "{report:#}");
        assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
        assert_eq!(sidecar.run("disk list").ok().column("name"), ["a"]);
    }
}

#[test]
fn a_volume_whose_create_was_in_doubt_is_deleted_once_and_never_made_again() {
    for (on_delete, cancel) in [("delete", false), ("delete", true), ("archive", false)] {
        let flags = format!("{NFS} --quirk remember-deletes=1h,replace-archive");
        let toml = profile("p", &format!("onDelete = '{on_delete}'"))
            + "plugins.fake.settle_window = '3s'";
        let (plugin, mut sidecar) = hosting(&flags, &toml);
        let create = interrupt_create(&plugin, &mut sidecar, "a --profile p");
        let name = tree(&plugin).remove(0);
        plant(&plugin, &name);
        if cancel {
            plugin.inject(
                Fault::on(Rpc::CreateVolume)
                    .times(1)
                    .after(Step::hold("again")),
            );
            sidecar.start();
            plugin.wait_held("again");
            sidecar.run(format!("op cancel {create}")).ok();
            plugin.release("again");
        } else {
            sidecar.start();
            sidecar.run(format!("op wait {create}")).ok();
            sidecar.run("disk destroy a").ok();
        }
        // Only when nothing more can follow is the create's history closed with this.
        sidecar.wait_for(format!("op show {create}"), |it| {
            let last = it["history"].items().last().unwrap().text("text");
            last.ends_with("was deleted")
        });
        assert_eq!(plugin.calls(Rpc::DeleteVolume).len(), 1);
        let archive = [format!("archived-{name}"), format!("archived-{name}/older")];
        assert_eq!(
            tree(&plugin),
            archive[..2 * usize::from(on_delete == "archive")]
        );
    }
}

#[test]
fn an_adoption_mounts_its_own_directory_and_only_one_that_exists() {
    let (plugin, sidecar) = hosting(NFS, &profile("p", "subDir = '${pv.metadata.name}'"));
    plant(&plugin, "old");
    plant(&plugin, "other");
    let adopt = |rest| sidecar.run(format!("disk adopt a --profile p --volume-id {rest}"));
    assert_contains(
        adopt("no-such-thing").error(2, "invalid_argument"),
        &["SERVER#SHARE#SUBDIR"],
    );
    adopt("nas#export#").error(2, "invalid_argument");
    adopt("nas#export#old --context subDir=other").error(2, "invalid_argument");
    assert_contains(
        adopt("nas#export#absent").exits(1).text("message"),
        &["may not exist"],
    );
    assert!(sidecar.run("disk list").ok().items().is_empty());

    assert!(adopt("nas#export#old##").ok()["message"].is_null());
    assert!(sidecar.world().mounts().is_empty());
    fs::write(publish(&sidecar, "a").join("new"), "").unwrap();
    assert_eq!(
        tree(&plugin),
        ["old", "old/new", "old/older", "other", "other/older"]
    );
}

#[test]
fn an_adopted_directory_is_not_erased_against_its_profile_or_under_another_name() {
    let profiles = profile("keep", "onDelete = 'retain'")
        + &profile("p", "subDir = 'old/${pv.metadata.name}'");
    let (plugin, sidecar) = hosting(NFS, &profiles);
    plant(&plugin, "old");
    let adopt = |name, rest| {
        sidecar
            .run(format!("disk adopt {name} --volume-id {rest}"))
            .ok();
        sidecar.run(format!("disk unprotect {name}")).ok();
        sidecar.run(format!("disk destroy {name}"))
    };
    let refusal = adopt("a", "nas#export#old --profile keep").refused("wrong_state");
    assert_contains(refusal, &["nas#export#old##retain"]);
    adopt("b", "10.0.0.1#export#old --profile p").refused("in_use");
    sidecar
        .run("disk create c --size 1GiB --profile p")
        .refused("in_use");
    assert_eq!(tree(&plugin), ["old", "old/older"]);
}

#[test]
fn a_disk_in_an_azure_share_of_a_fixed_name_is_not_destroyed() {
    let (mut plugin, mut sidecar) = hosting("", "profiles.p.parameters.shareName = 'team'");
    let id = sidecar.create("a --profile p");
    rename_driver(&mut plugin, &mut sidecar, "file.csi.azure.com");
    sidecar.run("disk destroy a").refused("in_use");
    sidecar
        .run("disk create b --size 1GiB --profile p")
        .error(2, "invalid_argument");
    sidecar.create("b --param shareName=${pvc.metadata.name}");
    sidecar.run("disk destroy b").ok();
    assert_eq!(plugin.volumes(), [id]);
}

#[test]
fn a_copy_whose_directory_was_adopted_is_never_made_again() {
    for is_cancelled in [true, false] {
        let (plugin, mut sidecar) = hosting(NFS, &profile("p", ""));
        sidecar.create("a --profile p");
        fs::write(publish(&sidecar, "a").join("file"), "old").unwrap();
        let source = plugin.volumes();
        let create = interrupt_create(&plugin, &mut sidecar, "b --from-disk a");
        let copy = plugin.volumes().into_iter().find(|it| *it != source[0]);
        plugin.inject(Fault::on(Rpc::CreateVolume).before(Step::Fail(Code::Unavailable)));
        sidecar.start();
        if is_cancelled {
            sidecar.run(format!("op cancel {create}")).ok();
        }
        let adopt = format!("disk adopt c --profile p --volume-id {}", copy.unwrap());
        sidecar.run(adopt).ok();
        let file = publish(&sidecar, "c").join("file");
        fs::write(&file, "new").unwrap();
        plugin.heal();
        sidecar.wait_for(format!("op show {create}"), |it| it["state"] != "pending");
        wait_for_clean_up(&sidecar);
        assert_eq!(sidecar.run("disk list").ok().column("name"), ["a", "c"]);
        assert_eq!(fs::read(&file).unwrap(), b"new");
    }
}

#[test]
fn an_archiving_delete_in_doubt_is_not_repeated_where_that_removes_the_archive() {
    let id = "nas/share#d##archive";
    for is_adopted in [true, false] {
        let (mut plugin, mut sidecar) = hosting(&format!("--quirk new-id={id}"), "");
        sidecar.create("a");
        sidecar.run("disk forget a --yes").ok();
        let file = sidecar.world().write("secrets.env", "username=u");
        sidecar.configure(format!("plugins.fake.secrets_file = {file:?}"));
        rename_driver(&mut plugin, &mut sidecar, "smb.csi.k8s.io");
        plugin.inject(Fault::on(Rpc::DeleteVolume).after(Step::Fail(Code::Unavailable)));
        let delete = format!("untracked delete {id} --yes");
        if is_adopted {
            sidecar.run(format!("disk adopt a --volume-id {id}")).ok();
            sidecar.run("disk unprotect a").ok();
            let destroy = sidecar.begin("disk destroy a");
            sidecar.wait_for(format!("op show {destroy}"), |it| {
                it["last_error"].to_string().contains("may have archived")
            });
            sidecar.run("disk forget a --yes").ok();
        } else {
            sidecar.run(&delete).exits(1);
        }
        assert_contains(sidecar.run(delete).refused("wrong_state"), &["archive"]);
        assert_eq!(plugin.calls(Rpc::DeleteVolume).len(), 1);
    }
}

#[test]
fn a_check_does_not_take_the_parent_of_a_volumes_own_directory_for_a_shared_one() {
    for value in ["/", "export"] {
        let toml = format!(
            "profiles.p.parameters.basePath = '{value}'
             plugins.fake.name_format = 'export-{{uuid}}'"
        );
        let (plugin, sidecar) = hosting("--quirk name-as-id", &toml);
        let fault = Fault::on(Rpc::NodePublishVolume);
        plugin.inject(fault.before(Step::Fail(Code::InvalidArgument)));
        let report = sidecar.run("plugin check fake --profile p --size 1MiB");
        let report = report.json();
        let apart = |row: &Value| row["check"] == "apart" && row["result"] == "broken";
        assert!(!report["checks"].items().iter().any(apart), "{report:#}");
        assert!(plugin.volumes().is_empty());
    }
}
