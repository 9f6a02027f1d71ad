//! The calls that mount and unmount, each between the host's preparation and its check.

use std::path::{Path, PathBuf};

use csi_proto as csi;

use super::{convert, session::Caller};
use crate::{
    host::{mounts::steps, seal},
    model::{Access, BackendId, Failure, Form, Guard, Outcome},
};

impl Caller<'_> {
    pub(super) async fn stage(
        &self,
        request: csi::NodeStageVolumeRequest,
        staging: &Path,
    ) -> Outcome {
        let must_mount = self.plugin.config().verify_mounts;
        let before = steps::prepare_stage(staging).await?;
        let answer = self.send(request).await.map(drop);
        steps::verify_mount(staging, before, None, must_mount, answer).await
    }

    pub(super) async fn publish(
        &self,
        request: csi::NodePublishVolumeRequest,
        access: &Access,
        staging: Option<&Path>,
        target: &Path,
    ) -> Outcome {
        let flags = access.flags().into_iter().flat_map(|it| &it.0);
        let has_ro = (flags.flat_map(|it| it.split(','))).any(|it| it.trim() == "ro");
        let read_only = Some(request.readonly).filter(|asked| *asked || !has_ro);
        let must_mount = self.plugin.config().verify_mounts;
        let is_block = matches!(access.form, Form::Block);
        let (before, mut guarded) =
            steps::prepare_publish(target, staging.map(Path::to_owned), is_block).await?;
        let mut answer = self.send(request.clone()).await.map(drop);
        if answer.as_ref().is_err_and(may_be_the_seal)
            && (guarded.lift().await | seal::lift(target).await)
        {
            answer = self.send(request.clone()).await.map(drop);
        }
        if answer.as_ref().is_err_and(may_be_the_placeholder) {
            let retry = async { self.send(request).await.map(drop) };
            answer = steps::without_placeholder(target, retry)
                .await
                .unwrap_or(answer);
        }
        // With a plugin that we run, our mounts are the host's.
        if answer.is_ok() && read_only == Some(true) && self.plugin.config().command.is_some() {
            steps::make_read_only(target).await;
        }
        let reply = steps::verify_mount(target, before, read_only, must_mount, answer).await?;
        guarded.lift().await;
        Ok(reply)
    }

    pub(super) async fn unpublish(&self, id: &BackendId, target: &Path, guard: Guard) -> Outcome {
        let request = unpublish_request(id, target)?;
        if guard != Guard::Lifted {
            // A swap leaves an instant in which root could write, so it is the last resort.
            match (self.send(request.clone()).await, guard) {
                (Err(Failure::Plugin(..)), Guard::Swapped) => {}
                // It has failed only to remove the target, if the kernel agrees.
                (Err(failure), _) if !may_be_the_seal(&failure) => return Err(failure),
                _ => return steps::verify_unmount(target, true).await,
            }
        }
        let unpublish = async { self.send(request).await.map(drop) };
        steps::with_target_unsealed(target, guard == Guard::Swapped, unpublish).await
    }

    /// Unpublishes `again` once more first, unless we are to unmount it `by_hand`.
    pub(super) async fn unstage(
        &self,
        id: &BackendId,
        staging: &Path,
        again: &[PathBuf],
        by_hand: bool,
    ) -> Outcome {
        for target in again.iter().filter(|_| !by_hand) {
            // It has succeeded before, so only the answer to the unstage counts.
            let _ = self.send(unpublish_request(id, target)?).await;
        }
        steps::prepare_unstage(staging).await;
        if by_hand {
            steps::unmount(staging).await?;
        } else {
            let request = csi::NodeUnstageVolumeRequest {
                volume_id: id.as_str().into(),
                staging_target_path: convert::path(staging)?,
            };
            self.send(request).await?;
        }
        steps::verify_unmount(staging, false).await
    }
}

fn unpublish_request(
    id: &BackendId,
    target: &Path,
) -> Result<csi::NodeUnpublishVolumeRequest, Failure> {
    Ok(csi::NodeUnpublishVolumeRequest {
        volume_id: id.as_str().into(),
        target_path: convert::path(target)?,
    })
}

/// Drivers remove a target after they unmount it, and a few change it before they mount. The
/// words are those of EPERM, and of `fusermount`; the kernel says what has really happened.
fn may_be_the_seal(failure: &Failure) -> bool {
    let words = ["not permitted", "no write access"];
    matches!(failure, Failure::Plugin(_, why) if words.iter().any(|it| why.as_str().contains(it)))
}

/// The words of EEXIST, from a driver that makes its target with a plain `mkdir`.
fn may_be_the_placeholder(failure: &Failure) -> bool {
    matches!(failure, Failure::Plugin(_, why) if why.as_str().to_lowercase().contains("file exists"))
}
