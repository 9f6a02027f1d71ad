//! Answering the rules' questions about a disk's mounts.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use futures_util::future::join_all;

use super::{
    binds::{self, Found},
    hollow::is_bare_staging,
    index::{Location, MountIndex},
    path::{self, PathKind},
    probe::{Answer, Fingerprint, probe},
    records::{self, MountRecord, MountRecords},
    seal,
    users::{Use, Users, disk_dir},
};
use crate::{
    host::{blocking, with_path},
    model::{
        Condition, Expected, Flaw, MountPoint, MountQuery, MountReport, Part, Slot, Space,
        StepState, Task, Text,
    },
};

/// Mounts can be stacked, but not without end.
const MAX_STACKED: usize = 16;

/// What an inspection needs to know of the plugin.
#[derive(Clone, Debug, Default)]
pub struct Driver {
    /// Whether its targets must be mounts, devices or links.
    pub must_mount: bool,
    pub pids: Vec<u32>,
    /// It has VOLUME_MOUNT_GROUP.
    pub takes_mount_group: bool,
}

/// Says what is there, and takes nothing away. Calls for the disk may be under way.
pub async fn inspect(of: MountQuery, driver: &Driver) -> MountReport {
    look(of, driver, false).await.0
}

async fn look(
    of: MountQuery,
    driver: &Driver,
    may_change: bool,
) -> (MountReport, BTreeMap<MountPoint, Found>) {
    let (parts, found) = tokio::join!(
        examine_all(&of, driver, may_change),
        binds::examine_all(&of.dir, &of.binds)
    );
    let flaws = found
        .iter()
        .filter_map(|(at, it)| Some((at.clone(), it.flaw()?)));
    (
        MountReport {
            flawed_binds: flaws.collect(),
            ..MountReport::new(of, parts)
        },
        found,
    )
}

/// How full a target's file system is, if it is still the one that was mounted there.
pub async fn space(dir: &Path, slot: Slot) -> Option<Space> {
    let records = with_path(dir, MountRecords::read).await.ok()?;
    let record = records.of(Part::Target(slot))?;
    match probe(&record.path).await {
        Answer::Alive(found, space) if record.is_of(&found) => space,
        _ => None,
    }
}

/// For the work that has the disk to itself. It also unmounts whatever must not be written to,
/// clears what is ours out of the way of a teardown, looks for users, and does the query's task.
pub async fn inspect_and_clear(of: MountQuery, driver: &Driver, is_repair: bool) -> MountReport {
    let (mut report, mut found) = look(of, driver, true).await;
    // The next disk to be attached may get the device's number.
    for (at, found) in found
        .iter_mut()
        .filter(|it| *it.1 == Found::Ours(Some(Flaw::Dead)))
    {
        if binds::detach(at).await.is_ok() {
            *found = Found::Nothing;
        }
    }
    let of = &report.of;
    if let Some(Task::Place {
        slot,
        ownership,
        at,
    }) = &of.task
    {
        if !matches!(
            report.parts.get(&Part::Target(*slot)),
            Some(Condition::Flawed(_))
        ) {
            let has_mount_group = driver.takes_mount_group && ownership.group.is_some();
            report.placed = binds::place(&of.dir, *slot, (*ownership, has_mount_group), at).await;
        }
        return report;
    }
    found.retain(|at, _| of.removes(at));
    let mut user = user(&report, &found, driver, is_repair)
        .await
        .unwrap_or_else(|error| {
            Some(format!(
                "a possible user (the check for users failed: {error})"
            ))
        });
    for (at, &slot) in &of.binds {
        if let (None, Some(&found)) = (&user, found.get(at)) {
            user = binds::remove(&of.dir, at, slot, found, !is_repair).await;
        }
    }
    report.user = user.map(Text::new);
    report
}

