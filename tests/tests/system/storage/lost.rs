//! The ledger's files are removed, replaced or cut short.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use diskward_tests::harness::*;
use fake_plugin::{Fault, Rpc, Step};

use super::unavailable;

fn log(sidecar: &Sidecar) -> PathBuf {
    sidecar.ledger().with_extension("db-wal")
}

fn truncate(path: &Path, length: u64) {
    let file = File::options().write(true).open(path).unwrap();
    file.set_len(length).unwrap();
}

fn checkpoint(sidecar: &Sidecar, mode: &str) {
    let ledger = rusqlite::Connection::open(sidecar.ledger()).unwrap();
    ledger.busy_timeout(PATIENCE).unwrap();
    let checkpoint = format!("PRAGMA wal_checkpoint({mode})");
    assert_eq!(ledger.query_row(&checkpoint, [], |row| row.get(0)), Ok(0));
}

fn paused(sidecar: &Sidecar) -> Value {
    sidecar.run("plugin list").ok()[0]["paused"].clone()
}

#[track_caller]
fn assert_refuses_work(sidecar: &Sidecar, plugin: &Plugin, why: &str) {
    let calls = plugin.calls(Rpc::CreateVolume).len();
    unavailable(sidecar, "refused");
    let status = sidecar.wait_for("status", |it| it["not_ready"].to_string().contains(why));
    assert_eq!(status["healthy"], false);
    assert_eq!(status["plugins"][0]["up"], true);
    assert_eq!(plugin.calls(Rpc::CreateVolume).len(), calls);
}

/// The main file has a pending destroy of `data`, and only the log has its cancellation.
fn with_cancelled_destroy() -> (Plugin, Sidecar) {
    let (mut plugin, sidecar) = started();
    sidecar.create("data");
    plugin.kill();
    sidecar.wait_for("status", |status| status["healthy"] == false);
    sidecar.begin("disk destroy data --id stale");
    checkpoint(&sidecar, "RESTART");
    sidecar.run("op cancel stale").ok();
    (plugin, sidecar)
}

#[test]
fn a_log_that_is_lost_while_idle_is_saved_and_made_again() {
    let upsets: [fn(&Sidecar); 4] = [
        |it| fs::remove_file(log(it)).unwrap(),
        |it| fs::rename(log(it), it.world().path("away")).unwrap(),
        |it| fs::rename(it.world().write("other", "no log"), log(it)).unwrap(),
        |it| fs::remove_file(it.ledger().with_extension("db-shm")).unwrap(),
    ];
    for upset in upsets {
        let (mut plugin, mut sidecar) = with_cancelled_destroy();
        upset(&sidecar);
        eventually("the sidecar to notice, and recover", || {
            sidecar.log().contains("can be written again")
        });
        sidecar.begin("disk create later --size 1GiB");
        sidecar.kill();
        plugin.start();
        sidecar.start();
        assert!(paused(&sidecar).is_null());
        sidecar.assert_settled(&plugin);
        assert_eq!(plugin.volumes().len(), 2);
    }
}

#[test]
fn a_start_that_lacks_commits_runs_no_stale_work() {
    let losses: [fn(&Sidecar); 3] = [
        |it| fs::remove_file(log(it)).unwrap(),
        |it| truncate(&log(it), 5000),
        // As if the main file alone had been copied to another machine.
        |it| {
            fs::remove_file(log(it)).unwrap();
            fs::remove_file(it.state_dir().join("ledger.mark")).unwrap();
        },
    ];
    for lose in losses {
        let (mut plugin, mut sidecar) = with_cancelled_destroy();
        sidecar.kill();
        lose(&sidecar);
        plugin.start();
        sidecar.start();
        assert_contains(paused(&sidecar).to_string(), &["review its pending work"]);
        assert_eq!(sidecar.run("op show stale").json()["state"], "pending");

        sidecar.run("disk forget data --yes").ok();
        sidecar.run("plugin resume fake").ok();
        sidecar.restart();
        assert!(paused(&sidecar).is_null());
        assert_ne!(sidecar.run("op show stale").json()["state"], "pending");
        assert_eq!(plugin.volumes().len(), 1);
    }
}

