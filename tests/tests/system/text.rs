//! Text from a plugin or a user stays text, wherever it is printed, logged or stored.

use std::path::Component;

use diskward_tests::harness::*;
use fake_plugin::{Code, Fault, Quirk, Rpc, Step};

/// Terminal escapes in both encodings, a reordering mark, a forged line, JSON, SQL and a path.
const NASTY: &str =
    "nasty\x1b[2J\u{9b}31m\u{202e}\x07\r\nFORGED\"}\n'; DROP TABLE assets; --/../../../escaped";

#[track_caller]
fn assert_harmless(what: &str, text: &str) {
    let steers = |c: char| (c.is_control() && c != '\n') || c == '\u{202e}';
    assert!(!text.contains(steers), "{what} printed {text:?}");
    assert!(!text.contains("\nFORGED"), "{what} printed {text:?}");
}

/// Runs a command with and without `--json`. `NASTY` in the line stands for that text.
/// Returns whether both showed it.
#[track_caller]
fn shows(sidecar: &Sidecar, line: &str) -> bool {
    let run = |format: &str| {
        let mut command = sidecar.command("");
        let words = line.split(' ').chain(format.split_whitespace());
        command.args(words.map(|word| word.replace("NASTY", NASTY)));
        let output = sidecar.world().spawn(&mut command).wait();
        let printed = format!("{}{}", output.stdout, output.stderr);
        assert_harmless(&format!("`{line} {format}`"), &printed);
        printed.contains("nasty")
    };
    run("") & run("--json")
}

fn fail(plugin: &Plugin, rpc: Rpc, code: Code) {
    plugin.inject(Fault::on(rpc).before(Step::Fail(code)).message(NASTY));
}

#[test]
fn a_plugins_words_steer_no_terminal_and_forge_no_log_line() {
    for format in ["text", "json"] {
        let (plugin, mut sidecar) = prepared();
        sidecar
            .env("DISKWARD_LOG_FORMAT", format)
            .env("DISKWARD_LOG", "debug")
            .start();
        let named = |rpc, id: &str| {
            let quirk = Quirk::NewId(format!("{NASTY}{id}"));
            plugin.inject(Fault::on(rpc).times(1).quirk(quirk));
        };
        named(Rpc::CreateVolume, "-stray");
        sidecar.create("stray");
        sidecar.run("disk forget stray --yes").ok();
        named(Rpc::CreateVolume, "");
        named(Rpc::CreateSnapshot, "-snapshot");
        // JSON gives the id back exactly.
        assert_eq!(sidecar.create("data --id made"), NASTY);
        sidecar.run("snapshot create copy --disk data").ok();

        let refusal = Fault::on(Rpc::CreateVolume).parameter("refuse", "yes");
        plugin.inject(refusal.before(Step::Fail(Code::OutOfRange)).message(NASTY));
        fail(&plugin, Rpc::CreateVolume, Code::Unavailable);
        fail(&plugin, Rpc::ControllerExpandVolume, Code::InvalidArgument);
        fail(&plugin, Rpc::GetCapacity, Code::Internal);
        fail(&plugin, Rpc::ListSnapshots, Code::Internal);
        for id in ["stuck", "abandoned"] {
            sidecar.begin(format!("disk create {id} --size 1GiB --id {id}"));
            sidecar.wait_for(format!("op show {id}"), |op| op["last_error"].is_string());
        }
        sidecar.run("op cancel abandoned").ok();
        sidecar.wait_for("leftover list", |list| list[0]["last_error"].is_string());
        sidecar
            .world()
            .write("disks.toml", "disks.data.size = '2GiB'");
        for line in [
            "disk list",
            "disk show data",
            "disk create data --size 1GiB --id made",
            "disk destroy data --if-volume-id other",
            "disk destroy data --dry-run",
            "disk expand data --size 2GiB",
            "disk create refused --size 1GiB --param refuse=yes --framework f --epoch 1",
            "snapshot list",
            "op list",
            "op show stuck",
            "op wait stuck --timeout 100ms",
            "leftover list",
            "pool list",
            "reconcile",
            "untracked delete NASTY-stray --dry-run",
        ] {
            assert!(shows(&sidecar, line), "`{line}` did not show the text");
        }
        for line in ["apply disks.toml --timeout 100ms", "op retry stuck"] {
            shows(&sidecar, line);
        }
        for json in ["", "--json"] {
            let mut command = sidecar.command(format!("watch --framework f --epoch 1 {json}"));
            let watch = sidecar.world().spawn(&mut command);
            eventually("the failure's update", || {
                watch.stdout().contains("DROP TABLE")
            });
            assert_harmless("watch", &watch.stdout());
        }
        fail(&plugin, Rpc::Probe, Code::Internal);
        assert!(shows(&sidecar, "status"));
        shows(&sidecar, "plugin list");

        sidecar.stop();
        let log = sidecar.log();
        assert_contains(&log, &["nasty"]);
        assert_harmless("the log", &log);
        for line in log.lines().filter(|_| format == "json") {
            assert!(serde_json::from_str::<Value>(line).unwrap()["level"].is_string());
        }
    }
}

#[test]
fn a_users_words_steer_no_terminal_and_forge_no_log_line() {
    let (plugin, sidecar) = started();
    for line in [
        "disk create data --size 1GiB --param NASTY=NASTY",
        "disk modify data --param aNASTY=NASTY",
        "disk adopt other --volume-id NASTY",
        "disk publish data --holder NASTY",
        "disk create NASTY --size 1GiB",
        "disk create other --size NASTY",
        "disk destroy data --if-volume-id NASTY",
        "op show NASTY",
        "leftover retry NASTY",
        "untracked ignore NASTY",
        "backup /NASTY/absent/copy.db",
        "config check NASTY",
        "apply NASTY",
        "status --socket /NASTY",
        "NASTY",
    ] {
        shows(&sidecar, line);
    }
    assert!(shows(&sidecar, "disk show data"));
    assert_eq!(plugin.state().volumes[0].parameters[NASTY], NASTY);
    assert_harmless("the log", &sidecar.log());
    sidecar.assert_settled(&plugin);
}

#[test]
fn neither_a_volume_id_nor_a_holder_becomes_part_of_a_path() {
    let (plugin, sidecar) = started();
    plugin.inject(Fault::on(Rpc::CreateVolume).quirk(Quirk::NewId(NASTY.into())));
    sidecar.create("data");
    let holder = "a/../../../escaped";
    sidecar
        .run(format!("disk publish data --holder {holder}"))
        .ok();
    let state = plugin.state();
    for path in [&state.stagings[0].path, &state.publications[0].path] {
        assert!(path.starts_with(sidecar.state_dir()), "{path:?}");
        assert!(!path.components().any(|part| part == Component::ParentDir));
        assert!(!path.to_str().unwrap().contains("escaped"), "{path:?}");
    }
    sidecar
        .run(format!("disk unpublish data --holder {holder}"))
        .ok();
    sidecar.run("disk destroy data").ok();
    assert!(plugin.volumes().is_empty());
}
