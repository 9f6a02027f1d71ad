//! Releasing the mounts for which no Unmount will come.
//!
//! A mount is stale when no process has the volume in its mount table, and the last
//! Mount is `release_after` old, which gives its container time to start.

use std::{collections::HashSet, convert::Infallible, future::pending};

use tokio::time::{Instant, sleep, timeout};

use super::{
    Call, FrontEnd, Result, SHORT_WAIT,
    caller::Caller,
    holder,
    mount_state::{MountState, mounted_here},
    users::Use,
};
use crate::{
    engine::DiskView,
    model::{AssetId, Hold, HolderName, Publication, Reason, Release, refuse},
};

pub async fn release_periodically(front: &FrontEnd) -> Infallible {
    let mut unused = HashSet::new();
    let mut interval = front.config.release_after;
    while front.gate.opened().await.is_some() {
        let round = async {
            let call = front.call(SHORT_WAIT).await?;
            interval = call.config.release_after;
            call.sweep(&unused).await
        };
        unused = round.await.unwrap_or_else(|failure| {
            tracing::warn!("cannot look for stale container mounts: {failure}");
            HashSet::new()
        });
        sleep(interval).await;
    }
    pending().await
}

impl Call<'_> {
    /// Releases what the round before also found unused, so that a slow publish
    /// is kept for a while after it has finished. Returns what is unused now.
    async fn sweep(&self, before: &HashSet<AssetId>) -> Result<HashSet<AssetId>> {
        let mounted = mounted_here(&self.engine).await?;
        self.mount_states.prune(&mounted, self.config.release_after);
        let mut unused = HashSet::new();
        if mounted.is_empty() {
            return Ok(unused);
        }
        let looked_at = Instant::now();
        let uses = mounted.iter().zip(self.uses_of(&mounted).await);
        for (here, _) in uses.filter(|(_, it)| *it == Some(Use::Unused)) {
            unused.insert(here.disk.id);
            let lock = self.mount_states.of(here.disk.id);
            if let Ok(mut state) = lock.try_lock()
                && before.contains(&here.disk.id)
                && looked_at.duration_since(state.mounted_at) >= self.config.release_after
            {
                let mut holders: Vec<_> = holder::of_engines(here).collect();
                // Podman starts containers on a path that it was given, without asking again.
                holders.retain(|it| !holder::is_podman(it) || state.unanswered.is_some());
                self.release_stale(here, holders, &mut state).await?;
            }
        }
        Ok(unused)
    }

    /// An engine removes only a volume that none of its containers names. Whatever it
    /// still has mounted is stale, then, but another engine's mount need not be.
    pub(super) async fn release_for_removal(&self, view: &DiskView) -> Result<()> {
        let at = &view.disk.at;
        let lock = self.mount_states.of(at.id);
        let Ok(mut state) = timeout(SHORT_WAIT, lock.lock()).await else {
            refuse!(
                Reason::Held,
                "{at} is being mounted for a container; remove that first"
            );
        };
        self.front.attempts.undo(&self.engine, at.id).await?;
        let view = self.get(&at.name).await?;
        let Some(here) = self.here(&view) else {
            return Ok(());
        };
        let holders: Vec<_> = holder::of_engines(here).collect();
        // With any other holder the destroy is refused, and must then have changed nothing.
        let all = view.publications.iter().flat_map(Publication::active);
        let Some(first) = holders.first().filter(|_| holders.len() == all.count()) else {
            return Ok(());
        };
        let by_hand = format!("`diskward disk unpublish {} --holder {first}`", at.name);
        let is_unanswered = |(holder, hold): (_, &Hold)| {
            hold.count == 1 && holder::is_podman(holder) && state.unanswered.is_some()
        };
        let since_mount = state.mounted_at.elapsed();
        let grace = self.config.release_after.saturating_sub(since_mount);
        match self.use_of(here).await {
            Some(Use::By(user)) => refuse!(
                Reason::Held,
                "{at} is in use by {user}; stop its container first"
            ),
            Some(Use::Unknown(why)) => refuse!(
                Reason::Held,
                "{at} is held by {first}, and may be in use ({why}); if it is not, {by_hand} releases it"
            ),
            Some(Use::Unused) | None => {}
        }
        if !grace.is_zero() && !here.active().all(is_unanswered) {
            refuse!(
                Reason::Held,
                "{at} is held by {first}, whose container may be starting; try again in {}s, or release it with {by_hand}",
                grace.as_secs() + 1
            );
        }
        self.release_stale(here, holders, &mut state).await
    }

    /// Releases an engine's own mounts of a disk that stays. One that a container may be
    /// using is another instance's, whose Unmount is still to come.
    pub(super) async fn release_unused(&self, by: Caller, view: &DiskView) -> Result<()> {
        let lock = self.mount_states.of(view.disk.at.id);
        let Ok(mut state) = timeout(SHORT_WAIT, lock.lock()).await else {
            return Ok(());
        };
        let view = self.get(&view.disk.at.name).await?;
        let Some(here) = self.here(&view) else {
            return Ok(());
        };
        let mut holders = holder::of_engines(here).collect::<Vec<_>>();
        holders.retain(|holder| by.owns(holder));
        if holders.is_empty() || self.may_be_in_use(&view).await {
            return Ok(());
        }
        self.release_stale(here, holders, &mut state).await
    }

    async fn release_stale(
        &self,
        here: &Publication,
        holders: Vec<&HolderName>,
        state: &mut MountState,
    ) -> Result<()> {
        for holder in holders {
            let name = self.engine.name_of(here.disk).await;
            self.release(name.clone(), holder.clone(), Release::All)
                .await?;
            if holder::is_podman(holder) {
                state.unanswered = None;
            }
            tracing::info!(disk = %name, %holder, "released a mount that no container uses");
        }
        Ok(())
    }
}
