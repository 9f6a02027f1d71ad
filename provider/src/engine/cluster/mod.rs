//! This member's part in a cluster.

mod lease;
mod lease_guard;
mod members;
mod migration;

pub use self::{lease::first_join, lease_guard::LeaseGuard, members::MemberView};
