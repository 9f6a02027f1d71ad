//! Snapshots on a schedule.
//!
//! A schedule falls due in *rounds*, however late it is looked at, and each of its disks owes one
//! snapshot for the latest. A member claims that in a transaction, submits it, and reports back.

mod attempts;
mod pruning;
mod rounds;
mod state;

pub use self::{
    attempts::{Report, Shot, report},
    rounds::{plan, select},
    state::{ScheduleState, state},
};
