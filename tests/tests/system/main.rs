//! Tests of the real binaries, a topic to a module. They share one executable to save link time.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod apply;
mod backup;
mod cancel;
mod chaos;
mod check;
mod clock;
mod cluster;
mod containers;
mod create;
mod daily;
mod doubt;
mod drivers;
mod findings;
mod hosting;
mod images;
mod importing;
mod install;
mod keeping;
mod limits;
mod local;
mod mesos;
mod observing;
mod other_users;
mod outliving;
mod paths;
mod publish;
mod reboot;
mod rebuild;
mod reconcile;
mod recovery;
mod resize;
mod restarting;
mod scheduling;
mod secrets;
mod serve;
mod shell;
mod snapshots;
mod storage;
mod stored;
mod text;
mod using;
mod volume_driver;
