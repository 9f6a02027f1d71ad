use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;

use super::{Command, SOCKET, SocketPath, server};
use crate::{
    Access, ActiveFault, Call, CallLog, Capability, Error, Fault, Settings, Snapshot, State,
    Volume,
    backend::Mounter,
    backend::{SHARES, confined},
    plugin::{Plugin, StateDir},
    script::{Patch, ScriptFile},
};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A blocking client for the plugin that uses one state directory.
///
/// When that plugin is not running, commands work on the directory itself.
#[derive(Clone, Debug)]
pub struct Control {
    dir: PathBuf,
    timeout: Duration,
}

impl Control {
    /// Connects to nothing yet. Waits give up after 30 seconds.
    pub fn new(state_dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: state_dir.into(),
            timeout: Duration::from_secs(30),
        }
    }

    /// Sets how long waits and commands may take.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Waits until the plugin is running and all its endpoints listen.
    pub fn wait_ready(&self) -> Result<(), Error> {
        self.poll("the plugin to start", || {
            let answer = self
                .connect()
                .and_then(|it| self.ask(it, b"\"held\"\n").ok());
            Ok(answer.map(drop))
        })
    }

    /// What the storage system really holds.
    pub fn state(&self) -> Result<State, Error> {
        self.send(&Command::State)
    }

    /// The number of live volumes, which is cheap however many there are.
    pub fn volume_count(&self) -> Result<usize, Error> {
        self.send(&Command::Count)
    }

    /// The directory of a share of the quirk `directories`, which this makes if need be.
    pub fn share(&self, share: &str) -> Result<PathBuf, Error> {
        let share = confined(share).ok_or_else(|| Error::refused("a share cannot contain .."))?;
        let path = self.dir.join(SHARES).join(share);
        std::fs::create_dir_all(&path).map_err(Error::at(&path))?;
        Ok(path)
    }

    /// Every call so far. Empty with `--in-memory`.
    pub fn calls(&self) -> Result<CallLog, Error> {
        self.dir.metadata().map_err(Error::at(&self.dir))?;
        CallLog::read(&self.dir)
    }

    /// Waits until the state meets a condition, and returns it.
    pub fn wait_for_state(&self, condition: impl Fn(&State) -> bool) -> Result<State, Error> {
        self.poll("a state", || Ok(Some(self.state()?).filter(&condition)))
    }

    /// Waits for a call that meets a condition, and returns the first.
    pub fn wait_for_call(&self, condition: impl Fn(&Call) -> bool) -> Result<Call, Error> {
        self.poll("a call", || {
            Ok(self.calls()?.calls.into_iter().find(&condition))
        })
    }

    /// Adds a fault after the others, and closes the gates that it names.
    pub fn inject(&self, fault: Fault) -> Result<(), Error> {
        self.send(&Command::Load(ScriptFile {
            faults: vec![fault],
            settings: Patch::new(),
        }))
    }

    /// Adds the faults and applies the settings of a script in TOML.
    pub fn load(&self, script: &str) -> Result<(), Error> {
        self.send(&Command::Load(ScriptFile::parse(script)?))
    }

    /// The faults in force, and how often each has fired.
    pub fn faults(&self) -> Result<Vec<ActiveFault>, Error> {
        self.send(&Command::Faults)
    }

    /// Removes every fault. Held calls stay held.
    pub fn clear_faults(&self) -> Result<(), Error> {
        self.send(&Command::ClearFaults)
    }

    /// Removes every fault, releases every call, and returns to the settings
    /// that the plugin was started with.
    pub fn reset(&self) -> Result<(), Error> {
        self.send(&Command::Reset)
    }

    /// The settings in force. Those of a stopped plugin lack its flags.
    pub fn settings(&self) -> Result<Settings, Error> {
        self.send(&Command::Settings)
    }

    /// Changes settings. The changed ones outlast a restart and override flags.
    pub fn configure(&self, change: impl FnOnce(&mut Settings)) -> Result<(), Error> {
        let old = self.settings()?;
        let mut new = old.clone();
        change(&mut new);
        self.send(&Command::Load(ScriptFile {
            settings: new.changes_since(&old)?,
            faults: Vec::new(),
        }))
    }

    /// Switches a capability off.
    pub fn disable(&self, capability: Capability) -> Result<(), Error> {
        self.configure(|settings| settings.disabled.extend([capability]))
    }

    /// Switches a capability back on.
    pub fn enable(&self, capability: Capability) -> Result<(), Error> {
        self.configure(|settings| settings.disabled.retain(|it| *it != capability))
    }

    /// How many calls wait at each gate.
    pub fn held(&self) -> Result<BTreeMap<String, usize>, Error> {
        self.send(&Command::Held)
    }

    /// Waits until at least `calls` calls are held at a gate.
    pub fn wait_held(&self, gate: &str, calls: usize) -> Result<(), Error> {
        self.poll(&format!("{calls} call(s) at the gate {gate}"), || {
            let held = self.held()?.get(gate).copied().unwrap_or(0);
            Ok((held >= calls).then_some(()))
        })
    }

    /// Opens a gate to the calls held there and to later ones.
    pub fn release(&self, gate: &str) -> Result<(), Error> {
        self.send(&Command::Release(gate.into()))
    }

    /// Lets the oldest call at a gate go on, and leaves the gate closed.
    pub fn release_one(&self, gate: &str) -> Result<(), Error> {
        self.send(&Command::ReleaseOne(gate.into()))
    }

    /// Creates a volume that the host knows nothing of.
    pub fn create_volume(&self, name: &str, bytes: i64, access: Access) -> Result<Volume, Error> {
        let name = name.into();
        self.send(&Command::CreateVolume {
            name,
            bytes,
            access,
        })
    }

    /// Creates a snapshot that the host knows nothing of.
    pub fn create_snapshot(&self, name: &str, volume_id: &str) -> Result<Snapshot, Error> {
        let (name, volume_id) = (name.into(), volume_id.into());
        self.send(&Command::CreateSnapshot { name, volume_id })
    }

    /// Creates mount volumes whose ids and names are `prefix` and a number from
    /// 0, except those that exist. Their directories are made at first use.
    pub fn seed(&self, prefix: &str, count: u64, bytes: i64) -> Result<(), Error> {
        let prefix = prefix.into();
        self.send(&Command::Seed {
            prefix,
            count,
            bytes,
        })
    }

    /// Makes a volume or snapshot vanish, even in use. Its data is kept.
    pub fn remove(&self, id: &str) -> Result<(), Error> {
        self.send(&Command::Remove(id.into()))
    }

    /// Brings back a volume or snapshot: empty, if the host deleted it.
    pub fn restore(&self, id: &str) -> Result<(), Error> {
        self.send(&Command::Restore(id.into()))
    }

    /// Changes the size of a volume or snapshot, in either direction.
    pub fn resize(&self, id: &str, bytes: i64) -> Result<(), Error> {
        let id = id.into();
        self.send(&Command::Resize { id, bytes })
    }

    /// Drops every node's mounts and loop devices. Attachments stay.
    /// This is also the way to clean up after a test.
    pub fn reboot(&self) -> Result<(), Error> {
        self.reboot_node(None, false)
    }

    /// Reboots one node, or all; with `detach`, attachments are lost too.
    pub fn reboot_node(&self, node: Option<&str>, detach: bool) -> Result<(), Error> {
        let node = node.map(str::to_owned);
        self.send(&Command::Reboot { node, detach })
    }

    /// Unmounts a volume on one node, or on all. The plugin's records stay as they are.
    pub fn lose_mounts(&self, volume_id: &str, node: Option<&str>) -> Result<(), Error> {
        let (id, node) = (volume_id.into(), node.map(str::to_owned));
        self.send(&Command::LoseMounts { id, node })
    }

    /// Detaches a volume from one node, or from all. Its mounts go too, as in a reboot.
    pub fn detach(&self, volume_id: &str, node: Option<&str>) -> Result<(), Error> {
        let (id, node) = (volume_id.into(), node.map(str::to_owned));
        self.send(&Command::Detach { id, node })
    }

    /// Gives a node another id from the plugin's next start on, with the same command line.
    /// Its mounts follow it, and its attachments stay with the old id.
    pub fn rename_node(&self, old: &str, new: &str) -> Result<(), Error> {
        let (old, new) = (old.into(), new.into());
        self.send(&Command::RenameNode { old, new })
    }

    fn send<T: DeserializeOwned>(&self, command: &Command) -> Result<T, Error> {
        let line = serde_json::to_string(command).map_err(Error::refused)? + "\n";
        let answer = self.poll("the plugin to answer", || match self.connect() {
            Some(stream) => match self.ask(stream, line.as_bytes()) {
                Ok(answer) => Ok(Some(answer)),
                // The plugin has just died, and a read is safe to repeat.
                Err(_) if command.only_reads() => Ok(None),
                Err(error) => Err(Error::at(self.dir.join(SOCKET))(error)),
            },
            None => self.run_here(&line),
        })?;
        let answer: Result<T, String> = serde_json::from_slice(&answer).map_err(Error::refused)?;
        answer.map_err(Error::Refused)
    }

    fn connect(&self) -> Option<UnixStream> {
        UnixStream::connect(&SocketPath::new(&self.dir).ok()?.path).ok()
    }

    fn ask(&self, mut stream: UnixStream, line: &[u8]) -> io::Result<Vec<u8>> {
        stream.set_read_timeout(Some(self.timeout.max(Duration::from_secs(1))))?;
        stream.write_all(line)?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer)?;
        match answer.pop() {
            Some(b'\n') => Ok(answer),
            _ => Err(io::Error::other("the plugin died before it answered")),
        }
    }

    /// `None` means that a plugin is starting or stopping.
    fn run_here(&self, line: &str) -> Result<Option<Vec<u8>>, Error> {
        let dir = match StateDir::lock(&self.dir) {
            Err(Error::InUse(_)) => return Ok(None),
            result => result?,
        };
        let plugin = Plugin::open(
            Some(&dir),
            Settings::default(),
            Vec::new(),
            Mounter::detect(),
        )?;
        server::answer(&plugin, line)
            .map(Some)
            .map_err(Error::refused)
    }

    fn poll<T>(&self, what: &str, look: impl Fn() -> Result<Option<T>, Error>) -> Result<T, Error> {
        let start = Instant::now();
        loop {
            if let Some(found) = look()? {
                return Ok(found);
            }
            if start.elapsed() > self.timeout {
                return Err(Error::TimedOut(format!("{what} in {}", self.dir.display())));
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}
