//! Taking requests in, and running their work.

pub mod calls;
pub mod operations;
pub mod prune;
pub mod resume;
pub mod sequences;
pub mod signals;
pub mod updates;
pub mod worker;
