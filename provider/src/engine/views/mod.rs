//! What callers are shown. Nothing here changes a record.

mod listing;
mod operations;
mod problems;
mod report;
mod stuck;
mod waits;

pub use self::{
    listing::{DiskView, SnapshotView},
    problems::{Notice, Problem, is_lost},
    report::{Report, Summary},
    waits::{Forecast, LeftoverView, OperationView, Viewer},
};
