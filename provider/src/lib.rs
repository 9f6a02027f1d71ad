//! diskward hosts CSI storage plugins on machines without Kubernetes.

pub mod config;
pub mod model;
pub mod proto;
pub mod rules;
