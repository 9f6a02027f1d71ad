//! Whether any container has a volume, according to the kernel rather than the container engine.
//!
//! A hold is released only if we could have seen its user, so this also says when we could not.

use std::{
    io,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
};

use tokio::net::UnixStream;

use super::Call;
pub use crate::host::Use;
use crate::{
    host::{self, Users, process},
    model::{Publication, StepState},
};

/// Whether our `/proc` shows the engines' containers. It does if it shows the engines.
#[derive(Default)]
pub struct Visibility {
    seen_an_engine: AtomicBool,
    missed_an_engine: AtomicBool,
}

impl Visibility {
    pub fn note(&self, engine: &UnixStream) {
        let flag = match process::peer_pid(engine) {
            Some(_) => &self.seen_an_engine,
            None => &self.missed_an_engine,
        };
        flag.store(true, Ordering::Relaxed);
    }

    fn check_complete(&self) -> io::Result<()> {
        let sees_engines = self.seen_an_engine.load(Ordering::Relaxed)
            && !self.missed_an_engine.load(Ordering::Relaxed);
        process::check_visible(sees_engines)
    }
}

impl Call<'_> {
    /// `None` for one that has never had a path for a container to be given.
    pub(super) async fn use_of(&self, here: &Publication) -> Option<Use> {
        self.uses_of(std::slice::from_ref(here)).await.pop()?
    }

    /// As [`Self::use_of`], with one look for all.
    pub(super) async fn uses_of(&self, publications: &[Publication]) -> Vec<Option<Use>> {
        let has_had_path = |it: &&Publication| {
            (it.targets.values())
                .any(|target| target.mark == StepState::Up || target.fault.is_some())
        };
        let dir = |it| Some(it).filter(has_had_path).map(|it| it.dir.clone());
        let dirs: Vec<Option<PathBuf>> = publications.iter().map(dir).collect();
        let look = async {
            self.front.visibility.check_complete()?;
            let (users, dirs) = (Users::now(self.engine.plugin_pids()).await?, dirs.clone());
            let use_of = move |dir: Option<PathBuf>| dir.map(|dir| users.of_disk(&dir));
            host::blocking(move || Ok(dirs.into_iter().map(use_of).collect())).await
        };
        look.await.unwrap_or_else(|error| {
            let unknown = |_| Use::Unknown(format!("cannot see every process: {error}"));
            dirs.iter().map(|dir| dir.as_ref().map(unknown)).collect()
        })
    }
}
