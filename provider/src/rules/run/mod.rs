//! The loop that every operation goes through.

pub mod accept;
pub mod advance;
pub mod attempts;
pub mod cancel;
pub mod dry_run;
pub mod frameworks;
pub mod kinds;
pub mod procedure;
pub mod request;
pub mod retention;
pub mod sequence;
pub mod worker;
