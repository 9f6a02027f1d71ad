//! The rows that a connection has lately read or written, which spares it reading them again.

use std::{mem, sync::Arc};

use foldhash::HashMap;

use super::row::{Found, Row, Span, TableName};

/// Room for the work in flight. The cache holds up to twice this, and as much again of spans.
const GENERATION_BYTES: usize = 2 << 20;
const ENTRY_BYTES: usize = 160;

type Generation = HashMap<TableName, HashMap<String, Entry>>;

#[derive(Default)]
pub struct Cache {
    young: Generation,
    old: Generation,
    young_bytes: usize,
    /// Only an entry of this era is known to be true.
    era: u64,
    /// These last only until the next write.
    spans: HashMap<Span, Arc<[Found]>>,
    span_bytes: usize,
}

struct Entry {
    /// `None` if the key has no row.
    row: Option<Arc<Row>>,
    era: u64,
}

impl Cache {
    /// For when somebody else may have written, or something was rolled back.
    pub fn distrust(&mut self) {
        self.era += 1;
        self.forget_spans();
    }

    /// `Some(None)` if the key is known to have no row.
    pub fn known(&self, table: TableName, key: &str) -> Option<&Option<Arc<Row>>> {
        let entry = self.entry(table, key).filter(|it| it.era == self.era);
        entry.map(|it| &it.row)
    }

    /// The row as it was last seen, however long ago.
    pub fn last_seen(&self, table: TableName, key: &str) -> Option<Arc<Row>> {
        self.entry(table, key)?.row.clone()
    }

    fn entry(&self, table: TableName, key: &str) -> Option<&Entry> {
        let mut generations = [&self.young, &self.old].into_iter();
        generations.find_map(|tables| tables.get(table)?.get(key))
    }

    pub fn set(&mut self, table: TableName, key: String, row: Option<Arc<Row>>) {
        if self.young_bytes >= GENERATION_BYTES {
            mem::swap(&mut self.young, &mut self.old);
            self.young.values_mut().for_each(HashMap::clear);
            self.young_bytes = 0;
        }
        self.young_bytes += weight(row.as_deref());
        let entry = Entry { row, era: self.era };
        if let Some(earlier) = self.young.entry(table).or_default().insert(key, entry) {
            self.young_bytes -= weight(earlier.row.as_deref());
        }
    }

    /// Takes in the rows that another connection has seen, as guesses.
    pub fn learn(&mut self, other: Self) {
        for (table, entries) in other.old.into_iter().chain(other.young) {
            (entries.into_iter()).for_each(|(key, entry)| self.set(table, key, entry.row));
        }
        self.distrust();
    }

    pub fn span(&self, span: &Span) -> Option<Arc<[Found]>> {
        self.spans.get(span).cloned()
    }

    pub fn set_span(&mut self, span: Span, rows: Arc<[Found]>) {
        if self.span_bytes >= GENERATION_BYTES {
            self.forget_spans();
        }
        let weights = rows.iter().map(|it| weight(Some(&it.row)));
        self.span_bytes += ENTRY_BYTES + weights.sum::<usize>();
        self.spans.insert(span, rows);
    }

    pub fn forget_spans(&mut self) {
        self.spans.clear();
        self.span_bytes = 0;
    }
}

/// A row is held both as text and decoded.
fn weight(row: Option<&Row>) -> usize {
    ENTRY_BYTES + row.map_or(0, |it| 3 * it.body.len())
}
