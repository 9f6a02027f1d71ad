//! Small tools that know nothing of disks.

pub mod backoff;
pub mod shared;
pub mod sync;
pub mod tls;
