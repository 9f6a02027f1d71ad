//! Holding the users' notes against the plugin, the kernel and the sidecar.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use diskward::proto::ListRequest;
use fake_plugin::{Code, Rpc, State};
use strum::IntoEnumIterator;

use super::{Run, notes::Data};
use crate::harness::arrival;

/// How many breaches of each kind are described.
const SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumIter)]
pub enum Breach {
    #[strum(to_string = "orphans")]
    Orphan,
    #[strum(to_string = "wrong deletions")]
    WrongDeletion,
    #[strum(to_string = "lost results")]
    LostResult,
    #[strum(to_string = "stray mounts")]
    StrayMount,
    #[strum(to_string = "damaged files")]
    DamagedFile,
    #[strum(to_string = "stray writes")]
    StrayWrite,
    #[strum(to_string = "bad paths")]
    BadPath,
    #[strum(to_string = "disks pulled from a user")]
    PulledDisk,
    #[strum(to_string = "detaches under a mount")]
    EarlyDetach,
}

#[derive(Clone, Default)]
pub struct Breaches(pub(super) Vec<(Breach, String)>);

impl Breaches {
    pub(super) fn add(&mut self, kind: Breach, what: impl Into<String>) {
        self.0.push((kind, what.into()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn of(&self, kind: Breach) -> Vec<&str> {
        let of_kind = self.0.iter().filter(|(its, _)| *its == kind);
        of_kind.map(|(_, what)| what.as_str()).collect()
    }
}

impl fmt::Display for Breaches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for kind in Breach::iter() {
            let found = self.of(kind);
            writeln!(f, "{} {kind}", found.len())?;
            for what in found.iter().take(SHOWN) {
                writeln!(f, "  {what}")?;
            }
        }
        Ok(())
    }
}

impl Run {
    pub fn audit(&self) -> Breaches {
        let (state, mut breaches) = (self.rig.state(), self.audit_node());
        self.audit_contents(&state, &mut breaches);
        self.audit_pools(&mut breaches);
        self.audit_deletes(&mut breaches);
        self.audit_mounts(&state, &mut breaches);
        self.runtime.block_on(self.audit_results(&mut breaches));
        breaches
    }

    /// The plugin has what the users have, with their data, and nothing else.
    fn audit_contents(&self, state: &State, breaches: &mut Breaches) {
        let volumes = state.volumes.iter();
        let volumes = volumes.map(|it| (&it.id, (&it.name, it.capacity_bytes, &it.data_path)));
        let snapshots = state.snapshots.iter();
        let snapshots = snapshots.map(|it| (&it.id, (&it.name, it.size_bytes, &it.data_path)));
        let mut real: BTreeMap<_, _> = volumes.chain(snapshots).collect();
        let assets = self.notes.disks.iter().chain(&self.notes.snapshots);
        for asset in assets.filter(|it| matches!(it.data, Data::Directory(_))) {
            let (name, id) = (&asset.name, &asset.id);
            let Some((_, size, data)) = real.remove(id) else {
                breaches.add(Breach::WrongDeletion, format!("{id}, of {name}, is gone"));
                continue;
            };
            asset.verify(data.as_ref().unwrap(), breaches);
            if size.unsigned_abs() < asset.size_bytes {
                breaches.add(Breach::LostResult, format!("{name} has only {size} bytes"));
            }
        }
        for (id, (csi_name, ..)) in real {
            breaches.add(Breach::Orphan, format!("{id}, made as {csi_name}"));
        }
    }

    /// A destroy that finished is no excuse for a delete that came before it.
    fn audit_deletes(&self, breaches: &mut Breaches) {
        for call in self.rig.calls() {
            if let (Rpc::DeleteVolume | Rpc::DeleteSnapshot, Some(id)) = (call.rpc, &call.id)
                && call.code() == Some(Code::Ok)
                && let Some(asked) = self.notes.condemned.get(id)
                && arrival(&call) < *asked
            {
                breaches.add(Breach::WrongDeletion, format!("{id} was deleted unasked"));
            }
        }
    }

