//! Creating, adopting, changing and destroying disks and snapshots, and cleaning up leftovers.

pub mod adopt;
pub mod adopt_snapshot;
pub mod annotations;
pub mod create;
pub mod deletion;
pub mod destroy;
pub mod directories;
pub mod expand;
pub mod fenced;
pub mod group;
pub mod growth;
pub mod leftover;
pub mod leftover_repair;
pub mod modify;
pub mod names;
pub mod node_expand;
pub mod order;
pub mod parameters;
pub mod provision;
pub mod record;
pub mod replay;
pub mod secrets;
pub mod sources;
pub mod spec;
pub mod trash;
pub mod untracked;
