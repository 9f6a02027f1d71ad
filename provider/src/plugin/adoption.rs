//! Checking a volume that is to be adopted, and learning how to mount it.

use std::path::Path;

use csi_proto as csi;

use super::{
    Plugin,
    calls::check_size,
    convert,
    session::{Session, if_implemented},
};
use crate::model::{
    AssetKind, Call, Capability, Code, Description, Failure, Guard, Map, Outcome, Part, Reply,
    Slot, Text, Volume,
};

impl Plugin {
    pub(super) async fn validate(
        &self,
        session: &Session,
        volume: &Volume,
        parameters: &Map,
        trial: &Path,
        secrets_file: Option<&Path>,
    ) -> Outcome {
        let (facts, quirks) = (&session.facts, session.facts.quirks());
        let mut is_proven = !quirks.look_ups_mean_nothing;
        let mut found = None;
        if is_proven {
            self.confirm(session, volume, secrets_file).await?;
            is_proven = (self.tells_apart(session, AssetKind::Disk, volume, secrets_file)).await?;
            let described = self
                .get_volume(session, volume)
                .await?
                .and_then(|it| it.volume);
            found = (described.map(check_size).transpose()?)
                .and_then(convert::volume)
                .filter(|found| found.id == volume.id);
        }
        if !is_proven && facts.has(Capability::ListVolumes) {
            let why = "the plugin confirms any id, and its listing does not have this one";
            let listed = self.find_listed(session, &volume.id).await?;
            found = Some(listed.ok_or_else(|| Failure::Plugin(Code::NotFound, Text::new(why)))?);
            is_proven = true;
        } else if found.is_none() && volume.context.is_empty() {
            found = self.find_listed(session, &volume.id).await?;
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
        found.context = session.context(&volume.id, &found.context);

        if !is_proven && quirks.mount_proves_presence && facts.has(Capability::NodeService) {
            // Without the parameters, some of which have the driver change the directory's mode.
            let volume = Volume {
                context: session.context(&volume.id, &volume.context),
                ..volume.clone()
            };
            self.try_mounting(session, volume, trial, secrets_file)
                .await?;
            is_proven = true;
        }
        found.unproven = !is_proven;
        Ok(Reply::Exists(found))
    }

    async fn confirm(
        &self,
        session: &Session,
        volume: &Volume,
        secrets_file: Option<&Path>,
    ) -> Result<(), Failure> {
        let request = self.validation(volume, self.secrets(secrets_file).await?);
        let reply = self.send(&session.controller, request).await;
        let reply = reply.map_err(|failure| session.normalize(failure))?;
        let asked = convert::capability(&volume.access);
        let confirmed = reply.confirmed.unwrap_or_default().volume_capabilities;
        if confirmed
            .iter()
            .any(|given| convert::confirms(given, &asked))
        {
            return Ok(());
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
            self.redactor.clean(&why),
        ))
    }

    /// Mounts the volume and unmounts it. A replay uses the same path, and so clears up.
    async fn try_mounting(
        &self,
        session: &Session,
        volume: Volume,
        dir: &Path,
        secrets_file: Option<&Path>,
    ) -> Result<(), Failure> {
        let stages = session.facts.has(Capability::StageUnstageVolume);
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
                },
                Call::Unpublish {
                    id,
                    target: path,
                    guard: Guard::Lifted,
                },
            ),
        };
        let mounted = Box::pin(self.call(&mount, secrets_file)).await;
        Box::pin(self.call(&unmount, secrets_file)).await?;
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

    pub(super) fn validation(
        &self,
        volume: &Volume,
        secrets: Map,
    ) -> csi::ValidateVolumeCapabilitiesRequest {
        csi::ValidateVolumeCapabilitiesRequest {
            volume_id: volume.id.as_str().into(),
            volume_context: volume.context.clone(),
            volume_capabilities: vec![self.capability(&volume.access)],
            secrets,
            ..Default::default()
        }
    }

    /// `None` if the plugin has no ControllerGetVolume.
    pub(super) async fn get_volume(
        &self,
        session: &Session,
        volume: &Volume,
    ) -> Result<Option<csi::ControllerGetVolumeResponse>, Failure> {
        if !session.facts.has(Capability::GetVolume) {
            return Ok(None);
        }
        let request = csi::ControllerGetVolumeRequest {
            volume_id: volume.id.as_str().into(),
        };
        if_implemented(self.send(&session.controller, request).await)
    }
}
