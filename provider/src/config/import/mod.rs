//! Profiles from the files that other hosts take: Kubernetes' classes and Nomad's volumes.

mod hcl;
mod kubernetes;
mod nomad;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde::Serialize;

use super::{
    builtin,
    file::{Document, Error},
};
use crate::model::{AccessMode, Map, PluginName, ProfileName, Stage, Text, is_default};

#[derive(Default)]
pub struct Import {
    pub profiles: Vec<Imported>,
    /// What the file has that became no profile.
    pub skipped: Vec<String>,
}

#[derive(Clone, Default)]
pub struct Imported {
    pub name: String,
    /// Nomad's id for the plugin, or the name of the driver.
    driver: String,
    /// What it was made from, and what the user has to do next.
    comments: Vec<String>,
    /// What it was meant to have and has not.
    left_out: Vec<String>,
    keys: Keys,
}

/// A `[profiles.NAME]` table.
#[serde_with::apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Default, Serialize)]
struct Keys {
    plugin: String,
    access_mode: Option<AccessMode>,
    block: bool,
    fs_type: Option<String>,
    mount_flags: Vec<String>,
    protect: bool,
    secrets_file: Option<String>,
    secrets_files: BTreeMap<Stage, String>,
    parameters: Map,
    snapshot_parameters: Map,
    topology: Vec<Map>,
    preferred_topology: Vec<Map>,
}

/// Gives every profile to `plugin`, or else to one that is named after its driver.
pub fn read(path: &Path, plugin: Option<&PluginName>) -> Result<Import, Error> {
    let document = Document::read(path)?;
    let text = document.text();
    let is_nomad = path
        .extension()
        .is_some_and(|it| it == "hcl" || it == "nomad")
        || (text.contains("plugin_id") && !text.contains("apiVersion"));
    let mut import = match is_nomad {
        true => nomad::read(&document)?,
        false => kubernetes::read(&document)?,
    };
    if import.profiles.is_empty() {
        let mut why = vec![
            "it has no StorageClass, VolumeSnapshotClass or Nomad volume for a CSI driver"
                .to_owned(),
        ];
        why.extend(import.skipped);
        return Err(document.error(None, why.join("; ")));
    }
    let drivers = BTreeSet::from_iter(import.profiles.iter().map(|it| it.driver.clone()));
    if plugin.is_some() && drivers.len() > 1 {
        let drivers = Vec::from_iter(drivers).join(", ");
        let problem =
            format!("it is for several drivers ({drivers}); leave --plugin out, or split it");
        return Err(document.error(None, problem));
    }
    let mut names = Vec::new();
    for profile in &mut import.profiles {
        if let Err(why) = profile.name.parse::<ProfileName>() {
            return Err(document.error(None, format!("{why}; rename it in the file")));
        }
        if names.contains(&profile.name) {
            let problem = format!("two classes are named {}; keep one", profile.name);
            return Err(document.error(None, problem));
        }
        names.push(profile.name.clone());
        profile.keys.plugin = match plugin {
            Some(plugin) => plugin.to_string(),
            None if is_nomad => profile.driver.clone(),
            None => plugin_for(&profile.driver, &drivers),
        };
    }
    Ok(import)
}

impl Import {
    /// All that is not carried over, a line for each.
    pub fn omissions(&self) -> Vec<String> {
        let of_profile = |it: &Imported| {
            Vec::from_iter(
                it.left_out
                    .iter()
                    .map(|what| format!("{}: {what}", it.name)),
            )
        };
        let of_profiles = self.profiles.iter().flat_map(of_profile);
        of_profiles.chain(self.skipped.iter().cloned()).collect()
    }

    pub fn to_toml(&self) -> Result<String, toml::ser::Error> {
        let comment = |line: &String| format!("# {}\n", Text::new(line));
        let omission = |what: &String| comment(&format!("Not carried over: {what}"));
        let mut parts = Vec::new();
        for profile in &self.profiles {
            let named = BTreeMap::from([(&profile.name, &profile.keys)]);
            let table = toml::to_string(&BTreeMap::from([("profiles", named)]))?;
            let comments = profile.comments.iter().map(comment);
            let comments = comments.chain(profile.left_out.iter().map(omission));
            parts.push(String::from_iter(comments) + &table);
        }
        parts.push(self.skipped.iter().map(omission).collect());
        Ok(parts.join("\n").trim_end().to_owned())
    }
}

/// `nfs` for `nfs.csi.k8s.io`, and `hetzner` for `csi.hetzner.cloud`, unless that could mean another.
fn plugin_for(driver: &str, all: &BTreeSet<String>) -> String {
    fn short(driver: &str) -> Option<&str> {
        (driver.split(['.', '-'])).find(|word| !["", "csi", "org", "com", "io"].contains(word))
    }
    let is_shared = all
        .iter()
        .any(|it| it != driver && short(it) == short(driver));
    let word = short(driver).filter(|it| !is_shared && *it != builtin::DEFAULT_NAME);
    word.unwrap_or(driver).to_owned()
}

/// A path beside the configuration, whatever the name has in it.
fn secrets_file(name: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || ['.', '-'].contains(&it);
    format!("secrets/{}.env", name.replace(|it| !is_plain(it), "_"))
}