#[test]
fn a_log_that_another_program_has_applied_is_not_taken_for_lost() {
    let (_plugin, mut sidecar) = started();
    checkpoint(&sidecar, "TRUNCATE");
    sidecar.create("data");
    sidecar.kill();
    checkpoint(&sidecar, "TRUNCATE");
    assert!(!log(&sidecar).exists());
    sidecar.start();
    assert!(paused(&sidecar).is_null());
}

#[test]
fn a_ledger_that_is_removed_is_written_again_and_takes_no_work_until_a_restart() {
    let removals: [fn(&Sidecar); 2] = [
        |it| fs::remove_file(it.ledger()).unwrap(),
        |it| fs::remove_dir_all(it.state_dir()).unwrap(),
    ];
    for remove in removals {
        let (plugin, mut sidecar) = started();
        sidecar.create("data");
        sidecar.signal(Signal::STOP);
        remove(&sidecar);
        sidecar.signal(Signal::CONT);
        assert_refuses_work(&sidecar, &plugin, "written there again");
        sidecar.restart();
        sidecar.create("later");
        sidecar.assert_settled(&plugin);
        assert_eq!(plugin.volumes().len(), 2);
    }
}

#[test]
fn a_ledger_that_is_moved_takes_work_again_when_it_is_back() {
    for path in [Sidecar::ledger, Sidecar::state_dir] {
        let (plugin, mut sidecar) = started();
        sidecar.create("data");
        let (path, away) = (path(&sidecar), sidecar.world().path("away"));
        fs::rename(&path, &away).unwrap();
        assert_refuses_work(&sidecar, &plugin, "put it back");
        assert!(!path.exists());
        fs::rename(&away, &path).unwrap();
        sidecar.wait_healthy();
        sidecar.create("later");
        sidecar.restart();
        sidecar.assert_settled(&plugin);
        assert_eq!(plugin.volumes().len(), 2);
    }
}

#[test]
fn a_backup_that_is_put_over_a_ledger_in_use_is_left_as_it_is() {
    for in_place in [false, true] {
        let (plugin, mut sidecar) = started();
        let backup = sidecar.run("backup copy.db").ok().text("path");
        let bytes = fs::read(&backup).unwrap();
        let newer = sidecar.create("newer");
        sidecar.signal(Signal::STOP);
        match in_place {
            true => fs::write(sidecar.ledger(), &bytes).unwrap(),
            false => fs::rename(&backup, sidecar.ledger()).unwrap(),
        }
        sidecar.signal(Signal::CONT);
        let why = if in_place {
            "overwrote"
        } else {
            "ledger.db.kept-"
        };
        assert_refuses_work(&sidecar, &plugin, why);
        sidecar.stop();
        assert!(fs::read(sidecar.ledger()).unwrap() == bytes);
        sidecar.start();
        assert_contains(paused(&sidecar).to_string(), &["backup"]);

        if !in_place {
            sidecar.stop();
            let files = fs::read_dir(sidecar.state_dir()).unwrap();
            let mut files = files.map(|entry| entry.unwrap().path());
            let kept = files.find(|path| path.to_string_lossy().contains("kept-"));
            fs::rename(kept.unwrap(), sidecar.ledger()).unwrap();
            sidecar.start();
            assert_eq!(sidecar.run("disk show newer").ok()["volume_id"], newer);
        }
    }
}

