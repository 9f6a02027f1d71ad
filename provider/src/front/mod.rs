//! The protocols that callers speak. Each translates requests for the engine, and calls no plugin.

pub mod api;
pub mod docker;
pub mod gate;
pub mod mesos;
