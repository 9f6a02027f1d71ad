//! Keeping the state directory private, at the start and while the sidecar runs.

use std::{convert::Infallible, sync::Arc, time::Duration};

use crate::{
    config::Config,
    engine::Engine,
    host::{self, permissions},
};

const INTERVAL: Duration = Duration::from_secs(1);

pub async fn enforce(config: &Config) {
    let _ = restrict(config, host::TIMEOUT)
        .await
        .inspect_err(|why| report(why));
}

/// For what a person or a plugin puts there later.
pub async fn keep_enforcing(engine: Arc<Engine>) -> Infallible {
    let mut reported = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        // With a timeout, a hung file system would cost a thread in every round.
        let found = restrict(&engine.config(), Duration::MAX).await.err();
        if let Some(why) = found.as_ref().filter(|_| found != reported) {
            report(why);
        }
        reported = found;
    }
}

fn report(why: &str) {
    tracing::warn!(
        "{why}; until that is fixed, other users may be unable to reach their disks, or able to read the state directory"
    );
}

async fn restrict(config: &Config, limit: Duration) -> Result<(), String> {
    let (dir, mount_root) = (config.state_dir.clone(), config.catalog.mount_root.clone());
    let ended = host::blocking_for(limit, move || permissions::restrict(&dir, &mount_root)).await;
    ended.map_err(|error| format!("cannot check state_dir and mount_root: {error}"))?
}
