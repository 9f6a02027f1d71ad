//! What the command line adds, measured on whole processes.

use std::{
    fs::{self, File},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::{Sidecar, World};

use crate::{
    RUNS,
    figures::{Figures, Target, quantile},
    keys::KEYS,
    load::millis,
    rig,
};

pub fn apply(figures: &mut Figures) {
    const DISKS: u32 = 10_000;
    let by_client = || rig::fresh(|_, _, client| client.load(DISKS.into(), 64).per_second);
    let runs = [(); RUNS].map(|()| {
        let before = by_client();
        let took = rig::fresh(|_, sidecar, _| {
            let mut command = applying(sidecar, DISKS);
            let took = run_ms(&mut command);
            assert_created(sidecar.world(), DISKS);
            took
        });
        (f64::from(DISKS) / took * 1e3, before.midpoint(by_client()))
    });
    figures.report("apply_per_second", runs.map(|(apply, _)| apply));
    let ratios = runs.map(|(apply, client)| apply / client);
    figures.judge("apply_ratio", ratios, Target::AtLeast(0.8));
    let peak = rig::fresh(|_, sidecar, _| {
        let peak = peak_mib(&mut applying(sidecar, 10 * DISKS));
        assert_created(sidecar.world(), 10 * DISKS);
        peak
    });
    figures.judge("apply_rss_mib", [peak], Target::AtMost(64.0));
}

pub fn show(figures: &mut Figures) {
    let runs = rig::fresh(|_, sidecar, client| {
        client.load(1000, 64);
        sidecar.create("data");
        let mut commands = ["disk show data", "--version"].map(|line| sidecar.command(line));
        [(); RUNS].map(|()| {
            let turns = [(); 100].map(|()| {
                commands
                    .each_mut()
                    .map(|it| run_ms(it.stdout(Stdio::null())))
            });
            [0, 1].map(|n| quantile(&mut turns.map(|it| it[n]), 0.5))
        })
    });
    figures.report("disk_show_ms", runs.map(|[show, _]| show));
    figures.report("version_ms", runs.map(|[_, version]| version));
    let ratios = runs.map(|[show, version]| show / version);
    figures.judge("cli_ratio", ratios, Target::AtMost(2.0));
}

fn applying(sidecar: &Sidecar, disks: u32) -> Command {
    let entry = |_| format!("[disks.{}]\nsize = \"1MiB\"\n\n", KEYS.new_name());
    let file = sidecar
        .world()
        .write("disks.toml", String::from_iter((0..disks).map(entry)));
    let mut command = sidecar.command("apply");
    command
        .arg(file)
        .stdout(File::create(sidecar.world().path("applied")).unwrap());
    command
}

fn assert_created(world: &World, disks: u32) {
    let table = fs::read_to_string(world.path("applied")).unwrap();
    assert_eq!(table.lines().last(), Some(&*format!("created: {disks}")));
}

fn run_ms(command: &mut Command) -> f64 {
    let started = Instant::now();
    assert!(command.status().unwrap().success(), "{command:?}");
    millis(started.elapsed())
}

/// The kernel's high-water mark, as it was last seen before the process ended.
fn peak_mib(command: &mut Command) -> f64 {
    let (mut child, mut peak) = (command.spawn().unwrap(), 0.0);
    let status = Path::new("/proc")
        .join(child.id().to_string())
        .join("status");
    while let Some(text) = fs::read_to_string(&status)
        .ok()
        .filter(|it| it.contains("VmHWM:"))
    {
        peak = rig::number_after(&text, "VmHWM:") / 1024.0;
        thread::sleep(Duration::from_millis(2));
    }
    assert!(child.wait().unwrap().success());
    peak
}
