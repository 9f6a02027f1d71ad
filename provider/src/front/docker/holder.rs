//! The holders that stand for the engines' mount ids.

use crate::model::{HoldKind, HolderName, Publication, Refusal};

/// Podman counts a volume's users itself, and sends this id for the first and the last.
const PODMAN_ID: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";
const PODMAN: &str = "podman";

pub fn named(mount_id: &str) -> Result<HolderName, Refusal> {
    match mount_id {
        PODMAN_ID => PODMAN.parse(),
        id => format!("docker:{id}").parse(),
    }
}

pub fn is_podman(holder: &HolderName) -> bool {
    holder.as_str() == PODMAN
}

/// The holders that a Mount made, and no others, whatever they are called.
pub fn of_engines(publication: &Publication) -> impl Iterator<Item = &HolderName> {
    let ours = |name: &HolderName| is_podman(name) || name.as_str().starts_with("docker:");
    (publication.active())
        .filter(move |(name, hold)| hold.hold_kind == HoldKind::Counted && ours(name))
        .map(|(name, _)| name)
}
