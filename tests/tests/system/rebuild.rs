//! A ledger that was lost or is out of date: stray mounts, and getting the records back.
