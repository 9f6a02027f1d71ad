//! Checking a volume that is to be adopted, and learning how to mount it.

use std::path::Path;

use csi_proto as csi;

use super::{
    calls::check_size,
    convert,
    session::{Caller, if_implemented},
};
use crate::model::{
    AccessMode, AssetKind, Call, Capability, Code, Description, Failure, Guard, Map, Outcome, Part,
    Reply, Slot, Stage, Text, Volume,
};

impl Caller<'_> {
    pub(super) async fn validate(
        &self,
        volume: &Volume,
        parameters: &Map,
        trial: &Path,
    ) -> Outcome {
        let quirks = self.session.facts.quirks();
        let can_look_up = self.has(Capability::ControllerService) && !quirks.look_ups_mean_nothing;
        let mut is_proven = can_look_up && self.confirm(volume).await?;
        let mut found = None;
        if is_proven {
            is_proven = self.tells_apart(AssetKind::Disk, volume).await?;
            let reply = self.get_volume(volume).await?.unwrap_or_default();
            found = (reply.volume.map(check_size).transpose()?)
                .and_then(convert::volume)
                .filter(|found| found.id == volume.id);
        }
        if !is_proven && self.has(Capability::ListVolumes) {
            let why = "the plugin cannot confirm an id, and its listing does not have this one";
            let listed = self.find_listed(&volume.id).await?;
            found = Some(listed.ok_or_else(|| Failure::Plugin(Code::NotFound, Text::new(why)))?);
            is_proven = true;
        } else if found.is_none() && volume.context.is_empty() {
            found = self.find_listed(&volume.id).await?;
        }

        // A driver that cannot tell its volumes apart by id goes by the context, and
        // parameters alone would give it the whole share.
        let has_nothing_better = is_proven && found.is_none() && volume.context.is_empty();
        let mut found = found.unwrap_or_else(|| Description::of(volume.id.clone()));
        if quirks.context_is_parameters || has_nothing_better {
            let is_in_id = |key: &str| quirks.layout.is_some_and(|layout| layout.has_key(key));
            let usable = parameters
                .iter()
                .filter(|(key, it)| !is_in_id(key) && !it.contains("${"));
            found
                .context
                .extend(usable.map(|(key, value)| (key.clone(), value.clone())));
        }
        found.context.extend(volume.context.clone());
        found.context = self.session.context(&volume.id, &found.context);

        if !is_proven && quirks.mount_proves_presence && self.has(Capability::NodeService) {
            // Without the parameters, some of which have the driver change the directory's mode.
            let volume = Volume {
                context: self.session.context(&volume.id, &volume.context),
                ..volume.clone()
            };
            self.try_mounting(volume, trial).await?;
            is_proven = true;
        }
        found.unproven = !is_proven;
        Ok(Reply::Exists(found))
    }

    /// False if the driver has a Controller service in name only.
    async fn confirm(&self, volume: &Volume) -> Result<bool, Failure> {
        let mut volume = volume.clone();
        if self.session.facts.quirks().confirms_only_single_writer {
            volume.access.mode = AccessMode::SingleNodeWriter;
        }
        let reply = if_implemented(self.send_validation(&volume).await);
        let Some(reply) = reply.map_err(|failure| self.session.normalize(failure))? else {
            return Ok(false);
        };
        let asked = convert::capability(&volume.access);
        let confirmed = reply.confirmed.unwrap_or_default().volume_capabilities;
        if confirmed
            .iter()
            .any(|given| convert::confirms(given, &asked))
        {
            return Ok(true);
        }
        let reason = match reply.message.as_str() {
            "" => "it gave no reason",
            message => message,
        };
        let why = format!(
            "the plugin did not confirm that the volume can be used as asked ({reason}); \
             check the profile, and whether it is a block volume"
        );
        Err(Failure::Plugin(
            Code::InvalidArgument,
            self.plugin.redactor.clean(&why),
        ))
    }

    /// Mounts the volume and unmounts it. A replay uses the same path, and so clears up.
    async fn try_mounting(&self, volume: Volume, dir: &Path) -> Result<(), Failure> {
        let stages = self.has(Capability::StageUnstageVolume);
        let part = if stages {
            Part::Staging
        } else {
            Part::Target(Slot(0))
        };
        let (id, path, publish_context) =
            (volume.id.clone(), dir.join(part.file_name()), Map::new());
        let (mount, unmount) = match stages {
            true => (
                Call::Stage {
                    volume,
                    publish_context,
                    staging: path.clone(),
                    group: None,
                },
                Call::Unstage {
                    id,
                    staging: path,
                    again: Vec::new(),
                    by_hand: false,
                },
            ),
            false => (
                Call::Publish {
                    volume,
                    publish_context,
                    staging: None,
                    target: path.clone(),
                    read_only: true,
                    group: None,
                },
                Call::Unpublish {
                    id,
                    target: path,
                    guard: Guard::Lifted,
                },
            ),
        };
        let mounted = Box::pin(self.plugin.call(&mount, self.files)).await;
        Box::pin(self.plugin.call(&unmount, self.files)).await?;
        match mounted {
            Err(Failure::Plugin(Code::Internal | Code::NotFound, why)) => Err(Failure::Plugin(
                Code::NotFound,
                Text::new(format!(
                    "the volume could not be mounted, so it may not exist: {why}"
                )),
            )),
            other => other.map(drop),
        }
    }

    pub(super) async fn send_validation(
        &self,
        volume: &Volume,
    ) -> Result<csi::ValidateVolumeCapabilitiesResponse, Failure> {
        let request = csi::ValidateVolumeCapabilitiesRequest {
            volume_id: volume.id.as_str().into(),
            volume_context: volume.context.clone(),
            secrets: self.secrets(Stage::Provisioner).await?,
            volume_capabilities: vec![self.capability(&volume.access)],
            ..Default::default()
        };
        self.send(request).await
    }

    /// `None` if the plugin has no ControllerGetVolume.
    pub(super) async fn get_volume(
        &self,
        volume: &Volume,
    ) -> Result<Option<csi::ControllerGetVolumeResponse>, Failure> {
        if !self.has(Capability::GetVolume) {
            return Ok(None);
        }
        let request = csi::ControllerGetVolumeRequest {
            volume_id: volume.id.as_str().into(),
        };
        if_implemented(self.send(request).await)
    }
}
