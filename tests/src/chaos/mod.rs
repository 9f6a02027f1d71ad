//! Real processes under a mixed load, with random faults and `kill -9`.
//!
//! Users keep notes of what they were told. Once the faults stop and the work has
//! settled, the audit holds those notes against what the plugin really has.

#![allow(clippy::unwrap_used, reason = "a panic is how a run fails")]

mod audit;
mod audit_node;
mod faults;
mod holder;
mod keeper;
mod mishaps;
mod notes;
mod occupant;
mod pools;
mod powers;
mod rig;
mod schedule;
mod strikes;
mod user;
mod writes;

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Instant,
};

use diskward::{
    client::Client,
    proto::{Leader, OperationState},
};
use fake_plugin::{Code, Rpc};
use fastrand::Rng;
use tokio::runtime::Runtime;

pub use self::{
    audit::{Breach, Breaches},
    rig::{Rig, Store},
};
use self::{
    notes::{Data, Notes},
    pools::LocalStore,
    powers::Powers,
    strikes::Strikes,
    user::User,
};
use crate::harness::{Sidecar, World, eventually, eventually_some};

const USERS: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// It fixes the choices, but not how the processes interleave.
    pub seed: u64,
    /// The least that must end.
    pub operations: u64,
    pub kills: u64,
}

/// A run whose work has settled, with its processes still up.
pub struct Run {
    pub rig: Rig,
    shared: Arc<Shared>,
    notes: Notes,
    kills: BTreeMap<String, u64>,
    meddled: BTreeMap<String, u64>,
    runtime: Runtime,
}

struct Shared {
    /// One for each sidecar.
    clients: Vec<Client>,
    sockets: Vec<PathBuf>,
    stores: Vec<StoreView>,
    world: World,
    powers: Powers,
    strikes: Strikes,
    leader: Leader,
    ended: AtomicU64,
    stop: AtomicBool,
    /// Every terminal state that the subscriber has heard, by operation.
    delivered: Mutex<BTreeMap<String, Vec<OperationState>>>,
}

/// What users know of a [`Store`].
struct StoreView {
    name: &'static str,
    sidecars: Vec<usize>,
    /// That of any one volume.
    data: Data,
    least_bytes: u64,
    parameters: BTreeMap<String, String>,
}

impl Plan {
    pub fn run(self, mut rig: Rig) -> Run {
        let (runtime, mut rng) = (Runtime::new().unwrap(), Rng::with_seed(self.seed));
        let view = |store: &Store| StoreView {
            name: store.name,
            sidecars: store.nodes.iter().map(|(sidecar, _)| *sidecar).collect(),
            data: Data::Directory(store.plugin.data_dir().join("any")),
            least_bytes: 1 << 20,
            parameters: BTreeMap::new(),
        };
        let pool_view = |store: &LocalStore| StoreView {
            name: store.name,
            sidecars: vec![0],
            data: Data::Image(store.pool.image("any")),
            least_bytes: store.least_bytes,
            parameters: [("fsType".into(), store.fs_type.into())].into(),
        };
        let pools = rig.pools.iter().map(pool_view);
        let shared = Arc::new(Shared {
            stores: rig.stores.iter().map(view).chain(pools).collect(),
            world: rig.sidecars[0].world().clone(),
            powers: rig.powers,
            strikes: Strikes::default(),
            clients: runtime.block_on(rig.clients()),
            sockets: rig.sidecars.iter().map(Sidecar::socket).collect(),
            leader: Leader {
                framework: "chaos".into(),
                epoch: 1,
            },
            ended: AtomicU64::new(0),
            stop: AtomicBool::new(false),
            delivered: Mutex::default(),
        });
        let scheduled = schedule::begin(&mut rig, &shared.stores[0]);
        for store in &rig.stores {
            faults::inject(&store.plugin, &mut rng);
        }
        runtime.spawn(subscribe(shared.clone()));
        let users: Vec<_> = (0..USERS)
            .map(|nth| runtime.spawn(User::new(nth, rng.fork(), shared.clone()).work()))
            .collect();

        let (began, mut kills, mut meddled) = (Instant::now(), BTreeMap::new(), BTreeMap::new());
        let ended = || shared.ended.load(Ordering::Relaxed);
        let advance = |rig: &mut Rig, count: u64| {
            let goal = ended() + count;
            while ended() < goal {
                let before = ended();
                eventually("any operation to end", || {
                    assert!(
                        !users.iter().any(|user| user.is_finished()),
                        "a user gave up"
                    );
                    rig.assert_alive();
                    ended() > before
                });
            }
        };
        for nth in 0..self.kills {
            let share = self.operations.saturating_sub(ended()) / (self.kills - nth);
            advance(&mut rig, rng.u64(0..=share));
            for what in rig.meddle(&mut rng, &shared.strikes) {
                *meddled.entry(what.into()).or_default() += 1;
            }
            advance(&mut rig, rng.u64(0..=share).max(1));
            let what = rig.kill_one(&mut rng, &shared.strikes);
            *kills.entry(what.into()).or_default() += 1;
            if nth % 20 == 19 {
                eprintln!(
                    "{:>5.0?}: {} kills, {} operations",
                    began.elapsed(),
                    nth + 1,
                    ended()
                );
            }
        }
        advance(&mut rig, self.operations.saturating_sub(ended()));

        shared.stop.store(true, Ordering::Relaxed);
        rig.stores.iter().for_each(|it| faults::stop(&it.plugin));
        // The mount that such a detach leaves can keep the work from ever settling.
        let mut early = Breaches::default();
        audit_node::audit_detaches(&rig.calls(), &mut early);
        let early = early.of(Breach::EarlyDetach);
        assert!(
            early.is_empty(),
            "{} {}: {early:#?}",
            early.len(),
            Breach::EarlyDetach
        );
        let mut notes = Notes::default();
        for user in users {
            eventually_some("the last operations to end", || {
                rig.assert_alive();
                user.is_finished().then_some(())
            });
            notes.merge(runtime.block_on(user).unwrap());
        }
        schedule::stop(&mut rig);
        rig.settle();
        schedule::note(&rig, scheduled, &mut notes);
        Run {
            rig,
            shared,
            notes,
            kills,
            meddled,
            runtime,
        }
    }
}

