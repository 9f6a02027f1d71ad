//! A `diskward serve`, its configuration, and the command line pointed at it.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{net::UnixStream, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use toml::Table;

use super::{Fields, Output, Plugin, Process, Signal, World, binary, eventually, wait::until};

/// Retries and final leftovers come quickly. Nothing times out, gives up or
/// reconciles unless a test asks for it, so a slow machine changes no outcome.
const TIMINGS: &str = r#"
    rpc_timeout = "10m"
    retry_initial = "20ms"
    retry_max = "200ms"
    give_up_after = "1h"
    settle_window = "500ms"
"#;

pub struct Sidecar {
    process: Option<Process>,
    name: String,
    config: Table,
    program: PathBuf,
    env: BTreeMap<String, String>,
    world: World,
}

/// Setting up.
impl Sidecar {
    pub(super) fn new(world: &World, name: &str) -> Self {
        fs::create_dir(world.path(name)).unwrap();
        let mut sidecar = Self {
            process: None,
            name: name.to_owned(),
            config: Table::new(),
            program: binary("diskward"),
            env: BTreeMap::new(),
            world: world.clone(),
        };
        let (state_dir, socket) = (sidecar.state_dir(), sidecar.socket());
        sidecar.configure(format!(
            "state_dir = {state_dir:?}\nsocket = {socket:?}\nreconcile_interval = '1h'"
        ));
        sidecar
    }

    pub fn world(&self) -> &World {
        &self.world
    }

    pub fn state_dir(&self) -> PathBuf {
        self.world.path(&self.name).join("state")
    }

    pub fn ledger(&self) -> PathBuf {
        self.state_dir().join("ledger.db")
    }

    pub fn socket(&self) -> PathBuf {
        self.world.path(&self.name).join("api.sock")
    }

    pub fn config_file(&self) -> PathBuf {
        self.world.path(&self.name).join("diskward.toml")
    }

    /// Configures a plugin that the test starts.
    pub fn attach(&mut self, plugin: &Plugin) -> &mut Self {
        self.attach_as(plugin.name(), plugin)
    }

    /// The same, under another name than the plugin's own.
    pub fn attach_as(&mut self, name: &str, plugin: &Plugin) -> &mut Self {
        let endpoint = plugin.endpoint();
        self.configure(format!(
            "[plugins.{name}]\nendpoint = {endpoint:?}{TIMINGS}"
        ))
    }

    /// Configures a plugin that the sidecar starts.
    pub fn supervise(&mut self, plugin: &Plugin) -> &mut Self {
        let (name, words) = (plugin.name(), plugin.command_line());
        self.attach(plugin)
            .configure(format!("plugins.{name}.command = {words:?}"))
    }

    /// Configures a pool of the built-in driver.
    pub(super) fn builtin(&mut self, name: &str) -> &mut Self {
        self.configure(format!("[plugins.{name}]\nbuiltin = 'local'{TIMINGS}"))
    }

    /// Merges TOML into the configuration file, table by table.
    #[track_caller]
    pub fn configure(&mut self, toml: impl AsRef<str>) -> &mut Self {
        merge(&mut self.config, toml.as_ref().parse().unwrap());
        self.save()
    }

    /// Removes a dotted key, such as `profiles.fast`, from the configuration file.
    #[track_caller]
    pub fn unset(&mut self, key: &str) -> &mut Self {
        let mut parts = key.split('.');
        let last = parts.next_back().unwrap();
        let table = parts.fold(&mut self.config, |table, part| {
            table[part].as_table_mut().unwrap()
        });
        assert!(table.remove(last).is_some(), "{key} is not set");
        self.save()
    }

    /// Sets a variable for every later start, such as `DISKWARD_BOOT_ID` to imitate a reboot.
    pub fn env(&mut self, key: &str, value: &str) -> &mut Self {
        self.env.insert(key.to_owned(), value.to_owned());
        self
    }

    /// Sets the program that later starts run, such as [`super::released`].
    pub fn run_as(&mut self, program: &Path) -> &mut Self {
        self.program = program.to_owned();
        self
    }

    fn save(&mut self) -> &mut Self {
        fs::write(self.config_file(), self.config.to_string()).unwrap();
        self
    }
}

/// Starting and stopping.
impl Sidecar {
    /// Starts it, and waits until every plugin is up.
    #[track_caller]
    pub fn start(&mut self) {
        self.start_unhealthy();
        self.wait_healthy();
    }

    /// Starts it, and waits only until it accepts work.
    #[track_caller]
    pub fn start_unhealthy(&mut self) {
        self.launch();
        eventually("the sidecar to accept work", || {
            assert_eq!(self.process().status(), None, "the sidecar ended");
            self.status()
                .is_some_and(|status| status.field("not_ready").is_null())
        });
    }

    /// Starts it, and waits for nothing.
    #[track_caller]
    pub fn launch(&mut self) {
        assert!(self.process.is_none(), "the sidecar is already running");
        self.process = Some(self.world.serve(&self.name, &mut self.serve_command()));
    }

    /// Starts it so that it kills itself on reaching a point, and waits until it is healthy or
    /// has done so. The points are `accepted`, `acknowledged`, `subscribed` and `reconciled`
    /// (committed, the caller not yet told), and for each CSI method `before:METHOD` (not yet
    /// sent), `after:METHOD` (answered, not yet committed) and `committed:METHOD`.
    #[track_caller]
    pub fn start_crashing_at(&mut self, point: &str) {
        const CRASH_AT: &str = "DISKWARD_CRASH_AT";
        self.env(CRASH_AT, point).launch();
        self.env.remove(CRASH_AT);
        eventually("the sidecar to be healthy", || {
            self.process().status().is_some() || self.is_healthy()
        });
    }

