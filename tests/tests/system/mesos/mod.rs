//! The resource provider, against a stand-in agent that dies of whatever kills Mesos.

mod operations;
mod restarts;
mod subscribing;
mod tls;
mod transcripts;
mod volumes;

use std::path::{Path, PathBuf};

use diskward_tests::{
    harness::*,
    mesos::{Agent, mib},
};
use serde_json::json;

const POOL_MIB: f64 = 4096.0;

/// The sidecar is dropped first, so that the agent sees everything that it sends.
struct Site {
    sidecar: Sidecar,
    plugin: Plugin,
    agent: Agent,
}

impl Site {
    /// The sidecar has yet to be started. Space is reserved for `db`, under the profile `fast`.
    fn prepared() -> Self {
        let (plugin, mut sidecar) = prepared();
        let verifies = can_mount(sidecar.world());
        sidecar.configure(format!(
            "plugins.fake.verify_mounts = {verifies}\nprofiles.fast = {{}}"
        ));
        let mut site = Self {
            sidecar,
            plugin,
            agent: Agent::start(),
        };
        site.configure_mesos();
        site.set_capacity(POOL_MIB);
        site
    }

    fn configure_mesos(&mut self) {
        self.sidecar.configure(format!(
            "[mesos]
             agent = 'http://{}'
             refresh_interval = '1h'
             drain_timeout = '1h'
             default_reservations = [{{ role = 'db' }}]",
            self.agent.address()
        ));
    }

    fn started() -> Self {
        Self::started_with("")
    }

    fn started_with(settings: &str) -> Self {
        let mut site = Self::prepared();
        site.sidecar.configure(settings).start();
        site.pool(POOL_MIB);
        site
    }

    fn set_capacity(&self, mib: f64) {
        let control = self.plugin.control();
        (control.configure(|it| it.pool_bytes = (mib as i64) << 20)).unwrap();
    }

    /// Waits for a pool of this size.
    #[track_caller]
    fn pool(&self, size: f64) -> Value {
        self.agent
            .wait_offer(|it| source(it)["id"].is_null() && mib(it) == size)
    }

    /// A CREATE_DISK of 1 GiB from the first pool.
    fn creation(&self, target: &str) -> Value {
        let mut pool = self.agent.wait_offer(|it| source(it)["id"].is_null());
        pool["scalar"]["value"] = json!(1024.0);
        json!({ "source": pool, "target_type": target })
    }

    fn create_disk(&self, target: &str) -> Value {
        self.agent.run("CREATE_DISK", self.creation(target))
    }

    /// A persistent volume on a new disk, published.
    fn create_volume(&self) -> Value {
        let volume = self
            .agent
            .run("CREATE", volumes(&self.create_disk("MOUNT"), "p1"));
        assert!(self.agent.publish(&volume));
        volume
    }

    /// So that the next publish has to call the plugin. The check before it is the last for a minute.
    fn lose_mount(&self) {
        self.sidecar.run("reconcile").json();
        let volume = self.plugin.volumes().remove(0);
        self.plugin.control().lose_mounts(&volume, None).unwrap();
    }

    /// `kill -9` and start, and waits for the first snapshot.
    fn restart(&mut self) {
        self.sidecar.kill();
        self.resume();
    }

    fn resume(&mut self) {
        self.agent.wait_deserted();
        self.sidecar.start();
        self.agent.wait_offer(|_| true);
    }

    /// Waits until `status` says this of the provider.
    #[track_caller]
    fn wait_detail(&self, wanted: impl Fn(&str) -> bool) -> Value {
        let status = self.sidecar.wait_for("status", |status| {
            let detail = status["front_ends"][0]["detail"].as_str();
            detail.is_some_and(&wanted)
        });
        status["front_ends"][0].clone()
    }

    /// Asserts that work ends, that Mesos is offered exactly the plugin's volumes, and
    /// that no space has appeared or gone.
    #[track_caller]
    fn assert_settled(&self) {
        self.wait_detail(|it| {
            it.starts_with("subscribed") && !it.contains("ed statuses") && !it.contains("pending")
        });
        self.sidecar.assert_settled(&self.plugin);
        eventually("Mesos to have the plugin's volumes and space", || {
            let resources = self.agent.resources();
            let mut ids: Vec<_> = resources
                .iter()
                .filter_map(|it| source(it)["id"].as_str())
                .collect();
            ids.sort_unstable();
            ids == self.plugin.volumes() && resources.iter().map(mib).sum::<f64>() == POOL_MIB
        });
    }

    /// Where the plugin keeps the files of its only volume.
    fn data(&self) -> PathBuf {
        self.plugin.state().volumes.remove(0).data_path.unwrap()
    }
}

fn can_mount(world: &World) -> bool {
    let dir = world.path("mount-probe");
    std::fs::create_dir(&dir).unwrap();
    rustix::mount::mount_bind(&dir, &dir).is_ok()
}

fn source(resource: &Value) -> &Value {
    &resource["disk"]["source"]
}

/// The payload of a CREATE or a DESTROY.
fn volumes(disk: &Value, id: &str) -> Value {
    let mut volume = disk.clone();
    volume["disk"]["persistence"] = json!({ "id": id });
    volume["disk"]["volume"] = json!({ "mode": "RW", "container_path": "data" });
    json!({ "volumes": [volume] })
}

/// Where the agent looks for a volume whose id needs no encoding.
fn target(volume: &Value) -> PathBuf {
    let root = source(volume)["mount"].text("root");
    Path::new(&root)
        .join(source(volume).text("id"))
        .join("target")
}
