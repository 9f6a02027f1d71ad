//! The errands under way for one provider, and the order among them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use serde_json::Value;
use tokio::task::JoinSet;
use tracing::Instrument;

use super::{
    books::{Agreement, Books},
    dialogue::to_publish,
    errands::Errands,
    id::Token,
    operations::Outcome,
    stock::Stock,
};
use crate::model::{Refusal, Result};

#[derive(Default)]
pub struct Underway {
    tasks: JoinSet<Done>,
    operations: BTreeSet<Token>,
    erasing: BTreeSet<String>,
    /// Why a disk could not be erased. That is tried again when a task wants the disk.
    unerased: BTreeMap<String, String>,
    publishes: BTreeMap<Token, Publish>,
    stocktaking: Stocktaking,
    /// Why the pools may be out of date.
    pub stock_error: Option<String>,
}

#[derive(Default, PartialEq)]
enum Stocktaking {
    #[default]
    Due,
    Running,
    /// An operation has ended meanwhile, so the answer fits neither the old books nor the new.
    Overtaken,
    Idle(Instant),
}

/// A request of the agent's that has not been answered.
struct Publish {
    volumes: Vec<String>,
    /// The volumes that the engine has yet to publish.
    awaited: usize,
    failure: Option<String>,
}

pub enum Done {
    Operation(Token, Outcome),
    Erasing(String, Result<(), Refusal>),
    Publishing(Token, Result<(), Refusal>),
    Stocktaking(Result<Stock>),
}

impl Underway {
    /// Starts what the books call for. They must be durable.
    pub fn start(&mut self, books: &Books, errands: &Errands, now: Instant) {
        for (uuid, entry) in &books.operations {
            let Some(source) = entry.claim() else {
                continue;
            };
            let erasing = source.id().is_some_and(|id| self.erasing.contains(id));
            if !erasing && self.operations.insert(*uuid) {
                let disk = source.id().and_then(|id| books.disks.get(id)).cloned();
                let (errands, uuid, entry) = (errands.clone(), *uuid, entry.clone());
                self.spawn(async move {
                    Done::Operation(uuid, errands.carry_out(uuid, &entry, disk).await)
                });
            }
        }
        for (id, disk) in books.disks.iter().filter(|(_, disk)| disk.erase_due) {
            let doomed = books.spare(&disk.resource) < disk.resource.scalar;
            if !doomed && !self.unerased.contains_key(id) && self.erasing.insert(id.clone()) {
                let (errands, id, disk) = (errands.clone(), id.clone(), disk.clone());
                self.spawn(async move { Done::Erasing(id, errands.erase(&disk).await) });
            }
        }
        if self.stocktaking == Stocktaking::Due || self.next_due().is_some_and(|due| due <= now) {
            self.stocktaking = Stocktaking::Running;
            let named = books.disks.iter();
            let named = named.filter_map(|(id, disk)| Some((id.clone(), disk.asset?)));
            let (errands, disks) = (errands.clone(), named.collect());
            self.spawn(async move { Done::Stocktaking(errands.take_stock(disks).await) });
        }
    }

    pub fn publish(&mut self, books: &Books, errands: &Errands, uuid: Token, resources: &[Value]) {
        let (volumes, failure) = match to_publish(books, resources) {
            Ok(volumes) => (volumes, None),
            Err(why) => (Vec::new(), Some(why)),
        };
        let mut awaited = 0;
        for disk in volumes.iter().filter_map(|id| books.disks.get(id)) {
            let (errands, disk) = (errands.clone(), disk.clone());
            awaited += 1;
            self.spawn(
                async move { Done::Publishing(uuid, errands.publish(&disk).await.map(drop)) },
            );
        }
        self.unerased.retain(|id, _| !volumes.contains(id));
        let publish = Publish {
            volumes,
            awaited,
            failure,
        };
        self.publishes.insert(uuid, publish);
    }

    /// The publishes that can be answered. No task gets a disk that has yet to be erased.
    pub fn answers(&mut self, books: &Books) -> Vec<(Token, Option<String>)> {
        let dirty = |id: &String| {
            self.erasing.contains(id) || books.disks.get(id).is_some_and(|disk| disk.erase_due)
        };
        let mut answers = Vec::new();
        self.publishes.retain(|uuid, publish| {
            let unerased = publish.volumes.iter().find_map(|id| self.unerased.get(id));
            let failure = publish.failure.as_ref().or(unerased);
            let waits = publish.awaited > 0 || publish.volumes.iter().any(dirty);
            if failure.is_some() || !waits {
                answers.push((*uuid, failure.cloned()));
            }
            failure.is_none() && waits
        });
        answers
    }

    pub fn is_publishing(&self) -> bool {
        !self.publishes.is_empty()
    }

    /// The agent has failed these launches itself.
    pub fn forget_publishes(&mut self) {
        self.publishes.clear();
    }

    pub fn next_due(&self) -> Option<Instant> {
        match self.stocktaking {
            Stocktaking::Idle(due) => Some(due),
            Stocktaking::Due | Stocktaking::Running | Stocktaking::Overtaken => None,
        }
    }

    pub async fn next(&mut self) -> Done {
        loop {
            match self.tasks.join_next().await {
                Some(Ok(done)) => return done,
                Some(Err(error)) => tracing::error!("a task ended early: {error}"),
                None => std::future::pending().await,
            }
        }
    }

    /// Enters a result in the books. `next_stocktaking` is told whether the plugin answered.
    pub fn record(
        &mut self,
        books: &mut Books,
        done: Done,
        next_stocktaking: impl FnOnce(bool) -> Instant,
    ) -> Agreement {
        match done {
            Done::Operation(uuid, outcome) => {
                self.operations.remove(&uuid);
                if self.stocktaking == Stocktaking::Running {
                    self.stocktaking = Stocktaking::Overtaken;
                }
                return books.conclude(uuid, outcome);
            }
            Done::Erasing(id, erased) => {
                self.erasing.remove(&id);
                let Err(why) = erased.map_err(|refusal| refusal.to_string()) else {
                    books.erased(&id);
                    return Agreement::Kept;
                };
                tracing::warn!("a destroyed persistent volume still has its files: {why}");
                let agreement = books.not_erased(&id, &why);
                if books.disks.get(&id).is_some_and(|disk| disk.erase_due) {
                    self.unerased.insert(id, why);
                }
                return agreement;
            }
            Done::Publishing(uuid, published) => {
                if let Some(publish) = self.publishes.get_mut(&uuid) {
                    publish.awaited = publish.awaited.saturating_sub(1);
                    if let Err(refusal) = published {
                        publish.failure = Some(refusal.to_string());
                    }
                }
            }
            Done::Stocktaking(_) if self.stocktaking == Stocktaking::Overtaken => {
                self.stocktaking = Stocktaking::Due;
            }
            Done::Stocktaking(stock) => {
                self.stock_error = match &stock {
                    Ok(stock) => stock.capacities.values().find_map(|it| it.clone().err()),
                    Err(error) => Some(error.to_string()),
                };
                self.stocktaking = Stocktaking::Idle(next_stocktaking(self.stock_error.is_none()));
                return stock.map_or(Agreement::Kept, |stock| books.restock(&stock));
            }
        }
        Agreement::Kept
    }

    fn spawn(&mut self, task: impl Future<Output = Done> + Send + 'static) {
        self.tasks.spawn(task.in_current_span());
    }
}
