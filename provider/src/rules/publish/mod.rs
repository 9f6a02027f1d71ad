//! Attach, stage and publish: doing, undoing and repairing them.

pub mod attachment;
pub mod binds;
pub mod bring_up;
pub mod detach;
pub mod evict;
pub mod health;
pub mod hold;
pub mod loose;
pub mod mounts;
pub mod release;
pub mod steps;
pub mod strays;
pub mod teardown;
pub mod terms;
pub mod topology;
pub mod unpublish;
pub mod users;
