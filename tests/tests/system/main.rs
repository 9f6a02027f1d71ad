//! Tests of the real binaries, a topic to a module. They share one executable to save link time.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod apply;
mod backup;
mod cancel;
mod create;
mod doubt;
mod findings;
mod hosting;
mod install;
mod mesos;
mod observing;
mod reconcile;
mod recovery;
mod serve;
