//! The keys of a plugin that is the built-in driver. It is run like any other `command`.

use std::{ffi::OsString, path::Path};

use super::{Command, Config, Error, Executable, Table, Value};
use crate::model::{Overcommit, PluginName};

/// The plugin's name when none is configured.
pub const DEFAULT_NAME: &str = "local";
/// In the state directory.
const POOLS: &str = "pools";
const OWN_KEYS: [&str; 3] = ["directory", "overcommit", "keep_free"];
/// What only another driver can have.
const OTHER_KEYS: [&str; 6] = [
    "command",
    "image",
    "args",
    "node_endpoint",
    "secrets_file",
    "name_format",
];

#[derive(strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
enum Builtin {
    Local,
}

/// `None` if the table is another driver's.
pub fn read(
    table: &Table<'_>,
    name: &PluginName,
    config: &Config,
) -> Result<Option<Command>, Error> {
    let first_of = |keys: &[&'static str]| keys.iter().copied().find(|key| table.has(key));
    let Some(Builtin::Local) = table.get("builtin", Value::choice)? else {
        return match first_of(&OWN_KEYS) {
            Some(key) => Err(table.error(
                key,
                "it is for the built-in driver; add builtin = \"local\", or remove it",
            )),
            None => Ok(None),
        };
    };
    if let Some(key) = first_of(&OTHER_KEYS) {
        return Err(table.error(key, "the built-in driver has no use for it; remove it"));
    }
    let directory = table.get("directory", Value::path)?;
    let mut command = command(name, directory.as_deref(), config);
    let has_directory = |it: &Command| it.is_builtin() && it.args.get(..3) == command.args.get(..3);
    let mut others = config.plugins.iter();
    if let Some((other, _)) = others.find(|(_, it)| it.command.as_ref().is_some_and(has_directory))
    {
        let problem = format!("the plugin {other} has the same directory; give each its own");
        return Err(table.error("directory", problem));
    }
    let overcommit = table.get("overcommit", Value::parse::<Overcommit>)?;
    let keep_free = table.get("keep_free", Value::size)?;
    let flags = [
        overcommit.map(|it| format!("--overcommit={it}")),
        keep_free.map(|it| format!("--keep-free={it}")),
    ];
    (command.args).extend(flags.into_iter().flatten().map(OsString::from));
    Ok(Some(command))
}

pub fn command(name: &PluginName, directory: Option<&Path>, config: &Config) -> Command {
    let pools = config.state_dir.join(POOLS);
    let directory = directory.map_or_else(|| pools.join(name.as_str()), Path::to_owned);
    let args = vec![
        "local-driver".into(),
        "--directory".into(),
        directory.into(),
        "--marker".into(),
        pools.join(format!("{name}.made")).into(),
    ];
    Command::of_file(Executable::THIS_PROGRAM, args, "/")
}
