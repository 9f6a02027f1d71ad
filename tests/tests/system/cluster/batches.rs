//! A batch's changes are held back and its reads are guessed, and neither may show.

use std::collections::BTreeMap;

use diskward::{
    ledger::{Ledger, Lookup, Tx},
    model::{BY_AGE, Claim, Framework, KEY, Range, Read, Reason, Record, Result, Write},
};
use diskward_tests::harness::eventually;
use fastrand::Rng;
use tokio::task::JoinSet;

use super::contract::{Bed, epochs, framework};

/// No two have the same seat.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
struct Guest {
    key: String,
    seat: Option<String>,
    visits: u32,
}

impl Record for Guest {
    const TABLE: &'static str = Claim::TABLE;
    const INDEXES: &'static [&'static str] = &[BY_AGE];
    fn key(&self) -> String {
        self.key.clone()
    }
    fn indexes(&self) -> Vec<Option<String>> {
        vec![self.seat.clone()]
    }
}

type Room = BTreeMap<String, Guest>;

/// Has guests come, go and change seats, in the room and in the ledger. Says whether the two
/// always agreed, which they need not on a guess.
fn shuffle(room: &mut Room, mut tx: Option<&mut Tx<'_>>, seed: u64) -> Result<bool> {
    let (mut random, mut agree) = (Rng::with_seed(seed), true);
    for _ in 0..random.usize(1..12) {
        let [key, seat] = [(); 2].map(|()| random.u8(..12).to_string());
        let is_free = room.values().all(|it| it.seat.as_ref() != Some(&seat));
        let guest = (random.u8(..5) > 0).then(|| Guest {
            seat: match room.get(&key).filter(|_| random.bool()) {
                Some(was) => was.seat.clone(),
                None => is_free.then_some(seat),
            },
            visits: random.u32(..),
            key: key.clone(),
        });
        room.remove(&key);
        room.extend(guest.clone().map(|it| (key.clone(), it)));
        let (limit, after) = (random.usize(1..4), random.u8(..12).to_string());
        let Some(tx) = &mut tx else { continue };
        match &guest {
            Some(guest) => tx.put(guest)?,
            None => tx.delete::<Guest>(&key)?,
        }
        let seated = room
            .values()
            .filter_map(|it| Some((it.seat.clone()?, it.clone())));
        for (index, all) in [(KEY, room.clone()), (BY_AGE, seated.collect())] {
            let expected = all.into_iter().filter(|(at, _)| *at > after).take(limit);
            let found = tx.scan::<Guest>(Range::of(index, "").after(Some(&after)).limit(limit))?;
            agree &= found.into_iter().eq(expected);
        }
    }
    Ok(agree)
}

fn jobs_see_each_others_changes_and_none_that_was_refused(bed: &Bed) {
    let (ledger, mut room) = (bed.ledger().0, Room::new());
    for round in 0..60 {
        // They queue in the order that they are first polled.
        let [a, b, c, d] = [0, 1, 2, 3].map(|job| {
            let (seed, before) = (4 * round + job, room.clone());
            let is_refused = seed % 3 == 0;
            if !is_refused {
                shuffle(&mut room, None, seed).unwrap();
            }
            let write =
                ledger.write(
                    move |tx| match shuffle(&mut before.clone(), Some(tx), seed)? {
                        true if is_refused => Err(Reason::Held.because("agreed").into()),
                        agree => Ok(agree),
                    },
                );
            async move {
                assert!(
                    write.await.unwrap_or_else(|it| it.to_string() == "agreed"),
                    "seed {seed}"
                )
            }
        });
        bed.wait(async { tokio::join!(biased; a, b, c, d) });
        let stored = bed
            .wait(ledger.read(|tx| tx.all::<Guest>(KEY, "")))
            .unwrap();
        assert!(stored.iter().eq(room.values()), "round {round}");
    }
}

#[test]
fn on_sqlite_jobs_see_each_others_changes_and_none_that_was_refused() {
    (Bed::sqlite().iter()).for_each(jobs_see_each_others_changes_and_none_that_was_refused);
}

