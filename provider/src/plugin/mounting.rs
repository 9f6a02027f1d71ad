//! The calls that mount and unmount, with the host's share of each.

use csi_proto as csi;

use super::{Plugin, convert, session::Session};
use crate::{
    host::{self, Unmounting},
    model::{Call, Failure, Guard, Map, Outcome, Text},
};

impl Plugin {
    pub(super) async fn call_node(
        &self,
        session: &Session,
        call: &Call,
        secrets: impl Future<Output = Result<Map, Failure>>,
    ) -> Outcome {
        let (node, must_mount) = (session.node(), self.config().verify_mounts);
        // An unmount sends none, but its error may repeat those of a mount before a restart.
        let secrets = secrets.await;
        match call {
            Call::Stage {
                volume,
                publish_context,
                staging,
            } => {
                let request = csi::NodeStageVolumeRequest {
                    volume_id: volume.id.as_str().into(),
                    publish_context: publish_context.clone(),
                    staging_target_path: convert::path(staging)?,
                    volume_capability: Some(self.capability(&volume.access)),
                    secrets: secrets?,
                    volume_context: session.context(&volume.id, &volume.context),
                };
                let before = host::prepare(staging, true).await?;
                host::unseal(staging).await;
                let answer = self.send(node, request).await.map(drop);
                host::mounted(staging, before, None, must_mount, answer).await
            }
            Call::Publish {
                volume,
                publish_context,
                staging,
                target,
                read_only,
            } => {
                let request = csi::NodePublishVolumeRequest {
                    volume_id: volume.id.as_str().into(),
                    publish_context: publish_context.clone(),
                    staging_target_path: convert::optional_path(staging.as_deref())?,
                    target_path: convert::path(target)?,
                    volume_capability: Some(self.capability(&volume.access)),
                    readonly: *read_only,
                    secrets: secrets?,
                    volume_context: session.context(&volume.id, &volume.context),
                };
                let before = host::prepare(target, false).await?;
                if let Some(staging) = staging {
                    host::guard_staging(staging).await;
                }
                let mut answer = self.send(node, request.clone()).await.map(drop);
                if answer.as_ref().is_err_and(may_be_the_seal) && host::unseal(target).await {
                    answer = self.send(node, request).await.map(drop);
                }
                let flags = volume.access.flags().into_iter().flat_map(|it| &it.0);
                let has_ro = flags
                    .flat_map(|it| it.split(','))
                    .any(|it| it.trim() == "ro");
                let read_only = Some(*read_only).filter(|asked| *asked || !has_ro);
                host::mounted(target, before, read_only, must_mount, answer).await
            }
            Call::Unpublish { id, target, guard } => {
                let request = csi::NodeUnpublishVolumeRequest {
                    volume_id: id.as_str().into(),
                    target_path: convert::path(target)?,
                };
                if *guard != Guard::Lifted {
                    // A swap leaves an instant in which root could write, so it is the last resort.
                    match (self.send(node, request.clone()).await, guard) {
                        (Err(Failure::Plugin(..)), Guard::Swapped) => {}
                        // It has failed only to remove the target, if the kernel agrees.
                        (Err(failure), _) if !may_be_the_seal(&failure) => return Err(failure),
                        _ => return host::keep(target).await,
                    }
                }
                let unmounting = Unmounting::begin(target, *guard == Guard::Swapped).await?;
                unmounting
                    .end(self.send(node, request).await.map(drop))
                    .await
            }
            Call::Unstage {
                staging,
                by_hand: true,
                ..
            } => {
                host::unseal(staging).await;
                host::unmount(staging).await?;
                host::tidy(staging).await
            }
            Call::Unstage {
                id, staging, again, ..
            } => {
                for target in again {
                    let request = csi::NodeUnpublishVolumeRequest {
                        volume_id: id.as_str().into(),
                        target_path: convert::path(target)?,
                    };
                    // It has succeeded before, so only the answer to the unstage counts.
                    let _ = self.send(node, request).await;
                }
                let request = csi::NodeUnstageVolumeRequest {
                    volume_id: id.as_str().into(),
                    staging_target_path: convert::path(staging)?,
                };
                host::unseal(staging).await;
                self.send(node, request).await?;
                host::tidy(staging).await
            }
            _ => Err(Failure::NotSent(Text::new(
                "it is not a call about a mount",
            ))),
        }
    }
}

/// Drivers remove a target after they unmount it, and a few change it before they mount. The
/// words are those of EPERM, and of `fusermount`; the kernel says what has really happened.
fn may_be_the_seal(failure: &Failure) -> bool {
    let words = ["not permitted", "no write access"];
    matches!(failure, Failure::Plugin(_, why) if words.iter().any(|it| why.as_str().contains(it)))
}
