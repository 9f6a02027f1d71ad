//! A bare client that attaches, stages and publishes real volumes, with no record and no check.

use std::{fs, path::PathBuf};

use csi_proto::{self as csi, controller_client::ControllerClient, node_client::NodeClient};
use diskward_tests::harness::{Plugin, World};
use tonic::transport::Channel;

use crate::{
    keys::KEYS,
    load::{self, RUNTIME, connect},
};

#[derive(Clone)]
pub struct BareVolume {
    controller: ControllerClient<Channel>,
    node: NodeClient<Channel>,
    node_id: String,
    volume: csi::Volume,
    capability: Option<csi::VolumeCapability>,
    dir: PathBuf,
}

impl BareVolume {
    pub fn many(world: &World, plugin: &Plugin, count: usize) -> Vec<Self> {
        let channel = connect(&plugin.socket()).unwrap();
        let (mut controller, mut node) = (
            ControllerClient::new(channel.clone()),
            NodeClient::new(channel),
        );
        let info = RUNTIME.block_on(node.node_get_info(csi::NodeGetInfoRequest {}));
        let node_id = info.unwrap().into_inner().node_id;
        let create = |_| {
            let request = load::volume(KEYS.new_name());
            let made = RUNTIME.block_on(controller.create_volume(request.clone()));
            Self {
                controller: controller.clone(),
                node: node.clone(),
                node_id: node_id.clone(),
                volume: made.unwrap().into_inner().volume.unwrap(),
                capability: request.volume_capabilities.first().cloned(),
                dir: world.path("bare").join(request.name),
            }
        };
        (0..count).map(create).collect()
    }

    fn path(&self, name: &str) -> String {
        self.dir.join(name).display().to_string()
    }

    pub async fn publish(&mut self) {
        let csi::Volume {
            volume_id,
            volume_context,
            ..
        } = &self.volume;
        let attached =
            self.controller
                .controller_publish_volume(csi::ControllerPublishVolumeRequest {
                    volume_id: volume_id.clone(),
                    node_id: self.node_id.clone(),
                    volume_capability: self.capability.clone(),
                    volume_context: volume_context.clone(),
                    ..Default::default()
                });
        let publish_context = attached.await.unwrap().into_inner().publish_context;
        fs::create_dir_all(self.path("staging")).unwrap();
        let stage = csi::NodeStageVolumeRequest {
            volume_id: volume_id.clone(),
            publish_context: publish_context.clone(),
            staging_target_path: self.path("staging"),
            volume_capability: self.capability.clone(),
            volume_context: volume_context.clone(),
            ..Default::default()
        };
        self.node.node_stage_volume(stage).await.unwrap();
        let publish = csi::NodePublishVolumeRequest {
            volume_id: volume_id.clone(),
            publish_context,
            staging_target_path: self.path("staging"),
            target_path: self.path("target"),
            volume_capability: self.capability.clone(),
            volume_context: volume_context.clone(),
            ..Default::default()
        };
        self.node.node_publish_volume(publish).await.unwrap();
    }

    /// Leaves it attached.
    pub async fn unmount(&mut self) {
        let volume_id = &self.volume.volume_id;
        let unpublish = csi::NodeUnpublishVolumeRequest {
            volume_id: volume_id.clone(),
            target_path: self.path("target"),
        };
        self.node.node_unpublish_volume(unpublish).await.unwrap();
        let unstage = csi::NodeUnstageVolumeRequest {
            volume_id: volume_id.clone(),
            staging_target_path: self.path("staging"),
        };
        self.node.node_unstage_volume(unstage).await.unwrap();
    }
}
