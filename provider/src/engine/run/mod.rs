//! Taking requests in, and running their work.

mod calls;
mod dry_run;
mod operations;
mod peers;
mod prune;
mod resume;
mod sequences;
mod signals;
mod updates;
mod worker;

pub use self::{
    operations::{Change, Follower, Intake, Mode},
    peers::PeerNews,
    updates::{Delivery, HEARTBEAT, Subscription},
    worker::Workers,
};
