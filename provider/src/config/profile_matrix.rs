//! Mesos's disk profile mapping. Mesos reads it with protobuf's JSON parser, which takes
//! two spellings of each key, several of an enum, and a little more than JSON.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, MapAccess, Visitor},
};

use super::{Error, file::Document, loose_json::strict, value::MAX_MAP_BYTES};
use crate::model::{Access, AccessMode, Form, Map, MountFlags, PluginName, Profile};

/// Each can take 700 bytes to parse. This allows some 30,000 profiles.
const MAX_PARTS: usize = 400_000;

/// In the order of their numbers, from 1.
const MODES: [AccessMode; 5] = [
    AccessMode::SingleNodeWriter,
    AccessMode::SingleNodeReaderOnly,
    AccessMode::MultiNodeReaderOnly,
    AccessMode::MultiNodeSingleWriter,
    AccessMode::MultiNodeMultiWriter,
];

#[derive(Deserialize)]
#[serde(try_from = "Manifest")]
pub(super) struct Entry {
    selector: Selector,
    access: Access,
    parameters: Map,
}

enum Selector {
    PluginType(String),
    Providers(Vec<Named>),
}

impl Entry {
    pub fn selects(&self, provider_type: &str, name: &str, plugin_type: Option<&str>) -> bool {
        match &self.selector {
            Selector::PluginType(wanted) => plugin_type == Some(wanted),
            Selector::Providers(wanted) => {
                (wanted.iter()).any(|wanted| wanted.r#type == provider_type && wanted.name == name)
            }
        }
    }

    /// About how much memory a profile made of it takes.
    pub fn bytes(&self) -> usize {
        let (fs_type, flags) = match &self.access.form {
            Form::Mount { fs_type, flags } => (fs_type.as_ref(), &flags.0[..]),
            Form::Block => (None, &[][..]),
        };
        let parameters = self.parameters.iter().flat_map(|(key, value)| [key, value]);
        let strings = parameters.chain(flags).chain(fs_type);
        strings.fold(1024, |sum, text| sum + 64 + text.len())
    }

    pub fn profile(&self, plugin: PluginName) -> Profile {
        Profile {
            plugin,
            access: self.access.clone(),
            parameters: self.parameters.clone(),
            snapshot_parameters: Map::new(),
            topology: None,
            secrets: Default::default(),
            protect: false,
            auto_expand: None,
        }
    }
}

pub(super) fn read(file: &Document) -> Result<BTreeMap<String, Entry>, Error> {
    let json = strict(file.text());
    if json.matches(['{', '[', ',']).count() > MAX_PARTS {
        let problem = format!(
            "it has more than {MAX_PARTS} brackets and commas, which would take too much memory; keep only this agent's profiles"
        );
        return Err(file.error(None, problem));
    }
    let mapping: Mapping = serde_json::from_str(&json).map_err(|error| {
        let text = error.to_string();
        let (problem, _) = text.rsplit_once(" at line ").unwrap_or((&text, ""));
        let problem = match error.is_data() {
            true => format!("this is not a valid profile mapping: {problem}"),
            false => format!("this is not JSON: {problem}; write one object"),
        };
        Error::new(file.path(), Some(error.line().max(1)), problem)
    })?;
    match mapping.profile_matrix {
        Some(Unique(entries)) => Ok(entries),
        None if mapping.unknown.is_empty() => Ok(BTreeMap::new()),
        None => Err(file.error(
            None,
            "it has no profile_matrix; check that it is the right file",
        )),
    }
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a profile_matrix")]
struct Mapping {
    #[serde(alias = "profileMatrix")]
    profile_matrix: Option<Unique<Entry>>,
    #[serde(flatten)]
    unknown: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(expecting = "a profile, as an object")]
struct Manifest {
    #[serde(alias = "csiPluginTypeSelector")]
    csi_plugin_type_selector: Option<ByPluginType>,
    #[serde(alias = "resourceProviderSelector")]
    resource_provider_selector: Option<ByProvider>,
    #[serde(alias = "volumeCapabilities")]
    volume_capabilities: Capability,
    #[serde(alias = "createParameters")]
    create_parameters: Option<Unique<String>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a plugin_type")]
struct ByPluginType {
    #[serde(alias = "pluginType")]
    plugin_type: String,
}

#[derive(Deserialize)]
#[serde(expecting = "an object with resource_providers")]
struct ByProvider {
    #[serde(alias = "resourceProviders")]
    resource_providers: Repeated<Named>,
}

#[derive(Deserialize)]
struct Named {
    r#type: String,
    name: String,
}

#[derive(Deserialize)]
#[serde(expecting = "one object with an access_mode")]
struct Capability {
    #[serde(alias = "accessMode")]
    access_mode: Mode,
    mount: Option<Mount>,
    block: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "an object such as {\"fs_type\": \"xfs\"}")]
struct Mount {
    #[serde(alias = "fsType")]
    fs_type: Option<String>,
    #[serde(alias = "mountFlags")]
    mount_flags: Option<Repeated<String>>,
}

#[derive(Deserialize)]
#[serde(expecting = "an object such as {\"mode\": \"SINGLE_NODE_WRITER\"}")]
struct Mode {
    mode: serde_json::Value,
}

impl Mode {
    fn known(&self) -> Option<AccessMode> {
        let word = (self.mode.as_str()).map_or_else(|| self.mode.to_string(), str::to_owned);
        let plain = |word: &str| word.replace(['-', '_'], "").to_ascii_lowercase();
        let meant = |(mode, number): &(AccessMode, u8)| {
            word.parse() == Ok(f64::from(*number)) || plain(&word) == plain(&mode.to_string())
        };
        MODES.into_iter().zip(1..).find(meant).map(|(mode, _)| mode)
    }
}

impl TryFrom<Manifest> for Entry {
    type Error = &'static str;

    fn try_from(manifest: Manifest) -> Result<Self, Self::Error> {
        let by_provider = manifest.resource_provider_selector;
        let by_provider = by_provider.map(|by| by.resource_providers.into_vec());
        let named = |it: &Named| !it.r#type.is_empty() && !it.name.is_empty();
        let selector = match (manifest.csi_plugin_type_selector, by_provider) {
            (Some(by), None) if !by.plugin_type.is_empty() => Selector::PluginType(by.plugin_type),
            (None, Some(all)) if !all.is_empty() && all.iter().all(named) => {
                Selector::Providers(all)
            }
            _ => {
                return Err("give this profile either a csi_plugin_type_selector or a \
                            resource_provider_selector, with nothing in it empty");
            }
        };
        let capability = manifest.volume_capabilities;
        let mode = capability.access_mode.known().ok_or(
            "this profile's access mode is unknown; use SINGLE_NODE_WRITER, \
             SINGLE_NODE_READER_ONLY, MULTI_NODE_READER_ONLY, MULTI_NODE_SINGLE_WRITER or \
             MULTI_NODE_MULTI_WRITER",
        )?;
        let form = match (capability.mount, capability.block) {
            (Some(_), Some(_)) => return Err("this profile has both mount and block; keep one"),
            (None, Some(_)) => Form::Block,
            (mount, None) => {
                let mount = mount.unwrap_or_default();
                let flags = mount.mount_flags.map_or_else(Vec::new, Repeated::into_vec);
                if flags.iter().map(String::len).sum::<usize>() > MAX_MAP_BYTES {
                    return Err("this profile's mount_flags exceed 4096 bytes; shorten them");
                }
                Form::Mount {
                    fs_type: mount.fs_type.filter(|name| !name.is_empty()),
                    flags: MountFlags(flags),
                }
            }
        };
        Ok(Self {
            selector,
            access: Access { mode, form },
            parameters: manifest.create_parameters.map_or_else(Map::new, |it| it.0),
        })
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "an item of this list is malformed")]
enum Repeated<T> {
    Many(Vec<T>),
    One(T),
}

impl<T> Repeated<T> {
    fn into_vec(self) -> Vec<T> {
        match self {
            Self::Many(all) => all,
            Self::One(one) => vec![one],
        }
    }
}

/// A map in which a repeated key is an error, and does not replace the first.
struct Unique<V>(BTreeMap<String, V>);

impl<'de, V: Deserialize<'de>> Deserialize<'de> for Unique<V> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_map(Self(BTreeMap::new()))
    }
}

