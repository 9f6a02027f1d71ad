//! What the rules assume of a ledger, tried on each store, and what only a shared one must do.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::Duration,
};

use diskward::{
    config,
    ledger::{Ledger, SignalBatch, Signals, Store, Tx, postgres::Postgres, sqlite::Sqlite},
    metrics::Metrics,
    model::{
        BY_AGE, Boot, Claim, Error, Framework, Incarnation, KEY, Lease, Member, Operation,
        OperationKey, Range, Read, Reason, Record, Result, Signal, Text, Time, Write,
    },
    rules::leases,
};
use diskward_tests::{
    harness::{Database, PATIENCE, World, eventually},
    sim::name,
};
use tokio::{runtime::Runtime, task::JoinSet, time::timeout};

pub(super) struct Bed {
    store: Arc<dyn Store>,
    runtime: Runtime,
    pub(super) shared: Option<(config::Cluster, Database)>,
    pub(super) world: World,
}

impl Bed {
    pub(super) fn sqlite() -> Option<Self> {
        let world = World::new();
        Some(Self {
            store: Arc::new(Sqlite::open_or_create(&world.path("")).unwrap()),
            runtime: Runtime::new().unwrap(),
            shared: None,
            world,
        })
    }

    pub(super) fn postgres() -> Option<Self> {
        Self::postgres_with_lease("1m")
    }

    fn postgres_with_lease(lease: &str) -> Option<Self> {
        let world = World::new();
        let database = Database::new(&world)?;
        let table = database.table("a", lease, database.port());
        let file = world.write(
            "config.toml",
            format!("{table}\n[plugins.p]\nendpoint = 'unix:///p'"),
        );
        let cluster = config::load(&file, None).unwrap().cluster.unwrap();
        Some(Self {
            store: Arc::new(open(&cluster).unwrap()),
            runtime: Runtime::new().unwrap(),
            shared: Some((cluster, database)),
            world,
        })
    }

    /// With PostgreSQL, each is as another member's.
    pub(super) fn ledger(&self) -> (Arc<Ledger>, Signals) {
        let store = match &self.shared {
            Some((cluster, _)) => Arc::new(open(cluster).unwrap()),
            None => self.store.clone(),
        };
        let _runtime = self.runtime.enter();
        let (ledger, signals) = Ledger::start(store, Arc::new(Metrics::default())).unwrap();
        (Arc::new(ledger), signals)
    }

    pub(super) fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime
            .block_on(async { timeout(PATIENCE, future).await.unwrap() })
    }

    /// Runs a write up to its commit, which waits until the sender is dropped.
    fn hold<T: Send + 'static>(
        &self,
        mut body: impl FnMut(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> (mpsc::Sender<()>, tokio::task::JoinHandle<Result<T>>) {
        let ((written, is_written), (release, released)) = (mpsc::channel(), mpsc::channel());
        let ledger = self.ledger().0;
        let held = move |tx: &mut Tx<'_>| {
            let result = body(tx);
            // So that the store has the changes.
            tx.count::<Claim>()?;
            let _ = (written.send(()), released.recv());
            result
        };
        let write = self.runtime.spawn(async move { ledger.write(held).await });
        is_written.recv().unwrap();
        (release, write)
    }
}

fn open(cluster: &config::Cluster) -> Result<Postgres, String> {
    let opened = Postgres::open_or_create(&cluster.database, cluster.lease);
    opened.map_err(|error| error.to_string())
}

pub(super) fn framework(called: &str, epoch: u64) -> Framework {
    Framework {
        name: name(called),
        epoch,
        next_sequence: 0,
        unacknowledged: 0,
        retired: false,
    }
}

pub(super) fn epochs(tx: &impl Read) -> Result<Vec<u64>> {
    Ok(tx
        .all::<Framework>(KEY, "")?
        .iter()
        .map(|it| it.epoch)
        .collect())
}

macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {
        on_each_store!(@ sqlite $($test)*);
        on_each_store!(@ postgres $($test)*);
    };
    (@ $store:ident $($test:ident)*) => {
        mod $store {$(
            #[test]
            fn $test() {
                super::Bed::$store().iter().for_each(super::$test);
            }
        )*}
    };
}

