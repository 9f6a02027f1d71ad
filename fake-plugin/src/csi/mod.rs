//! What each CSI call does.

mod attach;
mod checks;
mod context;
mod directories;
mod expand;
mod groups;
mod info;
mod listing;
mod publish;
mod request;
mod snapshots;
mod volumes;

pub(crate) use self::{
    context::{Context, Notes},
    request::{Request, Subject},
};

type Reply<T> = Result<T, tonic::Status>;