    /// Waits until it has killed itself.
    #[track_caller]
    pub fn wait_crashed(&mut self) {
        let status = self.wait().status;
        assert_eq!(status.signal(), Some(Signal::KILL.as_raw()), "{status}");
    }

    /// Waits until it has ended. The output is that of all its lives.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        self.process
            .take()
            .expect("the sidecar is not running")
            .wait()
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait_crashed();
    }

    /// SIGTERM, after which it must exit with 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        let status = self.wait().status;
        assert!(status.success(), "{status}");
    }

    /// `kill -9`, then start.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        self.process().signal(signal);
    }

    #[track_caller]
    pub fn process(&mut self) -> &mut Process {
        self.process.as_mut().expect("the sidecar is not running")
    }

    /// The command that starts it.
    pub fn serve_command(&self) -> Command {
        let mut command = self.world.command(&self.program);
        command
            .args(["serve", "--config"])
            .arg(self.config_file())
            .envs(&self.env);
        command
    }

    /// What it has logged in all its lives.
    pub fn log(&self) -> String {
        self.world.log(&self.name)
    }
}

/// Using it. A `line` is what follows `diskward`, with no quoting.
impl Sidecar {
    /// A command for this sidecar, without `--json`.
    pub fn command(&self, line: impl AsRef<str>) -> Command {
        let mut command = self.world.command(binary("diskward"));
        let words = line.as_ref().split_whitespace();
        command.args(words).env("DISKWARD_SOCKET", self.socket());
        command
    }

    /// Starts a command with `--json`.
    pub fn spawn(&self, line: impl AsRef<str>) -> Process {
        self.world.spawn(self.command(line).arg("--json"))
    }

    /// Runs a command with `--json`.
    #[track_caller]
    pub fn run(&self, line: impl AsRef<str>) -> Output {
        self.spawn(line).wait()
    }

    /// Runs a command as a person would, without `--json`.
    #[track_caller]
    pub fn run_plain(&self, line: impl AsRef<str>) -> Output {
        self.world.spawn(&mut self.command(line)).wait()
    }

    /// Starts an operation with `--no-wait`, and returns its id.
    #[track_caller]
    pub fn begin(&self, line: impl AsRef<str>) -> String {
        self.run(format!("{} --no-wait", line.as_ref()))
            .ok()
            .text("id")
    }

    /// Creates a disk of 1 GiB, and returns its volume's id. Options may follow the name.
    #[track_caller]
    pub fn create(&self, name: impl AsRef<str>) -> String {
        let line = format!("disk create {} --size 1GiB", name.as_ref());
        self.run(line).ok().text("volume_id")
    }

    /// Repeats a command until its JSON meets a condition, and returns that.
    #[track_caller]
    pub fn wait_for(&self, line: impl AsRef<str>, condition: impl Fn(&Value) -> bool) -> Value {
        until(|| {
            let output = self.run(&line);
            let json = output.json();
            let met = json["error"]["code"].is_null() && condition(&json);
            met.then_some(json)
                .ok_or_else(|| format!("another answer to {output}"))
        })
    }

    #[track_caller]
    pub fn wait_healthy(&self) {
        self.wait_for("status", |status| status["healthy"] == true);
    }

    /// Asserts that all work ends, leaving the plugin with exactly the volumes and snapshots
    /// on record, and that the plugin was never called out of order.
    ///
    /// If a create went unanswered and its volume or snapshot has been deleted, a final leftover
    /// may yet make it again for a moment. So look at the plugin with [`super::eventually_eq`].
    #[track_caller]
    pub fn assert_settled(&self, plugin: &Plugin) {
        for list in ["op list --state pending", "leftover list"] {
            self.wait_for(list, |list| list.items().is_empty());
        }
        // A final leftover may fall due meanwhile, and make a volume for a moment.
        until(|| {
            let recorded =
                [("disk", "volume_id"), ("snapshot", "snapshot_id")].map(|(kind, id)| {
                    let list = self.run(format!("{kind} list --plugin {}", plugin.name()));
                    list.ok().column(id)
                });
            let real = [plugin.volumes(), plugin.snapshots()];
            (real == recorded).then_some(()).ok_or_else(|| {
                format!(
                    "the plugin's volumes and snapshots {real:?} to be the recorded {recorded:?}"
                )
            })
        });
        let calls = plugin.control().calls().unwrap();
        assert!(
            calls.out_of_order().is_empty(),
            "{:#?}",
            calls.out_of_order()
        );
    }

    fn is_healthy(&self) -> bool {
        self.status()
            .is_some_and(|status| status["healthy"] == true)
    }

    fn status(&self) -> Option<Value> {
        UnixStream::connect(self.socket()).ok()?;
        Some(self.run("status").json()).filter(|status| status["error"].is_null())
    }
}

fn merge(into: &mut Table, from: Table) {
    for (key, value) in from {
        match (into.get_mut(&key), value) {
            (Some(toml::Value::Table(old)), toml::Value::Table(new)) => merge(old, new),
            (_, value) => drop(into.insert(key, value)),
        }
    }
}
