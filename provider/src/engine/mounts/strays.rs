//! Finding the mounts under `mount_root` that no record explains.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{on_disk, owners::Subject};
use crate::{
    engine::{Engine, Notice},
    host::mount_dirs::{self, Note, Table},
    model::{
        AssetKind, AssetRef, BackendId, Catalog, Claim, ClaimState, Error, Finding, Intent,
        KeyPart, MemberName, Mounted, Object, Publication, Read, Record, Result, Stray,
    },
    rules::{self, UNRECORDED, restoration, spellings::Holders},
    support::sync::lock,
};

/// Which mounts count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Counting {
    Unexplained,
    /// For when the records say that nothing is mounted any more.
    All,
}

impl Engine {
    /// The mounts in `dirs` that are, or may be, the subject's.
    pub(super) async fn strays(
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
        let dirs = strays.iter().map(|it| it.at.dir.clone()).collect();
        let again = self.look_in(dirs).await?;
        let again: HashMap<_, _> = again.iter().map(|it| (&it.at.dir, it)).collect();
        strays.retain_mut(|stray| {
            let Some(now) = again.get(&stray.at.dir) else {
                return false;
            };
            stray.is_staged &= now.is_staged;
            let Stray { targets, holds, .. } = stray;
            targets.retain(|slot, _| now.targets.contains_key(slot));
            holds.retain(|_, hold| targets.contains_key(&hold.slot));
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
                let (holds, binds, restored_at) =
                    (note.map(|it| (it.holds, it.binds, it.entry.restored_at))).unwrap_or_default();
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
                    binds,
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
        let dirs = self.mount_dirs().await?;
        let strays = self.strays(dirs, None, Counting::Unexplained).await?;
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
                let disk = match tx.get::<Claim>(&volume.key())?.map(|it| it.state) {
                    Some(ClaimState::Deleting(intent)) => tx
                        .get::<Intent>(&intent.key())?
                        .filter(|it| it.leftover().is_none())
                        .and_then(|it| rules::subject(tx, &it)),
                    _ => holders.of(tx, volume)?,
                };
                Ok((stray, disk))
            };
            strays.into_iter().map(with_disk).collect()
        })
        .await
    }

    pub(in crate::engine) async fn stray_mounts(&self) -> Result<Vec<Notice>> {
        let first = self.setup().plugins.keys().next().cloned();
        let strays = match self.strays_and_disks().await {
            // The ledger's other findings are still worth having.
            Err(Error::Refused(refusal)) => {
                let detail = format!("whether there are stray mounts is unknown: {refusal}");
                let notice = |it| {
                    Notice::new(
                        "stray_mount",
                        it,
                        self.clock.now(),
                        detail,
                        "diskward reconcile",
                    )
                };
                return Ok(Vec::from_iter(first.as_ref().map(notice)));
            }
            strays => strays?,
        };
        let notice = |(stray, disk): (Stray, Option<AssetRef>)| {
            let (detail, repair) = stray_advice(&stray, disk.as_ref());
            let volume = stray.at.volume;
            let plugin = volume.as_ref().map(|it| it.site.plugin.clone());
            Some(Notice {
                kind: "stray_mount",
                plugin: plugin.or(first.clone())?,
                disk: disk.or(stray.disk).map(|it| it.name),
                volume_id: volume.map(|it| it.id),
                since: stray.since,
                detail,
                repair,
            })
        };
        Ok(strays.into_iter().filter_map(notice).collect())
    }
}

/// What a stray mount means, and the command that repairs it.
pub fn stray_advice(stray: &Stray, disk: Option<&AssetRef>) -> (String, String) {
    let (remedy, repair) = match (disk, &stray.at.volume) {
        (Some(AssetRef { name, .. }), _) => {
            let holder = stray.holds.keys().next().map_or("HOLDER", |it| it.as_str());
            let is_read_only = stray.targets.values().next() == Some(&true);
            let flag = if is_read_only { " --read-only" } else { "" };
            (
                &*format!(
                    "a publish takes it over in place, and if nothing uses it, `diskward disk unpublish {name} --holder {UNRECORDED}` takes it down"
                ),
                format!("diskward disk publish {name} --holder {holder}{flag}"),
            )
        }
        (None, Some(_)) => (
            "recover or adopt its disk, and then a publish takes it over in place",
            "diskward recover".to_owned(),
        ),
        (None, None) => (
            "look at what it holds, and either unmount it by hand, or adopt its volume and say which disk it is",
            format!(
                "diskward recover --mount {} --disk NAME",
                stray.at.dir.display()
            ),
        ),
    };
    let detail = format!("{}, and no record explains that; {remedy}", stray.at);
    (detail, repair)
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
        stray.is_staged = false;
        let (targets, holds, later) = (&mut stray.targets, &mut stray.holds, &stray.later);
        holds.retain(|name, hold| later.contains(name) || !is_explained(&hold.slot));
        targets.retain(|slot, _| !is_explained(slot) || holds.values().any(|it| it.slot == *slot));
    }
    mounted.retain(|stray| stray.is_staged || !stray.targets.is_empty());
    Ok(mounted)
}

/// An adoption may mount its volume for a moment, to see that it exists.
fn is_being_adopted(tx: &impl Read, dir: &Path) -> Result<bool> {
    let first = |id| rules::queue::head(tx, id);
    let work = mount_dirs::disk_id(dir).map(first).transpose()?.flatten();
    Ok(work.is_some_and(|intent| intent.work.is_adopt()))
}

/// This member's publications by directory, or at least those of these.
fn publications_in(
    tx: &impl Read,
    me: &MemberName,
    mounted: &[Stray],
) -> Result<BTreeMap<PathBuf, Publication>> {
    if let [stray] = mounted
        && let Some(disk) = &stray.disk
        && let Some(own) = tx.get::<Publication>(&Publication::key_of(disk.id, me))?
        && own.dir == stray.at.dir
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
    for offer in catalog.plugins.values() {
        for id in hints {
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
    }
    Ok(found.pop().filter(|_| found.is_empty()))
}
