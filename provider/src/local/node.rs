//! CSI's Node service.

use std::path::PathBuf;

use csi_proto::{self as csi, node_service_capability as offer};
use tonic::{Request, Response};

use super::{
    Reply, Service,
    error::{Result, fail},
    id::Id,
    publishing::{self, Target},
    request,
};
use crate::model::AssetKind::Disk;

#[tonic::async_trait]
impl csi::node_server::Node for Service {
    async fn node_get_capabilities(
        &self,
        _: Request<csi::NodeGetCapabilitiesRequest>,
    ) -> Reply<csi::NodeGetCapabilitiesResponse> {
        use offer::rpc::Type::*;
        let offers = [
            StageUnstageVolume,
            GetVolumeStats,
            VolumeCondition,
            ExpandVolume,
            SingleNodeMultiWriter,
        ];
        let capabilities = offers.map(|it| csi::NodeServiceCapability {
            r#type: Some(offer::Type::Rpc(offer::Rpc { r#type: it.into() })),
        });
        Ok(Response::new(csi::NodeGetCapabilitiesResponse {
            capabilities: capabilities.into(),
        }))
    }

    async fn node_get_info(
        &self,
        _: Request<csi::NodeGetInfoRequest>,
    ) -> Reply<csi::NodeGetInfoResponse> {
        Ok(Response::new(csi::NodeGetInfoResponse {
            node_id: rustix::system::uname().nodename().to_string_lossy().into(),
            ..Default::default()
        }))
    }

    async fn node_stage_volume(
        &self,
        request: Request<csi::NodeStageVolumeRequest>,
    ) -> Reply<csi::NodeStageVolumeResponse> {
        let request = request.into_inner();
        let path = request::path("staging_target_path", &request.staging_target_path)?;
        let how = request::capability(request.volume_capability.as_ref())?;
        let id = request::id(Disk, &request.volume_id)?;
        self.run([id.stem()], move |driver| {
            driver.stage(&id, &path, &how)?;
            Ok(csi::NodeStageVolumeResponse {})
        })
        .await
    }

    async fn node_unstage_volume(
        &self,
        request: Request<csi::NodeUnstageVolumeRequest>,
    ) -> Reply<csi::NodeUnstageVolumeResponse> {
        let request = request.into_inner();
        let path = request::path("staging_target_path", &request.staging_target_path)?;
        let id = request::id(Disk, &request.volume_id)?;
        self.run([id.stem()], move |driver| {
            driver.unstage(&id, &path)?;
            Ok(csi::NodeUnstageVolumeResponse {})
        })
        .await
    }

    async fn node_publish_volume(
        &self,
        request: Request<csi::NodePublishVolumeRequest>,
    ) -> Reply<csi::NodePublishVolumeResponse> {
        let request = request.into_inner();
        let path = request::path("target_path", &request.target_path)?;
        let how = request::capability(request.volume_capability.as_ref())?;
        let id = request::id(Disk, &request.volume_id)?;
        if request.staging_target_path.is_empty() {
            fail!(
                FailedPrecondition,
                "stage the volume, and give staging_target_path"
            );
        }
        let staging = request::path("staging_target_path", &request.staging_target_path)?;
        self.run([id.stem()], move |driver| {
            let target = Target {
                staging: &staging,
                path: &path,
                read_only: request.readonly,
            };
            driver.publish(&id, &target, &how)?;
            Ok(csi::NodePublishVolumeResponse {})
        })
        .await
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<csi::NodeUnpublishVolumeRequest>,
    ) -> Reply<csi::NodeUnpublishVolumeResponse> {
        let request = request.into_inner();
        let path = request::path("target_path", &request.target_path)?;
        let id = request::id(Disk, &request.volume_id)?;
        self.run([id.stem()], move |_| {
            publishing::unpublish(&id, &path)?;
            Ok(csi::NodeUnpublishVolumeResponse {})
        })
        .await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<csi::NodeGetVolumeStatsRequest>,
    ) -> Reply<csi::NodeGetVolumeStatsResponse> {
        let request = request.into_inner();
        let (id, path) = mounted(&request.volume_id, &request.volume_path)?;
        self.run([], move |driver| driver.usage(&id, &path)).await
    }

    async fn node_expand_volume(
        &self,
        request: Request<csi::NodeExpandVolumeRequest>,
    ) -> Reply<csi::NodeExpandVolumeResponse> {
        let request = request.into_inner();
        let (id, path) = mounted(&request.volume_id, &request.volume_path)?;
        self.run([id.stem()], move |driver| {
            let capacity_bytes = driver.expand_on_node(&id, &path)?.cast_signed();
            Ok(csi::NodeExpandVolumeResponse { capacity_bytes })
        })
        .await
    }
}

fn mounted(id: &str, path: &str) -> Result<(Id, PathBuf)> {
    let path = request::required("volume_path", path)?.into();
    Ok((request::id(Disk, id)?, path))
}
