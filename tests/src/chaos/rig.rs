//! The processes of a run.

use std::{
    fs,
    time::{Duration, Instant},
};

use diskward::client::Client;
use fake_plugin::{Call, Quirk, State};

use super::{occupant::INSIDE, pools::LocalStore, powers::Powers};
use crate::harness::{
    Cable, Cluster, Database, Fields, Plugin, Pool, Sidecar, World, eventually, prepared,
};

pub(super) const RPC_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than any stall that the faults cause, as an operator would set it.
const SETTLE_WINDOW: Duration = Duration::from_secs(4);
pub(super) const LEASE: Duration = Duration::from_secs(2);

pub struct Rig {
    pub stores: Vec<Store>,
    pub pools: Vec<LocalStore>,
    pub sidecars: Vec<Sidecar>,
    pub(super) powers: Powers,
    database: Option<(Vec<Cable>, Database)>,
}

/// One plugin process, with volumes of its own.
pub struct Store {
    pub plugin: Plugin,
    /// What its sidecars call it.
    pub(super) name: &'static str,
    /// Each sidecar that has it, with its node's id there.
    pub(super) nodes: Vec<(usize, String)>,
    pub(super) is_fuse: bool,
}

impl Store {
    /// A new plugin that only this sidecar has.
    fn local(nth: usize, sidecar: &mut Sidecar, is_fuse: bool) -> Self {
        let (name, node) = ("local", Cluster::name(nth));
        let mut plugin = sidecar.world().plugin(&format!("{name}-{nth}"));
        plugin.flags(format!("--node-id {node}")).start();
        sidecar.attach_as(name, &plugin);
        Self {
            plugin,
            name,
            nodes: vec![(nth, node)],
            is_fuse,
        }
    }
}

impl Rig {
    /// One sidecar, on SQLite.
    pub fn standalone() -> Self {
        let (plugin, sidecar) = prepared();
        Self::start(plugin, vec!["fake-node".into()], vec![sidecar], None)
    }

    /// One sidecar, with two pools of the built-in driver. On `None` it has said what it lacks.
    pub fn local() -> Option<Self> {
        if !Pool::is_possible() {
            return None;
        }
        let mut sidecar = World::new().sidecar("sidecar");
        let pools = LocalStore::both(&mut sidecar);
        for store in &pools {
            sidecar.configure(timings(store.name));
        }
        Some(Self::launch(
            Vec::new(),
            pools,
            Powers::of(sidecar.world()),
            vec![sidecar],
            None,
        ))
    }

    /// Three members, on PostgreSQL. On `None` it has said what it lacks.
    pub fn cluster() -> Option<Self> {
        let cluster = Cluster::prepared(3, &format!("{LEASE:?}"))?;
        let nodes = (0..cluster.members.len()).map(Cluster::name).collect();
        let database = Some((cluster.cables, cluster.database));
        Some(Self::start(
            cluster.plugin,
            nodes,
            cluster.members,
            database,
        ))
    }

    /// Beside the plugin that they share, each sidecar gets its own. The first of those is FUSE.
    fn start(
        plugin: Plugin,
        nodes: Vec<String>,
        mut sidecars: Vec<Sidecar>,
        database: Option<(Vec<Cable>, Database)>,
    ) -> Self {
        let powers = Powers::of(sidecars[0].world());

        let mut stores = vec![Store {
            plugin,
            name: "fake",
            nodes: nodes.into_iter().enumerate().collect(),
            is_fuse: false,
        }];
        for (nth, sidecar) in sidecars.iter_mut().enumerate() {
            stores.push(Store::local(nth, sidecar, powers.fuse && nth == 0));
            if database.is_some() {
                sidecar.configure("plugins.local.scope = 'node'");
            }
        }
        for store in &stores {
            // Or the kernel would protect an open file, whatever the sidecar did.
            let quirks = [
                Some(Quirk::LazyUnmount),
                store.is_fuse.then_some(Quirk::Fuse),
            ];
            let control = store.plugin.control();
            (control.configure(|it| it.quirks.extend(quirks.into_iter().flatten()))).unwrap();
            for (nth, _) in &store.nodes {
                sidecars[*nth].configure(timings(store.name));
            }
        }
        Self::launch(stores, Vec::new(), powers, sidecars, database)
    }

