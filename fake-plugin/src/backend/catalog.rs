use std::collections::{BTreeMap, HashMap, HashSet};

use crate::{Deleted, Deleter, Snapshot, Volume};

pub(crate) trait Record: Clone {
    fn id(&self) -> &str;
    fn name(&self) -> &str;
    fn bytes(&self) -> i64;
    fn account(&self) -> Option<&str>;
}

impl Record for Volume {
    fn id(&self) -> &str {
        &self.id
    }
    fn name(&self) -> &str {
        &self.name
    }
    fn bytes(&self) -> i64 {
        self.capacity_bytes
    }
    fn account(&self) -> Option<&str> {
        self.account.as_deref()
    }
}

impl Record for Snapshot {
    fn id(&self) -> &str {
        &self.id
    }
    fn name(&self) -> &str {
        &self.name
    }
    fn bytes(&self) -> i64 {
        self.size_bytes
    }
    fn account(&self) -> Option<&str> {
        self.account.as_deref()
    }
}

/// The volumes or the snapshots, living and deleted, by id.
pub(crate) struct Catalog<T> {
    // Boxed, because ids ascend and so leave the tree's nodes half empty.
    pub live: BTreeMap<String, Box<T>>,
    pub deleted: BTreeMap<String, Deleted<T>>,
    pub deleted_names: HashSet<String>,
    pub total_bytes: i128,
    /// The oldest live record of each name.
    ids: HashMap<String, String>,
    /// The names and ids of the others, which only quirks make.
    duplicates: Vec<(String, String)>,
}

impl<T> Default for Catalog<T> {
    fn default() -> Self {
        Self {
            live: BTreeMap::new(),
            deleted: BTreeMap::new(),
            deleted_names: HashSet::new(),
            total_bytes: 0,
            ids: HashMap::new(),
            duplicates: Vec::new(),
        }
    }
}

impl<T: Record> Catalog<T> {
    pub fn get(&self, id: &str) -> Option<&T> {
        self.live.get(id).map(Box::as_ref)
    }

    pub fn get_even_deleted(&self, id: &str) -> Option<&T> {
        (self.get(id)).or_else(|| self.deleted.get(id).map(|gone| &gone.record))
    }

    pub fn named(&self, name: &str) -> Option<&T> {
        self.get(self.ids.get(name)?)
    }

    pub(super) fn put(&mut self, record: T) {
        let (id, name) = (record.id().to_owned(), record.name().to_owned());
        self.total_bytes += i128::from(record.bytes());
        self.deleted.remove(&id);
        match self.live.insert(id.clone(), Box::new(record)) {
            Some(old) => self.total_bytes -= i128::from(old.bytes()),
            None if self.ids.contains_key(&name) => self.duplicates.push((name, id)),
            None => drop(self.ids.insert(name, id)),
        }
    }

    pub(super) fn delete(&mut self, id: String, deleted_by: Deleter) {
        let Some(record) = self.live.remove(&id).map(|record| *record) else {
            return;
        };
        let name = record.name();
        self.total_bytes -= i128::from(record.bytes());
        self.duplicates.retain(|(_, duplicate)| *duplicate != id);
        if self.ids.get(name) == Some(&id) {
            self.ids.remove(name);
            let heir = self.duplicates.iter().position(|(other, _)| other == name);
            self.ids
                .extend(heir.map(|heir| self.duplicates.remove(heir)));
        }
        self.deleted_names.insert(name.into());
        self.deleted.insert(id, Deleted { record, deleted_by });
    }
}