on_each_store!(
    keys_sort_bytewise_and_ranges_page,
    a_failed_write_leaves_nothing_and_spares_its_neighbours,
    writers_side_by_side_act_as_if_one_at_a_time,
    a_write_reads_what_was_last_committed,
    a_read_sees_one_moment,
);

fn keys_sort_bytewise_and_ranges_page(bed: &Bed) {
    let (ledger, _) = bed.ledger();
    let sorted = ["B", "Z", "a", "a-b", "a.b", "a0", "aB", "a_b", "ab", "b"];
    let fill = move |tx: &mut Tx<'_>| {
        sorted
            .iter()
            .rev()
            .try_for_each(|it| tx.put(&framework(it, 0)))
    };
    bed.wait(ledger.write(fill)).unwrap();
    let check = move |tx: &Tx<'_>| {
        let keys = |range| {
            tx.scan::<Framework>(range)
                .unwrap()
                .into_iter()
                .map(|it| it.0)
                .collect::<Vec<_>>()
        };
        assert_eq!(keys(Range::of(KEY, "")), sorted);
        assert_eq!(keys(Range::of(KEY, "a")), sorted[2..9]);
        assert_eq!(
            keys(Range::of(KEY, "a").after(Some("a.b")).limit(2)),
            ["a0", "aB"]
        );
        assert!(keys(Range::of(KEY, "").after(Some("é😀"))).is_empty());
        tx.count::<Framework>()
    };
    assert_eq!(bed.wait(ledger.read(check)).unwrap(), 10);
}

fn a_failed_write_leaves_nothing_and_spares_its_neighbours(bed: &Bed) {
    /// A row whose unique index holds the same value whatever its key.
    #[derive(Clone, serde::Serialize, serde::Deserialize)]
    struct Twin(String);
    impl Record for Twin {
        const TABLE: &'static str = Operation::TABLE;
        const INDEXES: &'static [&'static str] = &[Operation::BY_RECENCY];
        fn key(&self) -> String {
            self.0.clone()
        }
        fn indexes(&self) -> Vec<Option<String>> {
            vec![Some("same".to_owned())]
        }
    }

    let (ledger, mut signals) = bed.ledger();
    let write = |called: &'static str, epoch, then: fn(&mut Tx<'_>) -> Result<()>| {
        ledger.write(move |tx| {
            tx.put(&framework(called, epoch))?;
            tx.signal(Signal::Framework(name(called)));
            then(tx)
        })
    };
    let results = bed.wait(async {
        tokio::join!(
            write("a", 1, |tx| tx.put(&Twin("first".into()))),
            write("b", 2, |_| Err(Reason::Held.because("no").into())),
            // Even a rule that drops the error commits nothing.
            write("c", 3, |tx| tx.put(&Twin("second".into())).or(Ok(()))),
            ledger.rehearse(|tx| tx.put(&framework("d", 4))),
            write("e", 5, |_| Ok(())),
        )
    });
    assert!(
        matches!(
            results,
            (
                Ok(()),
                Err(Error::Refused(_)),
                Err(Error::Store(_)),
                Ok(()),
                Ok(())
            )
        ),
        "{results:?}"
    );
    assert_eq!(bed.wait(ledger.read(|tx| epochs(tx))).unwrap(), [1, 5]);
    let mut told = Vec::new();
    while let Ok(batch) = signals.try_recv() {
        if let SignalBatch::Ours(signals) = batch {
            told.extend(signals);
        }
    }
    let [Signal::Framework(a), Signal::Framework(e)] = &told[..] else {
        panic!("two frameworks should have been signalled");
    };
    assert_eq!([a.as_str(), e.as_str()], ["a", "e"]);
}

/// Each write counts the rows and adds its own, which only serializability keeps apart.
fn writers_side_by_side_act_as_if_one_at_a_time(bed: &Bed) {
    let ledgers = [(); 3].map(|()| bed.ledger().0);
    // SQLite's writer empties the log when it connects, which it cannot do beside another.
    for ledger in &ledgers {
        bed.wait(ledger.write(|_| Ok(()))).unwrap();
    }
    let add = |n: usize| {
        let ledger = ledgers[n % 3].clone();
        let add =
            move |tx: &mut Tx<'_>| tx.put(&framework(&format!("f{n}"), epochs(tx)?.len() as u64));
        async move { ledger.write(add).await.unwrap() }
    };
    bed.wait(async { (0..90).map(add).collect::<JoinSet<_>>().join_all().await });
    let mut counted = bed.wait(ledgers[0].read(|tx| epochs(tx))).unwrap();
    counted.sort();
    assert_eq!(counted, (0..90).collect::<Vec<_>>());
}

