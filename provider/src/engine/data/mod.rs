//! The background work that keeps data and moves it: schedules, the trash, and copies.

mod copying;
mod schedules;
mod trash;

pub use self::{copying::CopyReport, trash::TrashView};