#[test]
fn on_postgresql_jobs_see_each_others_changes_and_none_that_was_refused() {
    (Bed::postgres().iter()).for_each(jobs_see_each_others_changes_and_none_that_was_refused);
}

/// With a server that logs each statement.
fn logging() -> Option<Bed> {
    let bed = Bed::postgres()?;
    (bed.shared.as_ref()?.1).sql("ALTER ROLE diskward SET log_statement = 'all'");
    Some(bed)
}

/// Adds one to each counter.
async fn count_up(ledger: &Ledger, counters: Vec<String>) {
    let count_up = move |tx: &mut Tx<'_>| {
        counters.iter().try_for_each(|it| {
            let count = tx.get::<Framework>(it)?.map_or(0, |it| it.epoch);
            tx.put(&framework(it, count + 1))
        })
    };
    ledger.write(count_up).await.unwrap();
}

#[test]
fn a_transaction_takes_one_statement_to_read_and_one_to_write_whatever_its_size() {
    let Some(bed) = logging() else { return };
    let (ledger, other) = (bed.ledger().0, bed.ledger().0);
    let statements = |ledger: &Ledger, counters: usize| {
        let executed = || bed.world.log("postgres").matches("LOG:  execute").count();
        let before = executed();
        bed.wait(count_up(
            ledger,
            (0..counters).map(|n| format!("c{n}")).collect(),
        ));
        executed() - before
    };
    // The first also learns the format.
    statements(&ledger, 1);
    statements(&other, 1);
    assert_eq!([1, 300, 300].map(|size| statements(&ledger, size)), [2; 3]);
    // All its guesses are wrong.
    assert_eq!(statements(&other, 300), 2);
    let mut counts = bed.wait(ledger.read(|tx| epochs(tx))).unwrap();
    counts.dedup();
    assert_eq!(counts, [6, 3]);
}

#[test]
fn what_a_reader_has_read_ahead_spares_the_writer_its_wrong_guesses() {
    let Some(bed) = Bed::postgres() else { return };
    let (ledger, other) = (bed.ledger().0, bed.ledger().0);
    bed.wait(count_up(&ledger, vec!["own".into()]));
    bed.wait(count_up(&other, vec!["a".into(), "a1".into()]));
    let next = |tx: &Tx<'_>| Some(format!("a{}", tx.get::<Framework>("a").ok()??.epoch));
    let read = ledger.read_for_writer(move |tx| {
        tx.read_ahead([Lookup::of::<Framework>("a".into())])?;
        tx.read_ahead(
            [tx].into_iter()
                .filter_map(next)
                .map(Lookup::of::<Framework>),
        )
    });
    bed.wait(read).unwrap();
    let mut runs = 0;
    let written = ledger.write(move |tx| {
        runs += 1;
        let last = tx.get::<Framework>(&next(tx).unwrap_or_default())?;
        Ok((runs, last.map(|it| it.epoch)))
    });
    assert_eq!(bed.wait(written).unwrap(), (1, Some(1)));
}

#[test]
fn writers_that_take_turns_commit_on_their_guesses_only_if_those_are_right() {
    let Some(bed) = logging() else { return };
    let (ledgers, mut rounds) = ([(); 3].map(|()| bed.ledger().0), 0);
    let lane = |n: usize| {
        let ledger = ledgers[n].clone();
        async move {
            for step in 0..20 {
                let shared = (step % 4 == 0).then(|| "all".to_owned());
                count_up(
                    &ledger,
                    shared.into_iter().chain([format!("own{n}")]).collect(),
                )
                .await;
            }
        }
    };
    eventually("many commits on guesses", || {
        bed.wait(async { JoinSet::from_iter((0..3).map(lane)).join_all().await });
        rounds += 1;
        bed.world
            .log("postgres")
            .matches("set_config('diskward.guessed'")
            .count()
            > 60
    });
    let counts = bed.wait(ledgers[0].read(|tx| epochs(tx))).unwrap();
    assert_eq!(counts, [15, 20, 20, 20].map(|it| it * rounds));
}
