//! Names, records and errors: the words that every other module shares.

mod asset;
mod call;
mod catalog;
mod claim;
mod class;
mod driver;
mod error;
mod finding;
mod framework;
mod intent;
mod key;
mod layout;
mod member;
mod mesos;
mod method;
mod name_format;
mod names;
mod operation;
mod publication;
mod quirks;
mod records;
mod recovery;
mod request;
mod sequence;
mod sight;
mod size;
mod time;
mod work;

pub use self::{
    asset::*, call::*, catalog::*, claim::*, class::*, driver::*, error::*, finding::*,
    framework::*, intent::*, key::*, layout::*, member::*, mesos::*, method::*, name_format::*,
    names::*, operation::*, publication::*, quirks::*, records::*, recovery::*, request::*,
    sequence::*, sight::*, size::*, time::*, work::*,
};
pub use crate::support::text::Text;

/// String pairs, ordered so that equal maps are stored and sent alike.
pub type Map = std::collections::BTreeMap<String, String>;

/// Lets stored records leave out what is unset.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
