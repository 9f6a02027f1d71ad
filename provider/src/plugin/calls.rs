//! The calls that intents make.

use csi_proto as csi;

use super::{Plugin, convert, session::Caller};
use crate::model::{
    AssetKind, Call, Capability, Code, Failure, Item, Map, Order, Outcome, Placement, Reply,
    SecretFiles, Size, Stage, Text,
};

const DONE: Reply = Reply::Done(None);
/// For what a reply adds to the ledger. CSI allows an id 128 bytes, and a map 4 KiB.
pub(super) const MAX_KEPT_BYTES: usize = 64 << 10;

impl Plugin {
    /// Makes one attempt, with the secrets in `files` or else the plugin's own.
    pub async fn call(&self, call: &Call, files: &SecretFiles) -> Outcome {
        self.caller(files)?.call(call).await
    }
}

impl Caller<'_> {
    async fn call(&self, call: &Call) -> Outcome {
        let session = &self.session;
        match call {
            Call::Create(order) => self.create(order).await,
            Call::Validate {
                volume,
                parameters,
                trial,
            } => Box::pin(self.validate(volume, parameters, trial)).await,
            Call::Delete {
                kind: AssetKind::Disk,
                id,
                ..
            } => {
                let request = csi::DeleteVolumeRequest {
                    volume_id: id.as_str().into(),
                    secrets: self.secrets(Stage::Provisioner).await?,
                };
                let quirks = session.facts.quirks();
                if quirks.deletes_need_secrets && request.secrets.is_empty() {
                    return Err(Failure::NotSent(Text::new(
                        "without secrets this driver answers OK and deletes nothing; give the plugin a secrets_file",
                    )));
                }
                match self.send(request).await {
                    // A plain NOT_FOUND may be about the account, and not the volume.
                    Err(Failure::Plugin(code, why))
                        if code != Code::NotFound && quirks.means_not_found(code, why.as_str()) =>
                    {
                        Ok(DONE)
                    }
                    Ok(_) if quirks.deletes_nothing => Ok(Reply::Done(Some(Text::new(
                        "this driver deletes nothing, so the disk's files are still in its storage; remove them there",
                    )))),
                    answer => answer.map(|_| DONE),
                }
            }
            Call::Delete {
                kind: AssetKind::Group,
                id,
                members,
            } => {
                let request = csi::DeleteVolumeGroupSnapshotRequest {
                    group_snapshot_id: id.as_str().into(),
                    snapshot_ids: members.iter().map(|it| it.as_str().into()).collect(),
                    secrets: self.secrets(Stage::Snapshotter).await?,
                };
                self.send(request).await.map(|_| DONE)
            }
            Call::Delete {
                kind: AssetKind::Snapshot,
                id,
                ..
            } => {
                let request = csi::DeleteSnapshotRequest {
                    snapshot_id: id.as_str().into(),
                    secrets: self.secrets(Stage::Snapshotter).await?,
                };
                self.send(request).await.map(|_| DONE)
            }
            Call::Attach {
                volume,
                node_id,
                read_only,
            } => {
                let request = csi::ControllerPublishVolumeRequest {
                    volume_id: volume.id.as_str().into(),
                    node_id: node_id.clone(),
                    volume_capability: Some(self.capability(&volume.access)),
                    readonly: *read_only && self.has(Capability::PublishReadonly),
                    secrets: self.secrets(Stage::ControllerPublish).await?,
                    volume_context: volume.context.clone(),
                };
                let publish_context = check_size(self.send(request).await?)?.publish_context;
                Ok(Reply::Attached { publish_context })
            }
            Call::Detach { node_id, .. } if node_id.is_empty() => Err(Failure::NotSent(Text::new(
                "the node has no id, and a detach without one would mean every node",
            ))),
            Call::Detach { id, node_id } => {
                let request = csi::ControllerUnpublishVolumeRequest {
                    volume_id: id.as_str().into(),
                    node_id: node_id.clone(),
                    secrets: self.secrets(Stage::ControllerPublish).await?,
                };
                self.send(request).await.map(|_| DONE)
            }
            Call::Stage {
                volume,
                publish_context,
                staging,
                group,
            } => {
                let request = csi::NodeStageVolumeRequest {
                    volume_id: volume.id.as_str().into(),
                    publish_context: publish_context.clone(),
                    staging_target_path: convert::path(staging)?,
                    volume_capability: Some(self.mount_capability(&volume.access, *group)),
                    secrets: self.secrets(Stage::NodeStage).await?,
                    volume_context: session.context(&volume.id, &volume.context),
                };
                Box::pin(self.stage(request, staging)).await
            }
            Call::Publish {
                volume,
                publish_context,
                staging,
                target,
                read_only,
                group,
            } => {
                let (access, staging) = (&volume.access, staging.as_deref());
                let request = csi::NodePublishVolumeRequest {
                    volume_id: volume.id.as_str().into(),
                    publish_context: publish_context.clone(),
                    staging_target_path: convert::optional_path(staging)?,
                    target_path: convert::path(target)?,
                    volume_capability: Some(self.mount_capability(access, *group)),
                    readonly: *read_only,
                    secrets: self.secrets(Stage::NodePublish).await?,
                    volume_context: session.context(&volume.id, &volume.context),
                };
                Box::pin(self.publish(request, access, staging, target)).await
            }
            Call::Unpublish { id, target, guard } => {
                // None is sent, but an error may repeat those of a publish before a restart.
                self.plugin.learn_secrets(self.files).await;
                Box::pin(self.unpublish(id, target, *guard)).await
            }
            Call::Unstage {
                id,
                staging,
                again,
                by_hand,
            } => {
                self.plugin.learn_secrets(self.files).await;
                Box::pin(self.unstage(id, staging, again, *by_hand)).await
            }
            Call::Expand { volume, size } => {
                let request = csi::ControllerExpandVolumeRequest {
                    volume_id: volume.id.as_str().into(),
                    capacity_range: Some(convert::at_least(*size)),
                    secrets: self.secrets(Stage::ControllerExpand).await?,
                    volume_capability: Some(self.capability(&volume.access)),
                };
                let reply = self.send(request).await?;
                Ok(Reply::Expanded {
                    size: Size::from_wire(reply.capacity_bytes),
                    node_expansion_required: reply.node_expansion_required,
                })
            }
            Call::NodeExpand {
                volume,
                size,
                staging,
                target,
            } => {
                let request = csi::NodeExpandVolumeRequest {
                    volume_id: volume.id.as_str().into(),
                    volume_path: convert::path(target)?,
                    capacity_range: Some(convert::at_least(*size)),
                    staging_target_path: convert::optional_path(staging.as_deref())?,
                    volume_capability: Some(self.capability(&volume.access)),
                    secrets: self.secrets(Stage::NodeExpand).await?,
                };
                Ok(Reply::Expanded {
                    size: Size::from_wire(self.send(request).await?.capacity_bytes),
                    node_expansion_required: false,
                })
            }
            Call::Modify { id, parameters } => {
                let request = csi::ControllerModifyVolumeRequest {
                    volume_id: id.as_str().into(),
                    secrets: self.secrets(Stage::ControllerModify).await?,
                    mutable_parameters: parameters.clone(),
                };
                self.send(request).await.map(|_| DONE)
            }
        }
    }

    async fn create(&self, order: &Order) -> Outcome {
        let stage = match order.kind() {
            AssetKind::Disk => Stage::Provisioner,
            AssetKind::Snapshot | AssetKind::Group => Stage::Snapshotter,
        };
        let secrets = self.secrets(stage).await?;
        let (name, parameters) = (order.csi_name.as_str().into(), order.parameters.clone());
        let made = match &order.item {
            Item::Volume {
                size,
                access,
                placement,
                source,
            } => {
                let request = csi::CreateVolumeRequest {
                    name,
                    capacity_range: (!order.any_size).then(|| convert::at_least(*size)),
                    volume_capabilities: vec![self.capability(access)],
                    parameters,
                    secrets,
                    volume_content_source: source.as_ref().map(convert::content_source),
                    accessibility_requirements: requirement(placement)?,
                    mutable_parameters: Map::new(),
                };
                check_size(self.send(request).await?)?
                    .volume
                    .and_then(convert::volume)
            }
            Item::Group { sources } => {
                let source_volume_ids = sources.iter().map(|it| it.id.as_str().into()).collect();
                let request = csi::CreateVolumeGroupSnapshotRequest {
                    name,
                    source_volume_ids,
                    secrets,
                    parameters,
                };
                check_size(self.send(request).await?)?
                    .group_snapshot
                    .and_then(convert::group)
            }
            Item::Snapshot { source } => {
                let request = csi::CreateSnapshotRequest {
                    source_volume_id: source.id.as_str().into(),
                    name,
                    secrets,
                    parameters,
                    accessibility_requirements: None,
                };
                check_size(self.send(request).await?)?
                    .snapshot
                    .and_then(convert::snapshot)
            }
        };
        made.map(Reply::Exists).ok_or_else(|| {
            Failure::Unusable(Text::new(format!(
                "the reply has no {} id",
                order.kind().backend_noun()
            )))
        })
    }
}