    fn launch(
        stores: Vec<Store>,
        pools: Vec<LocalStore>,
        powers: Powers,
        mut sidecars: Vec<Sidecar>,
        database: Option<(Vec<Cable>, Database)>,
    ) -> Self {
        fs::create_dir(sidecars[0].world().path(INSIDE)).unwrap();
        sidecars.iter_mut().for_each(Sidecar::start);
        Self {
            stores,
            pools,
            sidecars,
            powers,
            database,
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.database.is_some()
    }

    /// What all the plugins have now. No two of them give the same id.
    pub fn state(&self) -> State {
        let mut all = State::default();
        for state in self.stores.iter().map(|it| it.plugin.state()) {
            all.volumes.extend(state.volumes);
            all.snapshots.extend(state.snapshots);
            all.attachments.extend(state.attachments);
            all.stagings.extend(state.stagings);
            all.publications.extend(state.publications);
        }
        all
    }

    /// Plugin by plugin, in the order of arrival.
    pub(super) fn calls(&self) -> Vec<Call> {
        let calls = |it: &Store| it.plugin.control().calls().unwrap().calls;
        self.stores.iter().flat_map(calls).collect()
    }

    pub(super) async fn clients(&self) -> Vec<Client> {
        let mut clients = Vec::new();
        for sidecar in &self.sidecars {
            let client = Client::unix(sidecar.socket()).unwrap();
            // Only a client that has been answered once waits out an outage.
            client.status().await.unwrap();
            clients.push(client.patience(Duration::MAX));
        }
        clients
    }

    /// Nothing may end but by our hand.
    pub(super) fn assert_alive(&mut self) {
        for sidecar in &mut self.sidecars {
            assert_eq!(sidecar.process().status(), None, "a sidecar ended");
        }
    }

    /// Waits until no work is left, and none has appeared for a whole settle window.
    pub(super) fn settle(&mut self) {
        let mut busy_at = Instant::now();
        eventually("all work to settle", || {
            self.assert_alive();
            if self.is_busy() {
                busy_at = Instant::now();
            }
            busy_at.elapsed() > SETTLE_WINDOW + RPC_TIMEOUT
        });
    }

    /// Does an operator's part too: a parked leftover waits for one.
    fn is_busy(&self) -> bool {
        self.sidecars.iter().for_each(Sidecar::wait_healthy);
        let sidecar = &self.sidecars[0];
        let leftovers = sidecar.wait_for("leftover list", |_| true);
        for parked in leftovers
            .items()
            .iter()
            .filter(|it| it["state"] == "parked")
        {
            let _ = sidecar.run(format!("leftover retry {}", parked.text("id")));
        }
        let has_work = |sidecar: &Sidecar| {
            let status = sidecar.wait_for("status", |_| true);
            (status["plugins"].items().iter()).any(|it| it.number("pending") > 0)
        };
        let frameworks = sidecar.wait_for("framework list", |_| true);
        !leftovers.items().is_empty()
            || !sidecar.wait_for("trash list", |_| true).items().is_empty()
            || self.sidecars.iter().any(has_work)
            || frameworks[0].number("unacknowledged") > 0
    }
}

fn timings(plugin: &str) -> String {
    format!(
        "reconcile_interval = '2s'
         trash_for = '1h'
         [plugins.{plugin}]
         rpc_timeout = '{RPC_TIMEOUT:?}'
         settle_window = '{SETTLE_WINDOW:?}'
         give_up_after = '30ms'"
    )
}
