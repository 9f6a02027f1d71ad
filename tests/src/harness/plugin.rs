//! A fake plugin, whether the test runs it or a sidecar does.

use std::{
    path::PathBuf,
    time::{Duration, SystemTime},
};

use fake_plugin::{Call, Control, Fault, Rpc, State};

use super::{PATIENCE, Process, World, binary, eventually, eventually_some, world};

/// Faults and settings can be given before it starts, and its state read after it dies.
pub struct Plugin {
    process: Option<Process>,
    name: String,
    flags: Vec<String>,
    control: Control,
    world: World,
}

impl Plugin {
    pub(super) fn new(world: &World, name: &str) -> Self {
        let state_dir = world.path("plugins").join(name);
        std::fs::create_dir(&state_dir).unwrap();
        Self {
            process: None,
            name: name.to_owned(),
            flags: Vec::new(),
            control: Control::new(state_dir).with_timeout(PATIENCE),
            world: world.clone(),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn socket(&self) -> PathBuf {
        self.state_dir().with_extension("sock")
    }

    pub fn endpoint(&self) -> String {
        format!("unix://{}", self.socket().display())
    }

    /// Adds flags, separated by spaces, for the next start.
    pub fn flags(&mut self, flags: impl AsRef<str>) -> &mut Self {
        let flags = flags.as_ref().split_whitespace();
        self.flags.extend(flags.map(str::to_owned));
        self
    }

    /// The program and its arguments. It takes its endpoint from `CSI_ENDPOINT`.
    pub fn command_line(&self) -> Vec<String> {
        let start = [
            binary("fake-csi-plugin"),
            "--state-dir".into(),
            self.state_dir(),
        ];
        let start = start.iter().map(|word| word.display().to_string());
        start.chain(self.flags.iter().cloned()).collect()
    }

    /// Starts it, and waits until it listens.
    #[track_caller]
    pub fn start(&mut self) {
        let words = self.command_line();
        let mut command = self.world.command(&words[0]);
        command
            .args(&words[1..])
            .env("CSI_ENDPOINT", self.endpoint());
        self.process = Some(self.world.serve(&self.name, &mut command));
        self.control.wait_ready().unwrap();
    }

    /// `kill -9`, whoever started it.
    #[track_caller]
    pub fn kill(&mut self) {
        self.process = None;
        let doomed = self.pids();
        doomed.iter().copied().for_each(world::kill);
        eventually("the plugin to die", || {
            !self.pids().iter().any(|pid| doomed.contains(pid))
        });
    }

    /// `kill -9`, then start.
    #[track_caller]
    pub fn restart(&mut self) {
        self.kill();
        self.start();
    }

    /// Its live copies.
    pub fn pids(&self) -> Vec<u32> {
        self.world.pids_with(self.state_dir())
    }

    /// Everything that the methods below leave out.
    pub fn control(&self) -> &Control {
        &self.control
    }

    #[track_caller]
    pub fn inject(&self, fault: Fault) {
        self.control.inject(fault).unwrap();
    }

    /// Removes every fault, releases every call, and undoes changes to settings.
    #[track_caller]
    pub fn heal(&self) {
        self.control.reset().unwrap();
    }

    /// Waits until a call is held at the gate.
    #[track_caller]
    pub fn wait_held(&self, gate: &str) {
        self.control.wait_held(gate, 1).unwrap();
    }

    #[track_caller]
    pub fn release(&self, gate: &str) {
        self.control.release(gate).unwrap();
    }

    /// What it really holds.
    #[track_caller]
    pub fn state(&self) -> State {
        self.control.state().unwrap()
    }

    /// The ids of its volumes, sorted.
    #[track_caller]
    pub fn volumes(&self) -> Vec<String> {
        sorted(self.state().volumes.into_iter().map(|it| it.id))
    }

    /// The ids of its snapshots, sorted.
    #[track_caller]
    pub fn snapshots(&self) -> Vec<String> {
        sorted(self.state().snapshots.into_iter().map(|it| it.id))
    }

    /// Every call of one method so far.
    #[track_caller]
    pub fn calls(&self, rpc: Rpc) -> Vec<Call> {
        let mut calls = self.control.calls().unwrap().calls;
        calls.retain(|call| call.rpc == rpc);
        calls
    }

    /// Waits until at least `count` calls of a method have been answered, and returns them.
    #[track_caller]
    pub fn wait_answered(&self, rpc: Rpc, count: usize) -> Vec<Call> {
        eventually_some(&format!("{count} answers to {rpc:?}"), || {
            let mut calls = self.calls(rpc);
            calls.retain(|call| call.outcome.is_some());
            (calls.len() >= count).then_some(calls)
        })
    }

    /// Where it keeps each volume's and snapshot's data, under its id.
    pub fn data_dir(&self) -> PathBuf {
        self.state_dir().join("data")
    }

    fn state_dir(&self) -> PathBuf {
        self.world.path("plugins").join(&self.name)
    }
}

/// When a call reached the plugin.
pub fn arrival(call: &Call) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(call.at.as_microsecond().unsigned_abs())
}

fn sorted(ids: impl Iterator<Item = String>) -> Vec<String> {
    let mut ids: Vec<_> = ids.collect();
    ids.sort();
    ids
}
