//! Support for the real-process tests.
