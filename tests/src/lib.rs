//! Support for the real-process tests.

pub mod harness;
