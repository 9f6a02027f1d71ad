//! Questions that change nothing: capacity and usage.

use std::{path::Path, sync::Arc};

use csi_proto::{self as csi, volume_usage::Unit};

use super::{
    Plugin, QUERY_TIMEOUT, convert,
    session::{Caller, OWN_SECRETS, Session, if_implemented},
};
use crate::model::{Access, BackendId, Capability, Failure, Map, Size, Text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub available: u64,
    /// The largest volume that it would make.
    pub maximum: Option<Size>,
}

/// Whatever the plugin reports of a published volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub available_bytes: Option<u64>,
    pub total_inodes: Option<u64>,
    pub used_inodes: Option<u64>,
    /// What is wrong with the volume, if anything is.
    pub condition: Option<Text>,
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

    pub fn reports_usage(&self) -> bool {
        let reports =
            |it: Arc<Session>| it.reports_health || it.facts.has(Capability::GetVolumeStats);
        self.session().is_ok_and(reports)
    }

    pub async fn usage(
        &self,
        id: &BackendId,
        target: &Path,
        staging: Option<&Path>,
    ) -> Result<Usage, Failure> {
        let caller = self.caller(&OWN_SECRETS)?;
        let request = csi::NodeGetVolumeStatsRequest {
            volume_id: id.as_str().into(),
            volume_path: convert::path(target)?,
            staging_target_path: convert::optional_path(staging)?,
        };
        let health = caller.health(&request).await;
        let reply = match caller.has(Capability::GetVolumeStats) {
            true => caller.send_capped(QUERY_TIMEOUT, request).await,
            false => Ok(csi::NodeGetVolumeStatsResponse::default()),
        };
        // A volume that is unwell may have no figures, and its health then says more.
        let reply = reply.or_else(|failure| match health {
            Some(_) => Ok(csi::NodeGetVolumeStatsResponse::default()),
            None => Err(failure),
        })?;
        let of = |unit| reply.usage.iter().find(|usage| usage.unit() == unit);
        let (bytes, inodes) = (of(Unit::Bytes), of(Unit::Inodes));
        // For a block volume only the total is given, and zeros would read as "full".
        let detailed = bytes.filter(|usage| usage.used != 0 || usage.available != 0);
        Ok(Usage {
            total_bytes: bytes.and_then(|usage| usage.total.try_into().ok()),
            used_bytes: detailed.and_then(|usage| usage.used.try_into().ok()),
            available_bytes: detailed.and_then(|usage| usage.available.try_into().ok()),
            total_inodes: inodes.and_then(|usage| usage.total.try_into().ok()),
            used_inodes: inodes.and_then(|usage| usage.used.try_into().ok()),
            condition: health.or(caller.abnormality(reply.volume_condition)),
        })
    }
}

impl Caller<'_> {
    /// What is wrong with a mounted volume, according to CSI 1.13's call for that.
    async fn health(&self, of: &csi::NodeGetVolumeStatsRequest) -> Option<Text> {
        if !self.session.reports_health {
            return None;
        }
        let request = csi::NodeGetVolumeHealthRequest {
            volume_id: of.volume_id.clone(),
            volume_publish_path: of.volume_path.clone(),
            staging_target_path: of.staging_target_path.clone(),
        };
        let reply = match if_implemented(self.send_capped(QUERY_TIMEOUT, request).await) {
            Ok(reply) => reply?,
            Err(failure) => return Some(Text::new(format!("its health is unknown: {failure}"))),
        };
        let faults = reply.volume_health?.health_statuses.into_iter().map(|it| {
            let words = [it.status().as_str_name(), &it.reason, &it.message];
            Vec::from_iter(words.into_iter().filter(|it| !it.is_empty())).join(": ")
        });
        let faults = Vec::from_iter(faults).join("; ");
        (!faults.is_empty()).then(|| self.plugin.redactor.clean(&faults))
    }

    pub(super) fn abnormality(&self, condition: Option<csi::VolumeCondition>) -> Option<Text> {
        match condition.filter(|it| it.abnormal)?.message.as_str() {
            "" => Some(Text::new("abnormal")),
            message => Some(self.plugin.redactor.clean(message)),
        }
    }
}
