//! Moving a standalone sidecar's records into a cluster, under its name there.

use std::collections::BTreeMap;

use super::place::{Sited, Tally};
use crate::model::{
    Alias, Asset, Catalog, Claim, Driver, Event, Finding, Framework, Intent, KEY, Map, Member,
    MemberName, MemberState, MesosRecord, Operation, Pause, PluginName, Publication, Read, Reason,
    Record, Result, Sequence, Signal, Site, Time, Update, Write, refuse,
};
use crate::rules::core::lookup;

/// The member that a standalone sidecar becomes.
pub struct JoiningMember {
    pub name: MemberName,
    pub catalog: Catalog,
    /// See [`Member::settings`].
    pub settings: Map,
}

impl JoiningMember {
    /// A plugin that has left the configuration had the default scope, for all that we know.
    pub fn site(&self, plugin: &PluginName) -> Site {
        let offer = self.catalog.plugins.get(plugin);
        Site {
            plugin: plugin.clone(),
            member: offer.map_or(Some(self.name.clone()), |offer| offer.site.member.clone()),
        }
    }

    /// What it brings for each plugin that is configured or has records.
    pub fn brings(&self, from: &impl Read, now: Time) -> Result<BTreeMap<PluginName, Tally>> {
        let configured = self.catalog.plugins.keys().cloned();
        let mut tallies: BTreeMap<_, _> = configured.map(|it| (it, Tally::default())).collect();
        from.each(KEY, "", |asset: Asset| {
            let tally = tallies.entry(asset.site.plugin.clone()).or_default();
            tally.add_asset(&asset);
            Ok(())
        })?;
        from.each(KEY, "", |intent: Intent| {
            let tally = tallies.entry(intent.site.plugin.clone()).or_default();
            tally.add_intent(&intent, now);
            Ok(())
        })?;
        Ok(tallies)
    }

    fn place(&self, record: &mut impl Sited) {
        let site = self.site(&record.site().plugin);
        record.set_site(site);
    }

    fn merge<R: Sited>(&self, from: &impl Read, to: &mut impl Write) -> Result<u64> {
        let mut count = 0;
        from.each(KEY, "", |mut record: R| {
            self.place(&mut record);
            count += 1;
            record.merge(to)
        })?;
        Ok(count)
    }
}

/// Copies every record, or refuses. Returns how many, or `None` if an earlier run copied them.
pub fn import(
    from: &impl Read,
    to: &mut impl Write,
    joining: &JoiningMember,
) -> Result<Option<u64>> {
    let name = &joining.name;
    let Some(local) = from.get::<Member>(MemberName::standalone().as_str())? else {
        return Ok(Some(0));
    };
    let earlier = to.get::<Member>(name.as_str())?;
    match &earlier {
        Some(member) if member.imported == Some(local.seen_at) => return Ok(None),
        Some(member) if member.state == MemberState::Active => refuse!(
            Reason::NameTaken,
            "member {name} is active in the cluster; stop it, or choose another name"
        ),
        Some(_) | None => {}
    }
    let rename = |member: &mut MemberName| *member = name.clone();

    let named = |it: &Asset| Asset::name_key(it.at.kind, &it.at.name);
    let mut count = copy_by(from, to, Asset::BY_NAME, named, |it| joining.place(it))?;
    count += copy(from, to, |operation: &mut Operation| {
        operation.site = (operation.site.as_ref()).map(|site| joining.site(&site.plugin));
        operation.member.iter_mut().for_each(rename);
    })?;
    count += copy(from, to, |intent: &mut Intent| {
        let owner = intent.owner.iter_mut().map(|owner| &mut owner.member);
        owner.chain(&mut intent.pinned_to).for_each(rename);
        joining.place(intent);
    })?;
    count += copy(from, to, |it: &mut Publication| rename(&mut it.member))?;
    count += copy(from, to, |it: &mut MesosRecord| rename(&mut it.member))?;
    count += copy(from, to, |it: &mut Sequence| rename(&mut it.member))?;
    count += copy(from, to, |_: &mut Alias| ())?;
    count += copy(from, to, |_: &mut Framework| ())?;
    count += copy(from, to, |_: &mut Update| ())?;
    copy(from, to, |it: &mut Event| rename(&mut it.member))?;
    // What is known of a shared plugin, the cluster may know too.
    joining.merge::<Driver>(from, to)?;
    count += joining.merge::<Claim>(from, to)?;
    joining.merge::<Finding>(from, to)?;
    joining.merge::<Pause>(from, to)?;

    to.put(&Member {
        name: name.clone(),
        incarnation: (local.incarnation).max(earlier.map_or(0, |member| member.incarnation)),
        state: MemberState::Left,
        imported: Some(local.seen_at),
        settings: joining.settings.clone(),
        ..local
    })?;
    to.signal(Signal::Members);
    Ok(Some(count))
}

fn copy<R: Record>(from: &impl Read, to: &mut impl Write, adapt: impl Fn(&mut R)) -> Result<u64> {
    copy_by(from, to, KEY, R::key, adapt)
}

/// `label` gives a record's value of the index `unique`, in which the two ledgers may clash.
fn copy_by<R: Record>(
    from: &impl Read,
    to: &mut impl Write,
    unique: &'static str,
    label: impl Fn(&R) -> String,
    adapt: impl Fn(&mut R),
) -> Result<u64> {
    let (mut count, mut clashes) = (0, Vec::new());
    from.each(KEY, "", |mut record: R| {
        adapt(&mut record);
        count += 1;
        let label = label(&record);
        if to.find::<R>(unique, &label)?.is_none() {
            return to.put(&record);
        }
        clashes.push(label);
        Ok(())
    })?;
    if !clashes.is_empty() {
        refuse!(
            Reason::NameTaken,
            "the cluster already has {} of these {}, such as {}; nothing was moved, so free the names on one side, or import into an empty database",
            clashes.len(),
            R::TABLE,
            lookup::listed(clashes.iter().take(5))
        );
    }
    Ok(count)
}
