//! Mesos's resources, as far as disks use them.
//!
//! Mesos tells an absent field from an empty one, so every optional field is an `Option`.
//! The legacy `role` and `reservation`, which abort the agent, cannot be expressed.

use std::{fmt, iter::Sum, ops::Add, path::PathBuf};

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::id::Id;
use crate::{
    config::mesos as config,
    model::{Map, Size},
};

const MIB: u128 = 1 << 20;
/// The longest name of a directory.
const NAME_MAX: usize = 255;

/// Thousandths of a MiB, which is how Mesos compares sizes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Scalar", into = "Scalar")]
pub struct Amount(u64);

#[derive(Serialize, Deserialize)]
struct Scalar {
    value: f64,
}

impl From<Scalar> for Amount {
    fn from(Scalar { value }: Scalar) -> Self {
        Self((value * 1000.0).round() as u64)
    }
}

impl From<Amount> for Scalar {
    fn from(amount: Amount) -> Self {
        let value = amount.0 as f64 / 1000.0;
        Self { value }
    }
}

impl Amount {
    pub const ZERO: Self = Self(0);

    /// Rounded down, so that nothing is offered that is not there.
    pub fn of(bytes: u64) -> Self {
        Self((u128::from(bytes) * 1000 / MIB) as u64)
    }

    pub fn whole_mib(self) -> Self {
        Self(self.0 / 1000 * 1000)
    }

    pub fn size(self) -> Option<Size> {
        let bytes = (u128::from(self.0) * MIB).div_ceil(1000);
        bytes.try_into().ok().and_then(Size::from_bytes)
    }

    /// Never below zero.
    pub fn less(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::ZERO, Add::add)
    }
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resource {
    name: String,
    r#type: String,
    pub scalar: Amount,
    pub provider_id: Option<Id>,
    pub allocation_info: Option<Value>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub reservations: Vec<Reservation>,
    pub disk: DiskInfo,
    shared: Option<Value>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DiskInfo {
    pub source: Source,
    persistence: Option<Value>,
    volume: Option<Value>,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub r#type: Kind,
    pub vendor: Option<String>,
    /// The plugin's volume id. A pool has none.
    pub id: Option<String>,
    pub profile: Option<String>,
    pub metadata: Option<Labels>,
    pub mount: Option<Mount>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Kind {
    Raw,
    Mount,
    Block,
    Path,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub root: PathBuf,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    r#type: String,
    role: String,
    principal: Option<String>,
    labels: Option<Labels>,
}

impl From<&config::Reservation> for Reservation {
    fn from(configured: &config::Reservation) -> Self {
        let kind = match configured.kind {
            config::ReservationKind::Static => "STATIC",
            config::ReservationKind::Dynamic => "DYNAMIC",
        };
        Self {
            r#type: kind.into(),
            role: configured.role.clone(),
            principal: configured.principal.clone(),
            labels: Labels::of(&configured.labels),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Labels {
    #[serde(default)]
    labels: Vec<Label>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Label {
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
}

impl Labels {
    pub fn of(map: &Map) -> Option<Self> {
        let label = |(key, value): (&String, &String)| Label {
            key: key.clone(),
            value: Some(value.clone()),
        };
        let labels = map.iter().map(label).collect();
        (!map.is_empty()).then_some(Self { labels })
    }
}

/// In any order.
impl PartialEq for Labels {
    fn eq(&self, other: &Self) -> bool {
        let within = |a: &Self, b: &Self| a.labels.iter().all(|label| b.labels.contains(label));
        self.labels.len() == other.labels.len() && within(self, other) && within(other, self)
    }
}

impl Resource {
    /// RAW space that has yet to be given a profile or a volume id.
    pub fn raw(scalar: Amount, vendor: &str, reservations: &[Reservation]) -> Self {
        let source = Source {
            r#type: Kind::Raw,
            vendor: Some(vendor.to_owned()),
            id: None,
            profile: None,
            metadata: None,
            mount: None,
        };
        Self {
            name: "disk".into(),
            r#type: "SCALAR".into(),
            scalar,
            provider_id: None,
            allocation_info: None,
            reservations: reservations.to_vec(),
            disk: DiskInfo {
                source,
                persistence: None,
                volume: None,
            },
            shared: None,
        }
    }

    pub fn kind(&self) -> Kind {
        self.disk.source.r#type
    }

    pub fn id(&self) -> Option<&str> {
        self.disk.source.id.as_deref()
    }

    pub fn profile(&self) -> Option<&str> {
        self.disk.source.profile.as_deref()
    }

    pub fn persistence_id(&self) -> Option<&Value> {
        self.disk.persistence.as_ref().map(|it| &it["id"])
    }

    /// As the provider stores it: unallocated, and free to take a new provider id.
    pub fn bare(&self) -> Self {
        Self {
            provider_id: None,
            allocation_info: None,
            ..self.clone()
        }
    }

    pub fn without_last_reservation(&self) -> Self {
        let mut resource = self.clone();
        resource.reservations.pop();
        resource
    }

    pub fn without_volume(&self) -> Self {
        let mut resource = self.clone();
        (resource.disk.persistence, resource.disk.volume) = (None, None);
        resource.shared = None;
        resource
    }

    /// Whether Mesos takes them for the same, size apart. It ignores where a volume is mounted.
    pub fn is_like(&self, other: &Self) -> bool {
        self.disk.source == other.disk.source
            && self.reservations == other.reservations
            && self.persistence_id() == other.persistence_id()
            && self.shared.is_some() == other.shared.is_some()
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mib, profile) = (Scalar::from(self.scalar).value, self.profile());
        match self.id() {
            Some(id) => write!(f, "volume {id:?}"),
            None => write!(f, "{mib} MiB of profile {:?}", profile.unwrap_or_default()),
        }
    }
}

/// The directory in which the agent looks for a volume, if the id can name one.
pub fn directory_name(volume_id: &str) -> Result<String, String> {
    const PUNCTUATION: AsciiSet = {
        let (mut set, mut rest) = (AsciiSet::EMPTY, b" $&+,/:;=?@\"<>#%{}|\\^~[]`".as_slice());
        while let [byte, after @ ..] = rest {
            (set, rest) = (AsciiSet::add(&set, *byte), after);
        }
        set
    };
    /// Mesos leaves DEL as it is.
    const ENCODED: &AsciiSet = &CONTROLS.remove(0x7f).union(PUNCTUATION);
    let name = utf8_percent_encode(volume_id, ENCODED).to_string();
    if matches!(&*name, "" | "." | "..") || name.len() > NAME_MAX {
        return Err(format!(
            "Mesos cannot use the volume id {volume_id:?}, because it is not a valid directory name"
        ));
    }
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_named_as_mesos_names_it() {
        for c in '\0'..='\x7f' {
            let expected = match c {
                _ if c.is_ascii_alphanumeric() || "!'()*-._\x7f".contains(c) => format!("v{c}"),
                _ => format!("v%{:02X}", u32::from(c)),
            };
            assert_eq!(directory_name(&format!("v{c}")), Ok(expected));
        }
        assert_eq!(directory_name("é").unwrap(), "%C3%A9");
    }
}