/// Notes each update before it acknowledges it, as a scheduler must.
async fn subscribe(shared: Arc<Shared>) {
    let mut subscription = shared.clients[0].subscribe(shared.leader.clone());
    for nth in 0.. {
        let update = subscription.next().await.unwrap();
        if update.state() != OperationState::Pending {
            let mut delivered = shared.delivered.lock().unwrap();
            let states = delivered.entry(update.operation.clone()).or_default();
            states.push(update.state());
        }
        let shared = shared.clone();
        tokio::spawn(async move {
            let client = &shared.clients[nth % shared.clients.len()];
            let acknowledged = client.acknowledge(&shared.leader, &update.update_id);
            acknowledged.await.unwrap();
        });
    }
}

impl Run {
    /// The faults that this machine does not allow.
    pub fn left_out(&self) -> Vec<&'static str> {
        self.rig.powers.left_out()
    }

    /// What the run did, for people.
    pub fn summary(&self) -> String {
        let mut kinds = BTreeMap::<_, BTreeMap<_, u64>>::new();
        for result in self
            .notes
            .results
            .values()
            .chain(&self.notes.operators_results)
        {
            let state = format!("{:?}", result.state).to_lowercase();
            *kinds
                .entry(result.what)
                .or_default()
                .entry(state)
                .or_default() += 1;
        }
        let mut lines = vec![format!(
            "{} operations",
            self.notes.results.len() + self.notes.operators_results.len()
        )];
        let line = |(what, states)| format!("  {what:<17}{}", counts(&states));
        lines.extend(kinds.into_iter().map(line));
        let calls = self.rig.calls();
        // Every detach meets the fault that makes it blind.
        let faulted = calls.iter().filter(|it| {
            it.faulted && (it.rpc, it.code()) != (Rpc::ControllerUnpublishVolume, Some(Code::Ok))
        });
        let faulted = faulted.count();
        lines.extend([
            format!("{} requests refused", self.notes.refused),
            format!(
                "{} writes, of which {} failed",
                self.notes.writes, self.notes.failed_writes
            ),
            format!(
                "{} unpublishes with a user still there",
                self.notes.stays.len()
            ),
            format!("{} files read back", self.notes.files_read),
            format!("kill -9: {}", counts(&self.kills)),
        ]);
        if !calls.is_empty() {
            lines.push(format!(
                "{} calls to the plugins, {faulted} with a fault",
                calls.len()
            ));
        }
        if !self.meddled.is_empty() {
            lines.push(format!(
                "behind the sidecar's back: {}",
                counts(&self.meddled)
            ));
        }
        if let [_, _, ..] = &self.rig.sidecars[..] {
            let taken = |it: &Sidecar| it.log().matches("took over").count();
            let taken: usize = self.rig.sidecars.iter().map(taken).sum();
            lines.push(format!(
                "{taken} pieces of work taken over by another member"
            ));
        }
        lines.extend(
            self.left_out()
                .iter()
                .map(|what| format!("LEFT OUT: {what}")),
        );
        lines.join("\n")
    }
}

fn counts(counts: &BTreeMap<String, u64>) -> String {
    let words = counts.iter().map(|(what, count)| format!("{count} {what}"));
    words.collect::<Vec<_>>().join(", ")
}
