//! diskward hosts CSI storage plugins on machines without Kubernetes.

#[doc(hidden)]
pub mod cli;
pub mod client;
pub mod config;
pub mod metrics;
pub mod model;
pub mod plugin;
pub mod proto;
pub mod rules;
