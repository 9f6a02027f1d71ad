//! What is kept with the inventory besides the records: the mark, and a cluster's members.

use super::LiveInventory;
use crate::{
    engine::Engine,
    ledger::{Ledger, RestoreCheck},
    model::{Member, Read, Result},
    rules::unreported,
};

impl LiveInventory {
    /// Comes before this member joins. A member's row is never deleted, so a ledger that
    /// lacks one has lost it, and with it that member's publications.
    pub async fn restore_mark_and_members(&self, ledger: &Ledger) -> Result<()> {
        let (state_dir, member) = (self.state_dir.clone(), self.member.clone());
        let members = self.with(move |inventory| {
            RestoreCheck::restore_mark(&state_dir, member.as_ref(), inventory.dir());
            inventory.members()
        });
        // Whoever follows the ledger reports an inventory that cannot be used.
        let members = members.await.unwrap_or_default();
        if self.member.is_none() || members.is_empty() {
            return Ok(());
        }
        let expect = ledger.write(move |tx| {
            let mut lacking = members.clone();
            tx.each_intact(|member: Member| {
                lacking.remove(&member.name);
            })?;
            if lacking.is_empty() {
                return Ok(());
            }
            unreported::expect(tx, lacking, tx.clock()?)
        });
        expect.await
    }
}

impl Engine {
    pub(super) async fn copy_members(&self) -> Result<()> {
        if self.inventory.member.is_none() {
            return Ok(());
        }
        let read = self.read(|tx| {
            let mut members = unreported::awaited(tx)?;
            tx.each_intact(|it: Member| members.extend((!it.removed).then_some(it.name)))?;
            Ok(members)
        });
        let members = read.await?;
        self.inventory
            .with(move |it| it.set_members(&members))
            .await
    }
}
