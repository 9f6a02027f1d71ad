//! What it takes to put each kind of record under another site, for an import or a move.

use serde::Serialize;

use crate::model::{
    Asset, AssetKind, Claim, ClaimState, Driver, Finding, Intent, KeyPart, Pause, Read, Reason,
    Record, Result, Site, Time, Write, refuse,
};

/// A record that belongs to a site.
pub trait Sited: Record {
    fn site(&mut self) -> &mut Site;

    fn set_site(&mut self, site: Site) {
        *self.site() = site;
    }

    /// Writes it at its new site, which may have a record about the same thing.
    fn merge(self, tx: &mut impl Write) -> Result<()> {
        tx.put(&self)
    }
}

impl Sited for Asset {
    fn site(&mut self) -> &mut Site {
        &mut self.site
    }
}

/// Its owner and any call under way stay. The answer is recorded against the intent as it
/// then is, and only after that does the work pass to another member.
impl Sited for Intent {
    fn site(&mut self) -> &mut Site {
        &mut self.site
    }

    fn set_site(&mut self, site: Site) {
        if let Some(deletion) = self.work.as_delete_mut() {
            deletion.object.site = site.clone();
        }
        let is_sites_pin = !self.work.needs_its_node() && self.pinned_to == self.site.member;
        let kept = self.pinned_to.take().filter(|_| !is_sites_pin);
        self.pinned_to = kept.or(site.member.clone());
        self.site = site;
    }
}

impl Sited for Claim {
    fn site(&mut self) -> &mut Site {
        &mut self.object.site
    }

    /// A volume that one site holds was untracked to the other, and may have been ignored there.
    fn merge(self, tx: &mut impl Write) -> Result<()> {
        let key = self.key();
        let there = tx.get::<Claim>(&key)?;
        let theirs = there.as_ref().and_then(|it| user(tx, it));
        if let Some((theirs, ours)) = theirs.zip(user(tx, &self)) {
            refuse!(
                Reason::VolumeTaken,
                "{} of plugin {} would belong to both {theirs} and {ours}; nothing was moved, so forget one of the two first, or let the delete end",
                self.object,
                self.object.site
            );
        }
        let spared = self.spared || there.as_ref().is_some_and(|there| there.spared);
        let weight = |claim: &Claim| (is_used(claim), claim.spared);
        let kept = match there {
            Some(there) if weight(&there) >= weight(&self) => there,
            // Any finding described the claim that this one replaces.
            Some(_) | None => tx.delete::<Finding>(&key).map(|()| self)?,
        };
        tx.put(&Claim { spared, ..kept })
    }
}

pub fn is_used(claim: &Claim) -> bool {
    matches!(claim.state, ClaimState::Held(_) | ClaimState::Deleting(_))
}

/// What holds the claim's object, if anything does.
fn user(tx: &impl Read, claim: &Claim) -> Option<String> {
    match &claim.state {
        ClaimState::Held(asset) => Some(crate::rules::name(tx, *asset).to_string()),
        ClaimState::Deleting(_) => Some("a delete that is under way".to_owned()),
        ClaimState::Deleted(_) | ClaimState::Released | ClaimState::Ignored => None,
    }
}

/// These go after the claims.
impl Sited for Finding {
    fn site(&mut self) -> &mut Site {
        &mut self.object.site
    }

    fn merge(self, tx: &mut impl Write) -> Result<()> {
        let state = tx.get::<Claim>(&self.key())?.map(|claim| claim.state);
        match (self.difference.asset(), state) {
            // The new site has a record of what the old one did not.
            (None, Some(ClaimState::Held(_) | ClaimState::Deleting(_) | ClaimState::Ignored)) => {
                Ok(())
            }
            _ => tx.put(&self),
        }
    }
}

impl Sited for Driver {
    fn site(&mut self) -> &mut Site {
        &mut self.site
    }

    fn merge(self, tx: &mut impl Write) -> Result<()> {
        check_driver(tx, &self, &self.site)?;
        match tx.get::<Driver>(&self.key())? {
            Some(_) => Ok(()),
            None => tx.put(&self),
        }
    }
}

pub fn check_driver(tx: &impl Read, ours: &Driver, to: &Site) -> Result<()> {
    match tx.get::<Driver>(&to.key())? {
        Some(known) if known.name != ours.name => refuse!(
            Reason::WrongState,
            "plugin {to} is driver {}, but these records came from {}; nothing was moved, so choose a name or scope that has their driver, or has none yet",
            known.name,
            ours.name
        ),
        Some(_) | None => Ok(()),
    }
}

impl Sited for Pause {
    fn site(&mut self) -> &mut Site {
        &mut self.site
    }
}

/// What an operator is told of the records that move.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Tally {
    pub disks: u64,
    pub snapshots: u64,
    /// Pending operations and leftovers.
    pub unfinished: u64,
}

impl Tally {
    pub fn add_asset(&mut self, asset: &Asset) {
        match asset.at.kind {
            AssetKind::Disk => self.disks += 1,
            AssetKind::Snapshot | AssetKind::Group => self.snapshots += 1,
        }
    }

    pub fn add_intent(&mut self, intent: &Intent, now: Time) {
        let is_listed = intent.operation.is_some() || intent.reported_leftover(now).is_some();
        self.unfinished += u64::from(is_listed);
    }
}