pub(super) fn check_size<M: prost::Message>(reply: M) -> Result<M, Failure> {
    match reply.encoded_len() {
        ..=MAX_KEPT_BYTES => Ok(reply),
        bytes => Err(Failure::Unusable(Text::new(format!(
            "the reply's ids and context come to {bytes} bytes, and the limit is {MAX_KEPT_BYTES}; report this to the plugin's makers"
        )))),
    }
}

fn requirement(placement: &Placement) -> Result<Option<csi::TopologyRequirement>, Failure> {
    match placement {
        Placement::Anywhere => Ok(None),
        Placement::Within(segments) => {
            let only = |place: csi::Topology| csi::TopologyRequirement {
                requisite: vec![place.clone()],
                preferred: vec![place],
            };
            Ok(convert::topology(segments).map(only))
        }
        Placement::Among(zones) => Ok(Some(csi::TopologyRequirement {
            requisite: zones
                .required
                .iter()
                .filter_map(convert::topology)
                .collect(),
            preferred: zones
                .preferred
                .iter()
                .filter_map(convert::topology)
                .collect(),
        })),
        // Filling it in here would let a replay differ from the first attempt.
        Placement::ThisNode | Placement::OneOf(_) => Err(Failure::NotSent(Text::new(
            "the volume's topology is not yet fixed",
        ))),
    }
}
