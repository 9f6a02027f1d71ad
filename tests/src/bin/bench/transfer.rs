//! Export, import and move, beside `tar | tar` between the same two kinds of disk.
//!
//! An export is piped into the baseline's second tar, and an import is fed by its first. Every run
//! reads a disk that has just been mounted, and ends when the copy is durable.

use std::{
    fs,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use diskward_tests::harness::{Fields, Pool, Sidecar, World, binary};

use crate::{
    RUNS,
    figures::{Figures, Target},
    local::timed,
    rig::number_after,
};

const SIZE: &str = "--size 4GiB";
/// What tar needs to keep as much as diskward does.
const KEEPING: [&str; 2] = [
    "--format=posix --sparse --xattrs --acls --numeric-owner",
    "--xattrs --xattrs-include='*' --acls --numeric-owner",
];

struct Rig(Sidecar);

pub fn large_files(figures: &mut Figures) {
    run(
        figures,
        &[
            ("tiny", "head -c 8M /dev/urandom > file"),
            (
                "large",
                "head -c 512M /dev/urandom > 0; for n in 1 2 3; do cp 0 $n; done",
            ),
        ],
    );
}

pub fn small_files(figures: &mut Figures) {
    let fill = "for n in $(seq 100); do mkdir $n; head -c 2000K /dev/urandom | split -b 2K -a 3 - $n/; done";
    run(figures, &[("small", fill)]);
}

/// For each name, and the script that makes its files.
fn run(figures: &mut Figures, sets: &[(&str, &str)]) {
    if !Pool::is_possible() {
        return;
    }
    let mut sidecar = World::new().sidecar("sidecar");
    let _pools = ["one", "two"].map(|name| Pool::configure(&mut sidecar, name));
    sidecar.configure("trash_for = '24h'").start();
    let mut rig = Rig(sidecar);
    for &(data, fill) in sets {
        rig.0
            .run(format!("disk create from {SIZE} --plugin one"))
            .ok();
        rig.0
            .world()
            .shell(&format!("cd $1; {fill}"), &[rig.publish("from")]);
        rig.unpublish("from");
        if data != "tiny" {
            rig.compare(figures, data);
        }
        figures.report(&format!("transfer_{data}_rss_mib"), [rig.peak_memory()]);
        rig.0.run("disk destroy from --now").ok();
    }
}

impl Rig {
    fn publish(&self, disk: &str) -> String {
        self.0
            .run(format!("disk publish {disk} --holder bench"))
            .ok()
            .text("path")
    }

    fn unpublish(&self, disk: &str) {
        self.0
            .run(format!("disk unpublish {disk} --holder bench"))
            .ok();
    }

    fn script(&self, line: &str) -> Command {
        let mut command = self.0.world().command("bash");
        command
            .args(["-eo", "pipefail", "-c", &line.replace("diskward ", "$0 ")])
            .arg(binary("diskward"));
        command.env("DISKWARD_SOCKET", self.0.socket());
        command
    }

    /// In milliseconds, with what it printed. `$from` and `$to` are published meanwhile, if it names them.
    fn time(&self, line: &str) -> (f64, Vec<u8>) {
        let (mut command, mut stdout) = (self.script(line), Vec::new());
        let ends = Vec::from_iter(
            ["from", "to"]
                .into_iter()
                .filter(|it| line.contains(&format!("${it}"))),
        );
        if ends.contains(&"to") {
            self.0
                .run(format!("disk create to {SIZE} --plugin two"))
                .ok();
        }
        command.envs(ends.iter().map(|it| (it, self.publish(it))));
        let millis = timed(|| {
            let output = command.output().unwrap();
            assert!(output.status.success(), "{line}: {output:?}");
            stdout = output.stdout;
        });
        ends.iter().for_each(|it| self.unpublish(it));
        self.tidy();
        (millis, stdout)
    }

    fn tidy(&self) {
        let _ = self.0.run("disk destroy to --now");
        self.0.run("trash purge --yes").ok();
    }

    fn moving(&self) -> String {
        let is_home = self.0.run("disk show from").ok()["plugin"] == "one";
        format!(
            "diskward disk move from --json --plugin {}",
            if is_home { "two" } else { "one" }
        )
    }

    fn compare(&self, figures: &mut Figures, data: &str) {
        let tars = |[packing, unpacking]: [&str; 2]| {
            (
                format!("tar -cC $from {packing} ."),
                format!("tar -xC $to {unpacking}; sync -f $to"),
            )
        };
        let ((pack, unpack), plain) = (tars(KEEPING), tars(["", ""]));
        let runs = [(); RUNS].map(|()| {
            let (moved, said) = self.time(&self.moving());
            let read_back =
                &serde_json::from_slice::<serde_json::Value>(&said).unwrap()["progress"];
            assert_eq!(read_back["verifying"], true);
            let verified = 1000.0 * read_back.number("bytes") as f64
                / read_back.number("bytes_per_second") as f64;
            [
                self.time(&format!("{pack} | {unpack}")).0,
                self.time(&format!("{} | {}", plain.0, plain.1)).0,
                verified,
                self.time(&format!("diskward disk export from --output - | {unpack}"))
                    .0,
                self.time(&format!(
                    "{pack} | diskward disk import to --input - {SIZE} --plugin two"
                ))
                .0,
                moved - verified,
            ]
        });
        for (nth, what) in ["tar", "plain_tar", "verify"].iter().enumerate() {
            figures.report(&format!("{what}_{data}_ms"), runs.map(|it| it[nth]));
        }
        for (nth, what) in (3..).zip(["export", "import", "move"]) {
            figures.judge(
                &format!("{what}_{data}_ratio"),
                runs.map(|it| it[0] / it[nth]),
                Target::AtLeast(0.9),
            );
            figures.report(
                &format!("{what}_{data}_plain_ratio"),
                runs.map(|it| it[1] / it[nth]),
            );
        }
    }

    /// Of the commands, the sidecar and all that they start, through one copy of each kind.
    fn peak_memory(&mut self) -> f64 {
        let line = format!(
            "diskward disk export from --output - | diskward disk import to --input - {SIZE} --plugin two; {}",
            self.moving()
        );
        let mut copies = self
            .script(&line)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut peak = 0.0_f64;
        while copies.try_wait().unwrap().is_none() {
            peak = peak.max(own_mib(copies.id()) + own_mib(self.0.process().pid()));
            thread::sleep(Duration::from_millis(10));
        }
        assert!(copies.wait().unwrap().success());
        self.tidy();
        peak
    }
}

/// The anonymous memory of a process and its descendants, which share their programs' pages.
fn own_mib(pid: u32) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))
        .ok()
        .filter(|it| it.contains("RssAnon:"));
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let children = String::from_iter(
        threads.filter_map(|it| fs::read_to_string(it.path().join("children")).ok()),
    );
    let below: f64 = children
        .split_whitespace()
        .map(|it| own_mib(it.parse().unwrap()))
        .sum();
    below + status.map_or(0.0, |it| number_after(&it, "RssAnon:") / 1024.0)
}
