//! Which engine calls, and which disks and mounts are its own.

use hyper::{HeaderMap, header::CONTENT_TYPE};

use super::holder;
use crate::{config::Config, model::HolderName};

/// The annotation that names the engine whose Create made a disk. Without it, nobody knows.
pub const MAKER: &str = "made_by";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Caller {
    /// Or anything else that is not Podman.
    Docker,
    Podman,
}

impl Caller {
    /// Podman gives each request this media type. Docker gives none, and accepts a later one.
    pub fn of(headers: &HeaderMap) -> Self {
        match headers.get(CONTENT_TYPE) {
            Some(it) if it == "application/vnd.docker.plugins.v1.1+json" => Self::Podman,
            Some(_) | None => Self::Docker,
        }
    }

    /// The value of [`MAKER`] for this engine on this node.
    pub fn maker_name(self, config: &Config) -> String {
        match &config.cluster {
            Some(cluster) => format!("{self}@{}", cluster.member),
            None => self.to_string(),
        }
    }

    /// Whether one of the engines' holders is this engine's.
    pub fn owns(self, holder: &HolderName) -> bool {
        holder::is_podman(holder) == (self == Self::Podman)
    }
}
