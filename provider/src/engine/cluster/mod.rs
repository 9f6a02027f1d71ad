//! This member's part in a cluster.

pub mod lease;
pub mod lease_guard;
pub mod members;
pub mod migration;
pub mod scope;