/// Who is in the way of the query's step, or of unmounting the binds that are `going`.
async fn user(
    MountReport { of, parts, .. }: &MountReport,
    going: &BTreeMap<MountPoint, Found>,
    driver: &Driver,
    is_repair: bool,
) -> io::Result<Option<String>> {
    let going = going.iter().filter(|(_, it)| matches!(it, Found::Ours(_)));
    let (going, step) = (Vec::from_iter(going.map(|(at, _)| at.clone())), of.before);
    if step.is_none() && going.is_empty() {
        return Ok(None);
    }
    let (records, part) = (
        with_path(&of.dir, MountRecords::read).await?,
        step.and_then(Part::of),
    );
    if records.all().next().is_none() && records.earlier.is_empty() {
        return Ok(None);
    }
    let is_other = |other: &Part| Some(*other) != part && parts[other].stands();
    let others: Vec<_> = parts.keys().copied().filter(is_other).collect();
    let users = match is_repair && going.is_empty() && !parts.values().any(|it| it.stands()) {
        true => Users::recent(driver.pids.clone()).await?,
        false => Users::now(driver.pids.clone()).await?,
    };
    let users = users.apart_from(of.binds.keys().map(MountPoint::path));
    let user = move |dir: &Path| {
        let of_bind = going.iter().find_map(|at| users.of_mount_point(at.path()));
        of_bind.or_else(|| match (step?, part) {
            (_, Some(part)) => users.of_part(dir, part, &others),
            (_, None) => match users.of_disk(dir) {
                Use::By(user) => Some(user),
                Use::Unused | Use::Unknown(_) => None,
            },
        })
    };
    with_path(&of.dir, user).await
}

async fn examine_all(
    query: &MountQuery,
    driver: &Driver,
    may_change: bool,
) -> BTreeMap<Part, Condition> {
    let examine = |(&part, &expected)| async move {
        let inspection = Inspection {
            dir: query.dir.clone(),
            part,
            expected,
            must_mount: driver.must_mount,
            may_change,
            is_undone_next: query.before.and_then(Part::of) == Some(part),
        };
        let condition = inspection.examine().await.unwrap_or_else(|error| {
            tracing::warn!("cannot check {}: {error}", inspection.path().display());
            Condition::Flawed(Flaw::Hung)
        });
        (part, condition)
    };
    BTreeMap::from_iter(join_all(query.parts.iter().map(examine)).await)
}

#[derive(Clone)]
struct Inspection {
    dir: PathBuf,
    part: Part,
    expected: Expected,
    must_mount: bool,
    may_change: bool,
    is_undone_next: bool,
}

impl Inspection {
    fn path(&self) -> PathBuf {
        self.dir.join(self.part.file_name())
    }

    async fn examine(&self) -> io::Result<Condition> {
        let mut first = None;
        for _ in 0..MAX_STACKED {
            let (condition, to_unmount) = self.examine_top().await?;
            let Some(path) = to_unmount.filter(|_| self.may_change) else {
                // What was underneath may be the disk's own mount.
                return Ok(first.filter(|_| !condition.stands()).unwrap_or(condition));
            };
            first.get_or_insert(condition);
            if let Err(error) = blocking(move || path::force_unmount(&path)).await {
                tracing::warn!("cannot unmount {}: {error}", self.path().display());
                break;
            }
        }
        Ok(first.unwrap_or(Condition::Flawed(Flaw::Replaced)))
    }