/// A writer remembers records, and must not be misled by a rollback, another writer,
/// a record too large to remember, or more of them than it has room for.
fn a_write_reads_what_was_last_committed(bed: &Bed) {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Note {
        key: String,
        is_indexed: bool,
        text: String,
    }
    impl Record for Note {
        const TABLE: &'static str = Claim::TABLE;
        const INDEXES: &'static [&'static str] = &[BY_AGE];
        fn key(&self) -> String {
            self.key.clone()
        }
        fn indexes(&self) -> Vec<Option<String>> {
            vec![self.is_indexed.then(|| self.key())]
        }
    }
    let ledgers = [(); 2].map(|()| bed.ledger().0);
    let mut committed = BTreeMap::<String, Note>::new();
    for round in 0..48 {
        let (before, is_refused) = (committed.clone(), round % 11 == 5);
        let write = ledgers[usize::from(round % 16 == 9)].write(move |tx| {
            let (mut random, mut expected) = (fastrand::Rng::with_seed(round), before.clone());
            for step in 0..200 {
                let keys = if random.bool() { 20 } else { 3000 };
                let key = random.u32(..keys).to_string();
                assert_eq!(tx.get::<Note>(&key)?.as_ref(), expected.get(&key));
                if random.u8(..4) == 0 {
                    tx.delete::<Note>(&key)?;
                    expected.remove(&key);
                    continue;
                }
                let length = if random.u8(..20) == 0 { 2000 } else { 1 };
                let note = Note {
                    key,
                    is_indexed: random.u8(..4) == 0,
                    text: format!("{round}/{step}").repeat(length),
                };
                tx.put(&note)?;
                expected.insert(note.key(), note);
            }
            match is_refused {
                true => Err(Reason::Held.because("no").into()),
                false => Ok(expected),
            }
        });
        match bed.wait(write) {
            Ok(written) => committed = written,
            Err(error) => assert!(matches!(error, Error::Refused(_)), "{error}"),
        }
    }
    let stored = |index| bed.wait(ledgers[0].read(move |tx| tx.all::<Note>(index, "")));
    assert!(stored(KEY).unwrap().iter().eq(committed.values()));
    let indexed = committed.values().filter(|note| note.is_indexed);
    assert!(stored(BY_AGE).unwrap().iter().eq(indexed));
}

fn a_read_sees_one_moment(bed: &Bed) {
    let (ledger, _) = bed.ledger();
    bed.wait(ledger.write(|tx| tx.put(&framework("a", 1))))
        .unwrap();
    let (writer, runtime) = (ledger.clone(), bed.runtime.handle().clone());
    let read = ledger.read(move |tx| {
        let before = epochs(tx)?;
        let write =
            runtime.spawn(async move { writer.write(|tx| tx.put(&framework("a", 2))).await });
        eventually("the write", || write.is_finished());
        Ok([before, epochs(tx)?])
    });
    assert_eq!(bed.wait(read).unwrap(), [[1], [1]]);
    assert_eq!(bed.wait(ledger.read(|tx| epochs(tx))).unwrap(), [2]);
}

#[test]
fn signals_reach_the_other_members_however_many_one_commit_has() {
    let Some(bed) = Bed::postgres() else { return };
    let ((ledger, _), (_peer, mut heard)) = (bed.ledger(), bed.ledger());
    assert!(matches!(bed.wait(heard.recv()), Some(SignalBatch::Missed)));
    let key = |n| OperationKey {
        framework: (n % 2 == 0).then(|| name("f")),
        id: name(format!("a/{n:0100}")),
    };
    let write = move |tx: &mut Tx<'_>| {
        (0..300)
            .for_each(|n| tx.signal(Signal::Ended(Operation::new(key(n), None, Time(0)).into())));
        Ok(())
    };
    bed.wait(ledger.write(write)).unwrap();
    let mut awaited: Vec<_> = (0..300).map(key).collect();
    while !awaited.is_empty() {
        if let Some(SignalBatch::Theirs(signals)) = bed.wait(heard.recv()) {
            awaited.retain(|key| {
                !signals
                    .iter()
                    .any(|it| matches!(it, Signal::Operation(told) if told == key))
            });
        }
    }
}

