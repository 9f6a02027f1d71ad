//! `apply --update`.

use super::*;

fn apply(sidecar: &Sidecar, file: &str, options: &str) -> Output {
    let root = sidecar.world().path("").display().to_string();
    let file = sidecar
        .world()
        .write("disks.toml", file.replace("ROOT/", &root));
    let mut command = sidecar.command(format!("apply - --json {options}"));
    sidecar
        .world()
        .spawn(command.stdin(fs::File::open(file).unwrap()))
        .wait()
}

fn results(rows: &Value) -> Vec<String> {
    rows.items()
        .iter()
        .map(|it| format!("{} {}", it.text("name"), it.text("result")))
        .collect()
}

#[test]
fn it_converges_what_plain_apply_refuses_and_then_has_nothing_to_do() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let first = "[defaults]\nsize = '1GiB'\nlabels = { team = 'web' }
        [disks.db]\nlabels = { old = 'x' }\nmount = { at = 'ROOT/one', owner = '4000', mode = 750 }
        [disks.logs]\nprotected = true";
    assert_eq!(
        results(&apply(&sidecar, first, "").ok()),
        ["db created", "logs created"]
    );
    let [one, two] = ["one", "two"].map(|it| sidecar.world().path(it));
    assert_eq!(one.metadata().unwrap().uid(), 4000);
    write(&one).unwrap();
    assert_eq!(
        results(&apply(&sidecar, first, "").ok()),
        ["db exists", "logs exists"]
    );

    let second = "[defaults]\nsize = '1GiB'\nlabels = { team = 'web' }
        [disks.db]\nsize = '2GiB'\nprotected = true\nmutable_parameters = { iops = 3000 }\nmount = { at = 'ROOT/two' }
        [disks.logs]\nprotected = false";
    let refused = apply(&sidecar, second, "").exits(1);
    assert_contains(
        refused[0].text("detail"),
        &["size is 1GiB", "labels", "protected", "iops", "mount"],
    );
    let plan = apply(&sidecar, second, "--update --dry-run").ok();
    assert_eq!(results(&plan), ["db outdated", "logs outdated"]);
    assert_contains(
        plan[0]["changes"].to_string(),
        &[
            "protect",
            "remove the label old",
            "iops=3000",
            "unpublish",
            "1GiB to 2GiB",
            "two",
        ],
    );
    assert!(holds_data(&one) && plugin.calls(Rpc::ControllerExpandVolume).is_empty());

    assert_eq!(
        results(&apply(&sidecar, second, "--update").ok()),
        ["db updated", "logs updated"]
    );
    let db = sidecar.run("disk show db").ok();
    let state = plugin.state();
    let volume = state.volume(&db.text("volume_id")).unwrap();
    assert_eq!(
        (
            volume.capacity_bytes,
            volume.mutable_parameters["iops"].as_str()
        ),
        (2 << 30, "3000")
    );
    assert!(holds_data(&two) && !one.exists());
    assert_eq!(db["labels"].to_string(), r#"{"team":"web"}"#);
    sidecar.run("disk destroy logs --dry-run").ok();
    assert_eq!(
        results(&apply(&sidecar, second, "--update").ok()),
        ["db exists", "logs exists"]
    );

    apply(
        &sidecar,
        "[disks.db]\nsize = '2GiB'\nmount = []",
        "--update",
    )
    .ok();
    assert_eq!(plugin.state().publications, []);
}

#[test]
fn a_mount_that_cannot_be_made_takes_down_no_other_and_a_mistake_in_one_changes_nothing() {
    let Some((plugin, sidecar)) = started_as_root("", "") else {
        return;
    };
    let disk =
        |name: &str, mount: &str| format!("[disks.{name}]\nsize = '1GiB'\nmount = {{ {mount} }}\n");
    apply(&sidecar, &disk("db", "at = 'ROOT/one'"), "").ok();
    let one = sidecar.world().path("one");
    write(&one).unwrap();
    sidecar.world().shell("mkdir full; touch full/file", &[""]);

    for options in ["--update", "--update --dry-run"] {
        let rows = apply(&sidecar, &disk("db", "at = 'ROOT/full'"), options).exits(1);
        assert_contains(rows[0].text("detail"), &["not empty"]);
        for (entries, why) in [
            (
                disk("db", "at = 'ROOT/two', owner = 'no-such-user'"),
                "no-such-user",
            ),
            (disk("b", "owner = 'no-such-user'"), "no-such-user"),
            (disk("b", "at = 'ROOT/new/within'"), "directory of disk a"),
            (disk("b", "at = 'ROOT/b'") + "block = true", "block disk"),
        ] {
            let file = disk("a", "at = 'ROOT/new'") + &entries;
            assert_contains(
                apply(&sidecar, &file, options).error(2, "invalid_argument"),
                &[why],
            );
        }
    }
    assert!(holds_data(&one));
    assert_eq!(plugin.state().volumes.len(), 1);
}

#[test]
fn its_plan_says_where_and_whether_there_is_room() {
    let (_plugin, sidecar) = started();
    let file = "[disks.small]\nsize = '1GiB'\n[disks.vast]\nsize = '4096PiB'";
    let plan = apply(&sidecar, file, "--dry-run").ok();
    assert!(plan[0]["has_room"] == true && plan[1]["has_room"] == false);
    assert_eq!(plan.column("member"), ["local"; 2]);
}

#[test]
fn it_never_destroys_or_shrinks_and_one_missing_disk_holds_up_no_other() {
    let (plugin, sidecar) = started();
    let volumes = ["large", "lost", "left"].map(|it| sidecar.create(it));
    plugin.control().remove(&volumes[1]).unwrap();
    sidecar.run("reconcile").exits(3);
    let file = "[disks.large]\nsize = '512MiB'\nlabels = { a = 'b' }
        [disks.lost]\nsize = '1GiB'\n[disks.copy]\nfrom_disk = 'lost'\n[disks.new]\nsize = '1GiB'";

    let rows = apply(&sidecar, file, "--update").exits(1);
    assert_eq!(
        results(&rows),
        [
            "large differs",
            "lost missing",
            "copy failed",
            "new created",
            "left unlisted"
        ]
    );
    assert_contains(rows[0].text("detail"), &["ever shrunk"]);
    assert_eq!(sidecar.run("disk show large").ok()["labels"]["a"], "b");
    assert_contains(
        apply(&sidecar, file, "").stderr,
        &["not in the file", "left"],
    );
    let state = plugin.state();
    assert!(
        state.volumes.len() == 3 && state.volumes.iter().all(|it| it.capacity_bytes == 1 << 30)
    );
    assert!(plugin.calls(Rpc::DeleteVolume).is_empty());
}

#[test]
fn a_disk_that_has_grown_by_itself_still_matches_its_entry() {
    let (_plugin, mut sidecar) = prepared();
    sidecar.configure(growing::GROWS).start();
    let (_, path) = growing::growing_disk(&sidecar);
    let file = "[disks.data]\nsize = '12MiB'\nprofile = 'grows'";
    assert_eq!(
        results(&apply(&sidecar, file, "--update").ok()),
        ["data updated"]
    );
    growing::fill(&path, 11);
    growing::check(&sidecar);
    assert_eq!(
        sidecar.run("disk show data").ok().number("size_bytes"),
        22 << 20
    );
    assert_eq!(results(&apply(&sidecar, file, "").ok()), ["data exists"]);
}
