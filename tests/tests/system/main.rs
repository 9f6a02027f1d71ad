//! Tests of the real binaries, a topic to a module. They share one executable to save link time.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod apply;
mod backup;
mod cancel;
mod check;
mod cluster;
mod containers;
mod create;
mod doubt;
mod findings;
mod hosting;
mod install;
mod mesos;
mod observing;
mod publish;
mod reboot;
mod reconcile;
mod recovery;
mod resize;
mod scheduling;
mod secrets;
mod serve;
mod snapshots;
mod stored;
mod using;
mod volume_driver;
