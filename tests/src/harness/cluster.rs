//! Sidecars that share a database and one plugin's volumes.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Cable, Database, Fields, Plugin, Sidecar, World};

/// Member `n` is called `node-n`, which is also its node's id in the plugin `fake`.
pub struct Cluster {
    pub members: Vec<Sidecar>,
    /// Each member's link to the database.
    pub cables: Vec<Cable>,
    pub plugin: Plugin,
    pub database: Database,
}

impl Cluster {
    /// The members have yet to be started. On `None` the test has been reported as not run.
    #[track_caller]
    pub fn prepared(size: usize, lease: &str) -> Option<Self> {
        let world = World::new();
        let database = Database::new(&world)?;
        let mut plugin = world.plugin("fake");
        let (mut members, mut cables) = (Vec::new(), Vec::new());
        for name in (0..size).map(Self::name) {
            let endpoint = format!("unix://{}", world.path(format!("{name}.csi")).display());
            plugin.flags(format!("--extra-endpoint {endpoint},node={name}"));
            let (mut member, cable) = (world.sidecar(&name), Cable::to(database.port()));
            member
                .attach(&plugin)
                .configure(format!(
                    "[plugins.fake]\nscope = 'shared'\nendpoint = {endpoint:?}"
                ))
                .configure(database.table(&name, lease, cable.port()));
            members.push(member);
            cables.push(cable);
        }
        plugin.start();
        Some(Self {
            members,
            cables,
            plugin,
            database,
        })
    }

    /// Three members, which start together on an empty database.
    #[track_caller]
    pub fn started(lease: &str) -> Option<Self> {
        let mut cluster = Self::prepared(3, lease)?;
        cluster.start();
        Some(cluster)
    }

    /// Starts every member at once, and waits until each is in the ring.
    #[track_caller]
    pub fn start(&mut self) {
        self.members.iter_mut().for_each(Sidecar::launch);
        self.wait_whole();
    }

    pub fn name(member: usize) -> String {
        format!("node-{member}")
    }

    /// The member that made a call which the plugin has on record.
    #[track_caller]
    pub fn caller(&self, call: &fake_plugin::Call) -> usize {
        (0..self.members.len())
            .find(|n| Self::name(*n) == call.node)
            .unwrap()
    }

    /// Waits until one member's listing of another meets a condition, and returns that.
    #[track_caller]
    pub fn wait_member(
        &self,
        asked: usize,
        about: usize,
        condition: impl Fn(&Value) -> bool,
    ) -> Value {
        let name = Self::name(about);
        let find = |list: &Value| list.items().iter().find(|it| it["name"] == name).cloned();
        let list = self.members[asked].wait_for("cluster members", |list| {
            find(list).is_some_and(|it| condition(&it))
        });
        find(&list).unwrap()
    }

    #[track_caller]
    pub fn wait_state(&self, asked: usize, about: usize, state: &str) -> Value {
        self.wait_member(asked, about, |member| member["state"] == state)
    }

    /// Waits until every member is healthy, active and in the ring.
    #[track_caller]
    pub fn wait_whole(&self) {
        for (n, member) in self.members.iter().enumerate() {
            member.wait_healthy();
            self.wait_member(n, n, |it| it["state"] == "active" && it["share"] != 0.0);
        }
    }

    /// Asserts that all work ends, with a volume for each of `disks` disks and no other.
    #[track_caller]
    pub fn assert_settled(&self, asked: usize, disks: usize) {
        let member = &self.members[asked];
        member.assert_settled(&self.plugin);
        let list = member.wait_for("disk list --plugin fake", |_| true);
        let volumes: BTreeSet<_> = list.column("volume_id").into_iter().collect();
        assert_eq!(
            (list.items().len(), volumes.len()),
            (disks, disks),
            "{list:#}"
        );
    }
}
