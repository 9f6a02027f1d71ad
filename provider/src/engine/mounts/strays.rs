//! Finding the mounts under `mount_root` that no record explains.

use std::{
    collections::{BTreeMap, HashMap},
    io, mem,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
    time::SystemTime,
};

use crate::{
    engine::{Engine, Notice},
    host::{
        self,
        mount_dirs::{self, Note, Table},
    },
    model::{
        Asset, AssetKind, AssetRef, BackendId, Catalog, Claim, ClaimState, Error, Finding, Intent,
        KeyPart, MemberName, Mounted, Naming, Object, PluginName, Publication, Read, Reason,
        Record, Result, Stray, refuse,
    },
    rules::{self, UNRECORDED, restoration, spellings::Holders},
    support::sync::lock,
};

#[derive(Default)]
pub struct Owners {
    /// The record that each directory was made for, once that is known. Its volume never changes.
    known: Arc<Mutex<HashMap<PathBuf, Arc<Owner>>>>,
    /// The directories that the last listing could not place, once there has been one.
    unknown: Mutex<Option<Vec<PathBuf>>>,
    /// Our directories that were outside `mount_root` at the start.
    moved: OnceLock<Vec<PathBuf>>,
}

struct Owner {
    disk: AssetRef,
    volume: Option<Object>,
}

impl From<&Asset> for Owner {
    fn from(disk: &Asset) -> Self {
        Self {
            disk: disk.at.clone(),
            volume: disk.object(),
        }
    }
}

/// A volume whose mounts are looked for.
#[derive(Clone)]
pub struct Subject {
    /// `None` stands for any.
    pub plugin: Option<PluginName>,
    pub id: BackendId,
    pub disk: Option<AssetRef>,
    pub naming: Naming,
    /// Then any volume counts whose files would go with it.
    pub is_deleted: bool,
}

impl Subject {
    /// A plugin that is not configured may be this one, under its earlier name.
    pub fn is(&self, volume: &Object, catalog: &Catalog) -> bool {
        let named = &volume.site.plugin;
        let is_ours = self.plugin.as_ref().is_none_or(|plugin| plugin == named)
            || !catalog.plugins.contains_key(named);
        (is_ours && self.naming.is_same(&self.id, &volume.id))
            || (self.is_deleted && self.naming.erases(&self.id, &volume.id))
    }

    /// Whether a mount is known to be this volume's.
    pub fn has(&self, stray: &Stray, catalog: &Catalog) -> bool {
        if let Some(volume) = &stray.at.volume {
            return self.is(volume, catalog);
        }
        let made_for = mount_dirs::disk_id(&stray.at.dir);
        // Many drivers put the name that they were given into the id.
        let csi_name = stray.hints.first().filter(|_| made_for.is_some());
        (made_for.is_some() && made_for == self.disk.as_ref().map(|disk| disk.id))
            || stray.hints.contains(&self.id)
            || csi_name.is_some_and(|name| self.id.as_str().contains(name.as_str()))
    }
}

/// Which mounts count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counting {
    Unexplained,
    /// For when the records say that nothing is mounted any more.
    All,
}

pub async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    match host::blocking(work).await {
        Ok(result) => Ok(result),
        Err(why) => refuse!(Reason::WrongState, "cannot use mount_root: {why}"),
    }
}

impl Engine {
    /// Lists the disks' directories, and learns from the notes and the inventory whose they are.
    pub(in crate::engine) async fn mount_dirs(&self) -> Result<Vec<PathBuf>> {
        let (root, owners) = (
            self.config().catalog.mount_root.clone(),
            self.owners.known.clone(),
        );
        let moved = self.owners.moved.get().cloned().unwrap_or_default();
        let listing = on_disk(move || {
            let mut dirs = mount_dirs::list(&root)?;
            dirs.extend(moved);
            let mut unknown = dirs.clone();
            unknown.retain(|dir| !lock(&owners).contains_key(dir));
            unknown.retain(|dir| {
                let owner = Note::read(dir).map(|note| Arc::new(Owner::from(&note.entry.asset)));
                owner
                    .map(|owner| lock(&owners).insert(dir.clone(), owner))
                    .is_none()
            });
            let mut owners = lock(&owners);
            if owners.len() > 2 * dirs.len() {
                let mut all = mem::take(&mut *owners);
                owners.extend(dirs.iter().filter_map(|dir| all.remove_entry(dir)));
            }
            Ok((dirs, unknown))
        });
        let (dirs, unknown) = listing.await?;
        *lock(&self.owners.unknown) = Some(unknown.clone());
        for dir in unknown {
            if let Some(id) = mount_dirs::disk_id(&dir)
                && let Ok(Some(entry)) = self.keeper.with(move |it| it.get(id)).await
            {
                self.set_owner(&dir, &entry.asset);
            }
        }
        Ok(dirs)
    }

