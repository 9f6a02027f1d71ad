//! Small tools that know nothing of disks.

pub mod backoff;
pub mod parse;
pub mod shared;
pub mod sync;
pub mod text;
pub mod tls;
