//! Comparing the records with what is mounted.

pub mod checks;
pub mod containers;
pub mod elsewhere;
pub mod guard;
pub mod notes;
pub mod strays;
