//! History is pruned by the time that has passed, and not by the date.

use std::{sync::Arc, time::Duration};

use diskward::{
    ledger::{Ledger, Tx, sqlite::Sqlite},
    metrics::Metrics,
    model::{Result, Time},
    rules::calendar::{self, Watched},
};
use diskward_tests::harness::*;

use super::{fake_date, set_offset};

fn is_known(sidecar: &Sidecar, id: &str) -> bool {
    sidecar.run(format!("op show {id}")).json()["error"]["code"] != "not_found"
}

#[test]
fn a_start_with_the_wrong_date_does_not_let_a_repeated_destroy_take_a_new_disk() {
    for [first, second] in [["+0", "+40d"], ["-40d", "+0"]] {
        let (plugin, mut sidecar) = prepared();
        if fake_date(&mut sidecar).is_none() {
            return;
        }
        set_offset(&sidecar, first);
        sidecar.start();
        sidecar.create("a");
        sidecar.run("disk destroy a --id gone").ok();
        let volume = sidecar.create("a");
        for offset in [second, "+0"] {
            set_offset(&sidecar, offset);
            sidecar.restart();
            sidecar.run("disk destroy a --id gone").ok();
            assert_eq!(plugin.volumes(), [volume.as_str()]);
        }
    }
}

#[test]
fn a_damaged_record_is_pruned_with_the_rest() {
    let (_plugin, mut sidecar) = started();
    for id in ["garbled", "binary", "intact"] {
        sidecar.create(id);
        sidecar.run(format!("disk destroy {id} --id {id}")).ok();
    }
    sidecar.stop();
    let damage = "UPDATE operations SET body = '{' WHERE key LIKE '%garbled';
                  UPDATE operations SET body = x'ff' WHERE key LIKE '%binary'";
    let ledger = rusqlite::Connection::open(sidecar.ledger());
    ledger.and_then(|it| it.execute_batch(damage)).unwrap();
    sidecar.configure("retention = '300ms'").start();
    for id in ["intact", "garbled", "binary"] {
        eventually("pruning", || !is_known(&sidecar, id));
    }
}

/// Members join, leave and have their rounds, each with a date that may be wrong. Whatever any
/// of them dates must outlast the retention, and must go in the end.
#[test]
fn no_mix_of_dates_and_restarts_prunes_early_or_for_ever_puts_it_off() {
    const HOUR: Duration = Duration::from_hours(1);
    const RETENTION: Duration = Duration::from_hours(48);
    struct Process {
        wrong_by: Duration,
        last: Option<Duration>,
    }
    let schedule = |tx: &mut Tx<'_>, seed| -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut members: Vec<Option<Process>> = (0..=seed % 3).map(|_| None).collect();
        let (mut records, mut pruned) = (Vec::<(Time, u32)>::new(), 0);
        let right = HOUR * 1000;
        for hour in 0..600 {
            let is_calm = hour >= 300;
            for member in &mut members {
                let date = |wrong_by| Time(0) + HOUR * hour + wrong_by;
                if member.is_none() || rng.u8(..24) == 0 || (hour == 300) {
                    let wrong_by = match rng.u8(..8) {
                        0 if !is_calm => right - HOUR * 960,
                        1 if !is_calm => right + HOUR * 960,
                        _ => right,
                    };
                    calendar::note_date(tx, date(wrong_by))?;
                    let last = None;
                    *member = Some(Process { wrong_by, last });
                }
                let process = member.as_mut().unwrap();
                let now = date(process.wrong_by);
                let watched = process.last.map(|from| Watched { from, span: HOUR });
                let age = calendar::count_time(tx, now, watched, RETENTION)?;
                process.last = Some(age.passed);
                for (_, made) in records.extract_if(.., |it| Some(it.0) < age.cutoff) {
                    assert!(HOUR * (hour - made) >= RETENTION, "seed {seed}");
                    pruned += 1;
                }
                records.push((now, hour));
            }
        }
        let old = Time(0) + right + HOUR * 500;
        assert!(
            pruned > 0 && records.iter().all(|it| it.0 > old),
            "seed {seed}"
        );
        Ok(())
    };
    let world = World::new();
    let store = Arc::new(Sqlite::open_or_create(&world.path("")).unwrap());
    let (ledger, _) = Ledger::start(store, Arc::new(Metrics::default())).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for seed in 0..12 {
        (runtime.block_on(ledger.rehearse(move |tx| schedule(tx, seed)))).unwrap();
    }
}
