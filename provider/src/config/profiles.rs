//! The `[profiles.NAME]` tables.

use super::{Config, Error, Table, Value, value::MAX_MAP_BYTES};
use crate::model::{Access, Form, Map, MountFlags, PluginName, Profile};

/// CSI's limit on a string.
const MAX_STRING_BYTES: usize = 128;

pub(super) const KEYS: &[&str] = &[
    "plugin",
    "access_mode",
    "block",
    "fs_type",
    "mount_flags",
    "topology",
    "parameters",
    "snapshot_parameters",
    "secrets_file",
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
        topology: table.get("topology", topology)?,
        secrets_file: table.get("secrets_file", Value::path)?,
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

fn mount_flags(value: &Value<'_>) -> Result<MountFlags, Error> {
    let flags = value.strings()?;
    if flags.iter().any(String::is_empty) {
        return Err(value.error("one flag is empty; remove it"));
    }
    value.within(flags.iter().map(String::len).sum(), MAX_MAP_BYTES)?;
    Ok(MountFlags(flags))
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
