//! Connecting to a plugin and learning what it is.

use std::{sync::Arc, time::Duration};

use csi_proto::{
    self as csi, controller_service_capability as controller,
    group_controller_service_capability as group, node_service_capability as node,
    plugin_capability::{self as plugin, volume_expansion},
};
use strum::VariantArray;

use super::{
    Plugin, QUERY_TIMEOUT,
    connection::{Connection, Rpc},
    session::{Extras, Session, if_implemented},
};
use crate::model::{Capabilities, Capability, Class, Facts, Failure, Method, NodeFacts, Text};

impl Plugin {
    pub(super) async fn handshake(&self) -> Result<Session, Text> {
        let config = self.config();
        let controller = Connection::open(&config.endpoint).await?;
        let node = match &config.node_endpoint {
            Some(socket) => Some(Connection::open(socket).await?),
            None => None,
        };
        let limit = self.handshake_timeout(Method::Probe);
        self.check_ready(&controller, node.as_ref(), limit).await?;

        let info = self.identify(&controller).await?;
        if let Some(node) = &node {
            let other = self.identify(node).await?.name;
            if other != info.name {
                return Err(Text::new(format!(
                    "endpoint is the driver {}, but node_endpoint is {other}; point both at one driver",
                    info.name
                )));
            }
        }
        let mut capabilities = self.controller_capabilities(&controller).await?;
        let (node_facts, extras) = self
            .node_facts(node.as_ref().unwrap_or(&controller), &mut capabilities)
            .await?;
        if node.is_some() && !capabilities.contains(&Capability::NodeService) {
            return Err(Text::new(
                "node_endpoint has no Node service; point it at the driver's node plugin",
            ));
        }
        let facts = Arc::new(Facts {
            driver: Text::new(info.name),
            version: Text::new(info.vendor_version),
            capabilities,
            node: node_facts,
        });
        Ok(Session {
            controller,
            node,
            facts,
            extras,
            tells_apart: Default::default(),
        })
    }

    pub(super) async fn check_ready(
        &self,
        controller: &Connection,
        node: Option<&Connection>,
        limit: Duration,
    ) -> Result<(), Text> {
        let probe = async |to: Option<&Connection>, who: &str| {
            let Some(to) = to else { return Ok(()) };
            match if_implemented(self.send_within(limit, to, csi::ProbeRequest {}).await) {
                Ok(Some(csi::ProbeResponse { ready: Some(false) })) => Err(Text::new(format!(
                    "{who} says that it is not ready; see its log if this lasts"
                ))),
                Ok(_) => Ok(()),
                Err(failure) => Err(Text::new(format!("{who} failed its Probe: {failure}"))),
            }
        };
        tokio::try_join!(
            probe(Some(controller), "the plugin"),
            probe(node, "the node plugin")
        )
        .map(drop)
    }

    /// A timeout that was shortened to speed up retries must not keep the plugin from coming up.
    fn handshake_timeout(&self, method: Method) -> Duration {
        self.config.borrow().timeout(method).max(QUERY_TIMEOUT)
    }

    /// `None` if the plugin lacks the method. Any other failure would leave us with false facts.
    async fn inquire<R: Rpc + Default>(&self, to: &Connection) -> Result<Option<R::Reply>, Text> {
        let failed =
            |failure: Failure| Text::new(format!("{} failed: {failure}", R::METHOD.name()));
        let reply = self.send_within(self.handshake_timeout(R::METHOD), to, R::default());
        if_implemented(reply.await).map_err(failed)
    }

    async fn identify(&self, to: &Connection) -> Result<csi::GetPluginInfoResponse, Text> {
        let info = self.inquire::<csi::GetPluginInfoRequest>(to).await?;
        info.filter(|info| !info.name.is_empty()).ok_or_else(|| {
            Text::new(
                "GetPluginInfo gave no driver name; check that the socket is a CSI v1 plugin's",
            )
        })
    }

