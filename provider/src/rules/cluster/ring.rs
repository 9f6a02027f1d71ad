//! Which member should do a shared plugin's work. The ring only proposes: the owner is
//! in the intent's row, so members whose rings disagree for a moment do no harm.
//!
//! It is rendezvous hashing. Each member scores each key and the highest wins, which
//! gives even shares, and an arrival or departure moves only that member's own.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{IntentId, Member, MemberName, MemberState, PluginName};

/// How many members watch each lease.
const WATCHERS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ring {
    active: BTreeSet<MemberName>,
    takers: BTreeMap<PluginName, Vec<(u64, MemberName)>>,
}

impl Ring {
    pub fn of<'a>(members: impl IntoIterator<Item = &'a Member>) -> Self {
        let mut ring = Self::default();
        let is_active = |member: &&Member| member.state == MemberState::Active;
        for member in members.into_iter().filter(is_active) {
            ring.active.insert(member.name.clone());
            for plugin in member.plugins.iter().filter(|_| !member.draining) {
                let taker = (hash(member.name.as_str().as_bytes()), member.name.clone());
                ring.takers.entry(plugin.clone()).or_default().push(taker);
            }
        }
        ring
    }

    /// Who should own an intent. Nobody, if no member can reach its plugin.
    pub fn proposes(&self, plugin: &PluginName, intent: IntentId) -> Option<&MemberName> {
        self.winner(plugin, intent.0.as_bytes())
    }

    /// Who reconciles a plugin at each interval.
    pub fn reconciler(&self, plugin: &PluginName) -> Option<&MemberName> {
        self.winner(plugin, plugin.as_str().as_bytes())
    }

    /// A member's part of the new work, if every shared plugin had as much as the others.
    pub fn share(&self, member: &MemberName) -> f64 {
        let has_it = |takers: &&Vec<(u64, MemberName)>| takers.iter().any(|(_, it)| it == member);
        let parts = self.takers.values().filter(has_it);
        let sum = parts.fold(0.0, |sum, takers| sum + 1.0 / takers.len() as f64);
        sum / self.takers.len().max(1) as f64
    }

    /// The members whose leases this one watches: the next few by name. If all of a
    /// member's watchers die with it, whoever marks those comes to watch it.
    pub fn watched_by<'a>(&'a self, me: &'a MemberName) -> impl Iterator<Item = &'a MemberName> {
        let around = self.active.range(me..).chain(self.active.range(..me));
        around.filter(move |name| *name != me).take(WATCHERS)
    }

    fn winner(&self, plugin: &PluginName, key: &[u8]) -> Option<&MemberName> {
        let key = hash(key);
        let takers = self.takers.get(plugin)?.iter();
        let scores = takers.map(|(member, name)| (mix(member ^ key), name));
        scores.max().map(|(_, name)| name)
    }
}

/// 64-bit FNV-1a, mixed. Members of different versions must agree, so this never changes.
fn hash(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    mix(bytes.iter().fold(0xcbf2_9ce4_8422_2325, step))
}

/// SplitMix64's finalizer.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::model::{Boot, Time};

    const KEYS: u128 = 20_000;

    fn plugin() -> PluginName {
        "san".parse().unwrap()
    }

    fn members(count: usize) -> Vec<Member> {
        let member = |n| {
            let (id, at) = (String::new(), Time(0));
            Member {
                state: MemberState::Active,
                plugins: [plugin()].into(),
                ..Member::new(format!("node-{n}").parse().unwrap(), Boot { id, at })
            }
        };
        (0..count).map(member).collect()
    }

    /// Consecutive ids, which are the hardest to spread.
    fn owners(members: &[Member]) -> Vec<String> {
        let ring = Ring::of(members);
        let owner = |key| ring.proposes(&plugin(), IntentId(Uuid::from_u128(key)));
        (0..KEYS)
            .map(|key| owner(key).unwrap().to_string())
            .collect()
    }

    #[test]
    fn the_hash_never_changes() {
        assert_eq!(hash(b"node-0"), 0x39d5_7125_ce55_4e2b);
        let owners = owners(&members(5))[..16].concat().replace("node-", "");
        assert_eq!(owners, "4144012224422424");
    }

    #[test]
    fn shares_are_even_and_an_arrival_takes_only_its_own() {
        for count in [2, 3, 10] {
            let (before, after) = (owners(&members(count - 1)), owners(&members(count)));
            for member in members(count) {
                let won = after.iter().filter(|it| *it == member.name.as_str());
                let of_fair = (won.count() * count) as f64 / KEYS as f64;
                assert!((0.92..1.08).contains(&of_fair), "{of_fair} with {count}");
            }
            let joining = format!("node-{}", count - 1);
            let stayed = |(old, new): (&String, &String)| old == new || *new == joining;
            assert!(before.iter().zip(&after).all(stayed));
        }
    }

    #[test]
    fn only_active_undrained_members_that_reach_the_plugin_get_its_work() {
        let mut members = members(4);
        members[0].state = MemberState::Unreachable;
        members[1].draining = true;
        members[2].plugins.clear();
        assert!(owners(&members).iter().all(|owner| owner == "node-3"));
    }

    #[test]
    fn every_active_member_has_three_watchers() {
        let members = members(7);
        let ring = Ring::of(&members);
        for watched in &members {
            let watches = |it: &&Member| ring.watched_by(&it.name).any(|n| *n == watched.name);
            assert_eq!(members.iter().filter(watches).count(), 3);
        }
    }
}