    /// By the name of each held disk: its path, or the target that the holder's own directory shows.
    fn targets(&self) -> BTreeMap<String, PathBuf> {
        let is_target = |path: &Path| path.ends_with("target");
        let root = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        let mounts = self.rig.sidecars[0]
            .world()
            .mounts()
            .into_iter()
            .filter(|it| is_target(it));
        let by_root = BTreeMap::from_iter(mounts.filter_map(|it| Some((root(&it)?, it))));
        let target = |path: &PathBuf| match is_target(path) {
            true => Some(path.clone()),
            false => by_root.get(&root(path)?).cloned(),
        };
        let disks = self.notes.disks.iter();
        disks
            .filter_map(|it| Some((it.name.clone(), target(&it.mount.as_ref()?.path)?)))
            .collect()
    }

    fn audit_mounts(&self, state: &State, breaches: &mut Breaches) {
        let (mut held, mut paths) = (BTreeSet::new(), BTreeSet::new());
        let targets = self.targets();
        for disk in &self.notes.disks {
            if let Some(mount) = &disk.mount {
                held.insert(&disk.id);
                paths.insert(&mount.path);
                paths.extend(targets.get(&disk.name));
            }
        }
        // A held disk accounts for one attachment and one staging.
        let mut unused = held.clone();
        for it in state
            .attachments
            .iter()
            .filter(|it| !unused.remove(&it.volume_id))
        {
            let what = format!("{} is attached to {}", it.volume_id, it.node);
            breaches.add(Breach::StrayMount, what);
        }
        let staged = state
            .stagings
            .iter()
            .filter(|it| held.remove(&it.volume_id));
        paths.extend(staged.map(|it| &it.path));

        let mounts = BTreeSet::from_iter(self.rig.sidecars[0].world().mounts());
        let mut mounts = &mounts - &self.pool_mounts(&targets);
        mounts.extend(state.stagings.iter().map(|it| it.path.clone()));
        mounts.extend(state.publications.iter().map(|it| it.path.clone()));
        for stray in mounts.iter().filter(|path| !paths.contains(path)) {
            breaches.add(Breach::StrayMount, stray.display().to_string());
        }
    }

    /// Each result reached the subscriber, never changed, and is still on record.
    async fn audit_results(&self, breaches: &mut Breaches) {
        let client = &self.shared.clients[0];
        let recorded = client.reconcile_operations(&self.shared.leader, &[]).await;
        let recorded = recorded.unwrap().into_iter();
        let mut recorded: BTreeMap<_, _> = recorded.map(|it| (it.id.clone(), it.state())).collect();
        let delivered = self.shared.delivered.lock().unwrap().clone();
        for (id, told) in &self.notes.results {
            let (state, now) = (told.state, recorded.remove(id));
            let heard = delivered.get(id).map_or(&[][..], Vec::as_slice);
            if now != Some(state) || heard.is_empty() || heard.iter().any(|it| *it != state) {
                let what =
                    format!("{id} ended {state:?}, was delivered as {heard:?} and is {now:?}");
                breaches.add(Breach::LostResult, what);
            }
        }
        for (id, state) in recorded {
            breaches.add(
                Breach::LostResult,
                format!("{id} was refused, and is {state:?}"),
            );
        }

        let disks = client.disks(ListRequest::default()).all().await.unwrap();
        let snapshots = client
            .snapshots(ListRequest::default())
            .all()
            .await
            .unwrap();
        let disks = disks.into_iter().map(|it| (it.name, it.volume_id));
        let snapshots = snapshots.into_iter().map(|it| (it.name, it.snapshot_id));
        let recorded: BTreeSet<_> = disks.chain(snapshots).collect();
        let noted = self.notes.disks.iter().chain(&self.notes.snapshots);
        let noted = noted
            .map(|it| (it.name.clone(), Some(it.id.clone())))
            .collect();
        for (name, id) in recorded.symmetric_difference(&noted) {
            let what = format!("the notes and the records differ on {name}, {id:?}");
            breaches.add(Breach::LostResult, what);
        }
    }
}
