//! Many disks from one file.

use diskward_tests::harness::*;
use fake_plugin::{Access, Fault, Rpc, Step};

fn write_disks(sidecar: &Sidecar, count: usize) {
    let disks = (0..count).map(|nth| format!("[disks.d{nth}]\nsize = '1GiB'\n"));
    sidecar
        .world()
        .write("disks.toml", disks.collect::<String>());
}

#[test]
fn apply_creates_what_is_absent_reports_what_differs_and_destroys_nothing() {
    let (plugin, sidecar) = started();
    for name in ["same", "grown", "unlisted"] {
        sidecar.create(name);
    }
    sidecar.world().write(
        "disks.toml",
        "[disks]
         same = { size = '1GiB' }
         grown = { size = '2GiB' }
         new = { size = '1GiB', block = true }",
    );
    let forecast = sidecar.run("apply disks.toml --dry-run").exits(1);
    assert_eq!(forecast.column("result"), ["absent", "differs", "exists"]);
    assert_eq!(plugin.volumes().len(), 3);

    let rows = sidecar.run("apply disks.toml").exits(1);
    assert_eq!(rows.column("result"), ["created", "differs", "exists"]);
    let state = plugin.state();
    let new = sidecar.run("disk show new").ok().text("volume_id");
    assert_eq!(state.volume(&new).unwrap().access, Access::Block);
    assert_eq!(state.volumes.len(), 4);
    assert!(
        state
            .volumes
            .iter()
            .all(|volume| volume.capacity_bytes == 1 << 30)
    );
}

#[test]
fn one_bad_entry_means_that_nothing_is_created() {
    let (plugin, sidecar) = started();
    for bad in [
        "size = 'lots'",
        "size = '1GiB'\nprofile = 'nope'",
        "sise = '1GiB'",
    ] {
        let file = format!("[disks.a]\nsize = '1GiB'\n[disks.z]\n{bad}");
        sidecar.world().write("disks.toml", file);
        let message = sidecar.run("apply disks.toml").error(2, "invalid_argument");
        assert_contains(message, &["disks.toml, line "]);
    }
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());
}

#[test]
fn an_interrupted_apply_can_be_run_again() {
    let (plugin, mut sidecar) = started();
    write_disks(&sidecar, 12);
    plugin.inject(
        Fault::on(Rpc::CreateVolume)
            .skip(3)
            .after(Step::hold("made")),
    );
    let interrupted = sidecar.spawn("apply disks.toml --jobs 4");
    plugin.control().wait_held("made", 4).unwrap();
    drop(interrupted);
    sidecar.restart();
    plugin.heal();

    sidecar.run("apply disks.toml").ok();
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), 12);
}

#[test]
fn lists_longer_than_a_page_are_whole() {
    let (plugin, sidecar) = started();
    write_disks(&sidecar, 520);
    sidecar.run("apply disks.toml").ok();
    assert_eq!(plugin.volumes().len(), 520);
    sidecar.assert_settled(&plugin);
    let operations = sidecar.run("op list").ok();
    assert_eq!(operations.column("volume_id"), plugin.volumes());
}

#[test]
fn an_id_is_the_prefix_of_every_create_and_a_rerun_starts_none_twice() {
    let (plugin, sidecar) = started();
    write_disks(&sidecar, 2);
    let too_long = sidecar.run(format!("apply disks.toml --id {}", "x".repeat(126)));
    assert_contains(too_long.error(2, "invalid_argument"), &["--id"]);

    let apply = || sidecar.run("apply disks.toml --id batch");
    assert_eq!(apply().ok().column("operation"), ["batch/d0", "batch/d1"]);
    assert_eq!(apply().ok().column("result"), ["exists", "exists"]);
    sidecar.run("disk destroy d0").ok();
    assert_contains(apply().exits(1)[0].text("detail"), &["gone", "--id"]);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), 2);

    let rows = sidecar.run("apply disks.toml --id next").ok();
    assert_eq!(rows.column("result"), ["created", "exists"]);
}

#[test]
fn a_long_file_is_read_as_a_short_one_is_however_its_tables_are_spread() {
    let (plugin, sidecar) = started();
    let middle: String = (0..1100).map(|n| format!("[disks.d{n}]\n")).collect();
    let file = format!(
        "[disks.copy]\nfrom_disk = 'd1099'\n{middle}[disks.d0.labels]\nk = 'v'\n[defaults]\nsize = '1MiB'\n"
    );
    sidecar.world().write(
        "disks.toml",
        format!("{file}[disks.d700.parameters]\n[disks.z]\nprofile = 'nope'"),
    );
    let message = sidecar.run("apply disks.toml").error(2, "invalid_argument");
    assert_contains(message, &["disks.toml, line 1108: disks.z:", "nope"]);
    assert!(plugin.calls(Rpc::CreateVolume).is_empty());

    sidecar.world().write("disks.toml", file);
    let table = sidecar.run_plain("apply disks.toml --dry-run").stdout;
    let lines = Vec::from_iter(table.lines());
    assert!(
        lines[0].starts_with("DISK   RESULT     DETAIL")
            && lines[2].starts_with("d0     to create  "),
        "{table}"
    );
    assert_eq!((lines.len(), lines[1103]), (1104, "to create: 1101"));
    assert!(
        plugin.calls(Rpc::GetCapacity).len() < 1100,
        "dry runs share their calls"
    );
}
