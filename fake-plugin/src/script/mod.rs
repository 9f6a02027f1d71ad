//! Faults, settings and gates: everything a test scripts.
//!
//! The script's progress is saved before a fault takes effect. Otherwise
//! "crash once" would crash every restarted process again.

mod fault;
mod gates;
mod quirk;
mod settings;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub use self::{
    fault::{Fault, HANG, Step},
    quirk::Quirk,
    settings::Settings,
};
pub(crate) use self::{
    quirk::{Quirks, quirk_value},
    settings::Patch,
};
use crate::{Error, csi::Subject};

/// The contents of a script file.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ScriptFile {
    pub settings: Patch,
    #[serde(rename = "fault")]
    pub faults: Vec<Fault>,
}

impl ScriptFile {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let file: Self = toml::from_str(text).map_err(Error::refused)?;
        Settings::default().patched(&file.settings)?;
        file.faults.iter().try_for_each(Fault::validate)?;
        Ok(file)
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = fs::read_to_string(path).map_err(Error::at(path))?;
        Self::parse(&text).map_err(|error| Error::Refused(format!("{}: {error}", path.display())))
    }
}

/// A fault in force, and how far it has got.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActiveFault {
    pub fault: Arc<Fault>,
    /// How many calls it has hit.
    pub fired: u64,
    offered: u64,
    attempts: BTreeMap<String, u64>,
    from_file: bool,
}

impl ActiveFault {
    fn new(fault: Fault, from_file: bool) -> Self {
        Self {
            fault: Arc::new(fault),
            fired: 0,
            offered: 0,
            attempts: BTreeMap::new(),
            from_file,
        }
    }

    fn matches(&self, call: &Subject) -> bool {
        let fault = &self.fault;
        let agrees = |wanted: &Option<String>, actual| wanted.is_none() || wanted == actual;
        fault.times.is_none_or(|times| self.fired < times)
            && (fault.rpc.is_empty() || fault.rpc.contains(&call.rpc))
            && agrees(&fault.name, &call.name)
            && agrees(&fault.id, &call.id)
            && fault.node.as_ref().is_none_or(|node| *node == call.node)
            && (fault.parameters.iter()).all(|(key, value)| call.parameters.get(key) == Some(value))
    }

    /// Counts an attempt, and says whether it is one that the fault is for.
    fn count_attempt(&mut self, call: &Subject) -> bool {
        let (only, from) = (self.fault.attempt, self.fault.from_attempt);
        if only.is_none() && from.is_none() {
            return true;
        }
        let key = format!("{:?} {}", call.rpc, call.key);
        let nth = self.attempts.entry(key).or_default();
        *nth += 1;
        only.is_none_or(|only| *nth == only) && from.is_none_or(|from| *nth >= from)
    }

    fn offer(&mut self) -> bool {
        self.offered += 1;
        // A generator for each draw, so that a restart continues the sequence.
        let stream = fastrand::Rng::with_seed(self.fault.seed).u64(..);
        let draw = fastrand::Rng::with_seed(stream.wrapping_add(self.offered))
            .fork()
            .f64();
        let fires =
            self.offered > self.fault.skip && self.fault.probability.is_none_or(|p| draw < p);
        self.fired += u64::from(fires);
        fires
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    faults: Vec<ActiveFault>,
    file_faults: Vec<Fault>,
    overrides: Patch,
    open_gates: BTreeSet<String>,
}

pub(crate) struct Script {
    path: Option<PathBuf>,
    saved: Saved,
    base: Settings,
    settings: Arc<Settings>,
    pub gates: gates::Gates,
}

impl Script {
    /// Changes made at run time in earlier lives apply on top of `base`.
    pub fn open(dir: Option<&Path>, base: Settings) -> Result<Self, Error> {
        let path = dir.map(|dir| dir.join("script.json"));
        let saved: Saved = match path.as_ref().map(|path| (path, fs::read(path))) {
            Some((path, Ok(json))) => serde_json::from_slice(&json).map_err(Error::at(path))?,
            Some((path, Err(error))) if error.kind() != io::ErrorKind::NotFound => {
                return Err(Error::at(path)(error));
            }
            Some((_, Err(_))) | None => Saved::default(),
        };
        Ok(Self {
            settings: Arc::new(base.patched(&saved.overrides)?),
            gates: gates::Gates::default(),
            path,
            saved,
            base,
        })
    }

    /// An unchanged file keeps its progress; a changed one starts afresh.
    pub fn use_file(&mut self, faults: Vec<Fault>) -> Result<(), Error> {
        if faults == self.saved.file_faults {
            return Ok(());
        }
        self.saved.faults.retain(|active| !active.from_file);
        for fault in &faults {
            self.install(fault.clone(), true);
        }
        self.saved.file_faults = faults;
        self.save()
    }

    pub fn load(&mut self, file: ScriptFile) -> Result<(), Error> {
        file.faults.iter().try_for_each(Fault::validate)?;
        self.settings = Arc::new(self.settings.patched(&file.settings)?);
        self.saved.overrides.extend(file.settings);
        for fault in file.faults {
            self.install(fault, false);
        }
        self.save()
    }

    fn install(&mut self, fault: Fault, from_file: bool) {
        for gate in fault.steps().filter_map(Step::gate) {
            self.saved.open_gates.remove(gate);
        }
        self.saved.faults.push(ActiveFault::new(fault, from_file));
    }

    pub fn clear_faults(&mut self) -> Result<(), Error> {
        self.saved.faults.clear();
        self.save()
    }

    /// Removes the faults, undoes changes to the settings, and frees every call.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.saved.overrides.clear();
        self.settings = Arc::new(self.base.clone());
        self.gates = gates::Gates::default();
        self.clear_faults()
    }

    pub fn settings(&self) -> Arc<Settings> {
        Arc::clone(&self.settings)
    }

    pub fn faults(&self) -> &[ActiveFault] {
        &self.saved.faults
    }

    /// Picks the fault for a call. A call that is `locked_out` will get
    /// ABORTED, and must not use up a fault that it would never reach.
    pub fn select(
        &mut self,
        call: &Subject,
        locked_out: bool,
    ) -> Result<Option<Arc<Fault>>, Error> {
        let (mut chosen, mut changed) = (None, false);
        for active in &mut self.saved.faults {
            let fault = &active.fault;
            let reached = !locked_out
                || !fault.on_arrival.is_empty()
                || fault.quirks.contains(&Quirk::NoLock);
            if reached && active.matches(call) {
                changed = true;
                if active.count_attempt(call) && chosen.is_none() && active.offer() {
                    chosen = Some(Arc::clone(&active.fault));
                }
            }
        }
        if changed {
            self.save()?;
        }
        Ok(chosen)
    }

    /// Returns what to wait for, unless the gate is open.
    pub fn arrive_at(&mut self, gate: &str) -> Option<oneshot::Receiver<()>> {
        (!self.saved.open_gates.contains(gate)).then(|| self.gates.join(gate))
    }

    pub fn open_gate(&mut self, gate: &str) -> Result<(), Error> {
        self.saved.open_gates.insert(gate.into());
        self.save()?;
        self.gates.release_all(gate);
        Ok(())
    }

    fn save(&self) -> Result<(), Error> {
        let Some(path) = &self.path else {
            return Ok(());
        };
        let draft = path.with_extension("new");
        let json = serde_json::to_vec(&self.saved).map_err(Error::at(path))?;
        fs::write(&draft, json).map_err(Error::at(&draft))?;
        fs::rename(&draft, path).map_err(Error::at(path))
    }
}
