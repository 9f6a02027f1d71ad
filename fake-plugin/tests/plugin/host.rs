//! Plays the host's part in attaching, staging and publishing.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::PathBuf,
    process::Command,
};

use csi_proto::{node_client::NodeClient, volume_capability::AccessType, *};
use fake_plugin::{Access, Code};
use tonic::transport::Channel;

use crate::harness::{MIB, Plugin, capability, code};

pub const MODES: [&[&str]; 2] = [&[], &["--symlinks"]];

/// One volume as one node's host sees it.
pub struct Host {
    pub controller: controller_client::ControllerClient<Channel>,
    pub client: NodeClient<Channel>,
    pub node: String,
    pub id: String,
    pub access: Access,
    pub publish_context: BTreeMap<String, String>,
    pub staging: String,
    pub target: String,
    pub flags: Vec<String>,
}

impl Host {
    pub fn new(plugin: &Plugin, access: Access) -> Self {
        let volume = plugin.control.create_volume("v", MIB, access).unwrap();
        Self::on(plugin, "csi.sock", "fake-node", &volume.id, access)
    }

    pub fn on(plugin: &Plugin, socket: &str, node: &str, id: &str, access: Access) -> Self {
        let path = |what| plugin.path(&format!("{node}/{what}")).display().to_string();
        fs::create_dir_all(path("staging")).unwrap();
        Self {
            controller: plugin.controller(),
            client: NodeClient::new(plugin.channel(socket)),
            node: node.into(),
            id: id.into(),
            access,
            publish_context: BTreeMap::new(),
            staging: path("staging"),
            target: path("target"),
            flags: Vec::new(),
        }
    }

    /// For a plugin that has been restarted.
    pub fn reconnected(self, plugin: &Plugin) -> Self {
        Self {
            controller: plugin.controller(),
            client: NodeClient::new(plugin.channel("csi.sock")),
            ..self
        }
    }

    fn capability(&self) -> VolumeCapability {
        let mut capability = capability(self.access);
        if let Some(AccessType::Mount(mount)) = &mut capability.access_type {
            mount.mount_flags.clone_from(&self.flags);
        }
        capability
    }

    pub async fn attach(&mut self) -> Code {
        let request = ControllerPublishVolumeRequest {
            volume_id: self.id.clone(),
            node_id: self.node.clone(),
            volume_capability: Some(self.capability()),
            ..Default::default()
        };
        let reply = self.controller.controller_publish_volume(request).await;
        code(reply.map(|it| self.publish_context = it.into_inner().publish_context))
    }

    pub async fn detach(&mut self) -> Code {
        let request = ControllerUnpublishVolumeRequest {
            volume_id: self.id.clone(),
            node_id: self.node.clone(),
            ..Default::default()
        };
        code(self.controller.controller_unpublish_volume(request).await)
    }

    pub async fn stage(&mut self) -> Code {
        let request = NodeStageVolumeRequest {
            volume_id: self.id.clone(),
            publish_context: self.publish_context.clone(),
            staging_target_path: self.staging.clone(),
            volume_capability: Some(self.capability()),
            ..Default::default()
        };
        code(self.client.node_stage_volume(request).await)
    }

    pub async fn unstage(&mut self) -> Code {
        let request = NodeUnstageVolumeRequest {
            volume_id: self.id.clone(),
            staging_target_path: self.staging.clone(),
        };
        code(self.client.node_unstage_volume(request).await)
    }

    pub async fn publish(&mut self, readonly: bool) -> Code {
        let request = NodePublishVolumeRequest {
            volume_id: self.id.clone(),
            publish_context: self.publish_context.clone(),
            staging_target_path: self.staging.clone(),
            target_path: self.target.clone(),
            volume_capability: Some(self.capability()),
            readonly,
            ..Default::default()
        };
        code(self.client.node_publish_volume(request).await)
    }

    pub async fn unpublish(&mut self) -> Code {
        let request = NodeUnpublishVolumeRequest {
            volume_id: self.id.clone(),
            target_path: self.target.clone(),
        };
        code(self.client.node_unpublish_volume(request).await)
    }

    pub async fn up(&mut self, readonly: bool) {
        let codes = [
            self.attach().await,
            self.stage().await,
            self.publish(readonly).await,
        ];
        assert_eq!(codes, [Code::Ok; 3]);
    }

    pub async fn down(&mut self) {
        // Another test's child keeps our open files, and so the mount, busy until its exec.
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(30);
        let mut unpublished = self.unpublish().await;
        while unpublished == Code::Internal && std::time::Instant::now() < deadline {
            unpublished = self.unpublish().await;
        }
        let codes = [unpublished, self.unstage().await, self.detach().await];
        assert_eq!(codes, [Code::Ok; 3]);
    }

    pub fn file(&self) -> PathBuf {
        match self.access {
            Access::Mount => PathBuf::from(&self.target).join("file"),
            Access::Block => PathBuf::from(&self.target),
        }
    }

    pub fn write(&self) -> std::io::Result<()> {
        let mut options = File::options();
        let mut file = options
            .create(true)
            .truncate(false)
            .write(true)
            .open(self.file())?;
        file.write_all(b"data")?;
        file.sync_all()
    }

    pub fn has_data(&self) -> bool {
        fs::read(self.file()).is_ok_and(|bytes| bytes.starts_with(b"data"))
    }
}

pub fn assert_nothing_mounted(plugin: &Plugin) {
    let dir = plugin.path("").display().to_string();
    assert!(
        !fs::read_to_string("/proc/self/mountinfo")
            .unwrap()
            .contains(&dir)
    );
    // The kernel puts off a detach while anyone, such as another test's `losetup`, has the device open.
    let has_devices = || {
        let devices = Command::new("losetup").arg("--all").output();
        devices.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains(&dir))
    };
    plugin.control.wait_for_state(|_| !has_devices()).unwrap();
}
