//! Creating snapshots. Every call blocks.

use super::{
    Driver,
    error::{Result, fail},
    id::Id,
    pool::{Image, Record},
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
        let record = Record {
            name,
            created: jiff::Timestamp::now(),
            source: Some(source.id.clone()),
            file_system: source.record.file_system,
        };
        let draft = self.pool.draft(AssetKind::Snapshot, record)?;
        self.copy_to_snapshot(&source, &draft.image)?;
        let made = draft.commit()?;
        self.shared.notify_one();
        Ok(made)
    }
}
