//! What a person at the command line meets.

use super::*;

#[test]
fn completion_offers_real_names_from_bash() {
    let Some(bash) = Need::new("bash", "bash").meet() else {
        return;
    };
    let (_plugin, mut sidecar) = prepared();
    sidecar.configure("[profiles.fast]").start();
    sidecar.create("data");
    sidecar.create("logs");
    sidecar.run("snapshot create nightly --disk data").ok();
    let script = r#"PATH=$(dirname $0):$PATH; source <(diskward completions bash); compopt() { :; }
        COMP_WORDS=(diskward "$@"); COMP_CWORD=$#
        $(complete -p diskward | sed 's/.*-F \([^ ]*\).*/\1/') diskward "${!#}"
        for word in "${COMPREPLY[@]}"; do [[ $word == -* ]] || echo $word; done"#;
    let offered = |line: &str| {
        let mut shell = sidecar.world().command(&bash);
        shell
            .args(["-c", script])
            .arg(binary("diskward"))
            .arg("--socket")
            .arg(sidecar.socket());
        sidecar
            .world()
            .spawn(shell.args(line.split(' ')))
            .wait()
            .stdout
            .replace('\n', " ")
    };
    let cases = [
        ("disk show ", "data logs "),
        ("disk publish l", "logs "),
        ("events --disk d", "data "),
        ("snapshot destroy ", "nightly "),
        ("disk create x --from-snapshot ", "nightly "),
        ("disk create x --profile ", "fast "),
        ("disk create ", ""),
        ("disk ru", "run "),
    ];
    for (line, expected) in cases {
        assert_eq!(offered(line), expected, "{line}");
    }
}

#[test]
fn a_generated_id_can_be_shortened_and_a_chosen_one_cannot() {
    let (_plugin, sidecar) = started();
    let id = sidecar.run("disk create a --size 1GiB").ok().text("id");
    let table = sidecar.run_plain("op list").stdout;
    assert!(
        table.contains(&format!("{} ", &id[..8])) && !table.contains(&id),
        "{table}"
    );
    assert_eq!(
        sidecar.run(format!("op wait {}", &id[..8])).ok().text("id"),
        id
    );

    sidecar.create("b --id create-10");
    sidecar.run("op show create-1").refused("not_found");
    for last in ["1", "2"] {
        sidecar.create(format!(
            "c{last} --id abcdef00-0000-4000-8000-00000000000{last}"
        ));
    }
    assert_contains(
        sidecar
            .run("op cancel abcdef00")
            .error(2, "invalid_argument"),
        &["several"],
    );
}

#[test]
fn a_backup_on_standard_output_is_a_whole_ledger_and_leaves_no_file() {
    let (_plugin, mut sidecar) = started();
    sidecar.create("data");
    let paths = [binary("diskward"), sidecar.socket()];
    sidecar.world().shell(
        "$1 --socket $2 backup - > copy.db; ! ls sidecar/state | grep backup",
        &paths,
    );
    sidecar.stop();
    sidecar.world().shell(
        "rm sidecar/state/ledger.db*; cp copy.db sidecar/state/ledger.db",
        &[""],
    );
    sidecar.start();
    assert_eq!(sidecar.run("disk list").ok().column("name"), ["data"]);
    assert!(
        !sidecar.run("status").ok()["plugins"][0]
            .field("paused")
            .is_null()
    );
}

#[test]
fn a_dry_run_says_what_where_and_whether_it_fits_and_is_no_operation() {
    if !Pool::is_possible() {
        return;
    }
    let mut sidecar = World::new().sidecar("sidecar");
    Pool::on_host(&mut sidecar, "local", "ext4", "1G");
    sidecar.start();
    sidecar.run("disk create data --size 64MiB").ok();
    let cases = [
        (
            "create new --size 64MiB --id mine",
            true,
            "create disk new of 64MiB",
        ),
        ("create new --size 10GiB", false, "no room"),
        ("expand data --size +64MiB", true, "from 64MiB to 128MiB"),
        ("expand data --size 10GiB", false, "no room"),
    ];
    for (line, has_room, words) in cases {
        let plan = sidecar.run(format!("disk {line} --dry-run")).ok();
        assert_contains(plan.text("message"), &[words, "on member local"]);
        assert_eq!(
            [&plan["dry_run"], &plan["has_room"]],
            [true, has_room],
            "{plan:#}"
        );
        assert_eq!([plan.text("state"), plan.text("id")], ["dry_run", ""]);
        assert!(plan.field("csi_name").is_null());
    }
    assert_eq!(sidecar.run("op list").ok().items().len(), 1);
}

