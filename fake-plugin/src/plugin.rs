//! Everything that one state directory's calls and commands share.

use std::{
    collections::HashSet,
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::{
    Error, Settings,
    backend::{Backend, Data, Mounter},
    call_log::{self, Event},
    json_lines::Appender,
    node::Node,
    script::Script,
};

/// Proof that no other process uses a state directory. `kill -9` releases it.
pub(crate) struct StateDir {
    pub path: PathBuf,
    _lock: File,
}

impl StateDir {
    pub fn lock(dir: &Path) -> Result<Self, Error> {
        let path = dir.canonicalize().map_err(Error::at(dir))?;
        let lock = File::open(&path).map_err(Error::at(dir))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Error::InUse(path)),
            Err(TryLockError::Error(error)) => Err(Error::at(path)(error)),
        }
    }
}

pub(crate) struct Plugin {
    pub nodes: Vec<Node>,
    pub data: Data,
    pub mounter: Mounter,
    backend: Mutex<Backend>,
    script: Mutex<Script>,
    in_flight: Mutex<HashSet<String>>,
    call_log: Option<Mutex<Appender>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Plugin {
    /// Without a directory, the plugin lives in memory.
    pub fn open(
        dir: Option<&StateDir>,
        settings: Settings,
        mut nodes: Vec<Node>,
        mounter: Mounter,
    ) -> Result<Self, Error> {
        let dir = dir.map(|dir| dir.path.as_path());
        let call_log = dir.map(|dir| Appender::open(dir.join(call_log::FILE)));
        let mut backend = Backend::open(dir)?;
        for node in &mut nodes {
            node.id = backend.follow_renames(node.id.clone())?;
        }
        Ok(Self {
            nodes,
            mounter,
            data: Data::open(dir)?,
            backend: Mutex::new(backend),
            script: Mutex::new(Script::open(dir, settings)?),
            in_flight: Mutex::default(),
            call_log: call_log.transpose()?.map(Mutex::new),
        })
    }

    pub fn is_in_memory(&self) -> bool {
        self.call_log.is_none()
    }

    pub fn backend(&self) -> MutexGuard<'_, Backend> {
        lock(&self.backend)
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        lock(&self.script)
    }

    /// Returns the entry's offset, by which later events refer to it.
    pub fn log(&self, event: &Event) -> Result<Option<u64>, Error> {
        let log = self.call_log.as_ref();
        log.map(|log| lock(log).append(event)).transpose()
    }

    /// Fails if another call holds the key.
    pub fn claim(&self, key: String) -> Option<Claim<'_>> {
        let free = lock(&self.in_flight).insert(key.clone());
        free.then(|| Claim { plugin: self, key })
    }
}

/// A call's exclusive hold on a name, an id or a node.
pub(crate) struct Claim<'a> {
    plugin: &'a Plugin,
    key: String,
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.plugin.in_flight).remove(&self.key);
    }
}
