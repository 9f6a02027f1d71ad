//! Acting on what other members have committed. The records that their signals name are read
//! together, since each read is a round trip.

use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::{Arc, Mutex},
};

use tokio::sync::Notify;

use super::operations::Change;
use crate::{
    engine::Engine,
    ledger::{Lookup, Tx},
    model::{Asset, Intent, IntentId, KeyPart, Operation, OperationKey, Read, Result},
    support::sync::lock,
};

#[derive(Default)]
pub struct PeerNews {
    unread: Mutex<Named>,
    has_come: Notify,
}

#[derive(Clone, Default)]
struct Named {
    /// Offered to this member.
    intents: HashSet<IntentId>,
    /// Waited for here.
    operations: HashSet<OperationKey>,
}

impl PeerNews {
    pub fn offer(&self, intent: IntentId) {
        lock(&self.unread).intents.insert(intent);
        self.has_come.notify_one();
    }

    pub fn change(&self, operation: OperationKey) {
        lock(&self.unread).operations.insert(operation);
        self.has_come.notify_one();
    }
}

impl Engine {
    pub(in crate::engine) async fn follow_peers(self: Arc<Self>) {
        loop {
            self.peer_news.has_come.notified().await;
            let named = mem::take(&mut *lock(&self.peer_news.unread));
            let wanted = named.clone();
            let read = self.ledger.read_for_writer(move |tx| read(tx, &wanted));
            // After a failure, each reads for itself and meets it there.
            let mut found = read.await.unwrap_or_default();
            named.intents.into_iter().for_each(|id| self.wake(id));
            for key in &named.operations {
                match found.remove(key) {
                    // It may have ended here since, which this must not hide.
                    Some(it) if it.is_pending() => {
                        self.operations.remind(key, Change::StillPending)
                    }
                    Some(ended) => self.operations.tell(key, Change::Ended(ended.into())),
                    None => self.operations.tell(key, Change::Unknown),
                }
            }
        }
    }
}

/// Reads ahead what the intents' workers will need, and returns the operations.
fn read(tx: &Tx<'_>, named: &Named) -> Result<HashMap<OperationKey, Operation>> {
    let operation = |key: &OperationKey| Lookup::of::<Operation>(key.key());
    let intents = named.intents.iter().map(KeyPart::key);
    let watched = named.operations.iter().map(operation);
    tx.read_ahead(intents.clone().map(Lookup::of::<Intent>).chain(watched))?;
    let intents = intents.flat_map(|key| tx.get::<Intent>(&key)).flatten();
    tx.read_ahead(intents.flat_map(|it| {
        let asset = it.asset.map(|it| Lookup::of::<Asset>(it.id.key()));
        asset
            .into_iter()
            .chain(it.operation.as_ref().map(operation))
    }))?;
    let found =
        (named.operations.iter()).filter_map(|key| tx.get::<Operation>(&key.key()).transpose());
    found.map(|it| it.map(|it| (it.key.clone(), it))).collect()
}
