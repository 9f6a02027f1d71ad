//! Recording which secrets a disk uses, where its stored record does not say.

use std::sync::Arc;

use crate::{engine::Engine, rules};

impl Engine {
    /// If it fails, the next start tries again. Until then such records follow their profile.
    pub(in crate::engine) async fn record_secrets(self: Arc<Self>) {
        let mut after: Option<String> = None;
        loop {
            let page =
                self.transact(move |tx, env| rules::secrets::record(tx, env, after.as_deref()));
            after = match page.await {
                Ok(None) => return,
                Ok(next) => next,
                Err(error) => {
                    return tracing::warn!("cannot record which secrets older disks use: {error}");
                }
            };
        }
    }
}
