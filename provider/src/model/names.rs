//! Identifiers. Those that callers choose are checked once, when parsed.

use std::{borrow::Cow, fmt, str::FromStr, sync::Arc};

use derive_more::Display;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{KeyPart, Reason, Refusal, Result, Text, is_default, join_key};

const MAX_NAME_BYTES: usize = 128;

macro_rules! string_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }
    };
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $punctuation:literal) => {
        string_id!($(#[$doc])* #[derive(Display)] $name);

        impl FromStr for $name {
            type Err = Refusal;

            fn from_str(text: &str) -> Result<Self, Refusal> {
                check_name(text, $what, $punctuation).map(|()| Self(text.into()))
            }
        }

        impl KeyPart for $name {
            fn spell(&self, key: &mut String) {
                key.push_str(&self.0);
            }
        }
    };
}

name!(
    /// The caller's name for a disk or a snapshot.
    AssetName, "name", "._-"
);
name!(
    /// A plugin's name in the configuration, which is not its driver's name.
    PluginName, "plugin name", "._-"
);
name!(ProfileName, "profile name", "._-");
name!(ScheduleName, "schedule name", "._-");
name!(FrameworkName, "framework name", "._-");
name!(
    /// A sidecar, and so the node it runs on.
    MemberName, "member name", "._-"
);
name!(HolderName, "holder", "._-:@/");
name!(
    /// The caller's idempotency key.
    OperationId, "operation id", "._-:@/=+"
);

fn check_name(text: &str, what: &str, punctuation: &str) -> Result<(), Refusal> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || punctuation.contains(c);
    let problem = if text.is_empty() {
        "is empty".to_owned()
    } else if text.len() > MAX_NAME_BYTES {
        format!("is {} bytes long", text.len())
    } else if let Some(bad) = text.chars().find(|c| !allowed(*c)) {
        format!("contains {bad:?}")
    } else if !text.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        "starts with punctuation".to_owned()
    } else {
        return Ok(());
    };
    let shown: String = text.chars().take(40).collect();
    Err(Reason::InvalidArgument.because(format!(
        "the {what} {shown:?} {problem}; use 1 to {MAX_NAME_BYTES} ASCII letters, digits or any of \
         `{punctuation}`, starting with a letter or digit"
    )))
}

impl OperationId {
    pub fn generated(nonce: Uuid) -> Self {
        Self((&*nonce.hyphenated().encode_lower(&mut Uuid::encode_buffer())).into())
    }
}

impl From<AssetId> for AssetName {
    fn from(id: AssetId) -> Self {
        Self(id.key().into())
    }
}

impl MemberName {
    /// The one member of a sidecar that is not in a cluster.
    pub fn standalone() -> Self {
        Self("local".into())
    }
}

string_id!(
    /// A plugin's id for a volume or a snapshot. It is opaque, and displayed escaped.
    BackendId
);

impl BackendId {
    /// Accepts anything but the empty string: an id we dropped would be a lost volume.
    pub fn new(id: &str) -> Option<Self> {
        (!id.is_empty()).then(|| Self(id.into()))
    }

    /// The id as part of a key. One that a database index cannot hold is hashed.
    pub fn key(&self) -> Cow<'_, str> {
        if self.0.len() > 512 || self.0.contains('\0') || self.0.starts_with('#') {
            format!("#{}", Uuid::new_v5(&Uuid::nil(), self.0.as_bytes())).into()
        } else {
            self.as_str().into()
        }
    }
}

impl fmt::Display for BackendId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Text::new(self.as_str()).fmt(f)
    }
}

string_id!(
    /// The name that CreateVolume or CreateSnapshot is called with. Never reused.
    #[derive(Display)]
    CsiName
);

impl CsiName {
    pub(super) fn new(name: &str) -> Self {
        Self(name.into())
    }

    /// Whether an id or a path is made from this name.
    pub fn occurs_in(&self, text: &str) -> bool {
        text.to_lowercase().contains(&self.0.to_lowercase())
    }

    /// The last name in `text` that could be one of [`Self::generated`].
    pub fn generated_in(text: &str) -> Option<&str> {
        let is_digit = |c: &char| c.is_ascii_digit() || c.is_ascii_lowercase();
        let mut rests = text
            .rmatch_indices("dw-")
            .filter_map(|(at, _)| text.get(at..));
        let whole = rests.find(|rest| rest.chars().skip(3).take_while(is_digit).count() == 25);
        whole?.get(..28)
    }

