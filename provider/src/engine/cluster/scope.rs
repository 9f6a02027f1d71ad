//! Records and members that disagree with this member's configuration.

use std::{collections::BTreeSet, sync::Arc};

use uuid::Uuid;

use crate::{
    engine::{Engine, Hosted, Notice, Problem, Survey},
    ledger::Tx,
    model::{
        Catalog, Difference, Member, MemberName, MemberState, Origin, PluginName, Read, Reason,
        Result, Site, Time, refuse,
    },
    rules::{
        Env,
        scope::{self, Stranded, settings},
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
            let context = self.context(Uuid::now_v7(), None);
            self.ledger.rehearse(context.bind(rule)).await?
        } else {
            self.transact(rule).await?
        };
        if !dry_run {
            for from in origins {
                tracing::info!(%from, to = %hosted.site, "moved a plugin's records");
            }
        }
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
        let (config, began) = (self.config(), self.clock.now());
        let survey = Survey {
            ledger: &self.ledger,
            clock: &self.clock,
            catalog: Arc::new(config.catalog.clone()),
            site: from,
            plugin: &hosted.plugin,
        };
        let (_, problems) = survey.preview().await?;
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

    pub(in crate::engine) async fn configuration_differences(&self) -> Result<Vec<Notice>> {
        let (config, me, now) = (self.config(), self.member(), self.clock.now());
        self.read(move |tx| {
            let mut notices = stranded(tx, &config.catalog, &me, now)?;
            let mut peers = settings::others(tx, &me)?;
            // One that is down reads its configuration again when it starts.
            peers.retain(|peer| peer.state == MemberState::Active);
            notices.extend(scopes(&config.catalog, &peers, now));
            if let Some(me) = tx.get::<Member>(me.as_str())? {
                notices.extend(profiles(&config.catalog, &me, &peers, now));
            }
            Ok(notices)
        })
        .await
    }
}

/// Records under a name or scope that the configuration no longer has.
pub(in crate::engine) fn stranded(
    tx: &impl Read,
    catalog: &Catalog,
    me: &MemberName,
    now: Time,
) -> Result<Vec<Notice>> {
    let found = scope::stranded(tx, catalog, me)?;
    Ok(found.iter().map(|it| advise(it, me, now)).collect())
}

fn advise(Stranded { site, successors }: &Stranded, me: &MemberName, now: Time) -> Notice {
    let old = &site.plugin;
    let command = |to: &Site| match to.plugin != *old {
        true => format!("diskward plugin move-records {} --from {site}", to.plugin),
        false => format!("diskward plugin move-records {old}"),
    };
    let gone =
        format!("there are records under plugin {site}, which the configuration no longer has");
    let (detail, repair) = match successors.as_slice() {
        [to] if to.plugin == *old => {
            let effect = match (&site.member, &to.member) {
                (Some(home), _) => format!(
                    "only member {home} can use those disks; move them if every member reaches the same storage"
                ),
                (None, _) => format!(
                    "their work waits; move them on the member that is to have them, which here is {me}"
                ),
            };
            let (then, now) = (settings::scope(site), settings::scope(to));
            let detail = format!(
                "its scope is {now}, but there are records from when it was {then}, and {effect}"
            );
            (detail, command(to))
        }
        [to] => (
            format!(
                "{gone}, and their work waits; move them if it is now called {}, and otherwise put it back",
                to.plugin
            ),
            command(to),
        ),
        _ => (
            format!(
                "{gone}, and their work waits; move them if it was renamed, and otherwise put it back, or forget what `diskward disk list --plugin {old}` and `diskward snapshot list --plugin {old}` show"
            ),
            format!("diskward plugin move-records NAME --from {site}"),
        ),
    };
    let plugin = match successors.as_slice() {
        [to] => &to.plugin,
        _ => old,
    };
    notice("stranded", plugin, now, detail, repair)
}

fn scopes<'a>(
    catalog: &'a Catalog,
    peers: &'a [Member],
    now: Time,
) -> impl Iterator<Item = Notice> + 'a {
    catalog.plugins.iter().filter_map(move |(name, offer)| {
        let ours = settings::scope(&offer.site);
        let differing: Vec<_> = (peers.iter())
            .filter_map(|peer| Some((peer, settings::scope(&settings::site(peer, name)?))))
            .filter(|(_, scope)| *scope != ours)
            .collect();
        let (_, theirs) = differing.first()?;
        let detail = format!(
            "its scope is {ours} here, but {theirs} on {}; give it one scope on every member, or other names where it is other storage, and reload",
            named(differing.iter().map(|(peer, _)| peer.name.as_str()))
        );
        Some(notice("scope_differs", name, now, detail, RELOAD.into()))
    })
}

fn profiles<'a>(
    catalog: &'a Catalog,
    me: &'a Member,
    peers: &'a [Member],
    now: Time,
) -> impl Iterator<Item = Notice> + 'a {
    catalog.profiles.iter().filter_map(move |(name, profile)| {
        let (mut members, mut keys) = (Vec::new(), BTreeSet::new());
        for peer in peers {
            let differing = settings::differing_keys(name, [me, peer]);
            members.extend(differing.first().map(|_| peer.name.as_str()));
            keys.extend(differing);
        }
        keys.first()?;
        let detail = format!(
            "profile {name} here differs from that on {} in: {}; make it the same on every member, or give each kind its own name, and reload",
            named(members.into_iter()),
            named(keys.into_iter())
        );
        let plugin = &profile.plugin;
        Some(notice("profile_differs", plugin, now, detail, RELOAD.into()))
    })
}

/// What remains to be done once a file has been put right.
const RELOAD: &str = "diskward config reload";

fn named<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    const SHOWN: usize = 10;
    let more = names.len().saturating_sub(SHOWN);
    let shown = names.take(SHOWN).collect::<Vec<_>>().join(", ");
    match more {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

fn notice(
    kind: &'static str,
    plugin: &PluginName,
    since: Time,
    detail: String,
    repair: String,
) -> Notice {
    Notice {
        kind,
        plugin: plugin.clone(),
        disk: None,
        volume_id: None,
        since,
        detail,
        repair,
    }
}
