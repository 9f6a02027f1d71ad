//! `diskward plugin move-records`, for a plugin whose name or scope has changed.

use crate::{
    engine::{Engine, Hosted, Problem},
    ledger::Tx,
    model::{Difference, Origin, PluginName, Reason, Result, Site, refuse},
    rules::{
        Env,
        scope::{self, settings},
    },
};

pub struct Moved {
    pub disks: u64,
    pub snapshots: u64,
    pub unfinished: u64,
    pub scope: &'static str,
}

impl Engine {
    pub async fn move_records(
        &self,
        plugin: PluginName,
        from: Option<Origin>,
        dry_run: bool,
    ) -> Result<Moved> {
        let setup = self.setup();
        let Some(hosted) = setup.plugins.get(&plugin) else {
            refuse!(
                Reason::InvalidArgument,
                "there is no plugin {plugin}; name it as it is configured now, and give its earlier name with --from"
            );
        };
        self.unless_stopping(hosted.plugin.wait_for_start()).await?;
        let (config, me) = (setup.config.clone(), self.member());
        let (to, origin) = (hosted.site.clone(), from.clone());
        let origins = self
            .read(move |tx| scope::origins(tx, &config.catalog, &me, &to, origin.as_ref()))
            .await?;
        for site in &origins {
            self.unless_stopping(self.check_same_storage(hosted, site))
                .await??;
        }

        let has_mesos = setup.config.mesos.is_some();
        let rule = move |tx: &mut Tx<'_>, env: &Env<'_>| {
            scope::move_records(tx, env, &plugin, from.as_ref(), has_mesos)
        };
        let tally = if dry_run {
            self.rehearse(rule).await?
        } else {
            let tally = self.transact(rule).await?;
            for from in origins {
                tracing::info!(%from, to = %hosted.site, "moved a plugin's records");
            }
            tally
        };
        Ok(Moved {
            disks: tally.disks,
            snapshots: tally.snapshots,
            unfinished: tally.unfinished,
            scope: match setup.config.cluster {
                Some(_) => settings::scope(&hosted.site),
                None => "node",
            },
        })
    }

    /// One driver can serve two stores, and the wrong one would answer OK to our deletes.
    async fn check_same_storage(&self, hosted: &Hosted, from: &Site) -> Result<()> {
        let began = self.clock.now();
        let (_, problems) = self.comparison(from, &hosted.plugin).preview().await?;
        for problem in problems {
            // What was missing already is no sign of other storage.
            if let Problem::Finding(Some(asset), finding) = problem
                && let Difference::Missing { .. } = &finding.difference
                && finding.since >= began
            {
                refuse!(
                    Reason::WrongState,
                    "plugin {} does not have {} of {asset}, so it may be other storage than {from}; nothing was moved, and if only that one is gone or elsewhere, use `diskward {} forget {}` first",
                    hosted.site,
                    finding.object,
                    asset.kind,
                    asset.name
                );
            }
        }
        Ok(())
    }
}
