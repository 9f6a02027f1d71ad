//! Records and members that disagree with this member's configuration.

use std::collections::BTreeSet;

use crate::{
    engine::{Engine, Notice},
    model::{Catalog, Member, MemberName, MemberState, Read, Result, Site, Time},
    rules::scope::{self, Stranded, settings},
};

impl Engine {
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
pub fn stranded(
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
    Notice::new("stranded", plugin, now, detail, &repair)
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
        Some(Notice::new("scope_differs", name, now, detail, RELOAD))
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
        Some(Notice::new("profile_differs", plugin, now, detail, RELOAD))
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
