//! diskward hosts CSI storage plugins on machines without Kubernetes.
//!
//! This crate is the `diskward` program and, in [`client`], the way to talk to it from Rust.

pub mod client;
pub mod proto;

#[doc(hidden)]
pub mod cli;

mod api;
mod backoff;
mod docker;
mod engine;
mod gate;
mod host;
mod inventory;
mod mesos;
mod mount_dirs;
mod mount_table;
mod plugin;
mod serve;
mod shared;
mod standing;
mod sync;
mod tls;

#[cfg(not(feature = "internals"))]
mod config;
#[cfg(not(feature = "internals"))]
mod ledger;
#[cfg(not(feature = "internals"))]
mod metrics;
#[cfg(not(feature = "internals"))]
mod model;
#[cfg(not(feature = "internals"))]
mod rules;

// For the simulator and the tests, with no promise of compatibility.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod config;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod ledger;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod metrics;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod model;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod rules;
