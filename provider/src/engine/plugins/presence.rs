//! Asking a plugin whether it has a volume or snapshot that is not on record.

use crate::{
    engine::Engine,
    model::{Asset, AssetKind, Reason, Request, Result, Submission, refuse},
    plugin::{Coverage, Presence, Unlisted},
    rules,
    support::sync::lock,
};

impl Engine {
    /// For something that the latest listing did not show.
    pub(in crate::engine) async fn presence(&self, asset: &Asset) -> Presence {
        let setup = self.setup();
        let Some(hosted) = setup.plugins.values().find(|it| it.site == asset.site) else {
            return Presence::Unsupported;
        };
        let (catalog, spec) = (&setup.config.catalog, &asset.spec);
        let secrets = catalog.secrets_for(&spec.secrets, &asset.site.plugin, spec.profile.as_ref());
        let is_complete = lock(&hosted.last_round).as_ref().is_some_and(|round| {
            let summary = match asset.at.kind {
                AssetKind::Disk => &round.volumes,
                AssetKind::Snapshot | AssetKind::Group => &round.snapshots,
            };
            summary.coverage == Coverage::Complete
        });
        let unlisted = is_complete.then_some(Unlisted { listed: None });
        hosted.plugin.look_up(asset, &secrets, unlisted).await
    }

    /// Refuses to adopt a snapshot that its plugin denies having, or cannot be asked about now.
    pub(in crate::engine) async fn check_snapshot_exists(
        &self,
        submission: &Submission,
    ) -> Result<()> {
        if !matches!(&submission.request, Request::AdoptSnapshot(_)) {
            return Ok(());
        }
        let submission = submission.clone();
        let rehearsal = self.rehearse(move |tx, env| {
            let operation = rules::accept(tx, env, &submission)?.operation;
            let new = operation.asset.as_ref().filter(|at| at.id.0 == env.nonce);
            Ok(new.map(|at| rules::asset(tx, at.id)).transpose()?.flatten())
        });
        let Some(snapshot) = rehearsal.await? else {
            return Ok(());
        };
        let site = &snapshot.site;
        match self.presence(&snapshot).await {
            Presence::Present(_) | Presence::Unsupported | Presence::Unreliable => Ok(()),
            Presence::Absent | Presence::ProbablyAbsent => refuse!(
                Reason::NotFound,
                "plugin {site} has no snapshot with that id; `diskward reconcile` shows those that it has"
            ),
            Presence::Unknown(why) => refuse!(
                Reason::WrongState,
                "plugin {site} could not be asked about the snapshot ({why}); try again when it answers"
            ),
        }
    }
}
