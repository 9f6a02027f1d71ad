//! A stand-in for a Mesos agent and its master, which dies of whatever kills the real ones.
//!
//! It shares no code with the provider. Its [`Model`] is checked against exchanges that
//! were recorded with real Mesos, in `tests/fixtures/mesos`.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod agent;
mod model;
mod server;
mod totals;

pub use self::{
    agent::Agent,
    model::{Abort, Model},
    server::Conduct,
    totals::mib,
};
