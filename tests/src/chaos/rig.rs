//! The processes of a run.

use std::{
    thread,
    time::{Duration, Instant},
};

use diskward::client::Client;
use fastrand::Rng;

use crate::harness::{Cable, Cluster, Database, Fields, Plugin, Sidecar, eventually, prepared};

pub(super) const RPC_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than any stall that the faults cause, as an operator would set it.
const SETTLE_WINDOW: Duration = Duration::from_secs(4);
const LEASE: Duration = Duration::from_secs(2);

pub struct Rig {
    pub plugin: Plugin,
    pub sidecars: Vec<Sidecar>,
    database: Option<(Vec<Cable>, Database)>,
}

impl Rig {
    /// One sidecar, on SQLite.
    pub fn standalone() -> Self {
        let (plugin, sidecar) = prepared();
        Self::start(plugin, vec![sidecar])
    }

    /// Three members, on PostgreSQL. On `None` it has said what it lacks.
    pub fn cluster() -> Option<Self> {
        let cluster = Cluster::prepared(3, &format!("{LEASE:?}"))?;
        Some(Self {
            database: Some((cluster.cables, cluster.database)),
            ..Self::start(cluster.plugin, cluster.members)
        })
    }

    fn start(plugin: Plugin, mut sidecars: Vec<Sidecar>) -> Self {
        let settings = format!(
            "reconcile_interval = '2s'
             [plugins.fake]
             rpc_timeout = '{RPC_TIMEOUT:?}'
             settle_window = '{SETTLE_WINDOW:?}'
             give_up_after = '30ms'"
        );
        for sidecar in &mut sidecars {
            sidecar.configure(&settings).start();
        }
        Self {
            plugin,
            sidecars,
            database: None,
        }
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

    /// Kills a process and starts it again, and says what it was.
    pub(super) fn kill_one(&mut self, rng: &mut Rng) -> String {
        if rng.u8(..3) == 0 {
            self.plugin.restart();
            return "plugin".into();
        }
        let nth = rng.usize(..self.sidecars.len());
        let sidecar = &mut self.sidecars[nth];
        sidecar.kill();
        let stays_away = self.database.is_some() && rng.u8(..10) == 0;
        if stays_away {
            thread::sleep(LEASE * 2);
        }
        sidecar.launch();
        match stays_away {
            true => "sidecar for longer than its lease".into(),
            false => "sidecar".into(),
        }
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
        let sidecar = &self.sidecars[0];
        sidecar.wait_healthy();
        let leftovers = sidecar.wait_for("leftover list", |_| true);
        for parked in leftovers
            .items()
            .iter()
            .filter(|it| it["state"] == "parked")
        {
            let _ = sidecar.run(format!("leftover retry {}", parked.text("id")));
        }
        let status = sidecar.wait_for("status", |_| true);
        let frameworks = sidecar.wait_for("framework list", |_| true);
        !leftovers.items().is_empty()
            || status["plugins"][0].number("pending") > 0
            || frameworks[0].number("unacknowledged") > 0
    }
}
