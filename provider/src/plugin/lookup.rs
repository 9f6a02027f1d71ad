//! Asking whether one volume or snapshot exists, and finding out what the answer is worth.
//!
//! Some drivers confirm any id, and some have their own way to deny one. So the plugin is also
//! asked about a *decoy*, an id like the real one that does not exist.

use csi_proto as csi;

use super::{
    Plugin, convert,
    session::{Caller, if_implemented},
};
use crate::model::{
    Asset, AssetKind, BackendId, Capability, Code, Failure, SecretFiles, Size, Stage, Text, Time,
    Volume,
};

/// How much of an id a decoy changes.
const DECOY_CHARS: usize = 12;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Presence {
    Present(Option<Size>),
    /// The plugin itself said so.
    Absent,
    /// The plugin gives the answer that it gives for a decoy, but that may not mean "absent".
    ProbablyAbsent,
    /// The plugin's answers do not tell volumes apart.
    Unreliable,
    Unknown(Text),
    Unsupported,
}

/// What the caller knows from a complete listing that lacks the volume.
#[derive(Clone, Copy)]
pub struct Unlisted<'a> {
    /// One that the listing has, if it has any.
    pub listed: Option<&'a BackendId>,
}

impl Plugin {
    /// Asks by id, because a listing may omit things.
    pub async fn look_up(
        &self,
        asset: &Asset,
        files: &SecretFiles,
        unlisted: Option<Unlisted<'_>>,
    ) -> Presence {
        let Some(id) = &asset.backend_id else {
            return Presence::Unknown(Text::new("it has no id yet"));
        };
        let found = async { self.caller(files)?.look_up(asset, id, unlisted).await };
        (found.await).unwrap_or_else(|failure| Presence::Unknown(Text::new(failure.to_string())))
    }
}

