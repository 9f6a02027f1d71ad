//! What each member tells the others of its configuration, so that differences can be found.
//!
//! It is a flat map: `plugin/NAME` gives a scope, and `profile/NAME/KEY` a digest.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use uuid::Uuid;

use crate::{
    model::{
        Access, AccessMode, Catalog, Form, KEY, Map, Member, MemberName, PluginName, Profile,
        ProfileName, Read, Result, SecretsRef, Site, Write, Zones,
    },
    rules::core::{Env, lookup},
};

const MESOS: &str = "mesos";
const SECRETS: &str = "secrets";
const SHARED: &str = "shared";

pub fn scope(site: &Site) -> &'static str {
    match site.member {
        Some(_) => "node",
        None => SHARED,
    }
}

/// `secrets` has what each profile's calls would carry, where that could be read.
pub fn of(catalog: &Catalog, secrets: &BTreeMap<ProfileName, Map>, has_mesos: bool) -> Map {
    let mut settings = Map::new();
    settings.extend(has_mesos.then(|| (MESOS.to_owned(), String::new())));
    for (name, offer) in &catalog.plugins {
        settings.insert(plugin_key(name), scope(&offer.site).to_owned());
    }
    for (name, profile) in &catalog.profiles {
        let secrets = (secrets.get(name)).map(|it| (SECRETS.to_owned(), digest(it)));
        // A disk keeps the path of its secrets, and every member reads them from there.
        let file = match catalog.secrets_now(&profile.plugin, Some(name)) {
            SecretsRef::File(path) => Some(("secrets_file".to_owned(), digest(&path))),
            SecretsRef::ByStage(files) => Some(("secrets_files".to_owned(), digest(&files))),
            SecretsRef::Unknown | SecretsRef::Absent => None,
        };
        let keys = digests(profile).into_iter().chain(secrets).chain(file);
        settings.extend(keys.map(|(key, digest)| (profile_prefix(name) + &key, digest)));
    }
    settings
}

/// By the configuration's own keys. Defaults are left out, since every transaction reads the row.
fn digests(profile: &Profile) -> Map {
    let Profile {
        plugin,
        access: Access { mode, form },
        parameters,
        snapshot_parameters,
        topology,
        // The plugin's may stand in for it.
        secrets: _,
        protect,
        auto_expand,
    } = profile;
    let mut keys = Map::new();
    let mut add = |key: &str, digest: Option<String>| {
        keys.extend(digest.map(|digest| (key.to_owned(), digest)));
    };
    add("plugin", Some(digest(plugin)));
    add("protect", protect.then(|| digest(protect)));
    add("auto_expand", auto_expand.as_ref().map(digest));
    let is_default = *mode == AccessMode::default();
    add("access_mode", (!is_default).then(|| digest(mode)));
    if let Some(Zones {
        required,
        preferred,
    }) = topology
    {
        let required = match &required[..] {
            [only] => digest(only),
            _ => digest(required),
        };
        add("topology", Some(required));
        add(
            "preferred_topology",
            (!preferred.is_empty()).then(|| digest(preferred)),
        );
    }
    match form {
        Form::Block => add("block", Some(digest(&true))),
        Form::Mount { fs_type, flags } => {
            add("fs_type", fs_type.as_ref().map(digest));
            add("mount_flags", (!flags.0.is_empty()).then(|| digest(flags)));
        }
    }
    for (table, map) in [
        ("parameters", parameters),
        ("snapshot_parameters", snapshot_parameters),
    ] {
        for (key, value) in map {
            add(&format!("{table}.{key}"), Some(digest(value)));
        }
    }
    keys
}

/// Sixteen bits: enough to show a difference, and too few to find a password by.
/// Members of different versions must agree, so this never changes.
fn digest(value: &impl Serialize) -> String {
    let json = serde_json::to_vec(value).unwrap_or_default();
    let [high, low, ..] = Uuid::new_v5(&Uuid::nil(), &json).into_bytes();
    format!("{high:02x}{low:02x}")
}

fn plugin_key(name: &PluginName) -> String {
    format!("plugin/{name}")
}

fn profile_prefix(name: &ProfileName) -> String {
    format!("profile/{name}/")
}

pub fn record(tx: &mut impl Write, env: &Env<'_>, settings: &Map) -> Result<()> {
    let mut me = lookup::me(tx, env)?;
    if me.settings == *settings {
        return Ok(());
    }
    me.settings = settings.clone();
    tx.put(&me)
}

/// The listed members but one, whether or not they are active.
pub fn others(tx: &impl Read, me: &MemberName) -> Result<Vec<Member>> {
    let mut members = tx.all::<Member>(KEY, "")?;
    members.retain(|member| !member.removed && member.name != *me);
    Ok(members)
}

/// Where a member keeps a plugin's records. One with no settings on record still
/// names the shared plugins that are up on it.
pub fn site(member: &Member, plugin: &PluginName) -> Option<Site> {
    let is_shared = match member.settings.get(&plugin_key(plugin)) {
        Some(scope) => scope == SHARED,
        None if member.settings.is_empty() && member.plugins.contains(plugin) => true,
        None => return None,
    };
    Some(Site {
        plugin: plugin.clone(),
        member: (!is_shared).then(|| member.name.clone()),
    })
}

/// Whether a member's configuration has the site, as far as we can tell.
pub(super) fn has(member: &Member, wanted: &Site) -> bool {
    match site(member, &wanted.plugin) {
        Some(site) => site == *wanted,
        None => member.settings.is_empty() && wanted.member.as_ref() == Some(&member.name),
    }
}

pub(super) fn has_mesos(member: &Member) -> bool {
    member.settings.contains_key(MESOS)
}

/// The keys in which two members' profiles of one name differ. None, if either lacks it.
pub fn differing_keys<'a>(name: &ProfileName, members: [&'a Member; 2]) -> BTreeSet<&'a str> {
    let prefix = profile_prefix(name);
    let [a, b] = members.map(|member| {
        let from = member.settings.range(prefix.clone()..);
        let keys = from.map_while(|(key, digest)| Some((key.strip_prefix(&prefix)?, digest)));
        keys.collect::<BTreeMap<_, _>>()
    });
    if a.is_empty() || b.is_empty() {
        return BTreeSet::new();
    }
    let differs = |key: &&str| match (a.get(key), b.get(key)) {
        (Some(a), Some(b)) => a != b,
        // Secrets that could not be read may yet be the same.
        _ => *key != SECRETS,
    };
    a.keys().chain(b.keys()).copied().filter(differs).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_never_changes() {
        assert_eq!(digest(&Map::from([("a".into(), "b".into())])), "93c4");
    }
}
