//! What every kind of work shares. It imports no other rules.

pub mod calendar;
pub mod claims;
pub mod cx;
pub mod env;
pub mod events;
pub mod formats;
pub mod job;
pub mod kind;
pub mod lookup;
pub mod operations;
pub mod plugins;
pub mod queue;
pub mod start;
pub mod turns;
pub mod verdict;

pub use self::{
    claims::Cleanup, cx::Cx, env::*, job::*, kind::*, operations::Ending, start::*, verdict::*,
};
