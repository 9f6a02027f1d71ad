//! The messages of the `diskward.v1` API.
//!
//! Any release may add fields to a message and variants to an enum. So that this breaks nobody,
//! build messages with `..Default::default()` and take them apart with `..`.
//!
//! Call the API through [`Client`](crate::client::Client). The generated `diskward_client` is
//! hidden, and not covered by any compatibility promise.

#![allow(clippy::large_enum_variant, reason = "generated")]

mod json;

tonic::include_proto!("diskward.v1");

/// The metadata key of a refusal's stable word.
pub(crate) const CODE_KEY: &str = "diskward-code";
/// The metadata key that marks a refusal as "not now", and says when to try again.
pub(crate) const RETRY_AFTER_KEY: &str = "diskward-retry-after-ms";
/// The metadata key of the current epoch, on a `stale_epoch` refusal.
pub(crate) const EPOCH_KEY: &str = "diskward-epoch";

/// The most ids that one `ReconcileOperations` may ask about.
pub(crate) const MAX_RECONCILED_IDS: usize = 1000;

pub(crate) const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("diskward");

/// Metadata that has GetStatus answer at once with nothing, where it would wait for every plugin.
pub(crate) const PING: &str = "diskward-ping";