    /// The directories that may be the subject's, without a listing. Those that have appeared
    /// since the last are our own.
    pub(super) async fn dirs_of(&self, subject: &Subject) -> Result<Vec<PathBuf>> {
        if lock(&self.owners.unknown).is_none() {
            self.mount_dirs().await?;
        }
        let (config, known) = (self.config(), lock(&self.owners.known));
        let mut dirs = lock(&self.owners.unknown).clone().unwrap_or_default();
        dirs.retain(|dir| !known.contains_key(dir));
        let is_its =
            |it: &Owner| (it.volume.as_ref()).is_none_or(|it| subject.is(it, &config.catalog));
        dirs.extend(
            known
                .iter()
                .filter(|it| is_its(it.1))
                .map(|it| it.0.clone()),
        );
        Ok(dirs)
    }

    /// Mounts go along with a state directory that is moved aside, and stay if `mount_root` changes.
    /// Only the inventory's ids count, which a cluster's members on one machine would share.
    pub(in crate::engine) async fn find_moved_mounts(&self) -> Result<()> {
        let root = self.config().catalog.mount_root.clone();
        let mut dirs = on_disk(move || Table::default().disk_dirs_outside(&root)).await?;
        let ours = self.keeper.with(move |inventory| {
            dirs.retain(|dir| {
                mount_dirs::disk_id(dir).is_some_and(|id| inventory.has(id).unwrap_or(false))
            });
            Ok(dirs)
        });
        let _ = self.owners.moved.set(ours.await?);
        Ok(())
    }

    pub(super) fn set_owner(&self, dir: &Path, disk: &Asset) {
        lock(&self.owners.known).insert(dir.to_owned(), Arc::new(disk.into()));
    }

    /// The mounts in `dirs` that are, or may be, the subject's.
    pub(in crate::engine) async fn strays(
        &self,
        mut dirs: Vec<PathBuf>,
        subject: Option<&Subject>,
        counting: Counting,
    ) -> Result<Vec<Stray>> {
        let (config, me) = (self.config(), self.member());
        if let Some(subject) = subject {
            let owners = lock(&self.owners.known);
            let volume = |dir: &PathBuf| owners.get(dir)?.volume.as_ref();
            dirs.retain(|dir| volume(dir).is_none_or(|it| subject.is(it, &config.catalog)));
        }
        let mounted = self.look_in(dirs).await?;
        if mounted.is_empty() {
            return Ok(mounted);
        }
        let explain = self.read(move |tx| unexplained(tx, &config.catalog, &me, mounted, counting));
        let mut strays = explain.await?;
        // A teardown that ended between the look and the read has left no stray.
        let again = self
            .look_in(strays.iter().map(|it| it.at.dir.clone()).collect())
            .await?;
        let again: HashMap<_, _> = again
            .into_iter()
            .map(|it| (it.at.dir.clone(), it))
            .collect();
        strays.retain_mut(|stray| {
            let Some(now) = again.get(&stray.at.dir) else {
                return false;
            };
            stray.is_staged &= now.is_staged;
            stray
                .targets
                .retain(|slot, _| now.targets.contains_key(slot));
            stray
                .holds
                .retain(|_, hold| stray.targets.contains_key(&hold.slot));
            stray.is_staged || !stray.targets.is_empty()
        });
        Ok(strays)
    }

