//! CSI's Identity service.

use csi_proto::{
    self as csi,
    plugin_capability::{self, Type, service, volume_expansion},
};
use tonic::{Request, Response};

use super::{Reply, Service};

const NAME: &str = "local.diskward";

#[tonic::async_trait]
impl csi::identity_server::Identity for Service {
    async fn get_plugin_info(
        &self,
        _: Request<csi::GetPluginInfoRequest>,
    ) -> Reply<csi::GetPluginInfoResponse> {
        Ok(Response::new(csi::GetPluginInfoResponse {
            name: NAME.into(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<csi::GetPluginCapabilitiesRequest>,
    ) -> Reply<csi::GetPluginCapabilitiesResponse> {
        let offers = [
            Type::Service(plugin_capability::Service {
                r#type: service::Type::ControllerService.into(),
            }),
            Type::Service(plugin_capability::Service {
                r#type: service::Type::GroupControllerService.into(),
            }),
            Type::VolumeExpansion(plugin_capability::VolumeExpansion {
                r#type: volume_expansion::Type::Online.into(),
            }),
        ];
        let capabilities = offers.map(|it| csi::PluginCapability { r#type: Some(it) });
        Ok(Response::new(csi::GetPluginCapabilitiesResponse {
            capabilities: capabilities.into(),
        }))
    }

    async fn probe(&self, _: Request<csi::ProbeRequest>) -> Reply<csi::ProbeResponse> {
        let ready = csi::ProbeResponse { ready: Some(true) };
        self.run([], move |_| Ok(ready)).await
    }
}