#[test]
fn an_error_that_repeats_is_printed_once() {
    let (plugin, sidecar) = started_with("give_up_after = '1s'");
    for (name, code, times, exit) in [
        ("a", Code::Unavailable, 6, 0),
        ("b", Code::Internal, 1000, 1),
    ] {
        plugin.inject(
            refuse(Rpc::CreateVolume, code)
                .times(times)
                .message("the array is asleep"),
        );
        let output = sidecar.run_plain(format!("disk create {name} --size 1GiB"));
        assert_eq!(
            (output.code(), output.stderr.matches("asleep").count()),
            (Some(exit), 1),
            "{output}"
        );
    }
}

#[test]
fn a_refused_create_says_what_differs_and_advises_no_destroy() {
    let (_plugin, sidecar) = started();
    sidecar.create("data --param a=1 --label team=web");
    let refused = sidecar
        .run("disk create data --size 2GiB --param a=2 --label team=db")
        .refused("name_taken");
    assert_contains(
        &refused,
        &[
            "size 1GiB, not 2GiB",
            "{a=1}, not {a=2}",
            "{team=web}, not {team=db}",
        ],
    );
    assert!(!refused.contains("destroy"), "{refused}");
}

#[test]
fn the_variable_does_not_move_a_socket_that_the_file_names() {
    let (_plugin, mut sidecar) = prepared();
    let other = sidecar.world().path("other.sock");
    sidecar
        .env("DISKWARD_SOCKET", other.to_str().unwrap())
        .start();
    assert!(!other.exists());
    assert_contains(sidecar.log(), &["DISKWARD_SOCKET is ignored"]);
    sidecar.stop();

    sidecar.unset("socket").launch();
    eventually("the sidecar to listen where the variable says", || {
        other.exists()
    });
}

#[test]
fn snapshots_are_shown_protected_and_listed_by_disk() {
    let (plugin, sidecar) = started();
    for (snapshot, disk) in [("monday", "a"), ("tuesday", "a"), ("other", "b")] {
        sidecar.create(disk);
        sidecar
            .run(format!("snapshot create {snapshot} --disk {disk}"))
            .ok();
    }
    assert_eq!(
        sidecar.run("snapshot list --disk a").ok().column("name"),
        ["monday", "tuesday"]
    );
    assert_contains(
        sidecar.run_plain("disk show a").stdout,
        &["tuesday, monday"],
    );

    sidecar.run("snapshot protect monday").ok();
    assert_eq!(sidecar.run("snapshot show monday").ok()["protected"], true);
    assert_contains(
        sidecar.run("snapshot destroy monday").refused("protected"),
        &["snapshot unprotect monday"],
    );
    assert_eq!(plugin.snapshots().len(), 3);
    sidecar.run("snapshot unprotect monday").ok();
    sidecar.run("snapshot destroy monday").ok();
    assert_eq!(plugin.snapshots().len(), 2);
}

#[test]
fn profiles_are_listed_without_their_mount_flags() {
    let (_plugin, mut sidecar) = prepared();
    sidecar
        .configure(growing::GROWS)
        .configure("profiles.grows.mount_flags = ['password=hush']")
        .start();
    let listed = sidecar.run("profile list");
    assert_eq!(
        listed.ok()[0]["auto_expand"],
        "at 80%, by 10MiB, up to 25MiB"
    );
    assert!(!listed.stdout.contains("hush"));
}