    /// 28 characters, the random ones first, because some backends cut names short.
    pub fn generated(nonce: Uuid) -> Self {
        let mut rest = nonce.as_u128();
        let digits = (0..25).filter_map(|_| {
            let digit = (rest % 36) as u32;
            rest /= 36;
            char::from_digit(digit, 36)
        });
        Self("dw-".chars().chain(digits).collect::<String>().into())
    }
}

macro_rules! uuid_id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
        #[serde(transparent)]
        pub struct $name(pub Uuid);

        impl FromStr for $name {
            type Err = Refusal;

            fn from_str(text: &str) -> Result<Self, Refusal> {
                text.parse().map(Self).map_err(|_| {
                    let why = format!("there is no {} {text:?}; its id is a UUID", $what);
                    Reason::NotFound.because(why)
                })
            }
        }

        impl KeyPart for $name {
            fn spell(&self, key: &mut String) {
                key.push_str(self.0.hyphenated().encode_lower(&mut Uuid::encode_buffer()));
            }
        }
    };
}

uuid_id!(
    /// Our own id for one disk or snapshot. Unlike its name, it is never reused.
    AssetId, "record"
);
uuid_id!(
    /// Callers meet this only as the id of a leftover.
    IntentId, "leftover"
);
uuid_id!(UpdateId, "status update");

/// Where backend ids are unique: a plugin, and for a cluster's node-scoped plugin, a member.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Site {
    pub plugin: PluginName,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub member: Option<MemberName>,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.member {
            Some(member) => write!(f, "{}@{member}", self.plugin),
            None => self.plugin.fmt(f),
        }
    }
}

impl KeyPart for Site {
    fn spell(&self, key: &mut String) {
        self.plugin.spell(key);
        if let Some(member) = &self.member {
            key.push('@');
            member.spell(key);
        }
    }
}

/// Operation ids are scoped to their framework.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OperationKey {
    #[serde(default, skip_serializing_if = "is_default")]
    pub framework: Option<FrameworkName>,
    pub id: OperationId,
}

impl OperationKey {
    /// How a command names it. One that changes a framework's operation takes an epoch too.
    pub fn arguments(&self, changes: bool) -> String {
        let (id, epoch) = (&self.id, if changes { " --epoch N" } else { "" });
        match &self.framework {
            Some(framework) => format!("{id} --framework {framework}{epoch}"),
            None => id.to_string(),
        }
    }

    pub fn key(&self) -> String {
        let framework = self.framework.as_ref().map_or("", FrameworkName::as_str);
        join_key(&[&framework, &self.id])
    }
}

impl fmt::Display for OperationKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.framework {
            Some(framework) => write!(f, "{} of framework {framework}", self.id),
            None => self.id.fmt(f),
        }
    }
}

/// Where an operator says that records are: `NAME`, or `NAME@MEMBER` for one member's own.
#[derive(Clone, Debug)]
pub struct Origin {
    pub plugin: PluginName,
    pub member: Option<MemberName>,
}

impl FromStr for Origin {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let (plugin, member) = text.split_once('@').unzip();
        Ok(Self {
            plugin: plugin.unwrap_or(text).parse()?,
            member: member.map(str::parse).transpose()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_csi_name_fits_every_backend_and_keeps_its_whole_nonce(a: u128, b: u128) {
            let name = CsiName::generated(Uuid::from_u128(a));
            let text = name.as_str();
            prop_assert!(text.len() <= 31 && text.starts_with('d'));
            prop_assert!(text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-')));
            prop_assert_eq!(name == CsiName::generated(Uuid::from_u128(b)), a == b);
        }

        #[test]
        fn an_accepted_name_is_safe_in_keys_paths_and_terminals(text in ".{0,4}|[a-z./ -]{0,200}") {
            if text.parse::<AssetName>().is_ok() {
                prop_assert!(text.len() <= MAX_NAME_BYTES);
                prop_assert!(!text.starts_with(['.', '-']));
                prop_assert!(text.chars().all(|c| c.is_ascii_graphic() && c != '/'));
            }
        }

        #[test]
        fn distinct_backend_ids_have_distinct_short_keys(
            a in "[#\0a]{1,3}|a{510,515}",
            b in "[#\0a]{1,3}|a{510,515}",
        ) {
            let (a, b) = (BackendId::new(&a).unwrap(), BackendId::new(&b).unwrap());
            prop_assert_eq!(a.key() == b.key(), a == b);
            prop_assert!(a.key().len() <= 512 && !a.key().contains('\0'));
        }
    }
}