    async fn controller_capabilities(&self, to: &Connection) -> Result<Capabilities, Text> {
        let general = self
            .inquire::<csi::GetPluginCapabilitiesRequest>(to)
            .await?
            .unwrap_or_default();
        let mut all: Capabilities = general.capabilities.iter().filter_map(of_plugin).collect();
        // A driver's node plugin often advertises the controller that only its other half serves.
        if all.remove(&Capability::ControllerService)
            && let Some(reply) = self
                .inquire::<csi::ControllerGetCapabilitiesRequest>(to)
                .await?
        {
            all.insert(Capability::ControllerService);
            all.extend(reply.capabilities.iter().filter_map(of_controller));
        }
        if all.contains(&Capability::ControllerService)
            && general.capabilities.iter().any(has_groups)
        {
            let reply = self
                .inquire::<csi::GroupControllerGetCapabilitiesRequest>(to)
                .await?;
            all.extend(
                reply
                    .unwrap_or_default()
                    .capabilities
                    .iter()
                    .filter_map(of_group),
            );
        }
        // Kubernetes never reads the mode, so many drivers name none.
        let is_mode = |it: &csi::PluginCapability| matches!(it.r#type, Some(plugin::Type::VolumeExpansion(it)) if it.r#type != 0);
        if all.contains(&Capability::ExpandVolume) && !general.capabilities.iter().any(is_mode) {
            all.insert(Capability::OnlineExpansion);
        }
        Ok(all)
    }

    async fn node_facts(
        &self,
        to: &Connection,
        all: &mut Capabilities,
    ) -> Result<(Option<NodeFacts>, Extras), Text> {
        let reply = self.inquire::<csi::NodeGetCapabilitiesRequest>(to).await?;
        // Only attaching and topology need its answer, so other drivers need not give one.
        let is_needed = all.contains(&Capability::PublishUnpublishVolume)
            || all.contains(&Capability::VolumeAccessibilityConstraints);
        let request = csi::NodeGetInfoRequest {};
        let info = match self
            .send_within(self.handshake_timeout(Method::NodeGetInfo), to, request)
            .await
        {
            Err(failure) if !is_needed && failure.class() != Class::Transient => None,
            info => if_implemented(info)
                .map_err(|failure| Text::new(format!("NodeGetInfo failed: {failure}")))?,
        };
        if reply.is_some() || info.is_some() {
            all.insert(Capability::NodeService);
        }
        let advertised = reply.unwrap_or_default().capabilities;
        all.extend(advertised.iter().filter_map(of_node));
        let info = info.unwrap_or_default();
        let facts = (!info.node_id.is_empty()).then(|| NodeFacts {
            id: info.node_id,
            topology: info.accessible_topology.unwrap_or_default().segments,
        });
        let has = |wanted| {
            let mut kinds = advertised.iter().filter_map(|it| it.r#type);
            kinds.any(|node::Type::Rpc(it)| it.r#type() == wanted)
        };
        let extras = Extras {
            reports_health: has(node::rpc::Type::GetVolumeHealth),
            takes_mount_group: has(node::rpc::Type::VolumeMountGroup),
        };
        Ok((facts, extras))
    }
}

/// Our capabilities have CSI's names. One that we do not act on, or do not know, has no match.
fn named(name: &str) -> Option<Capability> {
    (Capability::VARIANTS.iter().copied()).find(|it| it.to_string() == name)
}

fn of_plugin(capability: &csi::PluginCapability) -> Option<Capability> {
    match capability.r#type.as_ref()? {
        plugin::Type::Service(offer) => named(offer.r#type().as_str_name()),
        plugin::Type::VolumeExpansion(offer) => (offer.r#type() == volume_expansion::Type::Online)
            .then_some(Capability::OnlineExpansion),
    }
}

fn of_controller(capability: &csi::ControllerServiceCapability) -> Option<Capability> {
    let controller::Type::Rpc(rpc) = capability.r#type.as_ref()?;
    named(rpc.r#type().as_str_name())
}

fn has_groups(capability: &csi::PluginCapability) -> bool {
    matches!(capability.r#type, Some(plugin::Type::Service(it)) if it.r#type() == plugin::service::Type::GroupControllerService)
}

fn of_group(capability: &csi::GroupControllerServiceCapability) -> Option<Capability> {
    let group::Type::Rpc(rpc) = capability.r#type.as_ref()?;
    named(rpc.r#type().as_str_name())
}

fn of_node(capability: &csi::NodeServiceCapability) -> Option<Capability> {
    let node::Type::Rpc(rpc) = capability.r#type.as_ref()?;
    match rpc.r#type() {
        node::rpc::Type::ExpandVolume => Some(Capability::NodeExpandVolume),
        other => named(other.as_str_name()),
    }
}
