//! Records are kept by *site*: a plugin's name and, with the scope `node`, a member. A change
//! of name or scope in the configuration therefore strands them, until they are moved.

mod import;
mod moving;
mod place;
pub mod settings;
mod stranded;

pub use self::{
    import::{JoiningMember, import},
    moving::{move_records, origins},
    place::Tally,
    stranded::{Stranded, stranded},
};
