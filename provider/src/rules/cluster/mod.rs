//! Members, their leases, and which of them does what.

pub mod leases;
pub mod members;
pub mod ring;
pub mod scope;
pub mod unreported;
