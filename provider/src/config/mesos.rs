//! The `[mesos]` table.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use hyper::Uri;
use uuid::Uuid;

use super::{Config, Error, Table, Value, file::Document, profile_matrix};
use crate::model::{Map, PluginName, ProfileName};

/// The built-in provider's, so that the selectors of a profile mapping go on matching.
const DEFAULT_TYPE: &str = "org.apache.mesos.rp.local.storage";
/// The pool of a plugin that has no profile.
const DEFAULT_PROFILE: &str = "default";

/// Each provider gets a copy of its reservations and of its mapped profiles.
const MAX_RESERVATION_BYTES: usize = 64 << 10;
const MAX_MAPPED_BYTES: usize = 64 << 20;

pub(super) const KEYS: &[&str] = &[
    "agent",
    "credentials_file",
    "ca_file",
    "cert_file",
    "key_file",
    "provider_type",
    "profile_mapping",
    "default_reservations",
    "preprovisioned",
    "refresh_interval",
    "publish_timeout",
    "drain_timeout",
    "providers",
];
pub(super) const PROVIDER_KEYS: &[&str] = &[
    "name",
    "plugin_type",
    "vendor",
    "default_reservations",
    "preprovisioned",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Mesos {
    pub agent: Agent,
    pub provider_type: String,
    pub refresh_interval: Duration,
    pub publish_timeout: Duration,
    pub drain_timeout: Duration,
    /// One for each plugin.
    pub providers: BTreeMap<PluginName, Provider>,
}

/// How to reach the agent. The files are read for each subscription.
#[derive(Clone, Debug, PartialEq)]
pub struct Agent {
    /// Has a scheme and a host.
    pub url: Uri,
    pub credentials_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Provider {
    pub name: String,
    pub plugin_type: Option<String>,
    pub vendor: String,
    pub default_reservations: Vec<Reservation>,
    pub preprovisioned: bool,
    /// Our profiles, under the names that frameworks see.
    pub profiles: BTreeMap<String, Option<ProfileName>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub kind: ReservationKind,
    pub role: String,
    pub principal: Option<String>,
    pub labels: Map,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum ReservationKind {
    Static,
    #[default]
    Dynamic,
}

impl Mesos {
    /// Whether every provider in both is the same one to the same agent.
    pub fn can_become(&self, new: &Self) -> bool {
        let keeps_name = |(plugin, old): (_, &Provider)| {
            (new.providers.get(plugin)).is_none_or(|new| new.name == old.name)
        };
        (&self.agent, &self.provider_type) == (&new.agent, &new.provider_type)
            && self.providers.iter().all(keeps_name)
    }
}

/// Reads the table, and adds the profiles of its mapping file to `config`.
pub(super) fn read(value: &Value<'_>, config: &mut Config) -> Result<Mesos, Error> {
    let table = value.table(KEYS)?;
    let duration = |key, seconds| {
        let given = table.get(key, Value::duration)?;
        Ok(given.unwrap_or(Duration::from_secs(seconds)))
    };
    let mut mesos = Mesos {
        agent: agent(&table)?,
        provider_type: (table.get("provider_type", Value::word)?).unwrap_or(DEFAULT_TYPE.into()),
        refresh_interval: duration("refresh_interval", 10)?,
        publish_timeout: duration("publish_timeout", 300)?,
        drain_timeout: duration("drain_timeout", 10)?,
        providers: providers(&table, config)?,
    };
    match table.get("profile_mapping", Value::path)? {
        Some(path) => map_profiles(&Document::read(&path)?, &mut mesos, config)?,
        None => (mesos.providers.values_mut())
            .filter(|provider| provider.profiles.is_empty())
            .for_each(|provider| provider.profiles = [(DEFAULT_PROFILE.into(), None)].into()),
    }
    Ok(mesos)
}

fn agent(table: &Table<'_>) -> Result<Agent, Error> {
    let Some(url) = table.get("agent", url)? else {
        return Err(table.error("agent", "add agent = \"http://127.0.0.1:5051\""));
    };
    let path = |key| table.get(key, Value::path);
    let identity = match (path("cert_file")?, path("key_file")?) {
        (Some(cert), Some(key)) => Some((cert, key)),
        (None, None) => None,
        (Some(_), None) => return Err(table.error("cert_file", "it needs a key_file; add one")),
        (None, Some(_)) => return Err(table.error("key_file", "it needs a cert_file; add one")),
    };
    let ca_file = path("ca_file")?;
    if url.scheme_str() == Some("http") && (ca_file.is_some() || identity.is_some()) {
        return Err(table.error("agent", "certificates are set, so write https://"));
    }
    Ok(Agent {
        url,
        credentials_file: path("credentials_file")?,
        ca_file,
        identity,
    })
}

fn url(value: &Value<'_>) -> Result<Uri, Error> {
    let text = value.word()?;
    if text.contains('@') {
        return Err(value.error("credentials do not belong in the URL; use credentials_file"));
    }
    let scheme = if text.contains("://") { "" } else { "http://" };
    let usable = |url: &Uri| {
        let host = url.host().unwrap_or_default();
        let bare = url.authority().is_some_and(|all| all.as_str() == host);
        matches!(url.scheme_str(), Some("http" | "https"))
            && !host.is_empty()
            && (bare || url.port().is_some())
    };
    let url = format!("{scheme}{text}").parse().ok().filter(usable);
    url.ok_or_else(|| value.error("give a URL such as \"http://127.0.0.1:5051\""))
}

fn providers(mesos: &Table<'_>, config: &Config) -> Result<BTreeMap<PluginName, Provider>, Error> {
    let mut tables = BTreeMap::new();
    for (plugin, value) in mesos.get_or_default("providers", Value::entries::<PluginName>)? {
        if !config.plugins.contains_key(&plugin) {
            return Err(value.error("there is no such plugin; use the name of a [plugins] table"));
        }
        tables.insert(plugin, value.table(PROVIDER_KEYS)?);
    }
    let mut providers = BTreeMap::<_, Provider>::new();
    for plugin in config.plugins.keys() {
        let own = tables.get(plugin);
        let word = |key| own.map_or(Ok(None), |table| table.get(key, Value::word));
        let plugin_type = word("plugin_type")?;
        let vendor = match &plugin_type {
            Some(plugin_type) => format!("{plugin_type}.{plugin}"),
            None => plugin.to_string(),
        };
        let profiles = config.catalog.profiles.iter();
        let mut provider = Provider {
            name: word("name")?.unwrap_or_else(|| plugin.to_string()),
            vendor: word("vendor")?.unwrap_or(vendor),
            plugin_type,
            default_reservations: Vec::new(),
            preprovisioned: false,
            profiles: (profiles.filter(|(_, profile)| profile.plugin == *plugin))
                .map(|(name, _)| (name.to_string(), Some(name.clone())))
                .collect(),
        };
        for table in [mesos].into_iter().chain(own) {
            let stack = &mut provider.default_reservations;
            table.set("default_reservations", reservations, stack)?;
            table.set(
                "preprovisioned",
                Value::boolean,
                &mut provider.preprovisioned,
            )?;
        }
        if providers.values().any(|other| other.name == provider.name) {
            let problem = format!("two providers are called {}; rename one", provider.name);
            return Err(mesos.error("providers", problem));
        }
        providers.insert(plugin.clone(), provider);
    }
    Ok(providers)
}

/// Checked here, because the agent discards a badly reserved resource silently.
fn reservations(value: &Value<'_>) -> Result<Vec<Reservation>, Error> {
    let (mut stack, mut bytes) = (Vec::<Reservation>::new(), 0);
    for item in value.items() {
        let table = item.table(&["type", "role", "principal", "labels"])?;
        let reservation = Reservation {
            kind: table.get_or_default("type", Value::choice)?,
            role: (table.get("role", role)?).ok_or_else(|| item.error("add a role"))?,
            principal: table.get("principal", Value::word)?,
            labels: table.get_or_default("labels", Value::map)?,
        };
        if let Some(Reservation { role: parent, .. }) = stack.last() {
            if reservation.kind == ReservationKind::Static {
                return Err(item.error("only the first can be static; make this one dynamic"));
            }
            if !reservation.role.starts_with(&format!("{parent}/")) {
                return Err(item.error(format!(
                    "use a child of the previous role, such as {parent}/a"
                )));
            }
        }
        let labels = reservation
            .labels
            .iter()
            .flat_map(|(key, value)| [key, value]);
        let strings = labels
            .chain([&reservation.role])
            .chain(&reservation.principal);
        bytes += strings.map(|text| 64 + text.len()).sum::<usize>();
        if bytes > MAX_RESERVATION_BYTES {
            return Err(
                item.error("every resource carries these, and they exceed 64 KiB; shorten them")
            );
        }
        stack.push(reservation);
    }
    Ok(stack)
}

fn role(value: &Value<'_>) -> Result<String, Error> {
    let role = value.word()?;
    let bad = |part: &str| {
        matches!(part, "" | "." | ".." | "*")
            || part.starts_with('-')
            || part.contains(|c: char| c.is_whitespace() || c.is_control() || c == '\\')
    };
    if role.split('/').any(bad) {
        return Err(value.error("Mesos cannot reserve for this role; name one like db or eng/db"));
    }
    Ok(role)
}

/// A mapping serves a whole cluster, so a profile that selects no provider here is skipped.
fn map_profiles(file: &Document, mesos: &mut Mesos, config: &mut Config) -> Result<(), Error> {
    let mut bytes = 0;
    for (name, entry) in profile_matrix::read(file)? {
        let selected: Vec<_> = (mesos.providers.iter_mut())
            .filter(|(_, it)| {
                entry.selects(&mesos.provider_type, &it.name, it.plugin_type.as_deref())
            })
            .collect();
        bytes += selected.len() * (name.len() + entry.bytes());
        if bytes > MAX_MAPPED_BYTES {
            let problem = "its profiles, once for each provider that they select, would take more than 64 MiB; select fewer";
            return Err(file.error(None, problem));
        }
        let shared = selected.len() > 1;
        for (plugin, provider) in selected {
            // Our profiles have one plugin each, and names that are safe to type.
            let own: ProfileName = (name.parse().ok().filter(|_| !shared))
                .or_else(|| format!("{plugin}.{name}").parse().ok())
                .map_or_else(|| digest(plugin, &name).parse(), Ok)
                .map_err(|why| file.error(None, format!("{why}")))?;
            let profiles = &mut config.catalog.profiles;
            if provider.profiles.contains_key(&name) || profiles.contains_key(&own) {
                let problem = format!("profile {name:?} is also in [profiles]; keep one of them");
                return Err(file.error(None, problem));
            }
            profiles.insert(own.clone(), entry.profile(plugin.clone()));
            provider.profiles.insert(name.clone(), Some(own));
        }
    }
    Ok(())
}

fn digest(plugin: &PluginName, profile: &str) -> String {
    let text = format!("{plugin}/{profile}");
    format!("mesos-{}", Uuid::new_v5(&Uuid::nil(), text.as_bytes()))
}
