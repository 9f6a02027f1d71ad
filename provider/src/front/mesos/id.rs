//! Mesos's ids and UUIDs.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use derive_more::Display;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A provider's, agent's, framework's or operation's id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Id {
    pub value: String,
}

/// A UUID that Mesos can parse. Any other aborts the agent, so no other can be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(try_from = "Id", into = "Id")]
pub struct MesosUuid(Uuid);

impl MesosUuid {
    pub fn random() -> Self {
        Self(Uuid::new_v4())
    }

    pub fn derive(self, purpose: &str) -> Self {
        Self(Uuid::new_v5(&self.0, purpose.as_bytes()))
    }
}

impl TryFrom<Id> for MesosUuid {
    type Error = &'static str;

    fn try_from(id: Id) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(id.value).unwrap_or_default();
        let uuid = Uuid::from_slice(&bytes).ok();
        uuid.filter(|uuid| (1..=5).contains(&uuid.get_version_num()))
            .map(Self)
            .ok_or("not a UUID of version 1 to 5")
    }
}

impl From<MesosUuid> for Uuid {
    fn from(uuid: MesosUuid) -> Self {
        uuid.0
    }
}

impl From<MesosUuid> for Id {
    fn from(uuid: MesosUuid) -> Self {
        let value = BASE64_STANDARD.encode(uuid.0);
        Self { value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uuid_that_would_abort_the_agent_cannot_be_held() {
        let uuid = |bytes: &[u8]| {
            let value = BASE64_STANDARD.encode(bytes);
            MesosUuid::try_from(Id { value })
        };
        assert!(uuid(Uuid::new_v4().as_bytes()).is_ok());
        for bytes in [
            Uuid::nil().as_bytes(),
            Uuid::now_v7().as_bytes(),
            &b"short"[..],
        ] {
            assert!(uuid(bytes).is_err());
        }
    }
}
