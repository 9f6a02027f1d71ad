//! Refusing a holder's directory at once, before anything is attached for it.

use std::io;

use crate::{
    engine::Engine,
    host,
    model::{AssetId, Reason, Request, Result, Stray, Submission, refuse},
    rules,
};

impl Engine {
    /// It is checked even for a disk that does not exist, so that a dry run can ask ahead.
    pub(super) async fn check_directory(
        &self,
        submission: &Submission,
        disk: Option<AssetId>,
        strays: &[Stray],
    ) -> Result<()> {
        let Request::PublishDisk(request) = &submission.request else {
            return Ok(());
        };
        let Some(at) = request.terms.at.clone() else {
            return Ok(());
        };
        if let Some(disk) = disk
            && self
                .here(disk)
                .await?
                .is_some_and(|(_, it)| it.binds.contains_key(&at))
        {
            return Ok(());
        }
        let (point, config, may_inherit) = (at.clone(), self.config(), !strays.is_empty());
        let checked = host::blocking(move || {
            let ours = [&config.state_dir, &config.catalog.mount_root]
                .into_iter()
                .chain(&config.inventory_dirs);
            let mut ours = ours.map(|it| it.canonicalize().unwrap_or(it.clone()));
            match ours.find(|it| point.overlaps(it)) {
                Some(dir) => Err(io::Error::other(format!(
                    "diskward keeps its own files in {}",
                    dir.display()
                ))),
                // What is mounted there may be the disk's own.
                None if may_inherit => Ok(()),
                None => host::mount_point::check(&point),
            }
        });
        let (Err(error), key) = (checked.await, submission.key()) else {
            return Ok(());
        };
        match self.read(move |tx| rules::by_id(tx, &key)).await? {
            Some(_repeat) => Ok(()),
            None => refuse!(Reason::WrongState, "{}", host::cannot_mount(&at, &error)),
        }
    }
}
