//! The records that a connection has lately read or written, which spares it reading them again.

use std::{any::Any, mem};

use foldhash::HashMap;

use crate::model::Record;

/// Room for the work in flight. The cache holds up to twice this.
const GENERATION: usize = 512;
/// A larger record is not kept, so that the cache's size is bounded too.
const MAX_BODY_BYTES: usize = 4096;

/// One table's. Each value is a [`Row`], or `None` for a key that has no record.
type Rows = HashMap<String, Option<Box<dyn Any + Send>>>;

/// True only while nobody else writes and nothing is rolled back: its owner drops it then.
#[derive(Default)]
pub struct Cache {
    young: HashMap<&'static str, Rows>,
    old: HashMap<&'static str, Rows>,
    added: usize,
}

pub struct Row<R> {
    pub record: R,
    /// As stored, if we stored them.
    pub indexes: Option<Vec<Option<String>>>,
}

impl Cache {
    /// `Some(None)` if the key is known to have no record.
    pub fn get<R: Record>(&self, key: &str) -> Option<Option<&Row<R>>> {
        let mut generations = [&self.young, &self.old].into_iter();
        match generations.find_map(|tables| tables.get(R::TABLE)?.get(key))? {
            Some(row) => row.downcast_ref().map(Some),
            None => Some(None),
        }
    }

    /// `bytes` is the size of the stored body.
    pub fn set<R: Record>(&mut self, key: String, row: Option<Row<R>>, bytes: usize) {
        if bytes > MAX_BODY_BYTES {
            return self.forget::<R>(&key);
        }
        if self.added == GENERATION {
            mem::swap(&mut self.young, &mut self.old);
            self.young.values_mut().for_each(Rows::clear);
            self.added = 0;
        }
        let rows = self.young.entry(R::TABLE).or_default();
        let is_new = rows
            .insert(key, row.map(|row| Box::new(row) as _))
            .is_none();
        self.added += usize::from(is_new);
    }

    pub fn forget<R: Record>(&mut self, key: &str) {
        for tables in [&mut self.young, &mut self.old] {
            if let Some(rows) = tables.get_mut(R::TABLE) {
                rows.remove(key);
            }
        }
    }
}
