//! Creating snapshots. Every call blocks.

use super::{
    Driver,
    error::{Result, fail},
    id::Id,
    pool::{Draft, Image, Record},
};
use crate::model::AssetKind;

impl Driver {
    pub(super) fn create_snapshot(&self, name: String, source: &Id) -> Result<Image> {
        if let Some(made) = self.pool.named(AssetKind::Snapshot, &name)? {
            if made.record.source.as_ref() != Some(source) {
                fail!(
                    AlreadyExists,
                    "{} has that name, and another source",
                    made.id
                );
            }
            return Ok(made);
        }
        let source = self.pool.locked(source)?;
        let draft = self.draft_snapshot(name, &source, None)?;
        self.copy_to_snapshots(&[(&source, &draft.image)])?;
        let made = draft.commit()?;
        self.shared.notify_one();
        Ok(made)
    }

    pub(super) fn draft_snapshot(
        &self,
        name: String,
        source: &Image,
        group: Option<Id>,
    ) -> Result<Draft<'_>> {
        let record = Record {
            name,
            created: jiff::Timestamp::now(),
            source: Some(source.id.clone()),
            file_system: source.record.file_system,
            group,
        };
        Ok(self.pool.draft(AssetKind::Snapshot, record)?)
    }

    pub(super) fn delete_snapshot(&self, id: &Id) -> Result<()> {
        if let Some(group) = self.pool.record(id).ok().and_then(|it| it.group) {
            fail!(
                InvalidArgument,
                "{id} is part of {group}; delete that instead"
            );
        }
        Ok(self.pool.remove(id)?)
    }
}
