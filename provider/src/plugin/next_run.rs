//! Getting a supervised plugin's next run ready, while an earlier one may still be working.

use std::{io, sync::atomic::Ordering, time::Duration};

use tokio::time::{sleep, timeout};

use super::{Plugin, image::Store};
use crate::{
    config::{Command, find_program},
    host::blocking,
    model::Text,
    support::backoff::doubling,
};

impl Plugin {
    pub(super) fn store(&self) -> Store {
        Store::of(&self.supervision.state_dir, &self.name)
    }

    /// Whether a run could start without a look-up.
    pub(super) fn has_image(&self, command: &Command) -> bool {
        command.container().is_none_or(|it| {
            self.has_newest_image.load(Ordering::Relaxed) && self.store().has(&it.image)
        })
    }

    /// Does what can fail or take long before a run. A crash alone never brings a new image.
    pub(super) async fn prepare(
        &self,
        command: &Command,
        show: impl Fn(&str) + Sync,
    ) -> io::Result<()> {
        let checked = command.clone();
        blocking(move || find_program(&checked)).await?;
        let Some(container) = command.container() else {
            return Ok(());
        };
        if !rustix::process::geteuid().is_root() {
            return Err(io::Error::other("only root can run an image"));
        }

        let report = |progress: String| {
            tracing::info!("{}", Text::new(&progress));
            self.log.event(&progress);
            show(&progress);
        };
        if !self.has_image(command) {
            self.store().update(&container.image, &report).await?;
            self.has_newest_image.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Completes if a run is `outdated`, once its successor's image is here and it is `idle`.
    pub(super) async fn replaceable(
        &self,
        command: &Command,
        run: String,
        outdated: Option<&str>,
        idle: impl Future<Output = ()>,
    ) {
        let Some(why) = outdated else {
            return std::future::pending().await;
        };
        let say = |obstacle: &str| {
            let text = Text::new(format!("{why}, but its {run} {obstacle}"));
            self.outdated.send_replace(Some(text.clone()));
            text
        };
        let mut backoff = doubling(Duration::from_secs(1), Duration::from_mins(1));
        while !self.has_image(command) {
            let show = |state: &str| say(&format!("runs until the new image is here: {state}"));
            if let Err(error) = self.prepare(command, |it| drop(show(it))).await {
                tracing::warn!(why = %show(&error.to_string()), "the plugin is outdated");
                sleep(backoff.pause_after(Duration::ZERO)).await;
            }
        }
        let (name, mut idle) = (&self.name, std::pin::pin!(idle));
        let why = say(&format!(
            "serves mounts, and is replaced only once they are unpublished, or by `diskward plugin restart {name}`"
        ));
        if timeout(Duration::from_secs(1), &mut idle).await.is_err() {
            tracing::warn!(%why, "the plugin is outdated");
            idle.await;
        }
    }
}
