//! Questions that change nothing: capacity and usage.

use std::path::Path;

use csi_proto::{self as csi, volume_usage::Unit};

use super::{
    Plugin, QUERY_TIMEOUT, convert,
    session::{Caller, OWN_SECRETS, if_implemented},
};
use crate::model::{
    Access, BackendId, Capability, Failure, Inodes, Map, Reading, Size, Space, Text, VolumeHealth,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub available: u64,
    /// The largest volume that it would make.
    pub maximum: Option<Size>,
}

impl Plugin {
    pub async fn capacity(
        &self,
        access: &Access,
        parameters: &Map,
        topology: Option<&Map>,
    ) -> Result<Capacity, Failure> {
        let caller = self.caller(&OWN_SECRETS)?;
        let has_topology = caller.has(Capability::VolumeAccessibilityConstraints);
        let request = csi::GetCapacityRequest {
            volume_capabilities: vec![caller.capability(access)],
            parameters: parameters.clone(),
            accessible_topology: topology
                .filter(|_| has_topology)
                .and_then(convert::topology),
        };
        let reply = caller.send_capped(QUERY_TIMEOUT, request).await?;
        Ok(Capacity {
            available: (reply.available_capacity.try_into())
                .map_err(|_| Failure::Unusable(Text::new("the capacity is negative")))?,
            maximum: reply.maximum_volume_size.and_then(Size::from_wire),
        })
    }

    pub fn takes_mount_group(&self) -> bool {
        self.session().is_ok_and(|it| it.extras.takes_mount_group)
    }

    /// Whatever the plugin reports of a published volume, which may be nothing.
    pub async fn reading(&self, id: &BackendId, target: &Path, staging: Option<&Path>) -> Reading {
        let unknown = |failure: Failure| VolumeHealth::Unknown(Text::new(failure.to_string()));
        let asked = || {
            let request = csi::NodeGetVolumeStatsRequest {
                volume_id: id.as_str().into(),
                volume_path: convert::path(target)?,
                staging_target_path: convert::optional_path(staging)?,
            };
            Ok((self.caller(&OWN_SECRETS)?, request))
        };
        let (caller, request) = match asked() {
            Ok(asked) => asked,
            Err(failure) => {
                return Reading {
                    health: unknown(failure),
                    ..Reading::default()
                };
            }
        };
        let health = caller.health(&request).await;
        let stats = match caller.has(Capability::GetVolumeStats) {
            true => if_implemented(caller.send_capped(QUERY_TIMEOUT, request).await),
            false => Ok(None),
        };
        let (stats, condition) = match stats.map(Option::unwrap_or_default) {
            Ok(stats) => (stats.usage, Ok(caller.abnormality(stats.volume_condition))),
            Err(failure) => (Vec::new(), Err(failure)),
        };
        let of = |unit| stats.iter().find(|usage| usage.unit() == unit);
        Reading {
            space: of(Unit::Bytes).and_then(|bytes| space(bytes, of(Unit::Inodes))),
            device_bytes: of(Unit::Bytes).and_then(|it| it.total.try_into().ok()),
            // A volume that is unwell may have no figures, and its health then says more.
            health: match (health, condition) {
                (Ok(Some(message)), _) | (_, Ok(Some(message))) => VolumeHealth::Abnormal(message),
                (Err(failure), _) | (_, Err(failure)) => unknown(failure),
                (Ok(None), Ok(None)) => VolumeHealth::Normal,
            },
        }
    }
}

/// For a block volume only the total is given, and zeros would read as "full".
fn space(bytes: &csi::VolumeUsage, counted: Option<&csi::VolumeUsage>) -> Option<Space> {
    let [total, used, available] = [bytes.total, bytes.used, bytes.available].map(u64::try_from);
    let inodes = |it: &csi::VolumeUsage| {
        Some(Inodes {
            total: it.total.try_into().ok()?,
            used: it.used.try_into().ok()?,
        })
    };
    Some(Space {
        total: total.ok()?,
        used: used.ok()?,
        available: available.ok()?,
        inodes: counted.and_then(inodes),
    })
    .filter(|it| it.used != 0 || it.available != 0)
}

impl Caller<'_> {
    /// What is wrong with a mounted volume, according to CSI 1.13's call for that.
    async fn health(&self, of: &csi::NodeGetVolumeStatsRequest) -> Result<Option<Text>, Failure> {
        if !self.session.extras.reports_health {
            return Ok(None);
        }
        let request = csi::NodeGetVolumeHealthRequest {
            volume_id: of.volume_id.clone(),
            volume_publish_path: of.volume_path.clone(),
            staging_target_path: of.staging_target_path.clone(),
        };
        let reply = if_implemented(self.send_capped(QUERY_TIMEOUT, request).await)?;
        let health = reply.and_then(|it| it.volume_health).unwrap_or_default();
        let faults = health.health_statuses.into_iter().map(|it| {
            let words = [it.status().as_str_name(), &it.reason, &it.message];
            Vec::from_iter(words.into_iter().filter(|it| !it.is_empty())).join(": ")
        });
        let faults = Vec::from_iter(faults).join("; ");
        Ok((!faults.is_empty()).then(|| self.plugin.redactor.clean(&faults)))
    }

    pub(super) fn abnormality(&self, condition: Option<csi::VolumeCondition>) -> Option<Text> {
        match condition.filter(|it| it.abnormal)?.message.as_str() {
            "" => Some(Text::new("abnormal")),
            message => Some(self.plugin.redactor.clean(message)),
        }
    }
}
