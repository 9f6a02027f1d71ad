//! Every decision, free of I/O, clocks and randomness.
//!
//! A rule is a function of one transaction and an [`Env`]. [`accept()`] records a request, and a
//! [`worker::Worker`] then takes its work through the loop: record the call, make it, record how
//! it ended. So after a crash an attempt is found in flight, and ends as one whose answer was lost.
//!
//! Each folder imports only from those after it: `reconcile`, `schedule`, `run`, `data`,
//! `cluster`, `publish`, `volume`, `core`.

mod cluster;
mod core;
mod data;
mod publish;
mod reconcile;
mod run;
pub mod schedule;
mod volume;

pub use self::{
    cluster::{leases, members, ring::Ring, scope, unreported},
    core::{
        Env, Host, calendar, formats,
        lookup::{
            asset, by_id, by_name, check_live, entry, is_live, listed, name, named, noted,
            operation, publications, ready, restored_at, source, subject,
        },
        plugins, queue,
        turns::ahead as call_ahead,
    },
    data::copying,
    publish::{health, hold::UNRECORDED, mounts, strays},
    reconcile::{findings, recovery, restoration, spellings},
    run::{
        accept::Accepted,
        cancel::{background, cancel, retry, retry_background},
        dry_run::describe,
        frameworks, procedure,
        request::accept,
        retention, sequence, worker,
    },
    volume::{
        annotations::remove_annotations, directories, group::members as group_members, replay,
        secrets, trash,
    },
};