    /// Also returns the path to unmount, if there is one.
    async fn examine_top(&self) -> io::Result<(Condition, Option<PathBuf>)> {
        let this = self.clone();
        let (found, records) = blocking(move || {
            let (found, records) = (
                path::find(&this.path(), this.part)?,
                MountRecords::read(&this.dir),
            );
            Ok((
                found.ok_or_else(|| this.nothing_there(records.of(this.part))),
                records,
            ))
        })
        .await?;
        let record = records.of(self.part);
        let (path, at) = match found {
            Ok(found) => found,
            Err(condition) => return Ok((condition, None)),
        };
        let flawed = |flaw, must_unmount: bool| {
            (Condition::Flawed(flaw), must_unmount.then(|| path.clone()))
        };
        // The link has outlived the reboot, and device names have not.
        if at != PathKind::Mount && records.is_from_earlier_boot {
            return Ok(flawed(Flaw::Replaced, true));
        }
        let fingerprint = match probe(&path).await {
            Answer::Alive(fingerprint, _) => fingerprint,
            Answer::Unresponsive(why) => {
                tracing::debug!("{} does not answer: {why}", path.display());
                return Ok(flawed(Flaw::Hung, false));
            }
            Answer::Dead(why) => {
                tracing::debug!("{} is dead: {why}", path.display());
                // The next disk to be attached may get the device's number.
                let must_unmount =
                    self.is_undone_next || record.is_some_and(|it| it.fingerprint.node.is_some());
                if must_unmount && self.may_change {
                    let part = self.part;
                    with_path(&self.dir, move |dir| records::forget(dir, part)).await?;
                }
                return Ok(flawed(Flaw::Dead, must_unmount));
            }
        };
        if record.is_some_and(|it| it.fingerprint == fingerprint) {
            return Ok((Condition::Sound, None));
        }
        let found = MountRecord::new(fingerprint, path.clone(), at);
        let (this, was, seen) = (self.clone(), record.cloned(), found.clone());
        match blocking(move || this.diagnose(was.as_ref(), seen, at)).await? {
            Some(flaw @ Flaw::Replaced) => return Ok(flawed(flaw, true)),
            Some(flaw @ Flaw::Dead) => return Ok(flawed(flaw, self.is_undone_next)),
            Some(flaw) => return Ok(flawed(flaw, false)),
            None => {}
        }
        // An earlier release mounted it, or its driver has mounted it again.
        if self.may_change || self.expected.mark == StepState::Up {
            let (path, part) = (self.path(), self.part);
            let note = move |dir: &Path| {
                if part != Part::Staging {
                    seal::seal(&path);
                }
                records::save(dir, part, found);
            };
            let _ = with_path(&self.dir, note).await;
            records::locate_soon(&self.dir);
        }
        Ok((Condition::Sound, None))
    }

    /// What is wrong with a mount that answers, but is not the one in the record. Blocks.
    fn diagnose(
        &self,
        record: Option<&MountRecord>,
        found: MountRecord,
        at: PathKind,
    ) -> io::Result<Option<Flaw>> {
        let fingerprint = found.fingerprint;
        if self.must_mount && self.part != Part::Staging {
            if is_bare_staging(&fingerprint, &found.path) {
                return Ok(Some(Flaw::Replaced));
            }
            if self.expected.read_only && fingerprint.is_writable(at) {
                return Ok(Some(Flaw::Altered));
            }
        }
        let Some(record) = record else {
            return Ok(None);
        };
        let was = &record.fingerprint;
        if was.device == fingerprint.device
            && was.generation.is_some()
            && fingerprint.generation.is_none()
        {
            return Ok(Some(Flaw::Dead));
        }
        if was.is_of_same_volume(&fingerprint)
            && (was.device == fingerprint.device || is_remade(record, &fingerprint)?)
        {
            return Ok((was.read_only != fingerprint.read_only).then_some(Flaw::Altered));
        }
        // A call that is in doubt may have mounted it anew.
        if self.expected.mark != StepState::Up && record.foreign.as_ref() != Some(&fingerprint) {
            return Ok(None);
        }
        if self.may_change {
            records::note_foreign(&self.dir, self.part, fingerprint);
        }
        Ok(Some(Flaw::Replaced))
    }

    /// Blocks.
    fn nothing_there(&self, record: Option<&MountRecord>) -> Condition {
        if record.is_none() && (self.part == Part::Staging || !self.must_mount) {
            return Condition::Bare;
        }
        if self.may_change && self.part != Part::Staging {
            if let Some(record) = record.filter(|it| !it.is_link) {
                seal::put_placeholder(&self.path(), record.fingerprint.is_dir);
            }
            seal::seal(&self.path());
        }
        Condition::Flawed(Flaw::Lost)
    }
}

/// Whether a new FUSE mount is the driver's own of the same source, and no other disk's.
fn is_remade(record: &MountRecord, fingerprint: &Fingerprint) -> io::Result<bool> {
    if !fingerprint.is_fuse {
        return Ok(true);
    }
    let (mounts, path) = (MountIndex::ours()?, path::real(&record.path)?);
    let Some(now) = mounts.location_of(&path, fingerprint.mount) else {
        return Ok(false);
    };
    let mut same = mounts
        .of(&now.files)
        .filter(|it| it.entry.files() == now.files);
    let is_anothers =
        same.any(|it| disk_dir(&it.entry.point).is_some_and(|it| Some(it) != disk_dir(&path)));
    let is_alike = |was: &Location| (&was.source, &was.files.1) == (&now.source, &now.files.1);
    Ok(!is_anothers && record.location.as_ref().is_none_or(is_alike))
}
