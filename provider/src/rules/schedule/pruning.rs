//! Which of a schedule's snapshots go. It counts them in the order taken, and never reads a date.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    model::{
        Asset, AssetId, AssetKind, AssetState, KeyPart, Operation, Read, Request, Result,
        ScheduleName, Scheduled, TrashCause, Write,
    },
    rules::{
        core::{Env, lookup},
        volume::trash,
    },
};

/// The snapshot that an operation took, unless somebody has renamed or destroyed it.
pub fn untouched(tx: &impl Read, operation: &Operation) -> Result<Option<Asset>> {
    let found = operation
        .asset
        .as_ref()
        .map(|it| lookup::asset(tx, it.id))
        .transpose()?
        .flatten();
    let has_its_name = |it: &Asset| matches!(&operation.request, Some(Request::CreateSnapshot { name, .. }) if *name == it.at.name);
    Ok(found.filter(has_its_name))
}

/// One schedule's snapshots, by disk. They are read once, and only if one is added.
pub struct Kept<'a> {
    schedule: &'a ScheduleName,
    by_disk: Option<BTreeMap<AssetId, Vec<(u64, Asset)>>>,
}

impl<'a> Kept<'a> {
    pub fn new(schedule: &'a ScheduleName) -> Self {
        Self {
            schedule,
            by_disk: None,
        }
    }

    /// Makes the operation's snapshot the schedule's own. If it is ready, only `keep` remain.
    pub fn add(
        &mut self,
        tx: &mut impl Write,
        env: &Env<'_>,
        operation: &Operation,
        keep: Option<usize>,
    ) -> Result<()> {
        let Some(mut newest) = untouched(tx, operation)?.filter(|it| it.state == AssetState::Ready)
        else {
            return Ok(());
        };
        if self.by_disk.is_none() {
            self.by_disk = Some(self.read(tx)?);
        }
        let older = self
            .by_disk
            .as_mut()
            .zip(newest.source)
            .and_then(|(all, disk)| all.remove(&disk.id));
        let mut older = older.unwrap_or_default();
        older.sort_by_key(|it| it.0);
        let serial = older.last().map_or(0, |it| it.0 + 1);
        newest.scheduled = Some(Scheduled {
            by: self.schedule.clone(),
            serial,
        });
        tx.put(&newest)?;
        let Some(keep) = keep else { return Ok(()) };
        let mut kept = 1;
        for (_, snapshot) in older.into_iter().rev().filter(|it| !it.1.protected) {
            match snapshot.state {
                AssetState::Creating | AssetState::Destroying => {}
                // One that is missing stands in for none that is there.
                state if kept < keep => kept += usize::from(state == AssetState::Ready),
                _ => trash::put(tx, env, snapshot, TrashCause::Pruned, Some(Duration::ZERO))?,
            }
        }
        Ok(())
    }

    fn read(&self, tx: &impl Read) -> Result<BTreeMap<AssetId, Vec<(u64, Asset)>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        tx.each(
            Asset::BY_NAME,
            &AssetKind::Snapshot.prefix(),
            |it: Asset| {
                let own = it.scheduled.as_ref().filter(|it| it.by == *self.schedule);
                if let (Some(serial), Some(disk)) = (own.map(|it| it.serial), it.source) {
                    all.entry(disk.id).or_default().push((serial, it));
                }
                Ok(())
            },
        )?;
        Ok(all)
    }
}
