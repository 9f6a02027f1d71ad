//! Support for the real-process tests.

pub mod chaos;
pub mod harness;
pub mod mesos;
pub mod sim;
