//! The `[profiles.NAME]` tables.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf, str::FromStr};

use strum::VariantNames;

use super::{Config, Error, Table, Value, value::MAX_MAP_BYTES};
use crate::model::{
    Access, AutoExpand, Form, Increment, Map, MountFlags, PluginName, Profile, SecretFiles, Stage,
    Zones,
};

/// CSI's limit on a string.
const MAX_STRING_BYTES: usize = 128;

pub(super) const KEYS: &[&str] = &[
    "plugin",
    "access_mode",
    "block",
    "fs_type",
    "mount_flags",
    "topology",
    "preferred_topology",
    "parameters",
    "snapshot_parameters",
    "protect",
    "auto_expand",
    "secrets_file",
    "secrets_files",
];

pub(super) fn read(value: &Value<'_>, config: &Config) -> Result<Profile, Error> {
    let table = value.table(KEYS)?;
    Ok(Profile {
        plugin: plugin(&table, config)?,
        access: Access {
            mode: table.get_or_default("access_mode", Value::choice)?,
            form: form(&table)?,
        },
        parameters: table.get_or_default("parameters", Value::parameters)?,
        snapshot_parameters: table.get_or_default("snapshot_parameters", Value::parameters)?,
        topology: zones(&table)?,
        protect: table.get_or_default("protect", Value::boolean)?,
        auto_expand: table.get("auto_expand", |it| auto_expand(it, &table))?,
        secrets: SecretFiles {
            general: table.get("secrets_file", Value::path)?,
            stages: table.get_or_default("secrets_files", stages)?,
        },
    })
}

fn plugin(table: &Table<'_>, config: &Config) -> Result<PluginName, Error> {
    let known: Vec<_> = config.plugins.keys().collect();
    let named = table.get("plugin", Value::parse::<PluginName>)?;
    let problem = match (named, known.as_slice()) {
        (Some(name), _) if known.contains(&&name) => return Ok(name),
        (None, [only]) => return Ok((*only).clone()),
        (Some(name), _) => format!("there is no plugin {name}"),
        (None, _) => "there are several plugins".to_owned(),
    };
    let known: Vec<_> = known.iter().map(|name| name.as_str()).collect();
    Err(table.error(
        "plugin",
        format!("{problem}; set plugin to one of {}", known.join(", ")),
    ))
}

fn form(table: &Table<'_>) -> Result<Form, Error> {
    let mount = Form::Mount {
        fs_type: table.get("fs_type", |it| it.word_within(MAX_STRING_BYTES))?,
        flags: table.get_or_default("mount_flags", mount_flags)?,
    };
    match table.get("block", Value::boolean)? {
        Some(true) if mount == Form::default() => Ok(Form::Block),
        Some(true) => Err(table.error(
            "block",
            "a block volume is not mounted; remove fs_type and mount_flags, or remove block",
        )),
        Some(false) | None => Ok(mount),
    }
}

fn auto_expand(value: &Value<'_>, profile: &Table<'_>) -> Result<AutoExpand, Error> {
    const EXAMPLE: &str = r#"write it like { at = "80%", by = "1GiB", up_to = "100GiB" }"#;
    if form(profile)? == Form::Block {
        return Err(value.error(
            "nobody can tell how full a block device is; remove auto_expand, or remove block",
        ));
    }
    let table = value.table(&["at", "by", "up_to"])?;
    let missing = |key| value.error(format!("{key} is missing; {EXAMPLE}"));
    let by = |it: &Value<'_>| match it.word()?.ends_with('%') {
        true => percent(it, 1000).map(Increment::Percent),
        false => it.size().map(Increment::Size),
    };
    Ok(AutoExpand {
        at_percent: table
            .get("at", |it| percent(it, 99))?
            .ok_or_else(|| missing("at"))?,
        by: table.get("by", by)?.ok_or_else(|| missing("by"))?,
        up_to: table
            .get("up_to", Value::size)?
            .ok_or_else(|| missing("up_to"))?,
    })
}

/// Without its sign, 1 could mean a hundredth or the whole.
fn percent<T: FromStr + From<u8> + PartialOrd + Display>(
    value: &Value<'_>,
    max: T,
) -> Result<T, Error> {
    let number = value
        .word()?
        .strip_suffix('%')
        .and_then(|it| it.trim().parse().ok());
    (number.filter(|it| *it >= T::from(1) && *it <= max)).ok_or_else(|| {
        value.error(format!(
            "give a whole percentage from \"1%\" to \"{max}%\", with its sign"
        ))
    })
}

fn mount_flags(value: &Value<'_>) -> Result<MountFlags, Error> {
    let flags = value.strings()?;
    if flags.iter().any(String::is_empty) {
        return Err(value.error("one flag is empty; remove it"));
    }
    value.within(flags.iter().map(String::len).sum(), MAX_MAP_BYTES)?;
    Ok(MountFlags(flags))
}

fn stages(value: &Value<'_>) -> Result<BTreeMap<Stage, PathBuf>, Error> {
    let mut files = BTreeMap::new();
    for (key, file) in value.entries::<String>()? {
        let stage = key.to_ascii_lowercase().replace('_', "-").parse();
        let known = Stage::VARIANTS.join(", ");
        let stage = stage.map_err(|_| file.error(format!("unknown stage; use one of {known}")))?;
        if files.insert(stage, file.path()?).is_some() {
            return Err(file.error("this stage already has a file; keep one of the two"));
        }
    }
    Ok(files)
}

fn zones(table: &Table<'_>) -> Result<Option<Zones>, Error> {
    let list = |value: &Value<'_>| {
        let mut places: Vec<Map> = Vec::new();
        for item in value.items() {
            match topology(&item)? {
                place if places.contains(&place) => {}
                place => places.push(place),
            }
        }
        match places.len() > 1 && places.iter().any(Map::is_empty) {
            true => Err(value.error("one of its topologies is empty; remove that one")),
            false => Ok(places),
        }
    };
    let required = table.get_or_default("topology", list)?;
    let preferred = table.get_or_default("preferred_topology", list)?;
    if preferred.iter().any(Map::is_empty) {
        return Err(table.error(
            "preferred_topology",
            "it is empty; give a topology, or remove it",
        ));
    }
    if !required.is_empty() && !preferred.iter().all(|it| required.contains(it)) {
        let problem = "CSI allows only topologies that are in topology too; add them there";
        return Err(table.error("preferred_topology", problem));
    }
    Ok(Some(Zones {
        required,
        preferred,
    })
    .filter(|it| *it != Zones::default()))
}

fn topology(value: &Value<'_>) -> Result<Map, Error> {
    let segments = value.parameters()?;
    let twins = |a: &String| segments.keys().any(|b| a != b && a.eq_ignore_ascii_case(b));
    if segments.keys().any(twins) {
        return Err(
            value.error("two keys differ only in case, which CSI ignores; keep one of them")
        );
    }
    Ok(segments)
}
