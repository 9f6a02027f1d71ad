//! Comparing the records with what each plugin has, and with the configuration.

mod abnormal;
mod comparison;
mod configuration;
mod move_records;
mod offline;
mod rounds;
mod shared_directories;

pub use self::offline::reconcile_offline;
