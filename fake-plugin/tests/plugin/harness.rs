use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use csi_proto::{
    controller_client::ControllerClient,
    node_client::NodeClient,
    volume_capability::{AccessMode, AccessType, access_mode::Mode},
    *,
};
use fake_plugin::{Access, Code, Control, Fault};
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_fake-csi-plugin");
pub const MIB: i64 = 1 << 20;

pub struct Plugin {
    pub control: Control,
    pub child: Child,
    args: Vec<String>,
    dir: TempDir,
}

impl Plugin {
    /// `DIR` in an argument stands for the test's directory.
    pub fn start(args: &[&str]) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), args)
    }

    pub fn scripted(script: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("script.toml"), script).unwrap();
        Self::start_in(dir, &["--script", "DIR/script.toml"])
    }

    fn start_in(dir: TempDir, args: &[&str]) -> Self {
        let root = dir.path().to_str().unwrap();
        let args: Vec<_> = args.iter().map(|arg| arg.replace("DIR", root)).collect();
        let plugin = Self {
            control: Control::new(dir.path().join("state")),
            child: spawn(dir.path(), &args),
            args,
            dir,
        };
        plugin.control.wait_ready().unwrap();
        plugin
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(self.dir.path(), &self.args);
        self.control.wait_ready().unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn channel(&self, socket: &str) -> Channel {
        let address = format!("unix://{}", self.path(socket).display());
        Endpoint::from_shared(address).unwrap().connect_lazy()
    }

    pub fn controller(&self) -> ControllerClient<Channel> {
        ControllerClient::new(self.channel("csi.sock"))
    }

    pub fn inject(&self, fault: Fault) {
        self.control.inject(fault).unwrap();
    }

    pub fn count(&self) -> usize {
        self.control.volume_count().unwrap()
    }

    /// The call runs whether or not the handle is awaited.
    pub fn begin(&self, request: CreateVolumeRequest) -> JoinHandle<Result<Volume, Status>> {
        let mut client = self.controller();
        tokio::spawn(async move {
            let reply = client.create_volume(request).await?;
            Ok(reply.into_inner().volume.unwrap())
        })
    }

    pub async fn send(&self, request: CreateVolumeRequest) -> Result<Volume, Status> {
        self.begin(request).await.unwrap()
    }

    pub async fn create(&self, name: &str) -> Result<String, Status> {
        Ok(self.send(volume(name)).await?.volume_id)
    }

    pub async fn delete(&self, id: &str) -> Code {
        let request = DeleteVolumeRequest {
            volume_id: id.into(),
            ..Default::default()
        };
        code(self.controller().delete_volume(request).await)
    }

    pub async fn validate(&self, id: &str) -> Code {
        let request = ValidateVolumeCapabilitiesRequest {
            volume_id: id.into(),
            volume_capabilities: vec![capability(Access::Mount)],
            ..Default::default()
        };
        let reply = self
            .controller()
            .validate_volume_capabilities(request)
            .await;
        code(reply.map(|it| assert!(it.into_inner().confirmed.is_some())))
    }

    pub async fn snapshot(&self, name: &str, volume_id: &str) -> Snapshot {
        let request = CreateSnapshotRequest {
            name: name.into(),
            source_volume_id: volume_id.into(),
            ..Default::default()
        };
        let reply = self.controller().create_snapshot(request).await;
        reply.unwrap().into_inner().snapshot.unwrap()
    }

    /// For a plugin that neither attaches nor stages.
    pub async fn publish(&self, volume: &Volume, target: &str, fs_type: &str) -> Code {
        let mount = volume_capability::MountVolume {
            fs_type: fs_type.into(),
            ..Default::default()
        };
        let request = NodePublishVolumeRequest {
            volume_id: volume.volume_id.clone(),
            volume_context: volume.volume_context.clone(),
            target_path: self.path(target).display().to_string(),
            volume_capability: Some(VolumeCapability {
                access_type: Some(AccessType::Mount(mount)),
                ..capability(Access::Mount)
            }),
            ..Default::default()
        };
        let mut client = NodeClient::new(self.channel("csi.sock"));
        code(client.node_publish_volume(request).await)
    }

    pub async fn expand(&self, id: &str, bytes: i64) -> Code {
        let request = ControllerExpandVolumeRequest {
            volume_id: id.into(),
            capacity_range: at_least(bytes),
            ..Default::default()
        };
        code(self.controller().controller_expand_volume(request).await)
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = self.control.reboot();
    }
}

fn spawn(dir: &Path, args: &[String]) -> Child {
    Command::new(BINARY)
        .env("CSI_ENDPOINT", format!("unix://{}/csi.sock", dir.display()))
        .arg("--state-dir")
        .arg(dir.join("state"))
        .args(args)
        .stderr(Stdio::null())
        .spawn()
        .unwrap()
}

pub fn code<T>(result: Result<T, Status>) -> Code {
    result.err().map_or(Code::Ok, |status| status.code())
}

pub fn at_least(required_bytes: i64) -> Option<CapacityRange> {
    Some(CapacityRange {
        required_bytes,
        limit_bytes: 0,
    })
}

pub fn capability(access: Access) -> VolumeCapability {
    VolumeCapability {
        access_type: Some(match access {
            Access::Mount => AccessType::Mount(Default::default()),
            Access::Block => AccessType::Block(Default::default()),
        }),
        access_mode: Some(AccessMode {
            mode: Mode::SingleNodeWriter.into(),
        }),
    }
}

pub fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    let owned = pairs.iter().map(|&(key, value)| (key.into(), value.into()));
    owned.collect()
}

pub fn restoring(snapshot: &Snapshot, request: CreateVolumeRequest) -> CreateVolumeRequest {
    let snapshot_id = snapshot.snapshot_id.clone();
    let source = volume_content_source::SnapshotSource { snapshot_id };
    CreateVolumeRequest {
        volume_content_source: Some(VolumeContentSource {
            r#type: Some(volume_content_source::Type::Snapshot(source)),
        }),
        ..request
    }
}

pub fn volume(name: &str) -> CreateVolumeRequest {
    CreateVolumeRequest {
        name: name.into(),
        capacity_range: at_least(MIB),
        volume_capabilities: vec![capability(Access::Mount)],
        ..Default::default()
    }
}
