//! The benchmarks behind `make bench`. Arguments name the parts to run; the default is all.
//!
//! Absolute figures swing with the machine, so each ratio is taken within one run,
//! and every figure is the median of [`RUNS`] runs.

#![allow(clippy::unwrap_used, reason = "a panic is how a benchmark fails")]

mod bare_node;
mod checks;
mod cluster;
mod commands;
mod costs;
mod figures;
mod holder;
mod keys;
mod load;
mod local;
mod migration;
mod mounts;
mod reboot;
mod rig;
mod scale;
mod speed;
mod stress;
mod transfer;

use std::{env, process::ExitCode};

use self::{figures::Figures, keys::KEYS};

const RUNS: usize = 5;

type Part = (&'static str, fn(&mut Figures));

const PARTS: &[Part] = &[
    ("throughput", speed::throughput),
    ("costs", costs::run),
    ("latency", speed::latency),
    ("apply", commands::apply),
    ("cli", commands::show),
    ("idle", speed::idle),
    ("hung", stress::hung_neighbour),
    ("recovery", stress::recovery),
    ("publish", mounts::publish),
    ("mounts", mounts::growth),
    ("remount", reboot::remount),
    ("reboot", reboot::come_back),
    ("checks", checks::run),
    ("local", local::run),
    ("large-files", transfer::large_files),
    ("small-files", transfer::small_files),
    ("reconcile", scale::reconcile),
    ("large", scale::large_ledger),
    ("migration", migration::million),
    ("takeover", cluster::takeover),
    ("cluster", cluster::throughput),
];

fn main() -> ExitCode {
    let wanted: Vec<String> = env::args().skip(1).collect();
    if let Some(unknown) = wanted
        .iter()
        .find(|word| !PARTS.iter().any(|(name, _)| name == word))
    {
        let names: Vec<_> = PARTS.iter().map(|(name, _)| *name).collect();
        eprintln!(
            "there is no part {unknown:?}; the parts are {}",
            names.join(", ")
        );
        return ExitCode::from(2);
    }
    if cfg!(debug_assertions) {
        println!("This is a debug build, so its figures mean little; use `make bench`.");
    }
    println!("Names and ids are {}.", *KEYS);
    let mut figures = Figures::default();
    for (name, part) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            println!("\n{name}");
            part(&mut figures);
        }
    }
    println!("\nwrote {}", figures.save().display());
    ExitCode::SUCCESS
}
