//! Records are kept by *site*: a plugin's name and, with the scope `node`, a member. A change
//! of name or scope in the configuration therefore strands them, until they are moved.

mod moving;
pub(super) mod place;
pub mod settings;
mod stranded;

pub use self::{
    moving::{Origin, move_records, origins},
    place::Tally,
    stranded::{Stranded, stranded},
};
pub use super::import::Newcomer;
