//! Comparing the records with what each plugin has.

pub mod notices;
pub mod offline;
pub mod rounds;
pub mod shared_directories;
pub mod survey;
