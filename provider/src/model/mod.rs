//! Names, records and errors: the words that every other module shares.

mod asset;
mod asset_ref;
mod call;
mod catalog;
mod claim;
mod class;
mod driver;
mod error;
mod event;
mod finding;
mod framework;
mod growth;
mod health;
mod intent;
mod key;
mod labels;
mod layout;
mod member;
mod mesos;
mod method;
mod mount_report;
mod name_format;
mod names;
mod operation;
mod order;
mod overcommit;
mod phrase;
mod publication;
mod quirks;
mod record;
mod recovery;
mod request;
mod schedule;
mod secrets;
mod sequence;
mod size;
mod step;
mod terms;
mod time;
mod topology;
mod transaction;
mod transfer;
mod trash;
mod work;

pub use self::{
    asset::*, asset_ref::*, call::*, catalog::*, claim::*, class::*, driver::*, error::*, event::*,
    finding::*, framework::*, growth::*, health::*, intent::*, key::*, labels::*, layout::*,
    member::*, mesos::*, method::*, mount_report::*, name_format::*, names::*, operation::*,
    order::*, overcommit::*, phrase::*, publication::*, quirks::*, record::*, recovery::*,
    request::*, schedule::*, secrets::*, sequence::*, size::*, step::*, terms::*, time::*,
    topology::*, transaction::*, transfer::*, trash::*, work::*,
};
pub use crate::support::text::Text;

/// String pairs, ordered so that equal maps are stored and sent alike.
pub type Map = std::collections::BTreeMap<String, String>;

/// Lets stored records leave out what is unset.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
