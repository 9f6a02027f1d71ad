//! Who may use the socket besides the sidecar's own user, and where they may mount disks.

use std::path::PathBuf;

use super::{Config, Error, Table, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SocketGroup {
    /// Or a number.
    pub name: String,
    pub role: GroupRole,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum GroupRole {
    #[default]
    ReadOnly,
    Operator,
}

pub(super) fn socket_group(
    root: &Table<'_>,
    config: &Config,
) -> Result<Option<SocketGroup>, Error> {
    let role = root.get("socket_group_role", Value::choice)?;
    match root.get("socket_group", Value::word)? {
        None if role.is_some() => Err(root.error(
            "socket_group_role",
            "no group has the socket; name one in socket_group",
        )),
        None => Ok(None),
        Some(_) if config.socket.starts_with(&config.state_dir) => Err(root.error(
            "socket_group",
            "the socket is in state_dir, where everything is kept private; move it elsewhere",
        )),
        Some(name) => Ok(Some(SocketGroup {
            name,
            role: role.unwrap_or_default(),
        })),
    }
}

pub(super) fn publish_dirs(value: &Value<'_>) -> Result<Vec<PathBuf>, Error> {
    value.items().iter().map(Value::path).collect()
}
