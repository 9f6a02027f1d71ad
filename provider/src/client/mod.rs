//! A client of the sidecar that outlives its restarts and hides nothing from its caller.
//!
//! Calls are retried through "not now" answers and lost connections, and each retry is reported
//! to [`Client::on_connection`]. Until the sidecar has answered once, an unreachable address is an
//! error at once, as it is probably wrong; only a [`Subscription`] keeps trying from the start.
//!
//! ```no_run
//! use diskward::client::{Client, Error};
//! use diskward::proto::{CreateDisk, SubmitRequest, submit_request::Request};
//!
//! # async fn example() -> Result<(), Error> {
//! let client = Client::unix("/run/diskward/api.sock")?;
//! let create = CreateDisk { name: "data".into(), size_bytes: 10 << 30, ..Default::default() };
//! let request = Some(Request::CreateDisk(create));
//! let accepted = client.submit(SubmitRequest { request, ..Default::default() }).await?;
//! let ended = client.follow((&accepted).into()).end().await?;
//! println!("{:?}: {:?}", ended.state(), ended.volume_id);
//! # Ok(()) }
//! ```

mod backup;
mod calls;
mod error;
mod history;
mod link;
mod pipeline;
mod streams;
#[cfg(test)]
mod tests;

pub use self::{
    backup::Backup,
    calls::Pages,
    error::Error,
    history::Events,
    link::{Client, Connection},
    streams::{Following, Subscription},
};
