//! The built-in driver, beside the host's own file system and beside the same steps by hand.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use diskward_tests::harness::{Fields, Need, Pool, Sidecar, World};
use rustix::fs::{Advice, FallocateFlags, OFlags, fadvise, fallocate};

use crate::{
    RUNS,
    figures::{Figures, Target},
    load::millis,
};

const MIB: usize = 1 << 20;
const FILE_MIB: usize = 1024;
const BLOCK: usize = 4096;
const SPAN: Duration = Duration::from_secs(2);
const PIECES: usize = 10_000;
const READERS: usize = 16;
const BY_HAND: &str = r#"fallocate -l 10G hand.img; mkfs.ext4 -q hand.img
    mkdir -p hand; mount "$(losetup --find --show hand.img)" hand"#;
const UNDO: &str =
    r#"device=$(findmnt -no SOURCE hand); umount hand; losetup -d $device; rm hand.img"#;

/// The keys of the disk's rate and of its ratio to the host's, the target, and the rate of a file.
type Load = (&'static str, &'static str, Option<f64>, fn(&Path) -> f64);

const LOADS: [Load; 5] = [
    (
        "local_write_mib_per_s",
        "local_write_ratio",
        Some(0.9),
        write,
    ),
    ("local_read_mib_per_s", "local_read_ratio", Some(0.9), read),
    (
        "local_random_reads_per_s",
        "local_random_read_ratio",
        Some(0.7),
        |it| random_reads(it, READERS),
    ),
    (
        "local_lone_reads_per_s",
        "local_lone_read_ratio",
        Some(0.7),
        |it| random_reads(it, 1),
    ),
    (
        "local_synced_writes_per_s",
        "local_synced_write_ratio",
        None,
        synced_writes,
    ),
];

pub fn run(figures: &mut Figures) {
    if !Pool::is_possible() || Need::FINCORE.meet().is_none() {
        return;
    }
    let mut sidecar = World::new().sidecar("sidecar");
    let pool = Pool::configure(&mut sidecar, "local");
    let linking = Pool::on_host(&mut sidecar, "linking", "xfs", "12G");
    sidecar.start();
    first_publish(figures, &sidecar);
    input_and_output(figures, &sidecar, &pool);
    snapshots(figures, &sidecar, &linking);
}

fn publish(sidecar: &Sidecar, name: &str, options: &str) -> PathBuf {
    // Not through the harness, whose polling would add to the time.
    let run = |line: String| {
        let output = sidecar.command(line).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    run(format!("disk create {name} {options}"));
    run(format!("disk publish {name} --holder bench"))
        .trim()
        .into()
}

fn destroy(sidecar: &Sidecar, name: &str) {
    sidecar
        .run(format!("disk unpublish {name} --holder bench"))
        .ok();
    sidecar.run(format!("disk destroy {name}")).ok();
}

/// Once the host has finished with whatever came before.
pub fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    rustix::fs::sync();
    let began = Instant::now();
    work();
    millis(began.elapsed())
}

fn first_publish(figures: &mut Figures, sidecar: &Sidecar) {
    let world = sidecar.world();
    let runs = [(); RUNS].map(|()| {
        let by_hand = timed(|| {
            assert!(
                world
                    .command("sh")
                    .args(["-ec", BY_HAND])
                    .status()
                    .unwrap()
                    .success()
            );
        });
        world.shell(UNDO, &[""]);
        let ours = timed(|| publish(sidecar, "new", "--size 10GiB --plugin local"));
        destroy(sidecar, "new");
        (ours, by_hand)
    });
    figures.report("local_first_publish_ms", runs.map(|it| it.0));
    figures.report("local_by_hand_ms", runs.map(|it| it.1));
    let ratios = runs.map(|(ours, by_hand)| ours / by_hand);
    figures.judge("local_first_publish_ratio", ratios, Target::AtMost(1.5));
}