#[test]
fn a_commit_whose_log_goes_during_its_sync_is_not_acted_on_until_it_is_safe() {
    let (plugin, mut sidecar) = started();
    let Some(strace) = Strace::attach(&mut sidecar, "fsync,fdatasync:delay_enter=2s:when=1") else {
        return;
    };
    plugin.inject(Fault::on(Rpc::CreateVolume).after(Step::hold("made")));
    let _create = sidecar.spawn("disk create data --size 1GiB --id data");
    eventually("the sync to begin", || {
        (strace.lines().iter()).any(|line| line.contains("sync(") && line.contains("ledger.db"))
    });
    fs::remove_file(log(&sidecar)).unwrap();
    plugin.wait_held("made");
    sidecar.kill();
    plugin.heal();
    sidecar.start();
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), 1);
}

#[test]
fn logs_that_go_again_and_again_under_load_cost_no_record() {
    let (plugin, mut sidecar) = started();
    let enough = AtomicBool::new(false);
    let made: usize = thread::scope(|scope| {
        let lanes = [0, 1, 2].map(|lane| {
            let (sidecar, enough) = (&sidecar, &enough);
            scope.spawn(move || {
                let more = |n: &usize| *n < 200 && !enough.load(Ordering::Relaxed);
                let create = |n| format!("disk create d{lane}-{n} --size 1GiB --id {lane}-{n}");
                let ended = (0..)
                    .take_while(more)
                    .map(|n| sidecar.wait_for(create(n), |_| true));
                ended.filter(|it| it["state"] == "finished").count()
            })
        });
        for round in 1..=3 {
            eventually("more volumes", || plugin.volumes().len() >= round * 5);
            fs::remove_file(log(&sidecar)).unwrap();
            eventually("the sidecar to recover", || {
                sidecar.log().matches("can be written again").count() >= round
            });
        }
        enough.store(true, Ordering::Relaxed);
        lanes.map(|lane| lane.join().unwrap()).iter().sum()
    });
    sidecar.restart();
    assert!(paused(&sidecar).is_null());
    sidecar.assert_settled(&plugin);
    assert_eq!(plugin.volumes().len(), made);
}

#[test]
fn a_log_that_is_truncated_in_use_stops_all_work_and_the_next_start_pauses() {
    let (plugin, mut sidecar) = started();
    sidecar.create("data");
    truncate(&log(&sidecar), 0);
    assert_refuses_work(&sidecar, &plugin, "lost commits");
    sidecar.restart();
    assert_contains(paused(&sidecar).to_string(), &["review its pending work"]);
}

#[test]
fn a_truncated_ledger_is_called_corrupt_in_use_and_at_the_next_start() {
    for length in [0, 8192] {
        let (plugin, mut sidecar) = started();
        sidecar.create("data");
        truncate(&sidecar.ledger(), length);
        assert_refuses_work(&sidecar, &plugin, "is corrupt");
        sidecar.kill();
        let (logged, earlier) = (fs::read(log(&sidecar)).unwrap(), sidecar.log().len());
        sidecar.launch();
        assert_eq!(sidecar.wait().code(), Some(1));
        assert_contains(&sidecar.log()[earlier..], &["is corrupt", "backup"]);
        assert!(fs::read(log(&sidecar)).unwrap() == logged);
    }
}

#[test]
fn a_damaged_page_that_refuses_some_writes_is_not_healthy() {
    let (_plugin, mut sidecar) = started();
    sidecar.stop();
    let root = "SELECT rootpage FROM sqlite_schema WHERE name = 'assets'";
    let page: u32 = rusqlite::Connection::open(sidecar.ledger())
        .and_then(|ledger| ledger.query_row(root, [], |row| row.get(0)))
        .unwrap();
    let file = File::options().write(true).open(sidecar.ledger()).unwrap();
    (file.write_all_at(&[0xab; 4096], u64::from(page - 1) * 4096)).unwrap();
    sidecar.launch();
    sidecar.wait_for("status", |status| status["plugins"][0]["up"] == true);
    unavailable(&sidecar, "data");
    sidecar.run("plugin pause fake").ok();
    let status = sidecar.run("status").exits(3);
    assert_contains(status.text("not_ready"), &["is corrupt"]);
}