impl<'de, V: Deserialize<'de>> Visitor<'de> for Unique<V> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut pairs: A) -> Result<Self, A::Error> {
        while let Some(key) = pairs.next_key::<String>()? {
            if self.0.contains_key(&key) {
                let problem = format!("{key:?} appears twice; keep one");
                return Err(de::Error::custom(problem));
            }
            self.0.insert(key, pairs.next_value()?);
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn parse(text: &str) -> Result<BTreeMap<String, Entry>, Error> {
        read(&Document::decode(Path::new("m.json"), text.as_bytes())?)
    }

    #[test]
    fn every_spelling_reads_alike() {
        let spellings = [
            r#"{"profile_matrix": {"a": {"csi_plugin_type_selector": {"plugin_type": "t"},
                "volume_capabilities": {"mount": {"fs_type": "xfs", "mount_flags": ["it's"]},
                "access_mode": {"mode": "MULTI_NODE_READER_ONLY"}},
                "create_parameters": {"k": "\"v,}"}, "note": 1}}}"#,
            r#"{"profileMatrix": {"a": {"csiPluginTypeSelector": {"pluginType": "t"},
                "volumeCapabilities": {"mount": {"fsType": "xfs", "mountFlags": "it's"},
                "block": null, "accessMode": {"mode": 3}}, "createParameters": {"k": "\"v,}"}}}}"#,
            r#"{profile_matrix: {'a': {csi_plugin_type_selector: {plugin_type: 't'},
                volume_capabilities: {mount: {fs_type: 'xfs', mount_flags: ['it\'s',],},
                access_mode: {mode: 'multi-node-reader-only'}},
                create_parameters: {k: '"v,}'}},}}"#,
        ];
        for text in spellings {
            let entry = &parse(text).unwrap()["a"];
            let form = Form::Mount {
                fs_type: Some("xfs".into()),
                flags: MountFlags(vec!["it's".into()]),
            };
            let mode = AccessMode::MultiNodeReaderOnly;
            assert_eq!(entry.access, Access { mode, form });
            assert_eq!(entry.parameters["k"], "\"v,}");
            assert!(matches!(&entry.selector, Selector::PluginType(it) if it == "t"));
        }
    }

    #[test]
    fn one_bad_profile_is_refused_at_its_line() {
        let selector = r#""csi_plugin_type_selector": {"plugin_type": "t"}"#;
        let capability = r#""volume_capabilities": {"block": {}, "access_mode": {"mode": 1}}"#;
        let good = format!("{selector}, {capability}");
        for (name, profile, cause) in [
            ("b", capability.to_owned(), "selector"),
            ("b", selector.to_owned(), "volume_capabilities"),
            ("b", good.replace('1', "6"), "access mode"),
            ("b", good.replace("{},", "{}, mount: {},"), "both"),
            (
                "b",
                format!("{good}, create_parameters: {{k: [2]}}"),
                "string",
            ),
            ("a", good.clone(), "twice"),
        ] {
            let text = format!("{{profile_matrix: {{a: {{{good}}},\n{name}: {{{profile}}}}}}}");
            let message = parse(&text).err().unwrap().to_string();
            assert!(
                message.contains("line 2") && message.contains(cause),
                "{message}"
            );
        }
        assert!(parse(r#"{"type": "a provider's own file"}"#).is_err());
    }

    #[test]
    fn comments_are_skipped_and_parameters_keep_their_spelling() {
        let text = r#"# it's a "mapping
            {profile_matrix: {a // the name
            : {csi_plugin_type_selector: {plugin_type: 't'},
            "create_parameters": # {
            {v: 1.10, mode: 0755, e: -1E+3, thin: true, true_1: false, url: "s://h#f", // last
            },
            volume_capabilities: {block: {}, access_mode: {mode: 1}}}}} // end"#;
        let parameters = &parse(text).unwrap()["a"].parameters;
        let values: Vec<_> = parameters.values().collect();
        assert_eq!(
            values,
            ["-1E+3", "0755", "true", "false", "s://h#f", "1.10"]
        );

        for (good, bad, line) in [("'t'", "7", 3), ("1.10", "null", 5), ("1.10", "1.1.0", 5)] {
            let message = parse(&text.replace(good, bad)).err().unwrap().to_string();
            assert!(message.contains(&format!("line {line}:")), "{message}");
        }
    }

    proptest::proptest! {
        #[test]
        fn any_text_is_read_or_refused(
            text in r#"(?s)(createParameters:\{|[\\"'#/,:{}\]\n1.-]|true|.){0,40}"#,
        ) {
            if let Err(error) = parse(&text) {
                assert!(error.to_string().starts_with("m.json"));
            }
        }
    }
}
