//! Support for the real-process tests.

pub mod harness;
pub mod mesos;
pub mod sim;
