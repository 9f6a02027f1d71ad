//! Questions that change nothing: presence, capacity and usage.

use std::path::Path;

use csi_proto::{self as csi, volume_usage::Unit};

use super::{
    Plugin, convert,
    session::{Session, if_implemented},
};
use crate::model::{
    Access, Asset, AssetKind, BackendId, Capability, Code, Failure, Map, Size, Text, Volume,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    Present(Option<Size>),
    /// The plugin itself said so.
    Absent,
    Unknown(Text),
    Unsupported,
}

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
    /// Asks by id, because a listing may omit things.
    pub async fn look_up(&self, asset: &Asset, secrets_file: Option<&Path>) -> Presence {
        let Some(id) = &asset.backend_id else {
            return Presence::Unknown(Text::new("it has no id yet"));
        };
        let found = async {
            let session = self.session()?;
            match asset.at.kind {
                AssetKind::Snapshot => self.find_snapshot(&session, id, secrets_file).await,
                AssetKind::Disk => {
                    let volume = asset.volume(id.clone());
                    self.find_volume(&session, &volume, secrets_file).await
                }
            }
        };
        match found.await {
            Ok(presence) => presence,
            Err(Failure::Plugin(Code::NotFound, _)) => Presence::Absent,
            Err(failure) => Presence::Unknown(Text::new(failure.to_string())),
        }
    }

    async fn find_volume(
        &self,
        session: &Session,
        volume: &Volume,
        secrets_file: Option<&Path>,
    ) -> Result<Presence, Failure> {
        if !session.facts.has(Capability::ControllerService) {
            return Ok(Presence::Unsupported);
        }
        let reply = self.get_volume(session, volume).await?.unwrap_or_default();
        let found = reply
            .volume
            .and_then(convert::volume)
            .filter(|found| found.id == volume.id);
        let size = found.as_ref().and_then(|found| found.size);
        let trouble = self.trouble(reply.status.and_then(|status| status.volume_condition));
        if found.is_some() && trouble.is_none() {
            return Ok(Presence::Present(size));
        }
        // The host-path driver, for one, calls a missing volume abnormal instead of NOT_FOUND.
        let request = self.validation(volume, self.secrets(secrets_file).await?);
        Ok(
            match if_implemented(self.send(&session.controller, request).await)? {
                Some(_) => Presence::Present(size),
                None => trouble.map_or(Presence::Unsupported, Presence::Unknown),
            },
        )
    }

    async fn find_snapshot(
        &self,
        session: &Session,
        id: &BackendId,
        secrets_file: Option<&Path>,
    ) -> Result<Presence, Failure> {
        let among = |snapshots: Vec<csi::Snapshot>| match snapshots
            .iter()
            .find(|found| found.snapshot_id == id.as_str())
        {
            Some(found) => Presence::Present(Size::from_wire(found.size_bytes)),
            None => Presence::Unknown(Text::new("the plugin's reply is not about this snapshot")),
        };
        if session.facts.has(Capability::GetSnapshot) {
            let request = csi::GetSnapshotRequest {
                snapshot_id: id.as_str().into(),
                secrets: self.secrets(secrets_file).await?,
            };
            if let Some(reply) = if_implemented(self.send(&session.controller, request).await)? {
                return Ok(among(reply.snapshot.into_iter().collect()));
            }
        }
        if !session.facts.has(Capability::ListSnapshots) {
            return Ok(Presence::Unsupported);
        }
        let request = csi::ListSnapshotsRequest {
            snapshot_id: id.as_str().into(),
            secrets: self.secrets(secrets_file).await?,
            ..Default::default()
        };
        Ok(
            match if_implemented(self.send(&session.controller, request).await)? {
                None => Presence::Unsupported,
                Some(reply) if reply.entries.is_empty() && reply.next_token.is_empty() => {
                    Presence::Absent
                }
                Some(reply) => among(
                    reply
                        .entries
                        .into_iter()
                        .filter_map(|entry| entry.snapshot)
                        .collect(),
                ),
            },
        )
    }

    pub async fn capacity(
        &self,
        access: &Access,
        parameters: &Map,
        topology: Option<&Map>,
    ) -> Result<Capacity, Failure> {
        let session = self.session()?;
        let has_topology = session
            .facts
            .has(Capability::VolumeAccessibilityConstraints);
        let request = csi::GetCapacityRequest {
            volume_capabilities: vec![self.capability(access)],
            parameters: parameters.clone(),
            accessible_topology: topology
                .filter(|_| has_topology)
                .and_then(convert::topology),
        };
        let reply = self.ask(&session.controller, request).await?;
        Ok(Capacity {
            available: (reply.available_capacity.try_into())
                .map_err(|_| Failure::Unusable(Text::new("the capacity is negative")))?,
            maximum: reply.maximum_volume_size.and_then(Size::from_wire),
        })
    }

    pub async fn usage(
        &self,
        id: &BackendId,
        target: &Path,
        staging: Option<&Path>,
    ) -> Result<Usage, Failure> {
        let session = self.session()?;
        let request = csi::NodeGetVolumeStatsRequest {
            volume_id: id.as_str().into(),
            volume_path: convert::path(target)?,
            staging_target_path: convert::optional_path(staging)?,
        };
        let reply = self.ask(session.node(), request).await?;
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
            condition: self.trouble(reply.volume_condition),
        })
    }

    fn trouble(&self, condition: Option<csi::VolumeCondition>) -> Option<Text> {
        let message = condition.filter(|condition| condition.abnormal)?.message;
        Some(self.scrubber.clean(if message.is_empty() {
            "abnormal"
        } else {
            &message
        }))
    }
}
