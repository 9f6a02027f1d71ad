//! diskward hosts CSI storage plugins on machines without Kubernetes.
//!
//! This crate is the `diskward` program and, in [`client`], the way to talk to it from Rust.

pub mod client;
pub mod proto;

#[doc(hidden)]
pub mod cli;

mod engine;
mod front;
mod host;
mod local;
mod plugin;
mod serve;
mod support;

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