    async fn look_in(&self, dirs: Vec<PathBuf>) -> Result<Vec<Stray>> {
        if dirs.is_empty() {
            return Ok(Vec::new());
        }
        let owners = self.owners.known.clone();
        on_disk(move || {
            let (table, mut found) = (Table::default(), Vec::new());
            for dir in dirs {
                let note = Note::read(&dir);
                let mounts = table.mounts_in(&dir, note.as_ref())?;
                if !mounts.is_staged && mounts.targets.is_empty() {
                    continue;
                }
                let owner = lock(&owners).get(&dir).cloned();
                let (holds, restored_at) =
                    (note.map(|it| (it.holds, it.entry.restored_at))).unwrap_or_default();
                let since = dir.metadata().and_then(|it| it.modified());
                found.push(Stray {
                    at: Mounted {
                        dir,
                        volume: owner.as_ref().and_then(|it| it.volume.clone()),
                    },
                    disk: owner.map(|it| it.disk.clone()),
                    is_staged: mounts.is_staged,
                    targets: mounts.targets,
                    holds,
                    restored_at,
                    later: Default::default(),
                    hints: mounts.hints,
                    since: since.unwrap_or(SystemTime::now()).into(),
                });
            }
            Ok(found)
        })
        .await
    }

    /// Every stray, with the disk that now has its volume.
    pub(in crate::engine) async fn strays_and_disks(
        &self,
    ) -> Result<Vec<(Stray, Option<AssetRef>)>> {
        let strays = self
            .strays(self.mount_dirs().await?, None, Counting::Unexplained)
            .await?;
        if strays.is_empty() {
            return Ok(Vec::new());
        }
        let config = self.config();
        self.read(move |tx| {
            let mut holders = Holders::default();
            let with_disk = |mut stray: Stray| {
                let Some(volume) = &mut stray.at.volume else {
                    return Ok((stray, None));
                };
                if let Some(offer) = config.catalog.plugins.get(&volume.site.plugin) {
                    volume.site = offer.site.clone();
                }
                Ok(match tx.get::<Claim>(&volume.key())?.map(|it| it.state) {
                    Some(ClaimState::Deleting(intent)) => {
                        let delete = tx
                            .get::<Intent>(&intent.key())?
                            .filter(|it| it.leftover().is_none());
                        (stray, delete.and_then(|it| rules::subject(tx, &it)))
                    }
                    _ => {
                        let disk = holders.of(tx, volume)?;
                        (stray, disk)
                    }
                })
            };
            strays.into_iter().map(with_disk).collect()
        })
        .await
    }

    pub(in crate::engine) async fn stray_mounts(&self) -> Result<Vec<Notice>> {
        let strays = match self.strays_and_disks().await {
            // The ledger's other findings are still worth having.
            Err(Error::Refused(refusal)) => {
                tracing::warn!("cannot look for stray mounts: {refusal}");
                return Ok(Vec::new());
            }
            strays => strays?,
        };
        let first = self.setup().plugins.keys().next().cloned();
        let notice = |(stray, disk): (Stray, Option<AssetRef>)| {
            let (detail, repair) = self.stray_advice(&stray, disk.as_ref());
            let volume = stray.at.volume;
            Some(Notice {
                kind: "stray_mount",
                plugin: volume
                    .as_ref()
                    .map(|it| it.site.plugin.clone())
                    .or(first.clone())?,
                disk: disk.or(stray.disk).map(|it| it.name),
                volume_id: volume.map(|it| it.id),
                since: stray.since,
                detail,
                repair,
            })
        };
        Ok(strays.into_iter().filter_map(notice).collect())
    }

    /// What a stray mount means, and the command that repairs it.
    pub(in crate::engine) fn stray_advice(
        &self,
        stray: &Stray,
        disk: Option<&AssetRef>,
    ) -> (String, String) {
        let what = format!("{}, and no record explains that", stray.at);
        match (disk, &stray.at.volume) {
            (Some(AssetRef { name, .. }), _) => {
                let holder = stray.holds.keys().next().map_or("HOLDER", |it| it.as_str());
                let is_read_only = stray.targets.values().next() == Some(&true);
                let flag = if is_read_only { " --read-only" } else { "" };
                (
                    format!(
                        "{what}; a publish takes it over in place, and if nothing uses it, `diskward disk unpublish {name} --holder {UNRECORDED}` takes it down"
                    ),
                    format!("diskward disk publish {name} --holder {holder}{flag}"),
                )
            }
            (None, Some(_)) => (
                format!(
                    "{what}; recover or adopt its disk, and then a publish takes it over in place"
                ),
                "diskward recover".to_owned(),
            ),
            (None, None) => (
                format!(
                    "{what}; look at what it holds, and either unmount it by hand, or adopt its volume and say which disk it is"
                ),
                format!(
                    "diskward recover --mount {} --disk NAME",
                    stray.at.dir.display()
                ),
            ),
        }
    }
}

