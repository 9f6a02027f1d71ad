//! Runs the real binary and calls it over its socket.
#![allow(clippy::unwrap_used)]

mod controller;
mod directories;
mod drivers;
mod faults;
mod harness;
mod listing;
mod node;
mod process;
