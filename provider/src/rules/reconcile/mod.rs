//! Comparing the records with the plugin, and bringing back those that the ledger has lost.

pub mod findings;
pub mod recovery;
pub mod restoration;
pub mod spellings;
