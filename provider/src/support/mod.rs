//! General utilities that have nothing to do with storage.

pub mod backoff;
pub mod blocking;
pub mod parse;
pub mod shared;
pub mod sync;
pub mod text;
pub mod tls;