/// Takes from each what the records explain, and names its volume if they can.
fn unexplained(
    tx: &impl Read,
    catalog: &Catalog,
    me: &MemberName,
    mut mounted: Vec<Stray>,
    counting: Counting,
) -> Result<Vec<Stray>> {
    let recorded = publications_in(tx, me, &mounted)?;
    for stray in &mut mounted {
        let publication = recorded.get(&stray.at.dir);
        if publication.is_none() && is_being_adopted(tx, &stray.at.dir)? {
            (stray.is_staged, stray.targets) = Default::default();
            continue;
        }
        if stray.at.volume.is_none() {
            stray.at.volume = match publication {
                Some(it) => rules::asset(tx, it.disk.id)?.and_then(|disk| disk.object()),
                None => hinted_volume(tx, catalog, &stray.hints)?,
            };
        }
        let Some(publication) = publication.filter(|_| counting == Counting::Unexplained) else {
            continue;
        };
        stray.later = restoration::later_holders(tx, publication, stray)?;
        // An operator has answered for what is evicted.
        if !stray.later.is_empty() && tx.get::<Publication>(&publication.key())?.is_none() {
            stray.later.clear();
        }
        let is_explained = |slot: &_| {
            let is_held = publication.holds.values().any(|hold| hold.slot == *slot);
            (publication.targets.get(slot)).is_some_and(|target| !target.inherited || is_held)
        };
        let Stray {
            is_staged,
            targets,
            holds,
            later,
            ..
        } = stray;
        *is_staged = false;
        holds.retain(|name, hold| later.contains(name) || !is_explained(&hold.slot));
        targets.retain(|slot, _| !is_explained(slot) || holds.values().any(|it| it.slot == *slot));
    }
    mounted.retain(|stray| stray.is_staged || !stray.targets.is_empty());
    Ok(mounted)
}

/// An adoption may mount its volume for a moment, to see that it exists.
fn is_being_adopted(tx: &impl Read, dir: &Path) -> Result<bool> {
    let first = |id| tx.first::<Intent>(Intent::BY_QUEUE, &Intent::prefix(id));
    let work = mount_dirs::disk_id(dir).map(first).transpose()?.flatten();
    Ok(work.is_some_and(|intent| intent.work.is_adopt()))
}

/// This member's publications by directory, or at least those of these.
fn publications_in(
    tx: &impl Read,
    me: &MemberName,
    mounted: &[Stray],
) -> Result<BTreeMap<PathBuf, Publication>> {
    if let [
        Stray {
            at,
            disk: Some(disk),
            ..
        },
    ] = mounted
        && let Some(own) = tx.get::<Publication>(&Publication::key_of(disk.id, me))?
        && own.dir == at.dir
    {
        return Ok([(own.dir.clone(), own)].into());
    }
    let evictions = tx.all::<Intent>(Intent::BY_EVICTION, &me.prefix())?;
    let evicted = evictions
        .into_iter()
        .filter_map(|intent| Some(intent.work.into_evict().ok()?.publication));
    let all = evicted.chain(tx.all(Publication::BY_MEMBER, &me.prefix())?);
    Ok(all.map(|it| (it.dir.clone(), it)).collect())
}

/// The one volume, on record or in a listing, whose id is among the hints.
fn hinted_volume(tx: &impl Read, catalog: &Catalog, hints: &[BackendId]) -> Result<Option<Object>> {
    let mut found = Vec::new();
    for (offer, id) in catalog
        .plugins
        .values()
        .flat_map(|offer| hints.iter().map(move |id| (offer, id)))
    {
        let object = Object {
            site: offer.site.clone(),
            kind: AssetKind::Disk,
            id: id.clone(),
        };
        let key = object.key();
        if !found.contains(&object)
            && (tx.get::<Claim>(&key)?.is_some() || tx.get::<Finding>(&key)?.is_some())
        {
            found.push(object);
        }
    }
    Ok(found.pop().filter(|_| found.is_empty()))
}
