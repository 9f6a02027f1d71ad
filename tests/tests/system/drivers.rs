//! Drivers that behave as real ones do.
