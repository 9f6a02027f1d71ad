//! A Create's options, which are all strings.

use std::{fmt, str::FromStr};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor},
};

use super::{
    root::{self, Root},
    size::Binary,
};
use crate::{
    config::DockerConfig,
    model::{AssetKind, AssetName, Catalog, Choice, CreateDisk, Map, Reason, Refusal, refuse},
};

const KNOWN: [&str; 5] = ["size", "profile", "plugin", "from-snapshot", "from-disk"];

/// Far more than are known. Each takes many times its bytes once it is parsed.
const MAX_OPTIONS: usize = 32;

#[derive(Default)]
pub struct Options(pub Map);

impl<'de> Deserialize<'de> for Options {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Options {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of options")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0.insert(key, value);
            if self.0.len() > MAX_OPTIONS {
                return Err(Error::custom(format!(
                    "it has more than {MAX_OPTIONS} options"
                )));
            }
        }
        Ok(self)
    }
}

pub fn request(
    name: AssetName,
    options: &Map,
    config: &DockerConfig,
    catalog: &Catalog,
) -> Result<CreateDisk, Refusal> {
    let known = [&KNOWN[..], &root::KEYS].concat();
    if let Some(unknown) = options.keys().find(|key| !known.contains(&key.as_str())) {
        refuse!(
            Reason::InvalidArgument,
            "the option {unknown:?} is unknown; use any of {}",
            known.join(", ")
        );
    }
    let source = match (get(options, "from-snapshot")?, get(options, "from-disk")?) {
        (Some(_), Some(_)) => refuse!(
            Reason::InvalidArgument,
            "a volume has one source; give from-snapshot or from-disk, not both"
        ),
        (Some(snapshot), None) => Some((AssetKind::Snapshot, snapshot)),
        (None, Some(disk)) => Some((AssetKind::Disk, disk)),
        (None, None) => None,
    };
    let root = Root::parse(options)?;
    if root.is_some() && source.is_some() {
        refuse!(
            Reason::InvalidArgument,
            "a copy keeps the owner and mode of its source; leave out uid, gid and mode"
        );
    }
    let mut size = get(options, "size")?.map(|Binary(size)| size);
    let mut choice = Choice {
        plugin: get(options, "plugin")?,
        profile: get(options, "profile")?,
        block: false,
    };
    // A copy gets these from its source instead.
    if source.is_none() {
        size = size.or(Some(config.default_size));
        let suits = |name: &_| match (&choice.plugin, catalog.profiles.get(name)) {
            (Some(plugin), Some(profile)) => profile.plugin == *plugin,
            _ => true,
        };
        let default = config.default_profile.clone().filter(suits);
        choice.profile = choice.profile.or(default);
    }
    Ok(CreateDisk {
        name,
        size,
        choice,
        parameters: Map::new(),
        source,
        labels: Map::new(),
        annotations: root.map(Root::annotations).unwrap_or_default(),
    })
}

/// The same request as earlier releases recorded it, when `10g` was decimal.
pub fn in_decimal(request: &CreateDisk, options: &Map) -> CreateDisk {
    let size = get(options, "size").ok().flatten();
    CreateDisk {
        size: size.or(request.size),
        ..request.clone()
    }
}

fn get<T: FromStr<Err = Refusal>>(options: &Map, key: &str) -> Result<Option<T>, Refusal> {
    let parse = |text: &String| {
        (text.trim().parse())
            .map_err(|why| Reason::InvalidArgument.because(format!("option {key}: {why}")))
    };
    options.get(key).map(parse).transpose()
}