#[test]
fn a_writer_that_freezes_loses_its_locks_and_its_transaction() {
    let Some(bed) = Bed::postgres_with_lease("6s") else {
        return;
    };
    let (ledger, _) = bed.ledger();
    let (thaw, frozen) = bed.hold(|tx| tx.put(&framework("a", 1)));
    bed.wait(ledger.write(|tx| tx.put(&framework("a", 2))))
        .unwrap();
    drop(thaw);
    assert!(matches!(bed.wait(frozen).unwrap(), Err(Error::Store(_))));
    assert_eq!(bed.wait(ledger.read(|tx| epochs(tx))).unwrap(), [2]);
}

fn join(tx: &mut Tx<'_>, member: &str, length: u64, now: Time) -> Result<Incarnation> {
    let (boot, seat) = (
        Boot {
            id: String::new(),
            at: Time(0),
        },
        Text::new("seat"),
    );
    Ok(leases::join(
        tx,
        &name(member),
        &boot,
        &seat,
        Duration::from_secs(length),
        now,
    )?
    .me)
}

#[test]
fn a_return_and_a_mark_that_are_both_in_flight_end_in_one_state_in_either_order() {
    let Some(bed) = Bed::postgres() else { return };
    let (ledger, now) = (bed.ledger().0, Time(0) + Duration::from_secs(10));
    let database = &bed.shared.as_ref().unwrap().1;
    for mark_is_first in [true, false] {
        let join_both = |tx: &mut Tx<'_>| {
            let (watcher, silent) = (
                join(tx, "watcher", 100, Time(0))?,
                join(tx, "silent", 5, Time(0))?,
            );
            Ok((watcher, silent, tx.get::<Lease>("silent")?.unwrap()))
        };
        let (watcher, silent, seen) = bed.wait(ledger.write(join_both)).unwrap();
        let me = silent.clone();
        let run = move |tx: &mut Tx<'_>, marks: bool| match marks {
            true => leases::mark_unreachable(tx, &watcher, &seen, now),
            false => leases::renew(tx, &me, now).map(|()| true),
        };
        let (run_second, lease_writer) = (run.clone(), ledger.lease_writer().unwrap());
        let (commit, first) = bed.hold(move |tx| run(tx, mark_is_first));
        let second = bed.runtime.spawn(async move {
            lease_writer
                .write(move |tx| run_second(tx, !mark_is_first))
                .await
        });
        eventually("the second to wait for the first", || {
            database.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == "1"
        });
        drop(commit);

        assert!(bed.wait(first).unwrap().unwrap());
        match (mark_is_first, bed.wait(second).unwrap()) {
            (true, Err(Error::Fenced)) | (false, Ok(false)) => {}
            other => panic!("{other:?}"),
        }
        let state = move |tx: &Tx<'_>| {
            Ok((
                diskward::rules::is_live(tx, &silent)?,
                tx.get::<Lease>("silent")?.is_some(),
            ))
        };
        assert_eq!(
            bed.wait(ledger.read(state)).unwrap(),
            (!mark_is_first, !mark_is_first)
        );
    }
}

#[test]
fn a_newer_format_is_refused_at_the_start_and_by_every_transaction() {
    let Some(bed) = Bed::postgres() else { return };
    let ((cluster, database), ledger) = (bed.shared.as_ref().unwrap(), bed.ledger().0);
    bed.wait(ledger.write(|tx| join(tx, "a", 5, Time(0))))
        .unwrap();
    database.sql(r#"UPDATE formats SET body = '{"version":99}' WHERE key = 'ledger'"#);
    let write = bed.wait(ledger.write(|tx| join(tx, "a", 5, Time(0))));
    let read = bed.wait(ledger.read(|tx| tx.get::<Member>("a")));
    for why in [
        open(cluster).err().unwrap(),
        write.unwrap_err().to_string(),
        read.unwrap_err().to_string(),
    ] {
        assert!(why.contains("format 99, from a newer diskward"), "{why}");
    }
}
