//! Runs the real binary and calls it over its socket.
#![allow(clippy::unwrap_used)]

mod controller;
mod directories;
mod drivers;
mod faults;
mod harness;
mod host;
mod listing;
mod mounts;
mod node;
mod process;