fn input_and_output(figures: &mut Figures, sidecar: &Sidecar, pool: &Pool) {
    let on_disk = publish(sidecar, "io", "--size 4GiB --plugin local").join("file");
    let on_host = sidecar.world().path("file");
    for (rate, ratio, target, load) in LOADS {
        // Each goes first in turn, since the first pays for what the drive has yet to finish.
        let runs = Vec::from_iter((0..RUNS).map(|nth| match nth % 2 {
            0 => [&on_disk, &on_host].map(|it| load(it)),
            _ => {
                let [host, disk] = [&on_host, &on_disk].map(|it| load(it));
                [disk, host]
            }
        }));
        figures.report(rate, runs.iter().map(|it| it[0]));
        let ratios = runs.iter().map(|[disk, host]| disk / host);
        match target {
            Some(least) => figures.judge(ratio, ratios, Target::AtLeast(least)),
            None => figures.report(ratio, ratios),
        }
    }
    read(&on_disk);
    let image = pool.image(&sidecar.run("disk show io").ok().text("volume_id"));
    let twice: f64 = sidecar
        .world()
        .shell("fincore -bno RES $1", &[image])
        .parse()
        .unwrap();
    figures.judge("local_cached_twice_bytes", [twice], Target::AtMost(0.0));
    fs::remove_file(on_host).unwrap();
    destroy(sidecar, "io");
}

fn write_mib(path: &Path, mebibytes: usize) {
    let mut chunk = vec![0; MIB];
    fastrand::fill(&mut chunk);
    let mut file = File::create(path).unwrap();
    (0..mebibytes).for_each(|_| file.write_all(&chunk).unwrap());
    file.sync_all().unwrap();
}

fn write(path: &Path) -> f64 {
    let _ = fs::remove_file(path);
    FILE_MIB as f64 / timed(|| write_mib(path, FILE_MIB)) * 1000.0
}

fn read(path: &Path) -> f64 {
    let (mut file, mut chunk) = (File::open(path).unwrap(), vec![0; MIB]);
    fadvise(&file, 0, None, Advice::DontNeed).unwrap();
    let took = timed(|| (0..FILE_MIB).for_each(|_| file.read_exact(&mut chunk).unwrap()));
    FILE_MIB as f64 / took * 1000.0
}

/// How often a second it does something to a random block.
fn rate(mut act: impl FnMut(&mut [u8], u64)) -> f64 {
    let mut buffer = vec![1; 2 * BLOCK];
    let start = buffer.as_ptr().align_offset(BLOCK);
    let (block, began, mut count) = (&mut buffer[start..][..BLOCK], Instant::now(), 0u32);
    while began.elapsed() < SPAN {
        act(
            block,
            (fastrand::usize(..FILE_MIB * MIB / BLOCK) * BLOCK) as u64,
        );
        count += 1;
    }
    f64::from(count) / began.elapsed().as_secs_f64()
}

fn random_reads(path: &Path, threads: usize) -> f64 {
    let direct = OFlags::DIRECT.bits().cast_signed();
    let file = File::options()
        .read(true)
        .custom_flags(direct)
        .open(path)
        .unwrap();
    thread::scope(|scope| {
        let reader = |_| scope.spawn(|| rate(|block, at| file.read_exact_at(block, at).unwrap()));
        let readers = Vec::from_iter((0..threads).map(reader));
        readers.into_iter().map(|it| it.join().unwrap()).sum()
    })
}

fn synced_writes(path: &Path) -> f64 {
    let file = File::options().write(true).open(path).unwrap();
    rate(|block, at| {
        file.write_all_at(block, at)
            .and_then(|()| file.sync_data())
            .unwrap()
    })
}

fn snapshots(figures: &mut Figures, sidecar: &Sidecar, pool: &Pool) {
    let file = publish(sidecar, "db", "--size 4GiB --plugin linking").join("file");
    let mut measure = |key| {
        let runs = [(); RUNS].map(|()| {
            let mut snapshot = sidecar.command("snapshot create s --disk db");
            let took = timed(|| assert!(snapshot.output().unwrap().status.success()));
            pool.wait_unshared();
            sidecar.run("snapshot destroy s").ok();
            took
        });
        figures.report(key, runs);
        runs
    };
    write_mib(&file, 16);
    let small = measure("local_snapshot_16_mib_ms");
    write_mib(&file, 2048);
    let large = measure("local_snapshot_2_gib_ms");
    // Every other block, in space that the disk has not used yet.
    let scattered = File::create(file.with_file_name("scattered")).unwrap();
    fallocate(
        &scattered,
        FallocateFlags::empty(),
        0,
        (2 * PIECES * BLOCK) as u64,
    )
    .unwrap();
    for nth in 0..PIECES {
        scattered
            .write_all_at(&[1; BLOCK], (2 * nth * BLOCK) as u64)
            .unwrap();
    }
    measure("local_snapshot_scattered_ms");
    let ratios = large.iter().zip(small).map(|(large, small)| large / small);
    figures.judge("local_snapshot_ratio", ratios, Target::AtMost(2.0));
}
