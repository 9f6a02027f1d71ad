//! Mesos's ids and UUIDs.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A provider's, agent's, framework's or operation's id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Id {
    pub value: String,
}

/// A UUID that Mesos can parse. Any other aborts the agent, so no other can be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Id", into = "Id")]
pub struct Token(Uuid);

impl Token {
    pub fn random() -> Self {
        Self(Uuid::new_v4())
    }

    pub fn derive(self, purpose: &str) -> Self {
        Self(Uuid::new_v5(&self.0, purpose.as_bytes()))
    }
}

impl std::fmt::Display for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl TryFrom<Id> for Token {
    type Error = &'static str;

    fn try_from(id: Id) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(id.value).unwrap_or_default();
        let uuid = Uuid::from_slice(&bytes).ok();
        uuid.filter(|uuid| (1..=5).contains(&uuid.get_version_num()))
            .map(Self)
            .ok_or("not a UUID of version 1 to 5")
    }
}

impl From<Token> for Id {
    fn from(token: Token) -> Self {
        let value = BASE64_STANDARD.encode(token.0);
        Self { value }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uuid_that_would_abort_the_agent_cannot_be_held() {
        let token = |bytes: &[u8]| {
            let value = BASE64_STANDARD.encode(bytes);
            Token::try_from(Id { value })
        };
        assert!(token(Uuid::new_v4().as_bytes()).is_ok());
        for bytes in [
            Uuid::nil().as_bytes(),
            Uuid::now_v7().as_bytes(),
            &b"short"[..],
        ] {
            assert!(token(bytes).is_err());
        }
    }
}
