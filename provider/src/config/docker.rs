//! The `[docker]` table.

use std::{path::PathBuf, time::Duration};

use super::{Config, Error, Value};
use crate::model::{Form, ProfileName, Size};

/// Where Docker looks for the driver called `diskward`.
const DEFAULT_SOCKET: &str = "/run/docker/plugins/diskward.sock";

pub(super) const KEYS: &[&str] = &["socket", "default_size", "default_profile", "release_after"];

#[derive(Clone, Debug, PartialEq)]
pub struct DockerConfig {
    pub socket: PathBuf,
    pub default_size: Size,
    pub default_profile: Option<ProfileName>,
    /// How long a mount that no container uses is left alone.
    pub release_after: Duration,
}

pub(super) fn read(value: &Value<'_>, config: &Config) -> Result<DockerConfig, Error> {
    let table = value.table(KEYS)?;
    let mut docker = DockerConfig {
        socket: DEFAULT_SOCKET.into(),
        default_size: Size::GIB,
        default_profile: table.get("default_profile", |value| profile(value, config))?,
        release_after: Duration::from_mins(1),
    };
    table.set("socket", Value::socket, &mut docker.socket)?;
    table.set("default_size", Value::size, &mut docker.default_size)?;
    table.set("release_after", Value::duration, &mut docker.release_after)?;
    if docker.socket == config.socket {
        return Err(table.error("socket", "this is the API's socket; choose another path"));
    }
    Ok(docker)
}

fn profile(value: &Value<'_>, config: &Config) -> Result<ProfileName, Error> {
    let name = value.parse()?;
    match config.catalog.profiles.get(&name) {
        None => Err(value.error(format!(
            "there is no profile {name}; add a [profiles.{name}] table"
        ))),
        Some(profile) if profile.access.form == Form::Block => Err(value.error(format!(
            "profile {name} makes block devices, which a container engine cannot mount; name another"
        ))),
        Some(_) => Ok(name),
    }
}