impl Caller<'_> {
    async fn look_up(
        &self,
        asset: &Asset,
        id: &BackendId,
        unlisted: Option<Unlisted<'_>>,
    ) -> Result<Presence, Failure> {
        let (kind, volume) = (asset.at.kind, asset.volume(id.clone()));
        if self.session.is_unreliable(kind) {
            return Ok(Presence::Unreliable);
        }
        let ask = async |id| self.find(kind, &asset.volume(id)).await;
        let up_since = || Time::from(self.plugin.health.borrow().since);
        match self.find(kind, &volume).await {
            Ok(Presence::Present(_)) if !self.tells_apart(kind, &volume).await? => {
                Ok(Presence::Unreliable)
            }
            // A driver may know only the volumes that it has made since it started.
            Ok(Presence::Absent) if unlisted.is_none() && asset.created_at < up_since() => {
                Ok(Presence::ProbablyAbsent)
            }
            Err(failure @ Failure::Plugin(code, _)) => {
                if let Some(listed) = unlisted.and_then(|it| it.listed)
                    && matches!(ask(decoy(id)).await, Err(Failure::Plugin(same, _)) if same == code)
                    && matches!(ask(listed.clone()).await, Ok(Presence::Present(_)))
                {
                    return Ok(Presence::ProbablyAbsent);
                }
                Err(failure)
            }
            other => other,
        }
    }

    /// For a volume that the plugin has confirmed: whether it would refuse to confirm another.
    pub(super) async fn tells_apart(
        &self,
        kind: AssetKind,
        like: &Volume,
    ) -> Result<bool, Failure> {
        let known = self.session.tells_apart(kind);
        if let Some(known) = known.get() {
            return Ok(*known);
        }
        let decoy = Volume {
            id: decoy(&like.id),
            ..like.clone()
        };
        let answer = match self.find(kind, &decoy).await {
            Ok(Presence::Present(_)) => false,
            Ok(_) => true,
            // That may be a passing fault, so it is asked again next time.
            Err(Failure::Plugin(..)) => return Ok(true),
            Err(failure) => return Err(failure),
        };
        Ok(*known.get_or_init(|| answer))
    }

    /// The plugin's answer as it stands. For a snapshot, only the id counts.
    async fn find(&self, kind: AssetKind, volume: &Volume) -> Result<Presence, Failure> {
        let found = match kind {
            AssetKind::Disk => self.find_volume(volume).await,
            AssetKind::Snapshot => self.find_snapshot(&volume.id).await,
            // Each of its snapshots is looked up instead.
            AssetKind::Group => Ok(Presence::Unsupported),
        };
        match found.map_err(|failure| self.session.normalize(failure)) {
            Err(Failure::Plugin(Code::NotFound, _)) => Ok(Presence::Absent),
            other => other,
        }
    }

    async fn find_volume(&self, volume: &Volume) -> Result<Presence, Failure> {
        if !self.has(Capability::ControllerService) {
            return Ok(Presence::Unsupported);
        }
        let reply = self.get_volume(volume).await?.unwrap_or_default();
        let found = reply
            .volume
            .and_then(convert::volume)
            .filter(|found| found.id == volume.id);
        let size = found.as_ref().and_then(|found| found.size);
        let abnormality = self.abnormality(reply.status.and_then(|status| status.volume_condition));
        if found.is_some() && abnormality.is_none() {
            return Ok(Presence::Present(size));
        }
        // The host-path driver, for one, calls a missing volume abnormal instead of NOT_FOUND.
        Ok(match if_implemented(self.send_validation(volume).await)? {
            Some(_) => Presence::Present(size),
            None => abnormality.map_or(Presence::Unsupported, Presence::Unknown),
        })
    }

    async fn find_snapshot(&self, id: &BackendId) -> Result<Presence, Failure> {
        let among = |snapshots: Vec<csi::Snapshot>| match snapshots
            .iter()
            .find(|it| it.snapshot_id == id.as_str())
        {
            Some(found) => Presence::Present(Size::from_wire(found.size_bytes)),
            None => Presence::Unknown(Text::new("the plugin's reply is not about this snapshot")),
        };
        if self.has(Capability::GetSnapshot) {
            let request = csi::GetSnapshotRequest {
                snapshot_id: id.as_str().into(),
                secrets: self.secrets(Stage::SnapshotterList).await?,
            };
            if let Some(reply) = if_implemented(self.send(request).await)? {
                return Ok(among(reply.snapshot.into_iter().collect()));
            }
        }
        if !self.has(Capability::ListSnapshots) {
            return Ok(Presence::Unsupported);
        }
        let request = csi::ListSnapshotsRequest {
            snapshot_id: id.as_str().into(),
            secrets: self.secrets(Stage::SnapshotterList).await?,
            ..Default::default()
        };
        let Some(reply) = if_implemented(self.send(request).await)? else {
            return Ok(Presence::Unsupported);
        };
        if reply.entries.is_empty() && reply.next_token.is_empty() {
            return Ok(Presence::Absent);
        }
        let snapshots = reply.entries.into_iter().filter_map(|it| it.snapshot);
        Ok(among(snapshots.collect()))
    }
}

/// An id of the same shape, since a driver may refuse one that it cannot parse and confirm
/// any other. The last letters and digits change, and a short id gains some.
fn decoy(id: &BackendId) -> BackendId {
    let mut chars: Vec<char> = id.as_str().chars().collect();
    let mut left = DECOY_CHARS;
    for c in chars.iter_mut().rev() {
        let alphabets = ["0123456789", "abcdef", "ABCDEF"];
        let found = alphabets
            .iter()
            .find_map(|it| Some((it.as_bytes(), it.find(*c)?)));
        if let Some((alphabet, at)) = found.filter(|_| left > 0) {
            *c = alphabet[(at + 3) % alphabet.len()].into();
            left -= 1;
        }
    }
    chars.extend(std::iter::repeat_n(
        '7',
        left.saturating_sub(DECOY_CHARS / 3),
    ));
    BackendId::new(&String::from_iter(chars)).unwrap_or_else(|| id.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoy_has_the_shape_of_its_id() {
        let decoy = |id| decoy(&BackendId::new(id).unwrap()).as_str().to_owned();
        let uuid = "5e65297f-0051-11f2-95c8-b6d96fd05a50";
        assert!(decoy(uuid) != uuid && decoy(uuid).parse::<uuid::Uuid>().is_ok());
        assert_eq!(decoy("100234567"), "433567890");
        assert_eq!(decoy("7"), "07777777");
        assert_eq!(decoy("xyz"), "xyz77777777");
    }
}
